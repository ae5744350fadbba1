"""Unit vectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._numerics.angles import angle_over_sine, cosine, sinc
from .._numerics.derivatives import require
from .._numerics.vectors import Linear
from ._geometry import Geometry, Linearization, matrix_dims, unless_overridden
from ._mean import batched_mean, weighted_sum
from .base import BuiltIn


class SphereGeometry(Geometry):
    fixed_norm, multiplies = True, False
    restored_options = ("dim",)

    def check(self, x: Tensor, name: str) -> None:
        super().check(x, name)
        dim = self.manifold.dim
        if not -x.ndim <= dim < x.ndim:
            raise ValueError(
                f"{name} is {x.ndim}-D and has no axis {dim}: "
                "give Sphere(dim=...) the axis that its unit vectors lie along"
            )
        if 0 in x.shape[-2:] or x.shape[dim] == 0:
            raise ValueError(f"{name} has shape {tuple(x.shape)}: a unit vector needs entries")

    def dot(self, u: Tensor, v: Tensor) -> Tensor:
        """Re(uᴴv) for each pair of vectors."""
        return _dot(u, v, self.manifold.dim)

    def _project(self, x: Tensor) -> Tensor:
        """x/‖x‖. All points are equally near a zero vector, which becomes (1, …, 1)/√n."""
        return self.normalize(torch.where((x == 0).all(self.manifold.dim, keepdim=True), 1, x))

    def normalize(self, x: Tensor) -> Tensor:
        x = x / x.detach().abs().amax(self.manifold.dim, keepdim=True)  # or squares could overflow
        return _unit(x, self.manifold.dim)

    @unless_overridden("project")
    def polish(self, x: Tensor) -> Tensor:
        return self.normalize(x)

    def degeneracy(self, x: Tensor) -> str | None:
        zero = (x == 0).all(self.manifold.dim)
        return f"{int(zero.sum())} zero vectors of {zero.numel()}" if zero.any() else None

    def _equations(self, x: Tensor) -> Tensor:
        return (self.dot(x, x) - 1) / 2

    def _residual(self, x: Tensor) -> Tensor:
        return (self.dot(x, x) - 1).abs().amax(matrix_dims(x)).expand(x.shape[:-2])

    def _tangent(self, x: Tensor, v: Tensor) -> Tensor:
        """v − x·Re(xᴴv)."""
        return torch.addcmul(v, x, self.dot(x, v), value=-1)

    def _retract(self, x: Tensor, v: Tensor) -> Tensor:
        return self.normalize(x + v)

    @unless_overridden("tangent", "retract")
    def move(self, x: Tensor, v: Tensor, batched: bool = False) -> Tensor:
        z = x + v  # a solver's step is too short to overflow
        return z * self.dot(z, z).rsqrt_()

    def admit(self, x: Tensor, name: str, dtype: torch.dtype) -> Tensor:
        return self.normalize(super().admit(x, name, dtype))

    def admit_all(self, points: Tensor, dtype: torch.dtype) -> Tensor:
        vectors = points.movedim(self._axis(points[0]), -1)
        squares = _dot(vectors, vectors)
        if squares.numel():
            residuals = (squares.detach() - 1).abs().flatten(1).amax(1)
            self.require_near(points, residuals, "points", dtype)
        return (vectors * squares.rsqrt()).movedim(-1, self._axis(points[0]))

    def _exp(self, x: Tensor, v: Tensor) -> Tensor:
        return self._on_vectors(_exp, x, v)

    def _log(self, x: Tensor, y: Tensor) -> Tensor:
        return self._on_vectors(_log, x, y)

    @unless_overridden("exp", "log")
    def geodesic(self, x: Tensor, y: Tensor, t: Tensor) -> Tensor:
        v, axis = self.log(x, y) * t, self._axis(x)
        return _exp(x.movedim(axis, -1), v.movedim(axis, -1)).movedim(-1, axis)

    @unless_overridden("exp", "log")
    def mean(self, points: Tensor, weights: Tensor) -> Tensor:
        """Each vector has a mean of its own."""
        axis = self._axis(points[0])
        points, weights = (t.movedim(axis, -1)[..., None, :] for t in (points, weights))
        if weights.shape[-1] > 1:
            raise ValueError("weights differ along the unit vectors: give one for each point")
        m = batched_mean(points, weights, _exp, _log, _unit, _chordal_mean)
        return m.squeeze(-2).movedim(-1, axis)

    def _axis(self, x: Tensor) -> int:
        """The vectors' axis from the end, where it stays when batches are added."""
        return self.manifold.dim % x.ndim - x.ndim

    def _on_vectors(self, function: Callable[..., Tensor], x: Tensor, other: Tensor) -> Tensor:
        if (axis := self._axis(x)) != self._axis(other):
            raise ValueError(
                f"dim={self.manifold.dim} names different axes in shapes {tuple(x.shape)} and "
                f"{tuple(other.shape)}: count dim from the end"
            )
        return function(x.movedim(axis, -1), other.movedim(axis, -1)).movedim(-1, axis)

    def mean_square(self, x: Tensor, g: Tensor) -> Tensor:
        """One value a vector: each lies on a sphere of its own."""
        r = self.gradient(x, g)
        return self.dot(r, r) / x.shape[self.manifold.dim]

    def moment_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(1 if i == self.manifold.dim % len(shape) else n for i, n in enumerate(shape))

    def entries(self, x: Tensor, part: str) -> int:
        return x.shape[self.manifold.dim]

    @unless_overridden("tangent")
    def bending(self, x: Tensor, g: Tensor, batched: bool = False) -> Linear:
        return self.dot(x, g).neg().mul

    @unless_overridden("tangent", "equations")
    def linearize(self, x: Tensor) -> Linearization:
        return Linearization(lambda v: self.dot(x, v), x.mul, lambda w: self.dot(x.abs() ** 2, w))


def _dot(u: Tensor, v: Tensor, dim: int = -1) -> Tensor:
    return (u.conj() * v).real.sum(dim, keepdim=True)


def _unit(x: Tensor, dim: int = -1) -> Tensor:
    return x * _dot(x, x, dim).rsqrt()


def _exp(x: Tensor, v: Tensor) -> Tensor:
    """x·cos θ + v·sin θ/θ for θ = ‖v‖, along the last axis."""
    v = _within_range(x, v)
    square = _dot(v, v)
    return _unit(x * cosine(square) + v * sinc(square))


def _within_range(x: Tensor, v: Tensor) -> Tensor:
    """The tangent part of v, less its whole turns if the square of its length could overflow."""
    largest = v.detach().abs().amax(-1, keepdim=True)
    unit = torch.where(largest > torch.finfo(v.dtype).max ** 0.25, largest, 1)
    v = v / unit
    v = v - x * _dot(x, v)
    length = torch.linalg.vector_norm(v.detach(), dim=-1, keepdim=True)
    angle = (length * unit).clamp_max(torch.finfo(v.dtype).max)
    return v * torch.where((unit > 1) & (length > 0), angle.sin().atan2(angle.cos()) / length, 1)


def _log(x: Tensor, y: Tensor) -> Tensor:
    """The part of y normal to x, times θ/sin θ. It comes from y ∓ x, which keeps its digits."""
    cos, eps = _dot(x, y), torch.finfo(x.dtype).eps
    k = torch.where(cos < 0, y + x, y - x)
    for _ in range(2):
        k = k - x * _dot(x, k)
    opposite = (_dot(k, k) <= (eps / 4) ** 2) & (cos < 0)
    if x.shape[-1] == 1 and not x.is_complex():
        require(~opposite[..., 0], lambda item: f"no geodesic joins 1 and −1{item}")
        return k
    k = torch.where(opposite, _any_tangent(x.detach()) * (eps / 4), k)
    return k * angle_over_sine(_dot(k, k), cos)


def _any_tangent(x: Tensor) -> Tensor:
    """A tangent vector, along x's smallest entry. Every direction leads to the opposite point."""
    if x.is_complex():
        return 1j * x
    axis = torch.arange(x.shape[-1], device=x.device) == x.abs().argmin(-1, keepdim=True)
    return axis.to(x.dtype) - x * _dot(x, axis)


def _chordal_mean(points: Tensor, weights: Tensor) -> Tensor:
    total = weighted_sum(points, weights)
    return _unit(torch.where(_dot(total, total) > 1e-12, total, points[..., 0, :, :]))


@dataclass(frozen=True, repr=False)
class Sphere(BuiltIn):
    """Real or complex tensors whose vectors along `dim` have length one.

    On a matrix this is the oblique manifold: unit rows for dim=-1, and unit columns for dim=-2.
    The residual is the largest |‖x‖² − 1| of a matrix's vectors.
    """

    dim: int = -1

    _geometry_class = SphereGeometry

    def __post_init__(self) -> None:
        if not isinstance(self.dim, int) or isinstance(self.dim, bool):
            raise TypeError(
                f"dim is the one axis that the unit vectors lie along, not {self.dim!r}"
            )

    @property
    def supports_batches(self) -> bool:  # type: ignore[override]
        return self.dim < 0  # stacking would shift an axis that is counted from the front

    def saved_options(self) -> dict[str, Any]:
        return {"dim": self.dim}
