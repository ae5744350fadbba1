"""Unit vectors."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .._precision import widen
from .base import Manifold, _matrix_dims


@dataclass(frozen=True, repr=False)
class Sphere(Manifold):
    """Real or complex tensors whose vectors along `dim` have length one.

    On a matrix this is the oblique manifold: unit rows for dim=-1, and unit columns for dim=-2.
    """

    dim: int = -1

    _fixed_norm: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.dim, int) or isinstance(self.dim, bool):
            raise TypeError(
                f"dim is the one axis that the unit vectors lie along, not {self.dim!r}"
            )

    @property
    def _stacks(self) -> bool:  # type: ignore[override]
        return self.dim < 0  # stacking would shift an axis that is counted from the front

    def project(self, x: Tensor) -> Tensor:
        """x/‖x‖. All points are equally near a zero vector, which becomes (1, …, 1)/√n."""
        self._check(x, "x")
        if not x.is_meta and not x.isfinite().all():
            raise ValueError("can't project a vector with NaN or infinite entries: initialise it")
        return self._polish(torch.where((x == 0).all(self.dim, keepdim=True), 1, x))

    def residual(self, x: Tensor) -> Tensor:
        """The largest |‖x‖² − 1| of its vectors, one value a matrix."""
        self._check(x, "x")
        x = widen(x)
        return (self._dot(x, x) - 1).abs().amax(_matrix_dims(x)).expand(x.shape[:-2])

    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        """v − x·Re(xᴴv)."""
        y, v = self._widened(x, v)
        return torch.addcmul(v, y, self._dot(y, v), value=-1).to(x.dtype)

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        """(x + v)/‖x + v‖."""
        y, v = self._widened(x, v)
        return self._polish(y + v).to(x.dtype)

    def _dot(self, u: Tensor, v: Tensor) -> Tensor:
        return (u.conj() * v).real.sum(self.dim, keepdim=True)

    def _widened(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self._check(x, "x")
        if v.shape[-x.ndim :] != x.shape:
            raise ValueError(
                f"got shapes {tuple(x.shape)} and {tuple(v.shape)}: "
                "a vector has the shape of its point"
            )
        return widen(x), widen(v.to_dense())

    def _polish(self, x: Tensor) -> Tensor:
        y = widen(x)
        y = y / y.abs().amax(self.dim, keepdim=True)  # or the squares could overflow or vanish
        return (y * self._dot(y, y).rsqrt()).to(x.dtype)

    def _mean_square(self, x: Tensor, g: Tensor) -> Tensor:
        """One value a vector: each lies on a sphere of its own."""
        r = self.tangent(x, g)
        return self._dot(r, r) / x.shape[self.dim]

    def _options(self) -> dict[str, str | int]:
        return {"dim": self.dim}

    def _check(self, x: Tensor, name: str) -> None:
        super()._check(x, name)
        if not -x.ndim <= self.dim < x.ndim:
            raise ValueError(
                f"{name} is {x.ndim}-D and has no axis {self.dim}: "
                "give Sphere(dim=...) the axis that its unit vectors lie along"
            )
        if 0 in x.shape[-2:] or x.shape[self.dim] == 0:
            raise ValueError(f"{name} has shape {tuple(x.shape)}: a unit vector needs entries")
