"""The step on Stiefel, with the products that its parts have in common done once."""

from typing import Any

import torch
from torch import Tensor

from ..._base.precision import double
from ..._maps.cayley import Turn, turning
from ..._maps.retractions import Cayley
from ..._maps.spectral import spectral
from ..._numerics import linalg
from ..._numerics.linalg import add_scaled, is_wide
from ..._numerics.products import TORCH, Products
from ...manifolds.stiefel import StiefelGeometry
from .composed import Composed
from .plan import Operands, Plan

_CANCELLING = 0.01  # the share of ‖G‖² below which a difference of squares has too few digits


class Fused(Composed):
    """The momentum is kept lowered, as a Euclidean gradient. The probe is the result's defect.

    One projection of keep·m + add·g then both transports it and takes the gradient's tangent part.
    A vector's tangent part is XA/2 + K, with A skew and XᴴK = 0. A square X has no K, and
    Grassmann no A.
    """

    products: Products = TORCH

    @staticmethod
    def takes(plan: Plan, operands: Operands) -> bool:
        geometry = operands.geometry
        bypassed = {"tangent", "gradient", "retract", "transport"}
        return isinstance(geometry, StiefelGeometry) and geometry.overridden.isdisjoint(bypassed)

    def advance(
        self, x: Tensor, g: Tensor, m: Tensor | None, size: float | Tensor
    ) -> tuple[Tensor, Tensor | None]:
        if is_wide(x):
            y, m = self.advance(x.mT, g.mT, m if m is None else m.mT, size)
            return y.mT, m if m is None else m.mT
        plan, products = self.plan, self.products
        geometry: Any = self.operands.geometry
        quick_cayley = isinstance(geometry.retraction, Cayley) and not plan.careful
        # Where the step follows the momentum, its own velocity is the new momentum, for free.
        follows = m is not None and not plan.nesterov and plan.direction != "spectral"

        d = g.clone() if m is None else _momentum(plan, g, m)
        if m is not None and not follows:
            b = products.product(x.mH, d)
            m = products.add_(d, x, *((b, -1) if geometry.of_spans else (b + b.mH, -0.5)))
            d = g.add(m, alpha=plan.keep) if plan.nesterov else m.clone()
        b = products.product(x.mH, d)
        a = 0 * b if geometry.of_spans else b - b.mH  # either keeps a NaN
        gain = geometry.skew_gain if plan.direction == "gradient" else 1.0
        if follows and not quick_cayley:
            m = products.add_(d, x, b.sub(a, alpha=0.5), -1)
            return self.retract(x, products.product(x, a, (gain - 1) / 2, m), size), m
        k = products.add_(d, x, b, -1) if x.shape[-2] > x.shape[-1] else None
        del b, d  # a square X makes these as large as itself
        if plan.direction == "spectral":
            a, k = spectral(g, a, k, products, plan.careful)
        elif gain != 2:
            a.mul_(gain / 2)
        if not quick_cayley:
            return self.retract(x, products.product(x, a, 1, k), size), m

        turn, h = self.turning(x, k, a, size / 2)
        del a
        if k is None:
            w = turn(x)
            m = w / gain if follows else m
            y = add_scaled(x, w, h, -2, out=w)
        else:
            # Y takes the place of K, or of X − hK if K is to become the momentum.
            y, m = (add_scaled(x, k, h, -1), k) if follows else (k, m)
            for xs, ks, ys in linalg.in_row_blocks(x, k, y):
                w = turn(ys if follows else add_scaled(xs, ks, h, -1))
                velocity = torch.add(ks, w, out=ys)
                if follows and not geometry.of_spans:
                    ks.add_(w, alpha=1 / gain)
                add_scaled(xs, velocity, h, -2, out=ys)
                del w
        del turn
        self.check(y)
        return y, m

    def turning(
        self, x: Tensor, k: Tensor | None, a: Tensor, h: float | Tensor
    ) -> tuple[Turn, float | Tensor]:
        """The map to Cayley's W, and the h that it is for."""
        return turning(x, k, a, h, self.products), h

    def mean_square(self, x: Tensor, g: Tensor) -> Tensor:
        """(‖gain·A/2‖² + ‖K‖²)/np. Where it is safe, ‖K‖² = ‖G‖² − ‖XᴴG‖² saves a product."""
        if self.operands.geometry.of_spans:
            return super().mean_square(x, g)
        x, g = (x.mT, g.mT) if is_wide(x) else (x, g)
        (n, p), b = x.shape[-2:], self.products.product(x.mH, g)
        total = _squares(b - b.mH) * (self.operands.geometry.skew_gain / 2) ** 2  # type: ignore[attr-defined]
        if n == p:
            return total / (n * p)
        if x.is_cpu and not self.plan.careful:  # where it costs nothing to look
            whole = _squares(g)
            shortcut = total + whole - _squares(b)
            if (shortcut >= _CANCELLING * whole).all():
                return shortcut / (n * p)
        return (total + _squares(self.products.product(x, b, -1, g))) / (n * p)

    def accepts(self, readings: list[float]) -> bool:
        y = self.results[0]
        exact, mendable = linalg.defect_limits(y.dtype, min(y.shape[-2:]))
        if exact < readings[0] <= mendable:
            linalg.repair_(y.mT if is_wide(y) else y)
        return readings[0] <= mendable

    def retract(self, x: Tensor, v: Tensor, size: float | Tensor) -> Tensor:
        """The point along −size·V, for a careful plan or a retraction other than Cayley's."""
        geometry: Any = self.operands.geometry
        if self.plan.careful:
            v = double(v).mul_(-size)  # which frees the narrow copy
            return geometry.retraction.stable(x, v)
        y = geometry.retraction.quick(x, v.mul_(-size))
        self.check(y, x)  # these would mend a bad start unseen
        return y

    def check(self, y: Tensor, x: Tensor | None = None) -> None:
        self.probes = [self.defect(y) if x is None else self.defect(y) + self.defect(x)]

    def defect(self, x: Tensor) -> Tensor:
        return linalg.rough_defect(x, self.products.gram(x)).abs().max()


def _momentum(plan: Plan, g: Tensor, m: Tensor) -> Tensor:
    """keep·m + add·g, in one pass where torch has one."""
    if plan.moments:
        return torch.lerp(m, g, 1 - plan.keep)
    if isinstance(plan.add, Tensor) or plan.add != 1:
        return (g * plan.add).add_(m, alpha=plan.keep)
    return g.add(m, alpha=plan.keep)


def _squares(a: Tensor) -> Tensor:
    """‖A‖², by rows or columns first, since torch's norm is one long sum."""
    lengths = torch.linalg.vector_norm(a, dim=-2 if a.stride(-2) == 1 else -1, keepdim=True)
    return lengths.square().sum((-2, -1), keepdim=True)
