"""`minimize` with `batch_dims`: its checks, its restarts and its result."""

import math
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._numerics.vectors import norm
from ..manifolds import Sphere
from ..manifolds.base import geometry_of
from ._loop import Goal
from ._many import STATUSES, Descent, Ends
from ._objective import Objective
from ._outcome import IMPRECISE, determinant_hint, explain
from ._result import Result, Status
from ._space import Parts
from ._stack import Stack, choose
from ._starts import restart
from ._unknowns import Unknowns


def require_batches(unknowns: Unknowns, batch_dims: int) -> None:
    """Raise unless each part of x0 is a batch of points, with the same leading dimensions."""
    shape = unknowns.start[0].shape[:batch_dims]
    for x, manifold, pattern, name in zip(
        unknowns.start, unknowns.manifolds, unknowns.patterns, unknowns.names, strict=True
    ):
        if pattern is not None or not manifold.supports_batches:
            what = f"the sparse {name}" if pattern is not None else repr(manifold)
            advice = "count dim from the end" if isinstance(manifold, Sphere) else "use a loop"
            raise ValueError(f"batch_dims can't be used with {what}: {advice}")
        if x.ndim < batch_dims or x.shape[:batch_dims] != shape:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}: with batch_dims={batch_dims}, every part "
                f"begins with the same {batch_dims} dimensions"
            )
        geometry_of(manifold).check(x[(0,) * batch_dims], f"one problem's {name}")


def solve_all(
    objective: Objective, first: Parts, goal: Goal, restarts: int, generator: Any, began: float
) -> Result:
    unknowns, shape = objective.unknowns, objective.batch
    stack = Stack(unknowns, len(shape))
    _require_independence(objective, stack, first)
    best = Descent(objective, stack, first, goal).run()
    start, nit = torch.zeros_like(best.nit), best.nit
    for number in range(1, restarts + 1):
        if goal.out_of_time():
            best.status.fill_(STATUSES.index(Status.MAX_TIME))
            break
        x0 = restart(unknowns.manifolds, first, number, generator, len(shape))
        end = Descent(objective, stack, x0, goal).run()
        better = _improves(end, best)
        best = Ends(choose(better, end.x, best.x), *choose(better, end[1:], best[1:]))
        start, nit = start.masked_fill(better, number), nit + end.nit

    def field(values: Tensor) -> Any:
        return values.reshape(shape).numpy() if unknowns.numpy else values.reshape(shape)

    statuses = [STATUSES[i] for i in best.status.tolist()]
    hint = "" if restarts else determinant_hint(stack.factors, best.x)
    rows = zip(
        statuses, *(c.tolist() for c in (best.grad_norm, best.gtol, best.imprecise)), strict=True
    )
    messages = [explain(s, g, t, IMPRECISE if vague else None) + hint for s, g, t, vague in rows]
    return Result(
        x=unknowns.export(stack.unstacked(best.x)),
        fun=field(best.fun),
        grad_norm=field(best.grad_norm),
        residual=field(stack.residual(best.x)),
        nit=field(nit),
        nfev=objective.calls,
        seconds=time.perf_counter() - began,
        start=field(start),
        status=np.array(statuses, dtype=object).reshape(shape),  # type: ignore[arg-type]
        message=np.array(messages, dtype=object).reshape(shape),  # type: ignore[arg-type]
        method="trust-region",
        history={},
        nhev=objective.products,
        curvature=field(best.curvature),
    )


def _improves(new: Ends, old: Ends) -> Tensor:
    """As `improves`, for each problem."""
    converged = STATUSES.index(Status.CONVERGED)
    lead = (new.status == converged).int() - (old.status == converged).int()
    lower = new.fun < old.fun + torch.maximum(new.margin, old.margin) * torch.where(
        lead > 0, 10, -1
    )
    return new.fun.isfinite() & (lower | ~old.fun.isfinite())


def _require_independence(objective: Objective, stack: Stack, x: Parts) -> None:
    """The gradient of the sum is each problem's own only if no value depends on another's point."""
    if not objective.autograd:
        return
    with torch.enable_grad():
        leaves = [a.detach().requires_grad_() for a in x]
        values = objective.fun(objective.unknowns.pack(leaves))
        objective.number(values)
        if not values.requires_grad:
            return  # which the first evaluation explains
        chosen = values.reshape(-1)[::2].sum()
        grads = torch.autograd.grad(chosen, leaves, retain_graph=True, materialize_grads=True)
    others = stack.flatten(stack.stacked(grads))[1::2].nan_to_num(0.0, 0.0, 0.0)
    if others.numel() and 0 < norm(others) < math.inf:
        raise ValueError(
            "with batch_dims, each of fun's values may depend only on its own problem's point, and "
            "one depends on another's: reduce over the last dimensions only, as in .sum((-2, -1))"
        )
