"""Matrices with orthonormal columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._maps.polar import nearest
from .._maps.retractions import RETRACTIONS
from .._maps.spectral import orthogonalize
from .._numerics import linalg
from .._numerics.linalg import add_mix, add_product, on_tall, overlap
from .._numerics.numbers import Flags, Number, hypot, some
from .._numerics.vectors import Seed, norm
from ._geodesics import Geodesics
from ._geometry import unless_overridden
from ._orthonormal import OrthonormalGeometry
from .base import BuiltIn


class StiefelGeometry(OrthonormalGeometry):
    """A tangent vector is V = XA + K, with A skew-Hermitian and XᴴK = 0.

    Attributes:
        skew_gain: the metric's gradient of G is K + skew_gain·X·skew(XᴴG).
    """

    move_projects = True
    restored_options = ("retraction", "metric")

    def __init__(self, manifold: "Stiefel", overridden: frozenset[str] = frozenset()) -> None:
        super().__init__(manifold, overridden)
        self.retraction = RETRACTIONS[manifold.metric][manifold.retraction]
        self.canonical = manifold.metric == "canonical"
        self.ambient = self.ambient and not self.canonical
        self.skew_gain = 2.0 if self.canonical else 1.0

    def check(self, x: Tensor, name: str) -> None:
        super().check(x, name)
        if x.ndim < 2:
            raise ValueError(
                f"{name} is {x.ndim}-D, and {self.name} holds matrices. For a unit "
                "vector, use shape (n, 1) or stiefel.Sphere(). For a bias, pass the optimizer the "
                "module itself, or its groups and module=model, or a group with "
                '"manifold": stiefel.Euclidean()'
            )
        if 0 in x.shape[-2:]:
            raise ValueError(f"{name} has shape {tuple(x.shape)}: a matrix needs rows and columns")

    @on_tall
    def _project(self, x: Tensor) -> Tensor:
        """The nearest point in the Frobenius norm."""
        return nearest(x, self.proper)

    @unless_overridden("project")
    @on_tall
    def polish(self, x: Tensor) -> Tensor:
        return linalg.cholesky_qr(x)

    @on_tall
    def _from_noise(self, x: Tensor) -> Tensor:
        return linalg.repair(linalg.qr(x))

    def _gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        """G − XGᴴX in the canonical metric, and G − X·sym(XᴴG) in the Euclidean one."""
        b = overlap(egrad, x)
        return add_mix(egrad, x, b, -1) if self.canonical else add_mix(egrad, x, b + b.mH, -0.5)

    def lower(self, x: Tensor, v: Tensor) -> Tensor:
        """The Euclidean gradient whose Riemannian gradient is the tangent vector `v`."""
        return add_mix(v, x, overlap(x, v), -0.5) if self.canonical else v

    def _transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """The vector at `y` that acts on tangent vectors there as `v` does in the metric at `x`.

        For the Euclidean metric and for square matrices, that is the projection of `v`.
        """
        return self.gradient(y, self.lower(x, v))

    def ignores_basis(self, x: Tensor, g: Tensor, batched: bool = False) -> Flags:
        if self.of_spans or self.overridden or x.shape[-2] == x.shape[-1]:
            return False
        a = overlap(x, g)
        turning = norm(a - a.mH, batched)
        slight = turning <= 10 * torch.finfo(x.dtype).eps * norm(g, batched)
        return some(slight) and slight & (100 * turning < norm(add_mix(g, x, a, -1), batched))

    @unless_overridden("tangent", "gradient", "inner")
    def measure(self, x: Tensor, g: Tensor, batched: bool = False) -> tuple[Tensor, Number]:
        if not self.canonical:
            return super().measure(x, g, batched)
        a = overlap(x, g)
        adjoint = a.mH
        covector = add_mix(g, x, a + adjoint, -0.5)
        return covector, hypot(norm(covector, batched), norm(a - adjoint, batched) / 2)

    @on_tall
    def _spectral(self, x: Tensor, v: Tensor) -> Tensor:
        b = x.mH @ v
        k = add_product(v, x, b, -1) if x.shape[-2] > x.shape[-1] else None
        a, k = orthogonalize(v, (b - b.mH) / self.skew_gain, k, careful=True)
        return x @ a if k is None else add_product(k, x, a)

    @cached_property
    def geodesics(self) -> Geodesics:
        return Geodesics(euclidean=not self.canonical)

    def admit(self, x: Tensor, name: str, dtype: torch.dtype) -> Tensor:
        repaired, residual = self.geodesics.admit(x, self.proper)
        self.require_near(x, residual, name, dtype)
        return repaired

    def _exp(self, x: Tensor, v: Tensor) -> Tensor:
        return self.geodesics.exp(x, v)

    def _log(self, x: Tensor, y: Tensor) -> Tensor:
        return self.geodesics.log(x, y)

    @unless_overridden("inner", "log")
    def squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        return self.geodesics.squared_distance(x, y)

    @unless_overridden("exp", "log")
    def mean(self, points: Tensor, weights: Tensor) -> Tensor:
        return self.geodesics.mean(points, weights)

    @on_tall
    def _retract(self, x: Tensor, v: Tensor) -> Tensor:
        return self.retraction(x, v)


@dataclass(frozen=True, repr=False)
class Stiefel(BuiltIn):
    """Real or complex matrices with XᴴX = I. A wide matrix has orthonormal rows instead.

    The residual is max|XᴴX − I|, and `project` gives the polar factor.

    Args:
        retraction: "cayley", "qr", "polar" or "exp" (the geodesic of the metric).
        metric: "canonical", ⟨U, V⟩ = Re tr(Uᴴ(I − XXᴴ/2)V), or "euclidean", Re tr(UᴴV).
    """

    retraction: str = "cayley"
    metric: str = "canonical"

    _geometry_class = StiefelGeometry

    def __post_init__(self) -> None:
        for key, table in (("retraction", RETRACTIONS["canonical"]), ("metric", RETRACTIONS)):
            if (name := getattr(self, key)) not in tuple(table):
                raise ValueError(f"unknown {key} {name!r}: choose from {tuple(table)}")

    def saved_options(self) -> dict[str, Any]:
        return {"retraction": self.retraction, "metric": self.metric}

    def random(
        self,
        *shape: int | Sequence[int],
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        generator: Seed = None,
        det: float | Tensor | None = None,
    ) -> Tensor:
        """A point from the Haar distribution.

        No step changes the sign of a real square matrix's determinant. `det` picks that sign:
        to fit a target, pass `det=target.det()`, or `target.slogdet().sign` if that may underflow.
        """
        x = super().random(*shape, dtype=dtype, device=device, generator=generator)
        if det is None:
            return x
        if x.is_complex() or x.shape[-2] != x.shape[-1]:
            raise ValueError("det is for real square matrices: all others form one connected set")
        wanted = torch.as_tensor(det, device=x.device).detach().sign()
        if not (wanted.abs() == 1).all():
            raise ValueError(f"det must be positive or negative, not {det}")
        return linalg.orient_(x, wanted)
