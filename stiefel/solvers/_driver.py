"""`minimize`: its arguments, and the choice of a method."""

import numbers
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import torch

from .._precision import full_precision
from ..manifolds import Manifold, Stiefel
from ..penalties import _Penalty
from ._bb import bb
from ._cg import cg
from ._form import Form, Function
from ._lbfgs import lbfgs
from ._objective import Objective
from ._proximal import PenalizedProblem, checked_penalties, proximal
from ._result import Result, State
from ._run import Method, Run
from ._space import Space
from ._starts import starts
from ._trust_region import trust_region

_METHODS = {
    "bb": Method(bb, (), 50_000, 2000),
    "cg": Method(cg, ("precondition",), 20_000, 500),
    "lbfgs": Method(lbfgs, ("precondition",), 20_000, 500),
    "trust-region": Method(trust_region, ("precondition", "hessp"), 2000, 30),
    "proximal": Method(proximal, ("penalty",), 50_000, 2000),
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
        form = Form(x0, manifold)
        objective = Objective(form, fun, jac, hessp, precondition)
        space = Space(form.manifolds, form.start)
        rule = _METHODS[method]
        if method == "proximal":
            penalties = checked_penalties(form, space, penalty)
            rule = rule._replace(problem=partial(PenalizedProblem, penalties=penalties))
        if max_iter is not None:
            rule = rule._replace(max_iter=max_iter)
        with closing(Run(objective, space, max_time, callback, progress)) as run:
            for x in starts(form.manifolds, form.start, restarts, generator):
                if not run.descend(x, rule, gtol):
                    break
            return run.result(method)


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
