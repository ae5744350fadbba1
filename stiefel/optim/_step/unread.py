"""Steps on curved manifolds that no read will check. A parameter that fails stays as it is."""

from typing import Any

import torch
from torch import Tensor

from ..._maps.cayley import Turn, turning
from ..._numerics import linalg
from ..._numerics.series import Division
from .accelerated import FewCalls
from .composed import Composed
from .fused import Fused
from .plan import Operands, Plan

# The order of the series that repairs a defect E, and the largest ‖E²‖_F that it brings within half
# of the guarantee.
_REPAIR = {torch.float32: (3, 3e-3), torch.float64: (7, 1e-3)}
_EXACT = 1e-7  # below the ‖E²‖_F of any weight that is off by more than the tolerance
_ROUNDED = 0.012  # E's eigenvalues in the root mean square: above what bfloat16's rounding makes


class Bounded(FewCalls):
    """On Stiefel: a long step is shortened to where a fixed series is exact, and then repaired.

    A bad gradient or start shows in the defect of the result, so that is the one thing to check.
    """

    products = Division()

    @staticmethod
    def takes(plan: Plan, operands: Operands) -> bool:
        return plan.unread and Fused.takes(plan, operands)

    def propose(self) -> None:
        super().propose()
        operands = self.operands
        y = self.results[0]
        (order, most), p = _REPAIR[y.dtype.to_real()], min(y.shape[-2:])
        self.results[0], size = _repair(y, order)
        most = min(most, _ROUNDED**2 * p**0.5)
        size = operands.each(size, torch.amax)
        if operands.allowed is not None:  # remembered, since it is worked out only after a write
            # A refused weight steps again once it is exact. One that is so now is a reflection.
            refused = torch.full_like(size, _EXACT).masked_fill(size <= _EXACT, -1)
            operands.scratch = refused.masked_fill(operands.allowed, most)
        self.moved = size <= (most if operands.scratch is None else operands.scratch)
        _keep_unmoved(self)

    def turning(
        self, x: Tensor, k: Tensor | None, a: Tensor, h: float | Tensor
    ) -> tuple[Turn, float | Tensor]:
        square = None if k is None else k.mH @ k
        h = self._shorten(self.products.product(a.mH, a, 1, square), h, self._longest(x) / 2)
        return turning(x, k, a, h, self.products, square), h

    def retract(self, x: Tensor, v: Tensor, size: float | Tensor) -> Tensor:
        geometry: Any = self.operands.geometry
        v = v * -self._shorten(v.mH @ v, size, self._longest(x))
        return geometry.retraction.by_products(x, v, self._longest(x))

    def check(self, y: Tensor, x: Tensor | None = None) -> None:
        """Left to `propose`."""

    def _longest(self, x: Tensor) -> float:
        """A radian, times the most by which `_shorten` overestimates a length."""
        geometry: Any = self.operands.geometry
        return geometry.retraction.radian * x.shape[-1] ** (1 / 32)

    def _shorten(self, square: Tensor, size: float | Tensor, longest: float) -> Tensor:
        """`size`, or less if size·‖V‖₂ may be over `longest`. The square is VᴴV.

        ‖V‖₂¹⁶ is at most ‖(VᴴV)⁸‖_F, and the powers are scaled to stay in float32's range.
        """
        p = square.shape[-1]
        unit = linalg.largest(square).clamp_min(torch.finfo(square.dtype).tiny)
        power = square / unit
        power = self.products.product(power, power, 1 / p)
        for _ in range(2):
            power = power @ power
        length = (unit * torch.linalg.matrix_norm(power, keepdim=True) ** (1 / 8)).sqrt()
        most = torch.div(longest / p**0.25, length)
        self.shortened = self.operands.each(most < size, torch.sum)
        return most.clamp(max=size)


class Masked(Composed):
    """On any other manifold: the careful step, kept if it is finite."""

    @staticmethod
    def takes(plan: Plan, operands: Operands) -> bool:
        return plan.unread

    def propose(self) -> None:
        operands, allowed = self.operands, self.operands.allowed
        assert allowed is not None
        operands.g = torch.where(operands.spread(allowed), operands.g, 0)
        self.plan = self.plan._replace(careful=True)
        super().propose()
        self.moved = allowed & operands.finite(*self.results)
        _keep_unmoved(self)


def _repair(y: Tensor, order: int) -> tuple[Tensor, Tensor]:
    """Y(I + E)^(−1/2) as a series in Y's defect E, and ‖E²‖_F."""
    if linalg.is_wide(y):
        y, size = _repair(y.mT, order)
        return y.mT, size
    terms = linalg.INVERSE_ROOT
    e = linalg.narrow_defect(y)
    rest = square = e @ e
    for k in range(order - 1, 1, -1):
        rest = linalg.add_product(square, e, rest, terms[k + 1] / terms[k])
    change = e.add(rest, alpha=terms[2] / terms[1])
    return Bounded.products.product(y, change, terms[1], y), torch.linalg.matrix_norm(square)


def _keep_unmoved(proposal: Composed) -> None:
    moved = proposal.operands.spread(proposal.moved)
    pairs = zip(proposal.results, proposal.starts, strict=True)
    proposal.results = [torch.where(moved, new, old) for new, old in pairs]
