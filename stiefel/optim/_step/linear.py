"""The step in a linear space, entry by entry as in torch.optim."""

from typing import Any

import torch
from torch import Tensor

from ..._base.internals import foreach, fused_adamw_
from .plan import Plan, Proposal


class InPlace(Proposal):
    """A finite gradient can't fail here, so the work waits for `commit` and needs no copies."""

    def commit(self) -> None:
        plan, xs, state = self.plan, self.operands.xs, self.operands.state
        # Plain SGD alone can add a sparse gradient as it is, at the cost of its entries.
        dense = bool(state or plan.decay or isinstance(plan.size, Tensor))
        gs: Any = self.operands.gs
        gs = [
            g if g.layout == torch.strided or (g.is_sparse and not dense) else g.to_dense()
            for g in gs
        ]
        if plan.maximize or xs[0].is_complex():
            gs = [(-g if plan.maximize else g).resolve_conj() for g in gs]
        if plan.decay:
            gs = foreach.add(gs, xs, alpha=plan.decay)
        if plan.moments:
            _adapt_(plan, *map(real_views, (xs, gs, *state)))
        else:
            if plan.momentum:
                (ms,) = state
                foreach.mul_(ms, plan.keep)
                _add_scaled_(ms, gs, plan.add)
                gs = foreach.add(gs, ms, alpha=plan.keep) if plan.nesterov else ms
            _add_scaled_(xs, gs, -plan.size)
        self.operands.geometry.confine_(xs[0])


def _adapt_(plan: Plan, xs: Any, gs: Any, ms: Any, vs: Any, peaks: Any = None) -> None:
    """Adam's step."""
    if _fuses(plan, [*xs, *gs], [*ms, *vs, *(peaks or ())]):
        # The plan has its corrections for bias, so torch gets a step number that needs none.
        steps = [xs[0].new_full((), 1e18, dtype=torch.float32)] * len(xs)
        lr = plan.size * plan.root_bias
        return fused_adamw_(
            *(xs, gs, ms, vs, peaks or [], steps),
            lr=lr,
            beta1=plan.keep,
            beta2=plan.beta2,
            weight_decay=plan.shrink / lr if plan.shrink else 0.0,
            eps=plan.eps * plan.root_bias,
            amsgrad=bool(peaks),
            maximize=False,
        )
    if plan.shrink is not None:
        foreach.mul_(xs, 1 - plan.shrink)
    foreach.lerp_(ms, gs, 1 - plan.keep)
    foreach.mul_(vs, plan.beta2)
    foreach.addcmul_(vs, gs, gs, 1 - plan.beta2)
    if peaks:
        foreach.maximum_(peaks, vs)
    roots = foreach.sqrt(peaks or vs)
    foreach.div_(roots, plan.root_bias)
    foreach.add_(roots, plan.eps)
    if isinstance(plan.size, Tensor):
        _add_scaled_(xs, foreach.div(ms, roots), -plan.size)
    else:
        foreach.addcdiv_(xs, ms, roots, -plan.size)


def _fuses(plan: Plan, given: list[Tensor], state: list[Tensor]) -> bool:
    """Whether torch's one-pass Adam can take these. It reads their memory in order."""
    if not (given[0].is_cpu or given[0].is_cuda) or isinstance(plan.size, Tensor):
        return False
    return all(map(Tensor.is_contiguous, given + state)) and not any(map(Tensor.is_neg, given))


def _add_scaled_(ys: list[Tensor], xs: Any, scale: float | Tensor) -> None:
    """y ← y + scale·x for each pair."""
    if isinstance(scale, Tensor):
        foreach.add_(ys, foreach.mul(xs, scale))
    else:
        foreach.add_(ys, xs, alpha=scale)


def real_views(tensors: list[Tensor]) -> list[Tensor]:
    return [torch.view_as_real(t) for t in tensors] if tensors[0].is_complex() else tensors
