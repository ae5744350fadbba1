"""The step on Stiefel, with the products that its parts have in common done once.

Its stages are `adapt`, `accumulate`, `split`, `orthogonalize`, `resolve`, `move` and `check`. The
kernel's `step.inc` has the same ones.
"""

from typing import Any, cast

import torch
from torch import Tensor

from ..._base.precision import double
from ..._maps.cayley import Turn, turning
from ..._maps.retractions import Cayley
from ..._maps.spectral import orthogonalize
from ..._numerics import linalg
from ..._numerics.linalg import add_scaled, is_wide
from ..._numerics.products import TORCH, Products
from ...manifolds.stiefel import StiefelGeometry
from .composed import adapt, gather
from .operands import Operands
from .plan import Plan, Proposal

_CANCELLING = 0.01  # the share of ‖G‖² below which a difference of squares has too few digits


class Fused(Proposal):
    """The momentum is kept lowered, as a Euclidean gradient. The probe is the result's defect.

    One projection of keep·m + add·g then both transports it and takes the gradient's tangent part.
    A vector's tangent part is XA/2 + K, with A skew and XᴴK = 0. A square X has no K, and
    Grassmann no A.

    Attributes:
        follows: whether the direction is the momentum. The step's velocity is then the new one.
    """

    def __init__(self, plan: Plan, operands: Operands, products: Products = TORCH) -> None:
        super().__init__(plan, operands)
        self.geometry, self.products = cast(StiefelGeometry, operands.geometry), products
        self.gain = gain_of(plan, self.geometry)
        self.follows = bool(operands.state) and not plan.nesterov and plan.direction != "spectral"
        self.results = self.step(*gather(plan, operands, products.few_calls))

    def step(self, x: Tensor, g: Tensor, state: list[Tensor]) -> list[Tensor]:
        """The new point, and the new state."""
        size, moments = adapt(self.plan, x, g, state[1:], self.mean_square)
        x, m = self.geometry.polish(x) if self.plan.careful else x, state[0] if state else None
        if is_wide(x):
            y, m = self.advance(x.mT, g.mT, m if m is None else m.mT, size)
            y, m = y.mT, m if m is None else m.mT
        else:
            y, m = self.advance(x, g, m, size)
        return [y] if m is None else [y, m, *moments]

    def advance(
        self, x: Tensor, g: Tensor, m: Tensor | None, size: float | Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The new point and momentum, for a tall or square X. Each `del` lowers the peak memory."""
        by_cayley = isinstance(self.geometry.retraction, Cayley) and not self.plan.careful
        d, m = self.accumulate(x, g, m)
        if self.follows and not by_cayley:
            return self.retract_along_momentum(x, d, size)
        a, k = self.split(x, d)
        del d
        if self.plan.direction == "spectral":
            a, k = orthogonalize(g, a, k, self.products, self.plan.careful, self.plan.by_gram)
        elif self.gain != 2:
            a.mul_(self.gain / 2)
        if not by_cayley:
            return self.retract(x, self.products.product(x, a, 1, k), size), m
        turn, h = self.resolve(x, k, a, size / 2)
        del a
        y, m = self.move(x, k, m, turn, h)
        del turn
        self.check(y)
        return y, m

    def mean_square(self, x: Tensor, g: Tensor) -> Tensor:
        """(‖gain·A/2‖² + ‖K‖²)/np. Where it is safe, ‖K‖² = ‖G‖² − ‖XᴴG‖² saves a product."""
        if self.products.few_calls:
            return _mean_square_in_few_calls(self.geometry, x, g)
        if self.geometry.of_spans:
            return self.geometry.mean_square(x, g)
        x, g = (x.mT, g.mT) if is_wide(x) else (x, g)
        (n, p), b = x.shape[-2:], self.products.product(x.mH, g)
        total = _squares(b - b.mH) * (self.geometry.skew_gain / 2) ** 2
        if n == p:
            return total / (n * p)
        if x.is_cpu and not self.plan.careful:  # where it costs nothing to look
            whole = _squares(g)
            shortcut = total + whole - _squares(b)
            if (shortcut >= _CANCELLING * whole).all():
                return shortcut / (n * p)
        return (total + _squares(self.products.product(x, b, -1, g))) / (n * p)

    def accumulate(self, x: Tensor, g: Tensor, m: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The direction D, and the new momentum unless that is left to `move`."""
        if m is None:
            return g.clone(), None
        m = momentum(self.plan, g, m)
        if self.follows:
            return m, None
        b = self.products.product(x.mH, m)
        self.products.add_(m, x, *((b, -1) if self.geometry.of_spans else (b + b.mH, -0.5)))
        return g.add(m, alpha=self.plan.keep) if self.plan.nesterov else m.clone(), m

    def split(self, x: Tensor, d: Tensor) -> tuple[Tensor, Tensor | None]:
        """The A and K of D's tangent part. K overwrites D."""
        b = self.products.product(x.mH, d)
        return self._skew(b), self.products.add_(d, x, b, -1) if x.shape[-2] > x.shape[-1] else None

    def resolve(
        self, x: Tensor, k: Tensor | None, a: Tensor, h: float | Tensor
    ) -> tuple[Turn, float | Tensor]:
        """The map from X − hK to Cayley's W, and the h that it is for."""
        return turning(x, k, a, h, self.products), h

    def move(
        self, x: Tensor, k: Tensor | None, m: Tensor | None, turn: Turn, h: float | Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Y = X − 2h(K + W), and the momentum: `m`, or K + W/gain if the step follows it."""
        if k is None:
            w = turn(x)
            m = w / self.gain if self.follows else m
            return add_scaled(x, w, h, -2, out=w), m
        # Y takes the place of K, or of X − hK if K is to become the momentum.
        y, m = (add_scaled(x, k, h, -1), k) if self.follows else (k, m)
        for xs, ks, ys in linalg.in_row_blocks(x, k, y):
            w = turn(ys if self.follows else add_scaled(xs, ks, h, -1))
            velocity = torch.add(ks, w, out=ys)
            if self.follows and not self.geometry.of_spans:
                ks.add_(w, alpha=1 / self.gain)
            add_scaled(xs, velocity, h, -2, out=ys)
            del w
        return y, m

    def check(self, y: Tensor, x: Tensor | None = None) -> None:
        """Make the defect of Y the probe, with that of X if it is given."""
        self.probes = [self.defect(y) if x is None else self.defect(y) + self.defect(x)]

    def accepts(self, readings: list[float]) -> bool:
        """Whether the defect is small. One that is above rounding is repaired here."""
        y = self.results[0]
        exact, mendable = linalg.defect_limits(y.dtype, min(y.shape[-2:]))
        if exact < readings[0] <= mendable:
            linalg.repair_(y.mT if is_wide(y) else y)
        return readings[0] <= mendable

    def retract(self, x: Tensor, v: Tensor, size: float | Tensor) -> Tensor:
        """The point along −size·V, for a careful plan or a retraction other than Cayley's."""
        if self.plan.careful:
            v = double(v).mul_(-size)  # which frees the narrow copy
            return self.geometry.retraction.stable(x, v)
        y = self.geometry.retraction.quick(x, v.mul_(-size))
        self.check(y, x)  # these would mend a bad start unseen
        return y

    def retract_along_momentum(
        self, x: Tensor, d: Tensor, size: float | Tensor
    ) -> tuple[Tensor, Tensor]:
        """`retract` along D, and D's tangent part as the momentum. They need no K of their own."""
        b = self.products.product(x.mH, d)
        a = self._skew(b)
        m = self.products.add_(d, x, b.sub(a, alpha=0.5), -1)
        return self.retract(x, self.products.product(x, a, (self.gain - 1) / 2, m), size), m

    def defect(self, x: Tensor) -> Tensor:
        """Roughly max|XᴴX − I|."""
        return linalg.rough_defect(x, self.products.gram(x)).abs().max()

    def _skew(self, b: Tensor) -> Tensor:
        return 0 * b if self.geometry.of_spans else b - b.mH  # either keeps a NaN


def gain_of(plan: Plan, geometry: Any) -> float:
    """The factor of the direction's skew part: the metric's for a gradient, and else 1."""
    return geometry.skew_gain if plan.direction == "gradient" else 1.0


def momentum(plan: Plan, g: Tensor, m: Tensor) -> Tensor:
    """keep·m + add·g, in one pass where torch has one."""
    if plan.moments:
        return torch.lerp(m, g, 1 - plan.keep)
    if isinstance(plan.add, Tensor) or plan.add != 1:
        return (g * plan.add).add_(m, alpha=plan.keep)
    return g.add(m, alpha=plan.keep)


def _mean_square_in_few_calls(geometry: StiefelGeometry, x: Tensor, g: Tensor) -> Tensor:
    """The mean square of the Riemannian gradient, or for a square X of Xᴴ times that."""
    if x.shape[-2] == x.shape[-1] and not geometry.of_spans:
        b = x.mH @ g
        r = b - b.mH if geometry.canonical else (b - b.mH) / 2
    else:
        r = geometry.gradient(x, g)
    return (r.abs() if r.is_complex() else r).square().mean((-2, -1), keepdim=True)


def _squares(a: Tensor) -> Tensor:
    """‖A‖², by rows or columns first, since torch's norm is one long sum."""
    lengths = torch.linalg.vector_norm(a, dim=-2 if a.stride(-2) == 1 else -1, keepdim=True)
    return lengths.square().sum((-2, -1), keepdim=True)
