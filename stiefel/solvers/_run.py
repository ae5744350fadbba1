"""The one loop that owns stopping, history, callbacks and progress."""

import math
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..manifolds import Grassmann, Stiefel
from ._objective import Objective
from ._problem import Iterates, Point, Problem
from ._result import Result, State, Status
from ._space import Parts, Space
from ._stopping import Monitor
from ._vectors import norm


class Method(NamedTuple):
    """A method's iterates, the optional arguments that it takes, and its limits."""

    iterates: Callable[..., Iterates]
    takes: tuple[str, ...]
    max_iter: int
    patience: int  # the iterations without progress that make a stall
    problem: Callable[..., Problem] = Problem


class _Outcome(NamedTuple):
    point: Point
    status: Status
    gtol: float
    start: int


class Run:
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
        self.bar = None
        if progress:
            from tqdm.auto import tqdm  # slow to import

            self.bar = tqdm(desc="minimize")
        self.history: dict[str, list[float]] = {
            key: [] for key in ("fun", "grad_norm", "residual", "seconds", "start")
        }
        self.nit, self.start = 0, -1
        self.best: _Outcome | None = None
        self.interruption: Status | None = None

    def descend(self, x: Parts, rule: Method, gtol: float | None) -> bool:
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
        if self.start == 0:
            _warn_of_bases(problem, point)
        status = monitor.verdict(point)
        while status is None:
            status = self._iterate(iterates, monitor, rule.max_iter)
        moved = monitor.nit > 0 or status is Status.CONVERGED
        best = problem.finish(monitor.best) if moved else monitor.best
        self._keep(_Outcome(best, status, problem.gtol, self.start), problem.noise)
        return self.interruption is None

    def result(self, method: str) -> Result:
        assert self.best is not None
        point, status, gtol, start = self.best
        status = self.interruption or status
        return Result(
            x=self.objective.form.export(point.x),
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

    def _iterate(self, iterates: Iterates, monitor: Monitor, max_iter: int) -> Status | None:
        """Take one more iterate if the limits allow it, and say whether this start has ended."""
        if monitor.nit >= max_iter:
            return Status.MAX_ITER
        if monitor.problem.out_of_time():
            self.interruption = Status.MAX_TIME
            return self.interruption
        try:
            point = next(iterates)
        except StopIteration as end:
            return monitor.give_up(end.value)
        self.nit += 1
        monitor.see(point)
        self._record(point)
        if self._told_to_stop(point):
            self.interruption = Status.CALLBACK
            return self.interruption
        return monitor.verdict(point)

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
            self.objective.form.export(point.x), nit=self.nit, nfev=self.objective.calls, **row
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


def _warn_of_bases(problem: Problem, point: Point) -> None:
    """Warn if the objective changes as a basis turns, which steps on Grassmann can't follow."""
    space = problem.space
    for factor, x, g in zip(space.factors, point.x, space.split(point.egrad), strict=True):
        if isinstance(factor.manifold, Grassmann) and point.finite:
            turning = Stiefel().tangent(x, g) - factor.tangent(x, g)
            if norm(turning) > 10 * problem.objective.eps**0.5 * (problem.scale + norm(g)):
                warnings.warn(
                    "fun depends on the basis and not only on its span, so it has no minimum on "
                    "Grassmann: use manifold=stiefel.Stiefel()",
                    stacklevel=4,
                )


def _message(status: Status, point: Point, gtol: float) -> str:
    if not point.finite:
        return "the objective or its gradient is NaN or infinite at the start: start elsewhere"
    gap = f"the gradient's norm is {point.grad_norm:.1e} and the tolerance {gtol:.1e}"
    return {
        Status.CONVERGED: f"converged: {gap}",
        Status.MAX_ITER: f"reached max_iter: {gap}. Raise it, or go on from result.x",
        Status.MAX_TIME: f"reached max_time: {gap}. Raise it, or go on from result.x",
        Status.CALLBACK: f"stopped by the callback: {gap}",
        Status.NON_FINITE: f"the way down leads to NaN or infinite values: {gap}. The objective "
        "may have no minimum, or have it at the edge of its domain",
        Status.STALLED: f"no step makes progress: {gap}. The tolerance may be below rounding, or "
        "the objective noisy or not smooth, or its gradient wrong (see testing.check_gradient)",
    }[status]
