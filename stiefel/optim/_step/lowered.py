"""The Cayley step with products that round their inputs to TF32 or bfloat16.

The bound on the residual rests on the last check alone, which splits its input so that the rounding
does no harm. The momentum gets as much care, since its errors would add up over the steps: a
rounded product errs alike at each step while X barely moves, and a momentum of 0.99 gathers that a
hundredfold. So no product rebuilds it. It is the direction's tangent part, for which X is split
into its rounding and the rest, plus a term of first order in the step.
"""

import torch
from torch import Tensor

from ..._base.precision import lower_precision
from ..._maps.cayley import Turn
from ..._numerics import linalg
from ..._numerics.linalg import add_product, add_scaled, is_wide, shift_
from .accelerated import Accelerated
from .fused import momentum
from .operands import Operands
from .plan import Plan, Proposal

_NARROW = {"high": torch.float16, "medium": torch.bfloat16}  # with as many digits as the inputs
# A product's error is in proportion to all of a direction. So its tangent part must be this share.
_LEAST_SHARE = {"high": 0.15, "medium": 0.55}


class Lowered(Accelerated):
    """A last probe is positive if a direction is too nearly normal. The second try is then exact.

    Muon's direction stays exact, since its iteration would magnify the rounding hundreds of times.

    Attributes:
        gram: YᴴY − I.
    """

    def __init__(self, plan: Plan, operands: Operands, precision: str) -> None:
        self.precision = precision
        self.shortfall: Tensor | None = None
        super().__init__(plan, operands)
        if self.shortfall is not None:
            self.probes = [*self.probes, self.shortfall]

    def advance(
        self, x: Tensor, g: Tensor, m: Tensor | None, size: float | Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """`Fused`'s step, as D's tangent part T and the small C = W − XA = X(R − A) − hKR.

        The new momentum is then T + C/gain, which no rounded product has had to reproduce.
        """
        if self.plan.direction == "spectral":
            return super().advance(x, g, m, size)
        h, gain = size / 2, self.gain
        with lower_precision(self.precision):
            d = g if m is None else momentum(self.plan, g, m)
            b, t = self._tangent(x, d, is_kept=m is not None)
            if m is not None and not self.follows:
                m, d = t, g.add(t, alpha=self.plan.keep)
                b, t = self._tangent(x, d, is_kept=False)
            norms = [torch.linalg.matrix_norm(v) for v in (d, t)]
            self.shortfall = (norms[0] * _LEAST_SHARE[self.precision] - norms[1]).max()
            del d
            a = self._skew(b) * (gain / 2)
            if x.shape[-2] == x.shape[-1]:
                c = x @ (self.products.resolve(a, h) - a)
                velocity = c.add(t, alpha=gain)
            else:
                k = t if self.geometry.of_spans else add_product(t, x, a, -1 / gain)
                r = self.products.resolve(self.products.add_gram(a, k, h), h)
                c = add_product(x @ (r - a), k, r * -h)
                velocity = torch.lerp(k, t, gain).add_(c)
                del k
        if self.follows:
            m = t if self.geometry.of_spans else t.add_(c, alpha=1 / gain)
        del c, t
        self.check(y := add_scaled(x, velocity, h, -2, out=velocity))
        return y, m

    def mean_square(self, x: Tensor, g: Tensor) -> Tensor:
        with lower_precision(self.precision):
            return super().mean_square(x, g)

    def resolve(
        self, x: Tensor, k: Tensor | None, a: Tensor, h: float | Tensor
    ) -> tuple[Turn, float | Tensor]:
        with lower_precision(self.precision):
            return super().resolve(x, k, a, h)

    def move(
        self, x: Tensor, k: Tensor | None, m: Tensor | None, turn: Turn, h: float | Tensor
    ) -> tuple[Tensor, Tensor | None]:
        with lower_precision(self.precision):
            return super().move(x, k, m, turn, h)

    def defect(self, x: Tensor) -> Tensor:
        """max|XᴴX − I|, from HᴴH + HᴴL + LᴴH for X = H + L. In bfloat16 smaller terms count."""
        high = self._rounded(x)
        low = x - high
        with lower_precision(self.precision):
            mixed = high.mH @ low
            if self.precision == "medium":
                mixed = add_product(mixed, high.mH, low - self._rounded(low))
                mixed = add_product(mixed, low.mH, low, 0.5)
            gram = add_product(mixed + mixed.mH, high.mH, high)
        torch.sum(x * x, -2, out=gram.diagonal(dim1=-2, dim2=-1))
        self.gram = shift_(gram, -1)
        return torch.linalg.vector_norm(self.gram, torch.inf)

    def accepts(self, readings: list[float]) -> bool:
        defect, tail, *shortfall = readings
        y = self.results[0].mT if is_wide(self.results[0]) else self.results[0]
        exact, mendable = linalg.defect_limits(y.dtype, y.shape[-1])
        fine = defect <= mendable and tail <= self.products.most_tail
        if not (fine and all(value <= 0 for value in shortfall)):
            return False
        if defect > exact:
            with lower_precision(self.precision):
                y.sub_(y @ self.gram, alpha=0.5)
        return True

    def second_try(self, readings: list[float]) -> Proposal | None:
        self.results = []  # make room
        return Accelerated(self.plan, self.operands, long=readings[1] > self.products.most_tail)

    def _tangent(self, x: Tensor, d: Tensor, is_kept: bool) -> tuple[Tensor, Tensor]:
        """XᴴD, and D's tangent part. Only the rounding of X errs along the manifold in that."""
        b = x.mH @ d
        normal = b if self.geometry.of_spans else linalg.sym(b)
        if not is_kept:
            return b, add_product(d, x, normal, -1)
        high = self._rounded(x)
        return b, add_product(add_product(d, high, normal, -1), x - high, normal, -1)

    def _rounded(self, x: Tensor) -> Tensor:
        return x.to(_NARROW[self.precision]).to(x.dtype)
