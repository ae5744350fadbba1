"""One descent from one starting point, by an optimizer or a solver."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..manifolds import Manifold
from ..problems import Problem
from ..problems._problem import as_tuple, precision
from ..solvers import State, Status
from ._method import SOLVERS, Method
from ._seeds import derived, reseed

_RANKING_BATCHES = 64


@dataclass
class Iterate:
    """A point and its measurements. `cost` is the objective with the sign that is minimized."""

    x: tuple[Tensor, ...]
    step: int
    cost: float
    grad_norm: float
    residual: float
    lr: float | None = None


class Origin(NamedTuple):
    """Where a descent begins or goes on: after `step` steps, with the method's saved `state`."""

    x: tuple[Tensor, ...]
    step: int
    state: dict[str, Any]


class End(NamedTuple):
    iterate: Iterate
    status: str
    message: str


# Sees each iterate, with a function that gives the method's state there. It returns the status to
# stop with, or None.
Watcher = Callable[[Iterate, Callable[[], dict[str, Any]]], str | None]


def descend(problem: Problem, method: Method, origin: Origin, seed: int, watch: Watcher) -> End:
    """Run until the method converges, reaches its limit or is told to stop."""
    if method.name in SOLVERS:
        end = _solve(problem, method, origin, watch)
    else:
        end = _optimize(problem, method, origin, seed, watch)
    if method.gtol is not None:  # the user's own test of convergence
        return end
    return End(end.iterate, *problem._review(end.iterate.x, end.iterate.cost, *end[1:]))


def mean_cost(problem: Problem, x: tuple[Tensor, ...], seed: int) -> float:
    """A noisy objective's mean over many batches, which are the same for every point."""
    costs = []
    for batch in range(_RANKING_BATCHES):
        reseed(derived(seed, batch), accelerators=not x[0].is_cpu)
        costs.append(problem._total(*(part.detach().requires_grad_() for part in x)).item())
    return math.fsum(costs) / len(costs)


def _solve(problem: Problem, method: Method, origin: Origin, watch: Watcher) -> End:
    options: dict[str, Any] = {"method": method.name}
    if method.gtol is not None:
        options["gtol"] = method.gtol
    if not method.options["precondition"]:
        options["precondition"] = None

    stop: str | None = None

    def iterate(seen: State) -> Iterate:
        step = origin.step + seen.nit
        return Iterate(as_tuple(seen.x), step, seen.fun, seen.grad_norm, seen.residual)

    def callback(seen: State) -> bool:
        nonlocal stop
        stop = watch(iterate(seen), dict)
        return stop is not None

    result = problem._minimize(origin.x, max_iter=0, **options)
    if not callback(result):
        left = max(method.steps - origin.step, 0)
        result = problem._minimize(origin.x, max_iter=left, callback=callback, **options)
    message = f"the gradient's norm is {result.grad_norm:.1e}"
    if result.status in (Status.STALLED, Status.NON_FINITE):
        message = result.message
    return End(iterate(result), stop or result.status, message)


def _optimize(problem: Problem, method: Method, origin: Origin, seed: int, watch: Watcher) -> End:
    x = tuple(part.detach().clone().requires_grad_() for part in origin.x)
    optimizer: Any = method.optimizer(x, problem._manifolds)
    if origin.state:
        optimizer.load_state_dict(origin.state["optimizer"])
    default = origin.state.get("gtol", problem.gtol)

    def saved() -> dict[str, Any]:
        return {"optimizer": optimizer.state_dict(), "gtol": default}

    step, shares = origin.step, problem.lr_shares or [1.0] * len(x)
    while True:
        reseed(derived(seed, step), accelerators=not x[0].is_cpu)
        cost = problem._total(*x)
        grads = torch.autograd.grad(cost / problem.scale, x, materialize_grads=True)
        norm, residual = _measure(zip(problem._manifolds, x, grads, strict=True))
        now = Iterate(x, step, cost.item(), norm * problem.scale, residual, method.lr(step))
        if default is None:
            size = math.hypot(
                *(float(g.to_sparse_coo().norm() if g.is_sparse_csr else g.norm()) for g in grads)
            )
            rounding = 30 * torch.finfo(x[0].dtype).eps * size
            default = max(precision(x[0].dtype) * norm, rounding) * problem.scale
        gtol = default if method.gtol is None else method.gtol
        stop = watch(now, saved)

        message = f"the gradient's norm is {now.grad_norm:.1e} and the tolerance {gtol:.1e}"
        if not (math.isfinite(now.cost) and math.isfinite(now.grad_norm)):
            return End(now, Status.NON_FINITE, "the objective or its gradient is NaN or infinite")
        if now.grad_norm <= gtol and (problem.smooth or method.gtol is not None):
            return End(now, Status.CONVERGED, message)
        if step >= method.steps and not problem.smooth:
            return End(now, "finished", "an objective with kinks or noise has no convergence test")
        if stop or step >= method.steps:
            return End(now, stop or Status.MAX_ITER, message)
        for group, share in zip(optimizer.param_groups, shares, strict=True):
            group["lr"] = share * method.lr(step)
        try:
            optimizer.step(grads=grads)
        except FloatingPointError as error:
            return End(now, Status.NON_FINITE, str(error))
        step += 1


@torch.no_grad()
def _measure(parts: Iterable[tuple[Manifold, Tensor, Tensor]]) -> tuple[float, float]:
    """The Riemannian gradient's norm, and the largest residual."""
    square = residual = 0.0
    for manifold, x, g in parts:
        r = manifold.gradient(x, g)
        square += abs(float(manifold.inner(x, r, r).sum()))
        residual = max(residual, float(manifold.residual(x).max()))
    return math.sqrt(square), residual
