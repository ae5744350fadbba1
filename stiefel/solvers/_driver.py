"""`minimize`: its arguments, and the parts that they call for."""

import math
import numbers
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from .._base.internals import is_forward_mode, no_forward_mode
from .._base.precision import full_precision
from .._numerics.vectors import Seed, as_generator, gaussian
from ..manifolds import Manifold, Stiefel
from ..penalties import Term, _Sum
from ._augmented.objective import Augmented
from ._augmented.pieces import Piece, pieces_of, plain_penalties
from ._goal import Goal, Method
from ._implicit import attached, require_constant
from ._methods.bb import bb
from ._methods.cg import cg
from ._methods.lbfgs import lbfgs
from ._methods.proximal import proximal, suits
from ._methods.subgradient import subgradient
from ._methods.trust_region import trust_region
from ._model import Model
from ._objective import Objective
from ._record import Record
from ._result import Result, State
from ._search import Choice, Search
from ._space import Parts, Space
from ._starts import on_manifold
from ._unknowns import Function, Unknowns

_TERMS = "penalty", "constraints"  # which a smooth method takes in rounds
_METHODS = {
    method.name: method
    for method in (
        Method("bb", bb, _TERMS, 50_000, 2000),
        Method("cg", cg, ("precondition", *_TERMS), 20_000, 500),
        Method("lbfgs", lbfgs, ("precondition", *_TERMS), 20_000, 500),
        Method("trust-region", trust_region, ("precondition", "hessp", *_TERMS), 2000, 30),
        Method("proximal", proximal, ("penalty",), 50_000, 2000),
        Method("subgradient", subgradient, (), 50_000, 50_000),
    )
}
UNPRECONDITIONED = tuple(m.name for m in _METHODS.values() if "precondition" not in m.takes)
# What each of these can't be combined with.
_CONFLICTS = {
    "batch_dims": ("penalty", "precondition", "constraints", "callback", "progress"),
    "penalty": ("hessp",),
    "constraints": ("hessp", "a sparse x0"),
    "differentiable": ("penalty", "constraints", "a sparse x0", "a NumPy x0"),
}
_STIEFEL = Stiefel()


def minimize(
    fun: Function | None,
    x0: Any,
    manifold: Manifold | tuple[Manifold, ...] = _STIEFEL,
    *,
    method: str | None = None,
    jac: Function | bool | None = None,
    hessp: Function | None = None,
    precondition: Any = None,
    penalty: Term | _Sum | tuple[Term | _Sum | None, ...] | None = None,
    gtol: float | None = None,
    max_iter: int | None = None,
    max_time: float | None = None,
    restarts: int = 0,
    callback: Callable[[State], Any] | None = None,
    progress: bool = False,
    generator: Seed = None,
    batch_dims: int = 0,
    constraints: Any = (),
    differentiable: bool = False,
    escape_saddles: bool = True,
) -> Result:
    """Find a local minimum of a deterministic function on a manifold, on the device of `x0`.

    Args:
        fun: returns a real scalar. For a tuple `x0` it takes the parts, or one tuple of them.
            It may be None beside a `penalty` or `constraints`.
        x0: a tensor, a NumPy array (with `jac`) or a tuple of either. It is never changed: the
            search starts from a copy, projected on the manifold.
        manifold: a manifold, or one for each part of `x0`.
        method: "bb", "cg", "lbfgs", "trust-region", "proximal", or "subgradient" for a `fun`
            with kinks. By default "proximal" for an `L1` or `L21` that suits it, "trust-region"
            with `hessp`, and otherwise "lbfgs", which hands over to "trust-region" if it is slow.
        jac: jac(x) is the Euclidean gradient, in place of autograd's. If True, `fun` returns
            (value, gradient).
        hessp: hessp(x, v) is the Euclidean Hessian times v, for "trust-region".
        precondition: for "cg", "lbfgs" and "trust-region": a positive definite matrix near the
            Hessian, dense or sparse, which is factored once; SciPy's `LinearOperator` for its
            inverse; or a function of (x, v) that gives that inverse times v. A matrix acts on each
            column of x, on all its entries or on each row, whichever its size fits first.
        penalty: a non-smooth term such as `L1`, `L21`, `Max` or `Box`, or a sum of them, added to
            `fun`; or one, or None, for each part of `x0`.
        gtol: an absolute bound on the gradient's norm. The default suits the dtype and the
            objective's scale.
        max_iter: the most iterations from each start.
        max_time: the most seconds for all starts together.
        restarts: how many random starts to add. The best answer is returned.
        callback: called after each iteration with a `State`, which has x, fun, grad_norm,
            residual, nit, nfev, seconds and start. It ends the run by returning True or by
            raising StopIteration.
        progress: whether to show a progress bar on stderr.
        generator: the source of the random starts, in place of torch's global one, or a seed.
        batch_dims: how many leading dimensions of `x0` count independent problems. `fun` then
            returns a value for each, and the result's fields have that shape.
        constraints: SciPy's dicts, {"type": "eq", "fun": c} for c(x) = 0 and "ineq" for c(x) ≥ 0,
            or its `NonlinearConstraint`, `LinearConstraint` and `Bounds`.
        differentiable: whether `result.x` carries gradients to the tensors that `fun` uses.
        escape_saddles: whether to look for negative curvature before reporting success.

    Returns:
        A `Result`: the best point found, and why the run ended. Its `history` is a dict of lists
        under "fun", "grad_norm", "residual", "seconds" and "start", with an entry for each
        starting point and each iteration.
    """
    began = time.perf_counter()
    given = {"hessp": hessp, "precondition": precondition, "penalty": penalty}
    given["constraints"] = constraints or None
    methods = _choose(method, batch_dims, given)
    for name, value in (("gtol", gtol), ("max_time", max_time)):
        _check_limit(name, value, numbers.Real)
    for name, value in (("max_iter", max_iter), ("restarts", restarts), ("batch_dims", batch_dims)):
        _check_limit(name, value, numbers.Integral)
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function, not {callback!r}")
    generator = as_generator(generator)
    deadline = math.inf if max_time is None else began + max_time
    is_followed = differentiable and (torch.is_grad_enabled() or is_forward_mode())

    with torch.inference_mode(False), torch.no_grad(), no_forward_mode(), full_precision():
        unknowns = Unknowns(x0, manifold, batch_dims)
        used = {name: value is not None for name, value in {**given, "callback": callback}.items()}
        used |= {"batch_dims": bool(batch_dims), "differentiable": differentiable}
        used |= {"progress": progress}
        _require_no_conflict(
            used | {"a NumPy x0": unknowns.numpy, "a sparse x0": unknowns.has_sparse}
        )
        if is_followed:
            require_constant(unknowns.manifolds)
        if precondition is not None and not _is_function(precondition):
            from ._preconditioner import from_matrices  # which loads SciPy

            precondition = from_matrices(precondition, unknowns)
        if penalty is None and not constraints:  # which have a multiplier for each part
            unknowns.stack_equal_parts()
        first = list(map(on_manifold, unknowns.manifolds, unknowns.start))
        space = Space(unknowns.manifolds, first, bool(batch_dims))
        pieces = pieces_of(unknowns, space, penalty, constraints)
        choice = _for_terms(methods, method is None and precondition is None, pieces, space, first)
        if pieces or methods[0].name == "proximal":
            objective: Objective = Augmented(unknowns, fun, jac, precondition, pieces)
        elif fun is None:
            raise TypeError("fun must be a function, or None beside a penalty or constraints")
        else:
            objective = Objective(unknowns, fun, jac, hessp, precondition)
        default = _METHODS["proximal"] if penalty is not None else methods[0]
        limit = default.max_iter if max_iter is None else max_iter
        goal = Goal(float(gtol or 0), gtol is None, int(limit), deadline, escape_saddles)
        record = Record(objective, space, callback, progress)
        with closing(record), _quiet(space):
            if batch_dims and objective.autograd:
                objective.require_independence(_scattered(space, first))
            result = Search(choice, record).run(first, goal, restarts, generator)
    if is_followed:
        return _differentiable(result, objective, space)
    return result


def _is_function(value: Any) -> bool:
    return callable(value) and not hasattr(value, "matvec")  # a LinearOperator can be called too


def _quiet(space: Space) -> AbstractContextManager[Any]:
    """Silences NumPy for a batch, in whose numbers a problem that has failed leaves NaN."""
    return np.errstate(all="ignore") if space.batched else nullcontext()


def _scattered(space: Space, x: Parts) -> Parts:
    """Each problem's point, moved by a few roundings. Equal starts can hide a coupling."""
    flat = space.flatten(x)
    noise = gaussian(flat, torch.Generator().manual_seed(0)) * (16 * torch.finfo(flat.dtype).eps)
    return space.split(flat + noise * (flat.abs() + 1e-6))


def _differentiable(result: Result, objective: Objective, space: Space) -> Result:
    if not torch.as_tensor(result.success).all():
        warnings.warn(
            "minimize has not converged, so the gradients through result.x are not those of a "
            "minimum: see result.message",
            stacklevel=3,
        )
    unknowns = objective.unknowns
    x = unknowns.values(result.x if unknowns.several else [result.x])
    with full_precision(), _quiet(space):
        parts = attached(Model(objective, space, x))
    return replace(result, x=unknowns.pack(unknowns.tensors(parts)))


def _choose(method: str | None, batch_dims: int, given: dict[str, Any]) -> list[Method]:
    """The method to run, and one to take over from it. Raises if it can't use an argument."""
    used = [name for name, value in given.items() if value is not None]
    if batch_dims:
        if method not in (None, "trust-region"):
            raise ValueError(f"batch_dims can't be used with method={method!r}: leave that out")
        return [_METHODS["trust-region"]]
    names = [method]
    if method is None:
        names = ["trust-region"] if "hessp" in used else ["lbfgs", "trust-region"]
    method = names[0]
    if not isinstance(method, str) or method not in _METHODS:
        raise ValueError(f"unknown method {method!r}: choose from {tuple(_METHODS)}")
    for name in used:
        if name not in _METHODS[method].takes:
            others = " or ".join(repr(key) for key, rule in _METHODS.items() if name in rule.takes)
            raise ValueError(f"method {method!r} can't use {name}=: leave it out, or use {others}")
    return [_METHODS[str(name)] for name in names]


def _for_terms(
    methods: list[Method], may_choose: bool, pieces: list[Piece], space: Space, x: Parts
) -> Choice:
    """The proximal method in their place, where it suits. Raises if it was named and can't run."""
    penalties, name = plain_penalties(pieces, len(x)), methods[0].name
    if name == "proximal" and penalties is None:
        raise ValueError("method 'proximal' takes only an L1 or L21 on x itself: leave method out")
    if pieces and (name == "proximal" or (may_choose and suits(penalties, space, x))):
        rounds = [_METHODS["lbfgs"], _METHODS["trust-region"]]
        return Choice([_METHODS["proximal"]], rounds, only_check=name == "proximal")
    return Choice(methods, methods if pieces or name == "subgradient" else [])


def _require_no_conflict(used: dict[str, bool]) -> None:
    for name, others in _CONFLICTS.items():
        for other in others:
            if used[name] and used[other]:
                raise ValueError(f"{name} can't be used with {other}: leave one of them out")


def _check_limit(name: str, value: Any, kind: type) -> None:
    if value is None and name not in ("restarts", "batch_dims"):
        return
    if not isinstance(value, kind) or isinstance(value, bool):
        wanted = "a whole number" if kind is numbers.Integral else "a number"
        raise TypeError(f"{name} must be {wanted}, not {value!r}")
    if not value >= 0:  # type: ignore[operator]
        raise ValueError(f"{name} must be at least 0, not {value}")
