"""`minimize`: the one loop that owns stopping, history, callbacks and progress."""

import math
import numbers
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from .._precision import full_precision
from ..manifolds import Manifold, Stiefel
from ..penalties import _Penalty
from ._bb import bb
from ._cg import cg
from ._lbfgs import lbfgs
from ._objective import Function, Objective
from ._problem import Iterates, Point, Problem
from ._proximal import PenalizedProblem, checked_penalties, proximal
from ._result import Result, State, Status
from ._space import Space
from ._starts import starts
from ._stopping import Monitor
from ._trust_region import trust_region


class _Method(NamedTuple):
    iterates: Callable[..., Iterates]
    takes: tuple[str, ...]
    max_iter: int
    patience: int  # the iterations without progress that make a stall
    problem: Callable[..., Problem] = Problem


_METHODS = {
    "bb": _Method(bb, (), 100_000, 2000),
    "cg": _Method(cg, ("precondition",), 50_000, 500),
    "lbfgs": _Method(lbfgs, ("precondition",), 50_000, 500),
    "trust-region": _Method(trust_region, ("precondition", "hessp"), 2000, 30),
    "proximal": _Method(proximal, ("penalty",), 50_000, 2000),
}
_STIEFEL = Stiefel()


def minimize(
    fun: Function,
    x0: Any,
    manifold: Manifold | tuple[Manifold, ...] = _STIEFEL,
    *,
    method: str | None = None,
    jac: Function | bool | None = None,
    hessp: Function | None = None,
    precondition: Function | None = None,
    penalty: _Penalty | tuple[_Penalty | None, ...] | None = None,
    gtol: float | None = None,
    max_iter: int | None = None,
    max_time: float | None = None,
    restarts: int = 0,
    callback: Callable[[State], Any] | None = None,
    progress: bool = False,
    generator: torch.Generator | None = None,
) -> Result:
    """Find a local minimum of a deterministic function on a manifold, on the device of `x0`.

    Args:
        fun: returns a real scalar. For a tuple `x0` it takes the parts, or one tuple of them.
        x0: a tensor, a NumPy array (with `jac`) or a tuple of either. It is never changed: the
            search starts from a copy, projected on the manifold.
        manifold: a manifold, or one for each part of `x0`.
        method: "bb", "cg", "lbfgs", "trust-region" or "proximal". By default "proximal" with a
            `penalty`, "trust-region" with `hessp`, and otherwise "lbfgs".
        jac: jac(x) is the Euclidean gradient, in place of autograd's. If True, `fun` returns
            (value, gradient).
        hessp: hessp(x, v) is the Euclidean Hessian times v, for "trust-region".
        precondition: precondition(x, v) is a positive definite approximation of the inverse
            Hessian times v, for "cg", "lbfgs" and "trust-region".
        penalty: `L1` or `L21`, added to `fun`; or one, or None, for each part of `x0`.
        gtol: an absolute bound on the gradient's norm. The default suits the dtype and the
            objective's scale.
        max_iter: the most iterations from each start.
        max_time: the most seconds for all starts together.
        restarts: how many random starts to add. The best answer is returned.
        callback: called after each iteration with a `State`, which has x, fun, grad_norm,
            residual, nit, nfev, seconds and start. It ends the run by returning True or by
            raising StopIteration.
        progress: whether to show a progress bar on stderr.
        generator: the source of the random starts, in place of torch's global one.

    Returns:
        A `Result`: the best point found, and why the run ended. Its `history` is a dict of lists
        under "fun", "grad_norm", "residual", "seconds" and "start", with an entry for each
        starting point and each iteration.
    """
    method = _choose(method, hessp=hessp, precondition=precondition, penalty=penalty)
    for name, value in (("gtol", gtol), ("max_time", max_time)):
        _check_limit(name, value, numbers.Real)
    for name, value in (("max_iter", max_iter), ("restarts", restarts)):
        _check_limit(name, value, numbers.Integral)
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function, not {callback!r}")

    with torch.inference_mode(False), torch.no_grad(), full_precision():
        objective = Objective(fun, x0, jac, hessp, precondition)
        space = Space(objective.manifolds(manifold), objective.start)
        rule = _METHODS[method]
        if method == "proximal":
            penalties = checked_penalties(objective, space, penalty)
            rule = rule._replace(problem=partial(PenalizedProblem, penalties=penalties))
        if max_iter is not None:
            rule = rule._replace(max_iter=max_iter)
        with closing(_Run(objective, space, max_time, callback, progress)) as run:
            for x in starts(space.manifolds, objective.start, restarts, generator):
                if not run.descend(x, rule, gtol):
                    break
            return run.result(method)


class _Outcome(NamedTuple):
    point: Point
    status: Status
    gtol: float
    start: int


class _Run:
    """The state that the starts of one call share."""

    def __init__(
        self,
        objective: Objective,
        space: Space,
        max_time: float | None,
        callback: Callable[[State], Any] | None,
        progress: bool,
    ) -> None:
        self.objective, self.space, self.callback = objective, space, callback
        self.began = time.perf_counter()
        self.deadline = math.inf if max_time is None else self.began + max_time
        self.bar = tqdm(desc="minimize") if progress else None
        self.history: dict[str, list[float]] = {
            key: [] for key in ("fun", "grad_norm", "residual", "seconds", "start")
        }
        self.nit, self.start = 0, -1
        self.best: _Outcome | None = None
        self.interruption: Status | None = None

    def descend(self, x: Any, rule: _Method, gtol: float | None) -> bool:
        """Run from one start, and say whether another may follow."""
        if self.best is not None and time.perf_counter() >= self.deadline:
            self.interruption = Status.MAX_TIME
            return False
        self.start += 1
        problem = rule.problem(self.objective, self.space, x, self.deadline)
        iterates = rule.iterates(problem)
        point = next(iterates)
        self._record(point)
        monitor = Monitor(problem, point, gtol, rule.patience)
        while (status := monitor.verdict(point)) is None:
            if monitor.nit >= rule.max_iter:
                status = Status.MAX_ITER
            elif problem.out_of_time():
                status = self.interruption = Status.MAX_TIME
            else:
                try:
                    point = next(iterates)
                except StopIteration as end:
                    status = monitor.give_up(end.value)
                else:
                    self.nit += 1
                    monitor.see(point)
                    self._record(point)
                    if self._told_to_stop(point):
                        status = self.interruption = Status.CALLBACK
            if status is not None:
                break
        best = problem.finish(monitor.best) if monitor.nit else monitor.best
        self._keep(_Outcome(best, status, problem.gtol, self.start), problem.noise)
        return self.interruption is None

    def result(self, method: str) -> Result:
        assert self.best is not None
        point, status, gtol, start = self.best
        status = self.interruption or status
        return Result(
            x=self.objective.export(point.x),
            fun=point.fun,
            grad_norm=point.grad_norm,
            residual=self.space.residual(point.x),
            nit=self.nit,
            nfev=self.objective.calls,
            seconds=time.perf_counter() - self.began,
            start=start,
            status=status,
            message=_message(status, point, gtol),
            method=method,
            history=self.history,
        )

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()

    def _keep(self, new: _Outcome, noise: float) -> None:
        """Keep the lower outcome, or of two that only rounding tells apart, a converged one."""
        old = self.best
        if old is None or not old.point.finite:
            self.best = new if old is None or new.point.finite else old
        elif new.point.finite:
            lead = (new.status is Status.CONVERGED) - (old.status is Status.CONVERGED)
            if new.point.fun < old.point.fun + 100 * noise * lead:
                self.best = new

    def _record(self, point: Point) -> None:
        seconds = time.perf_counter() - self.began
        row = point.fun, point.grad_norm, self.space.residual(point.x), seconds, self.start
        for column, value in zip(self.history.values(), row, strict=True):
            column.append(value)
        if self.bar is not None:
            self.bar.set_postfix_str(f"f={point.fun:.10g}, |grad|={point.grad_norm:.1e}", False)
            self.bar.update(self.nit - self.bar.n)

    def _told_to_stop(self, point: Point) -> bool:
        if self.callback is None:
            return False
        row: dict[str, Any] = {key: column[-1] for key, column in self.history.items()}
        state = State(
            self.objective.export(point.x), nit=self.nit, nfev=self.objective.calls, **row
        )
        try:
            with torch.enable_grad():
                answer = self.callback(state)
        except StopIteration:
            return True
        # Only a boolean counts: `lambda state: log.write(...)` returns a number.
        if isinstance(answer, torch.Tensor):
            return answer.dtype == torch.bool and bool(answer)
        return isinstance(answer, bool | np.bool_) and bool(answer)


def _choose(method: str | None, **given: Any) -> str:
    """The method to run. Raises if it can't use an argument that was given."""
    used = [name for name, value in given.items() if value is not None]
    if method is None:
        method = "proximal" if "penalty" in used else "trust-region" if "hessp" in used else "lbfgs"
    if not isinstance(method, str) or method not in _METHODS:
        raise ValueError(f"unknown method {method!r}: choose from {tuple(_METHODS)}")
    for name in used:
        if name not in _METHODS[method].takes:
            others = " or ".join(repr(key) for key, rule in _METHODS.items() if name in rule.takes)
            raise ValueError(f"method {method!r} can't use {name}=: leave it out, or use {others}")
    return method


def _check_limit(name: str, value: Any, kind: type) -> None:
    if value is None and name != "restarts":
        return
    if not isinstance(value, kind) or isinstance(value, bool):
        wanted = "a whole number" if kind is numbers.Integral else "a number"
        raise TypeError(f"{name} must be {wanted}, not {value!r}")
    if not value >= 0:  # type: ignore[operator]
        raise ValueError(f"{name} must be at least 0, not {value}")


def _message(status: Status, point: Point, gtol: float) -> str:
    if not point.finite:
        return "the objective or its gradient is NaN or infinite at the start: start elsewhere"
    gap = f"the gradient's norm is {point.grad_norm:.1e} and the tolerance {gtol:.1e}"
    return {
        Status.CONVERGED: f"converged: {gap}",
        Status.MAX_ITER: f"reached max_iter: {gap}. Raise it, or go on from result.x",
        Status.MAX_TIME: f"reached max_time: {gap}. Raise it, or go on from result.x",
        Status.CALLBACK: f"stopped by the callback: {gap}",
        Status.NON_FINITE: f"every step from here meets NaN or infinite values: {gap}",
        Status.STALLED: f"no step makes progress: {gap}. The tolerance may be below rounding, or "
        "the objective noisy or not smooth, or its gradient wrong (see testing.check_gradient)",
    }[status]
