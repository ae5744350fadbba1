"""The step in a linear space that no read will check, for a capturable group."""

from typing import Any

import torch
from torch import Tensor

from ..._base.internals import copy_all_, foreach
from .linear import real_views
from .operands import Operands
from .plan import Plan, Proposal

_SMALL = 1 << 16  # entries, below which a call costs more than copying them
_INTEGERS = {torch.float32: torch.int32, torch.float64: torch.int64}


class MaskedInPlace(Proposal):
    """A parameter that may not step gets a zero gradient, and coefficients that change nothing."""

    def __init__(self, plan: Plan, operands: Operands) -> None:
        super().__init__(plan, operands)
        assert plan.allowed is not None
        self.moved, self.packing = plan.allowed, _Packing(real_views(operands.xs))
        self.on = self.moved.to(operands.xs[0].dtype.to_real())  # 1 where it moves, and else 0

    def commit(self) -> None:
        plan, operands, packing = self.plan, self.operands, self.packing
        gs: Any = [g.to_dense().resolve_conj().resolve_neg() for g in operands.gs]
        stored = [real_views(tensors) for tensors in (operands.xs, *operands.state)]
        xs, *state = packed = list(map(packing.pack, stored))
        gs = packing.pack(real_views(gs))
        if plan.maximize:
            gs = foreach.mul(gs, -1)
        if plan.decay:
            gs = foreach.add(gs, xs, alpha=plan.decay)
        # Multiplying the bits by zero clears a NaN too.
        bits = _INTEGERS[xs[0].dtype]
        cleared = foreach.mul([g.view(bits) for g in gs], packing.each(self.moved.to(bits)))
        gs = [g.view(xs[0].dtype) for g in cleared]
        direction = self._adapt(xs, gs, *state) if plan.moments else self._follow(gs, *state)
        size = plan.size * plan.root_bias if plan.moments else plan.size
        foreach.addcmul_(xs, direction, self._or_zero(size), -1)
        packing.unpack(stored, packed)
        if not operands.geometry.unconstrained:
            (x,) = operands.xs
            operands.geometry.confine_(confined := x.clone())
            copy_all_([x], [torch.where(self.moved.reshape(()), confined, x)])

    def _follow(self, gs: list[Tensor], ms: list[Tensor] | None = None) -> Any:
        """Update SGD's momentum, and return the direction."""
        plan = self.plan
        if ms is None:
            return gs
        foreach.mul_(ms, self._or_one(plan.keep))
        foreach.addcmul_(ms, gs, self._or_zero(plan.add))
        return foreach.add(gs, ms, alpha=plan.keep) if plan.nesterov else ms

    def _adapt(self, xs: Any, gs: Any, ms: Any, vs: Any, peaks: Any = None) -> Any:
        """Decay the weights, update Adam's moments, and return the direction."""
        plan, each = self.plan, self.packing.each
        on, bias = each(self.on), plan.root_bias
        if isinstance(plan.shrink, Tensor):
            foreach.addcmul_(xs, xs, self._or_zero(plan.shrink), -1)
        elif plan.shrink is not None:
            foreach.addcmul_(xs, xs, on, -plan.shrink)
        foreach.lerp_(ms, gs, foreach.mul(on, 1 - plan.keep))
        foreach.mul_(vs, foreach.pow(plan.beta2, on))
        foreach.addcmul_(vs, foreach.mul(gs, 1 - plan.beta2), gs)
        if peaks:
            foreach.maximum_(peaks, vs)
        roots = foreach.sqrt(peaks or vs)
        # The bias is left to the step's size. Where nothing moves, there must be no 0/0.
        eps = plan.eps * (bias.reshape(-1) if isinstance(bias, Tensor) else bias)
        if plan.eps < 1e-20 or not isinstance(eps, Tensor):
            eps = 1 - self.on + eps
        foreach.add_(roots, each(eps))
        return foreach.div(ms, roots)

    def _or_one(self, value: float) -> list[Tensor]:
        return self.packing.each(torch.ones_like(self.on).masked_fill(self.moved, value))

    def _or_zero(self, value: float | Tensor) -> list[Tensor]:
        return self.packing.each(self.on * _flat(value))


class _Packing:
    """Joins the small tensors of a list into one.

    Where each tensor has a coefficient of its own, torch's foreach makes a call for each.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        small = [i for i, t in enumerate(tensors) if t.numel() < _SMALL]
        self.small = small if len(small) > 1 else []
        self.large = sorted(set(range(len(tensors))) - set(self.small))
        self.sizes = [tensors[i].numel() for i in self.small]
        if self.small:
            numbers = torch.arange(len(tensors), device=tensors[0].device).unbind()
            runs = zip(self.small, self.sizes, strict=True)
            self.owners = torch.cat([numbers[i].expand(size) for i, size in runs])

    def pack(self, tensors: list[Tensor]) -> list[Tensor]:
        joined = [torch.cat([tensors[i].reshape(-1) for i in self.small])] if self.small else []
        return joined + [tensors[i] for i in self.large]

    def each(self, values: Tensor) -> list[Tensor]:
        """One value a tensor, to broadcast against a packed list."""
        joined = [values.index_select(0, self.owners)] if self.small else []
        return joined + [values.select(0, i) for i in self.large]

    def unpack(self, lists: list[list[Tensor]], packed: list[list[Tensor]]) -> None:
        if self.small:
            targets = [tensors[i] for tensors in lists for i in self.small]
            parts = [part for joined, *_ in packed for part in joined.split(self.sizes)]
            values = [part.view(t.shape) for part, t in zip(parts, targets, strict=True)]
            copy_all_(targets, values)


def _flat(value: float | Tensor) -> float | Tensor:
    return value.reshape(-1) if isinstance(value, Tensor) and value.ndim else value
