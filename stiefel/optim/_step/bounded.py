"""The step on Stiefel for a capturable group, which no read will check.

The velocity's spectral norm is bounded by ‖(VᴴV)⁸‖_F^(1/16), which is at most p^(1/32) times too
large. A weight in half precision ends nearer to its polar factor than in the default step, which
takes it to the Q of its QR factorization.
"""

from functools import partial

import torch
from torch import Tensor

from ..._base.precision import lower_precision, usable_precision
from ..._maps.cayley import Turn, turning
from ..._numerics import linalg
from ..._numerics.series import Division
from .fused import Fused
from .operands import Operands
from .plan import Plan

_PRODUCTS = Division()
# The order of the series that repairs a defect E, and the largest ‖E²‖_F that it brings within half
# of the guarantee.
_REPAIR = {torch.float32: (3, 3e-3), torch.float64: (7, 1e-3)}
_EXACT = 1e-7  # below the ‖E²‖_F of any weight that is off by more than the tolerance
_ROUNDED = 0.012  # E's eigenvalues in the root mean square: above what bfloat16's rounding makes
_UNROUNDED = 3e-5  # and between what a step leaves and what float16's rounding makes


class Bounded(Fused):
    """A long step is shortened to where a fixed series is exact, and then repaired.

    A bad gradient or start shows in the defect of the result, so that is the one thing to check.

    Attributes:
        start_size: the ‖E²‖_F of a start that was repaired too.
    """

    start_size: Tensor | None = None

    def __init__(self, plan: Plan, operands: Operands) -> None:
        super().__init__(plan, operands, _PRODUCTS)
        y, memo = self.results[0], operands.memo
        order, most = _REPAIR[y.dtype.to_real()]
        most = min(most, _ROUNDED**2 * min(y.shape[-2:]) ** 0.5)
        self.results[0], size = _repair(y, order)
        if self.start_size is not None:
            size = torch.maximum(size, self.start_size)
        size = operands.each(size, torch.amax)
        if plan.allowed is not None:  # remembered, since it is worked out only after a write
            # A refused weight steps again once it is exact. One that is so now is a reflection.
            refused = torch.full_like(size, _EXACT).masked_fill(size <= _EXACT, -1)
            memo.defect_limits = refused.masked_fill(plan.allowed, most)
        self.moved = size <= (most if memo.defect_limits is None else memo.defect_limits)
        self.results = operands.where(self.moved, self.results, self.starts)

    def step(self, x: Tensor, g: Tensor, state: list[Tensor]) -> list[Tensor]:
        self.starts = [x, *state]
        # Muon's direction would raise the start's defect, with all else that is small, to a step.
        if self.plan.rounded and self.plan.direction == "spectral":
            repaired, self.start_size = _repair(x, _REPAIR[x.dtype.to_real()][0])
            is_off = self.start_size > _UNROUNDED**2 * min(x.shape[-2:]) ** 0.5
            x = torch.where(is_off.view(*is_off.shape, 1, 1), repaired, x)
        return super().step(x, g, state)

    def resolve(
        self, x: Tensor, k: Tensor | None, a: Tensor, h: float | Tensor
    ) -> tuple[Turn, float | Tensor]:
        # Only terms of second order in the step come from here, so their rounding matters little.
        with lower_precision(usable_precision(x, self.plan.precision)):
            outside = None if k is None else k.mH @ k
            square = self.products.product(a.mH, a, 1, outside)
            h, unit, powers = self._shorten(square, h, self._longest(x) / 2)
            if k is None and x.dtype.to_real() == torch.float32:
                resolved = _resolved_square(a, square, h, unit, powers)
                return partial(self.products.product, b=resolved), h
        del square, powers
        return turning(x, k, a, h, self.products, outside), h

    def retract(self, x: Tensor, v: Tensor, size: float | Tensor) -> Tensor:
        v = v * -self._shorten(v.mH @ v, size, self._longest(x))[0]
        return self.geometry.retraction.by_products(x, v, self._longest(x))

    def check(self, y: Tensor, x: Tensor | None = None) -> None:
        """Nothing, since `_repair` measures the defect."""

    def _longest(self, x: Tensor) -> float:
        """A radian, times the most by which `_shorten` overestimates a length."""
        return self.geometry.retraction.radian * x.shape[-1] ** (1 / 32)

    def _shorten(
        self, square: Tensor, size: float | Tensor, longest: float
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """`size`, or less if size·‖V‖₂ may be over `longest`. The square is VᴴV.

        ‖V‖₂¹⁶ is at most ‖(VᴴV)⁸‖_F, and the powers are scaled to stay in float32's range.

        Returns:
            That size, a unit u, and (VᴴV/u)²/p with its square and its fourth power.
        """
        p = square.shape[-1]
        unit = linalg.largest(square).clamp_min(torch.finfo(square.dtype).tiny)
        scaled = square / unit
        powers = [self.products.product(scaled, scaled, 1 / p)]
        for _ in range(2):
            powers.append(powers[-1] @ powers[-1])
        length = (unit * torch.linalg.matrix_norm(powers[-1], keepdim=True) ** (1 / 8)).sqrt()
        most = torch.div(longest / p**0.25, length)
        self.shortened = self.operands.each(most < size, torch.sum)
        return most.clamp(max=size), unit, powers


def _resolved_square(
    a: Tensor, square: Tensor, h: Tensor, unit: Tensor, powers: list[Tensor]
) -> Tensor:
    """A(I + hA)⁻¹ with no new powers: P² = −h²AᴴA, and `_shorten` has found those of AᴴA."""
    h_squared = h.square()
    of_fourth = (h_squared * unit).square() * a.shape[-1]
    of_eighth = of_fourth.square()
    eighth_and_last = torch.addcmul(powers[1], powers[2], of_eighth) * of_eighth
    result = torch.addcmul(a, square, h)
    result = linalg.add_product(result, result, square * h_squared, -1)
    result = linalg.add_product(result, result, powers[0] * of_fourth)
    return linalg.add_product(result, result, eighth_and_last)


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
    return _PRODUCTS.product(y, change, terms[1], y), torch.linalg.matrix_norm(square)
