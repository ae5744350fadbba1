"""Matrices whose columns are orthonormal in the inner product of a positive definite B."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import _linalg
from .._linalg import add_product, skew, sym
from .._precision import full_precision, widen
from ._gram import Gram, validated
from .base import Manifold


@dataclass(frozen=True, eq=False, repr=False)
class GeneralizedStiefel(Manifold):
    """Real or complex matrices with XᴴBX = I. A wide matrix has XBXᴴ = I instead.

    A vector splits as V = XA + K with XᴴBK = 0, and its squared length is ‖A‖² + tr(KᴴMK). For a
    dense B, M = B, the length is tr(VᴴBV), and B's condition number slows nothing down. For a
    sparse B, M is its diagonal, so that B is only ever multiplied.

    Args:
        B: a Hermitian positive definite matrix: a dense or sparse tensor, a NumPy array or a SciPy
            sparse matrix. It is copied, and follows each point's dtype and device.
    """

    B: Any

    _stacks: ClassVar[bool] = True
    _fixed_norm: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "B", validated(self.B))
        object.__setattr__(self, "_grams", {})

    def __repr__(self) -> str:
        kind = "sparse" if self.B.is_sparse else "dense"
        return f"{type(self).__name__}({kind} B of shape {tuple(self.B.shape)})"

    def __reduce__(self) -> tuple[type, tuple[Tensor]]:
        return type(self), (self.B,)

    def random(
        self,
        *shape: int | Sequence[int],
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """A random point, uniform if B is dense. It has B's dtype and device unless told."""
        noise = self._gaussian(shape, dtype or self.B.dtype, device or self.B.device, generator)
        return self._apply(lambda b, z: _orthonormalize(b, b.color(z)), noise)

    def project(self, x: Tensor) -> Tensor:
        """X(XᴴBX)^(−1/2), the nearest point in the norm of B."""
        self._check(x, "x")
        if not x.is_meta and not x.isfinite().all():
            raise ValueError("can't project a matrix with NaN or infinite entries: initialise it")
        return self._apply(_nearest, x)

    def residual(self, x: Tensor) -> Tensor:
        """max|XᴴBX − I|, one value a matrix."""
        self._check(x, "x")
        x = _tall(x)
        with full_precision():
            return _linalg.shift_(x.mH @ self._gram(x).times(x), -1).abs().amax((-2, -1))

    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        """V − X·sym(XᴴBV)."""
        return self._apply(_tangent, x, v)

    def gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        """X·skew(XᴴG) + M⁻¹(G − BXS), with the S that makes the last term B-orthogonal to X."""
        return self._apply(_gradient, x, egrad)

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return super().inner(x, u, self._apply(_lower, x, v))

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        """The Q of X + V = QR with QᴴBQ = I (Sato and Aihara, 2019), however long V is."""
        return self._apply(lambda b, x, v: _orthonormalize(b, x + v), x, v)

    def _polish(self, x: Tensor) -> Tensor:
        return self._apply(_cholesky_qr, x)

    def _spectral(self, x: Tensor, v: Tensor) -> Tensor:
        return self._apply(_spectral, x, v)

    def _mean_square(self, x: Tensor, g: Tensor) -> Tensor:
        """Measured in the metric, so that Adam's steps don't depend on the units of B."""
        r = self.gradient(x, g)
        return self.inner(x, r, r).abs()[..., None, None] / (x.shape[-2] * x.shape[-1])

    def _gram(self, x: Tensor) -> Gram:
        grams: dict[tuple[torch.dtype, torch.device], Gram] = vars(self)["_grams"]
        key = x.dtype, x.device
        if key not in grams:
            with torch.inference_mode(False):  # the copy outlives its first use
                grams[key] = Gram(self.B, *key)
        return grams[key]

    def _apply(self, formula: Callable[..., Tensor], x: Tensor, *vectors: Tensor) -> Tensor:
        """A formula for tall matrices, extended to wide ones and to half precision."""
        self._check(x, "x")
        for v in vectors:
            if v.shape[-2:] != x.shape[-2:]:
                raise ValueError(
                    f"got shapes {tuple(x.shape)} and {tuple(v.shape)}: "
                    "a vector has the shape of its point"
                )
        tall = [_tall(a.to_dense()) for a in (x, *vectors)]
        with full_precision():
            y = formula(self._gram(tall[0]), *tall)
        return (y.mH if x.shape[-2] < x.shape[-1] else y).to(x.dtype).resolve_conj().contiguous()

    def _check(self, x: Tensor, name: str) -> None:
        super()._check(x, name)
        n = len(self.B)
        if x.ndim < 2 or max(x.shape[-2:]) != n or 0 in x.shape[-2:]:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)} and B is {n} × {n}: "
                f"it must be {n} × p or p × {n}, with p from 1 to {n}"
            )
        if self.B.is_complex() and not x.is_complex():
            raise TypeError(f"{name} is real and B is complex: convert it with .to({self.B.dtype})")


def _tall(x: Tensor) -> Tensor:
    return widen(x.mH if x.shape[-2] < x.shape[-1] else x)


def _tangent(b: Gram, x: Tensor, v: Tensor) -> Tensor:
    return add_product(v, x, sym(b.times(x).mH @ v), -1)


def _gradient(b: Gram, x: Tensor, g: Tensor) -> Tensor:
    u, k = b.times(x), b.solve(g)
    if not b.sparse:
        return add_product(k, x, sym(u.mH @ k), -1)
    w = b.solve(u)
    k = add_product(k, w, _linalg.inverse(u.mH @ w) @ (u.mH @ k), -1)
    return add_product(k, x, skew(x.mH @ g))


def _lower(b: Gram, x: Tensor, v: Tensor) -> Tensor:
    """The W with ⟨U, V⟩ = Re tr(UᴴW) for every U."""
    if not b.sparse:
        return b.times(v)
    u = b.times(x)
    a = u.mH @ v
    k = add_product(v, x, a, -1) * b.root.square()
    return add_product(k, u, a - x.mH @ k)


def _cholesky_qr(b: Gram, z: Tensor) -> Tensor:
    r = torch.linalg.cholesky_ex(z.mH @ b.times(z), upper=True).L
    return torch.linalg.solve_triangular(r, z, upper=True, left=False)


def _orthonormalize(b: Gram, z: Tensor) -> Tensor:
    """`_cholesky_qr` for any Z. A plain QR comes first, because ZᴴBZ squares Z's condition."""
    q = _cholesky_qr(b, b.color(_linalg.qr(b.whiten(z))))
    return _cholesky_qr(b, q) if b.sparse else q  # whose M may be far from B


def _spectral(b: Gram, x: Tensor, v: Tensor) -> Tensor:
    """Muon's direction, with the spectral norm measured in M."""
    return _tangent(b, x, b.color(_linalg.matrix_sign(b.whiten(v))))


def _nearest(b: Gram, z: Tensor) -> Tensor:
    q = _orthonormalize(b, z)
    return q @ _linalg.nearest(b.times(q).mH @ z)
