"""Matrices whose columns are orthonormal in the inner product of a positive definite B."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._base.internals import untransformed
from .._maps.polar import nearest
from .._maps.spectral import matrix_sign
from .._numerics import linalg
from .._numerics.linalg import add_product, is_wide, on_tall, skew, sym
from ._definite import Definite, validated
from ._geodesics import Geodesics
from ._geometry import unless_overridden
from ._orthonormal import OrthonormalGeometry
from .base import BuiltIn

_WHITE = Geodesics(euclidean=True)


class GeneralizedGeometry(OrthonormalGeometry):
    ambient = isotropic = False
    _last: tuple[Tensor, Tensor] | None = None  # a point and its image

    def check(self, x: Tensor, name: str) -> None:
        super().check(x, name)
        b, n = self.manifold.B, len(self.manifold.B)
        if x.ndim < 2 or max(x.shape[-2:]) != n or 0 in x.shape[-2:]:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)} and B is {n} × {n}: "
                f"it must be {n} × p or p × {n}, with p from 1 to {n}"
            )
        if b.is_complex() and not x.is_complex():
            raise TypeError(f"{name} is real and B is complex: convert it with .to({b.dtype})")

    def noise(self, shape: Any, dtype: Any, device: Any, generator: Any) -> Tensor:
        b = self.manifold.B
        return super().noise(shape, dtype or b.dtype, device or b.device, generator)

    def matrix(self, like: Tensor) -> Definite:
        """B in the dtype of `like` and on its device."""
        copies, key = vars(self.manifold)["_copies"], (like.dtype, like.device)
        if key not in copies:
            with torch.inference_mode(False), untransformed():  # the copy outlives its first use
                copies[key] = Definite(self.manifold.B, *key)
        return copies[key]

    @on_tall
    def times(self, v: Tensor) -> Tensor:
        return self.matrix(v).times(v)

    def image(self, x: Tensor) -> Tensor:
        if self._last is None or self._last[0] is not x:
            self._last = x, self.times(x)
        return self._last[1]

    def defect(self, x: Tensor) -> Tensor:
        u = self.image(x)
        return linalg.defect(x.mH, u.mH) if is_wide(x) else linalg.defect(x, u)

    @on_tall
    def cholesky_qr(self, x: Tensor) -> Tensor:
        """The Q of X = QR with QᴴBQ = I, by Cholesky's factor."""
        return linalg.cholesky_qr(x, self.times(x))

    @unless_overridden("project")
    def polish(self, x: Tensor) -> Tensor:
        return self.cholesky_qr(x)

    def orthonormalize(self, z: Tensor) -> Tensor:
        """`cholesky_qr` for any tall Z. A plain QR comes first: ZᴴBZ squares Z's condition."""
        b = self.matrix(z)
        q = self.cholesky_qr(b.color(linalg.qr(b.whiten(z))))
        return self.cholesky_qr(q) if b.sparse else q  # whose M may be far from B

    @on_tall
    def _from_noise(self, z: Tensor) -> Tensor:
        return self.orthonormalize(self.matrix(z).color(z))

    @on_tall
    def _project(self, x: Tensor) -> Tensor:
        """X(XᴴBX)^(−1/2), the nearest point in the norm of B."""
        q = self.orthonormalize(x)
        return q @ nearest(self.times(q).mH @ x)

    @on_tall
    def _retract(self, x: Tensor, v: Tensor) -> Tensor:
        """The Q of X + V = QR with QᴴBQ = I (Sato and Aihara, 2019), however long V is."""
        return self.orthonormalize(x + v)

    @on_tall
    def _gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        """X·skew(XᴴG) + M⁻¹(G − BXS), with the S that makes the last term B-orthogonal to X."""
        b, u = self.matrix(x), self.image(x)
        k = b.solve(egrad)
        if not b.sparse:
            return add_product(k, x, sym(u.mH @ k), -1)
        w = b.solve(u)
        k = add_product(k, w, linalg.inverse(u.mH @ w) @ (u.mH @ k), -1)
        return add_product(k, x, skew(x.mH @ egrad))

    @on_tall
    def lower(self, x: Tensor, v: Tensor) -> Tensor:
        """The W with ⟨U, V⟩ = Re tr(UᴴW) for every U."""
        b = self.matrix(x)
        if not b.sparse:
            return b.times(v)
        u = self.image(x)
        a = u.mH @ v
        k = add_product(v, x, a, -1) * b.root.square()
        return add_product(k, u, a - x.mH @ k)

    def admit(self, x: Tensor, name: str, dtype: torch.dtype) -> Tensor:
        repaired, residual = _WHITE.admit(self.whiten(x), proper=False)
        self.require_near(x, residual, name, dtype)
        return self.color(repaired)

    def _exp(self, x: Tensor, v: Tensor) -> Tensor:
        return self.color(_WHITE.exp(self.whiten(x), self.whiten(v)))

    def _log(self, x: Tensor, y: Tensor) -> Tensor:
        return self.color(_WHITE.log(self.whiten(x), self.whiten(y)))

    @unless_overridden("inner", "log")
    def squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        return _WHITE.squared_distance(self.whiten(x), self.whiten(y))

    @unless_overridden("exp", "log")
    def mean(self, points: Tensor, weights: Tensor) -> Tensor:
        return self.color(_WHITE.mean(self.whiten(points), weights))

    @on_tall
    def whiten(self, x: Tensor) -> Tensor:
        """The isometry to Stiefel's manifold in the Euclidean metric, which a dense B has."""
        if self.manifold.B.is_sparse:
            raise NotImplementedError(
                "with a sparse B, the metric's geodesics are not known: pass B.to_dense()"
            )
        return self.matrix(x).whiten(x)

    @on_tall
    def color(self, x: Tensor) -> Tensor:
        return self.matrix(x).color(x)

    def mean_square(self, x: Tensor, g: Tensor) -> Tensor:
        """Measured in the metric, so that Adam's steps don't depend on the units of B."""
        r = self.gradient(x, g)
        return self.inner(x, r, r).abs()[..., None, None] / (x.shape[-2] * x.shape[-1])

    @on_tall
    def _spectral(self, x: Tensor, v: Tensor) -> Tensor:
        """Muon's direction, with the spectral norm measured in M."""
        b = self.matrix(x)
        return self._tangent(x, b.color(matrix_sign(b.whiten(v))))


@dataclass(frozen=True, eq=False, repr=False)
class GeneralizedStiefel(BuiltIn):
    """Real or complex matrices with XᴴBX = I. A wide matrix has XBXᴴ = I instead.

    A vector splits as V = XA + K with XᴴBK = 0, and its squared length is ‖A‖² + tr(KᴴMK). For a
    dense B, M = B, the length is tr(VᴴBV), and B's condition number slows nothing down. For a
    sparse B, M is its diagonal, so that B is only ever multiplied.

    A `random` point is uniform if B is dense, and has B's dtype and device unless told.

    Args:
        B: a Hermitian positive definite matrix: a dense or sparse tensor, a NumPy array or a SciPy
            sparse matrix. It is copied, and follows each point's dtype and device.
    """

    B: Any

    _geometry_class = GeneralizedGeometry

    def __post_init__(self) -> None:
        tracked = isinstance(self.B, Tensor) and (
            self.B.requires_grad or unpack_dual(self.B).tangent is not None
        )
        object.__setattr__(self, "_was_tracked", tracked)
        object.__setattr__(self, "B", validated(self.B))
        object.__setattr__(self, "_copies", {})

    def __repr__(self) -> str:
        kind = "sparse" if self.B.is_sparse else "dense"
        return f"{type(self).__name__}({kind} B of shape {tuple(self.B.shape)})"

    def __reduce__(self) -> tuple[type, tuple[Tensor]]:
        return type(self), (self.B,)
