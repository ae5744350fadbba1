"""The four retractions of tall matrices with orthonormal columns.

A tangent vector at X is V = XA + K, with A skew-Hermitian and XᴴK = 0.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.devices import is_accelerated, is_recording, off_mps
from .._base.internals import has_values, is_intercepted
from .._base.precision import double
from .._numerics import linalg
from .._numerics.derivatives import is_tracked, with_derivatives_of
from .._numerics.linalg import BLOCK_ROWS, add_product, cholesky_qr, expm, inverse, shift_, skew
from .._numerics.series import Series
from . import formulas
from .cayley import cayley
from .polar import nearest


class Retraction(ABC):
    """One map from X and V to a point, in the forms that suit each use.

    Attributes:
        radian: the spectral norm of the V that it takes to a turn of one radian.
    """

    radian = math.tan(1)

    def __call__(self, x: Tensor, v: Tensor) -> Tensor:
        """The point, for a step of any length and with derivatives of any order."""
        if not is_tracked(x, v):
            return self._value(x if _is_surely_exact(x) else formulas.repair(x), v)
        operands = torch.broadcast_tensors(formulas.repair(x), v)
        return with_derivatives_of(self.formula, self._value, *operands)

    @abstractmethod
    def formula(self, x: Tensor, v: Tensor) -> Tensor:
        """The form that autograd can follow."""

    @abstractmethod
    def by_products(self, x: Tensor, v: Tensor, longest: float = 0.5) -> Tensor:
        """The form for accelerators, with no slow factorization, for ‖V‖₂ up to `longest` ≤ 2.5."""

    def quick(self, x: Tensor, v: Tensor) -> Tensor:
        """The quickest form for an ordinary step. One that is too long leaves a defect."""
        return self.by_products(x, v)

    def stable(self, x: Tensor, v: Tensor) -> Tensor:
        """The form for any finite step, in double precision."""
        return _in_double(self._stable, x, v)

    @abstractmethod
    def _stable(self, x: Tensor, v: Tensor) -> Tensor:
        """`stable`, for an X and a V that are exact in double precision."""

    def _value(self, x: Tensor, v: Tensor) -> Tensor:
        if v.numel() == 0 or (is_accelerated(x) and is_recording(x)):  # no result can be looked at
            return self.stable(x, v)
        y = self.quick(x, v)
        e = linalg.defect(y)
        if not has_values(e) or e.abs().max() <= linalg.defect_limits(y.dtype, y.shape[-1])[1]:
            return add_product(y, y, e, -0.5)
        return self._long(x, v)

    def _long(self, x: Tensor, v: Tensor) -> Tensor:
        """The point for a step that was too long for `quick`."""
        return self.stable(x, v)


class Cayley(Retraction):
    """(I − S/2)⁻¹(I + S/2)X for the skew S with SX = V."""

    radian = 2 * math.tan(0.5)

    def formula(self, x: Tensor, v: Tensor) -> Tensor:
        """(2X + K)(I − A/2 + KᴴK/4)⁻¹ − X."""
        b = x.mH @ v
        k = v - x @ b
        return (2 * x + k) @ inverse(shift_(k.mH @ k / 4 - skew(b) / 2, 1)) - x

    def by_products(self, x: Tensor, v: Tensor, longest: float = 0.5) -> Tensor:
        series = Series(x.dtype, long=True)
        y = cayley(x, v, series)
        return torch.where(series.tail <= series.most_tail, y, torch.nan)

    def quick(self, x: Tensor, v: Tensor) -> Tensor:
        return self.by_products(x, v) if is_accelerated(x) else cayley(x, v)

    def _stable(self, x: Tensor, v: Tensor) -> Tensor:
        """Through a skew system, whose condition is ‖V‖ rather than ‖V‖²."""
        a = skew(x.mH @ v)
        return _rotate(x, v, a, lambda s: shift_(2 * inverse(shift_(s * -0.5, 1)), -1))


class QR(Retraction):
    """The Q of X + V = QR."""

    def formula(self, x: Tensor, v: Tensor) -> Tensor:
        return linalg.qr(x + v)

    _stable = formula

    def by_products(self, x: Tensor, v: Tensor, longest: float = 0.5) -> Tensor:
        return cholesky_qr(x + v)

    def quick(self, x: Tensor, v: Tensor) -> Tensor:
        return self.by_products(x, v) if is_accelerated(x) else self.formula(x, v)


class Polar(Retraction):
    """The polar factor of Z = X + V."""

    def formula(self, x: Tensor, v: Tensor) -> Tensor:
        return nearest(x + v)

    def by_products(self, x: Tensor, v: Tensor, longest: float = 0.5) -> Tensor:
        """Z times Newton–Schulz iterates towards (ZᴴZ)^(−1/2)."""
        z, short = x + v, longest <= 0.5
        square, scale = z.mH @ z, 1.0 if short else 2 / (2 + longest**2)
        root = shift_(square * (-0.5 * scale**1.5), 1.5 * scale**0.5)
        for _ in range(3 if short else 6):
            root = add_product(root, root, shift_(root.mH @ square @ root, -1), -0.5)
        return z @ root

    def _stable(self, x: Tensor, v: Tensor) -> Tensor:
        """By Newton's iteration with Higham's scaling."""
        q, r = torch.linalg.qr(x + v)
        for _ in range(10):  # enough for a condition number of 1e16
            dual = inverse(r).mH
            norms = [torch.linalg.matrix_norm(a, keepdim=True) for a in (dual, r)]
            scale = (norms[0] / norms[1]).sqrt()
            r = (r * scale + dual / scale) / 2
        return q @ r

    def _long(self, x: Tensor, v: Tensor) -> Tensor:
        if v.abs().max() < 100:  # this keeps V's normal part, as `quick` does
            return self.formula(double(x), double(v)).to(x.dtype)
        return self.stable(x, v)


class Exponential(Retraction):
    """The geodesic of the canonical or the Euclidean metric (Edelman, Arias and Smith, 1998)."""

    radian = 1.0

    def __init__(self, euclidean: bool) -> None:
        self.euclidean = euclidean

    def formula(self, x: Tensor, v: Tensor) -> Tensor:
        return formulas.geodesic(x, v, self.euclidean)

    def by_products(self, x: Tensor, v: Tensor, longest: float = 0.5) -> Tensor:
        return formulas.geodesic(x, v, self.euclidean, squarings=7)

    def _stable(self, x: Tensor, v: Tensor) -> Tensor:
        a, exp = skew(x.mH @ v), partial(expm, squarings=48)
        return _rotate(x, v, 2 * a, exp) @ exp(-a) if self.euclidean else _rotate(x, v, a, exp)


# By the name of the metric, and then by the retraction's own.
RETRACTIONS = {
    metric: {"cayley": Cayley(), "qr": QR(), "polar": Polar(), "exp": Exponential(euclidean)}
    for metric, euclidean in (("canonical", False), ("euclidean", True))
}


def _is_surely_exact(x: Tensor) -> bool:
    """Whether X needs no repair. It is False wherever looking would cost more than repairing."""
    if is_accelerated(x) or is_intercepted() or not has_values(x):
        return False
    exact = linalg.defect_limits(x.dtype, x.shape[-1])[0]
    return x.numel() == 0 or bool(linalg.rough_defect(x, linalg.gram(x)).abs().max() <= exact)


@off_mps
def _in_double(retraction: Callable[[Tensor, Tensor], Tensor], x: Tensor, v: Tensor) -> Tensor:
    """A stable retraction in double precision, from and to exactly orthonormal matrices.

    Their error is about ε‖V‖, so a step with ‖V‖ over 1e-4/ε, whose direction rounding has
    all but erased, is shortened to that length.
    """
    if x.shape[-2] > BLOCK_ROWS and x.shape[-1] <= BLOCK_ROWS // 64:
        return _in_blocks(partial(_in_double, retraction), x, v)
    y, v = cholesky_qr(double(x)), double(v)
    bound = linalg.largest(v) * (v.shape[-2] * v.shape[-1]) ** 0.5
    longest = 1e-4 / torch.finfo(v.dtype).eps
    v = v * (longest / bound.clamp_min(longest))
    y = retraction(y, add_product(v, y, linalg.sym(y.mH @ v), -1))
    return cholesky_qr(y).to(x.dtype)


def _in_blocks(retraction: Callable[[Tensor, Tensor], Tensor], x: Tensor, v: Tensor) -> Tensor:
    """A retraction of a very tall X, with no double-precision copy of it.

    Each block of rows of [X, V] is QR, and retractions commute with the isometry diag(Q₁, Q₂, …).
    So retract the stacked Rs and map back, computing each Q again in place of keeping it.
    """
    blocks = list(zip(x.split(BLOCK_ROWS // 4, -2), v.split(BLOCK_ROWS // 4, -2), strict=True))

    def factor(block: tuple[Tensor, Tensor]) -> Any:
        return torch.linalg.qr(torch.cat([double(part) for part in block], -1))

    rs = [factor(block).R for block in blocks]
    ys = retraction(*torch.cat(rs, -2).tensor_split(2, -1)).split([r.shape[-2] for r in rs], -2)
    return torch.cat([(factor(b).Q @ y).to(x.dtype) for b, y in zip(blocks, ys, strict=True)], -2)


def _rotate(x: Tensor, v: Tensor, a: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """[X Q]·function([[A, −Rᴴ], [R, 0]])·[I; 0], where QR is the part K of V outside X's span."""
    n, p = x.shape[-2:]
    if n == p:
        return x @ function(a)
    q, r = torch.linalg.qr(add_product(v, x, x.mH @ v, -1))
    s = torch.cat([torch.cat([a, -r.mH], -1), torch.cat([r, torch.zeros_like(r)], -1)], -2)
    top, bottom = function(s).narrow(-1, 0, p).split(p, -2)
    return add_product(x @ top, q, bottom)
