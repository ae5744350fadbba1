"""Matrices with orthonormal columns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .. import _formulas, _linalg, _retractions
from .._cayley import cayley
from .._derivatives import is_tracked, with_derivatives_of
from .._devices import is_accelerated, is_recording
from .._linalg import add_mix, add_product, on_tall, overlap
from .._polar import nearest
from .._precision import double
from .._series import Series
from .._spectral import spectral
from .._torch import has_values, is_intercepted
from .._vectors import norm
from ._checks import at_point
from ._geodesics import Geodesics
from ._geometry import ambient_inner
from ._orthonormal import OrthonormalGeometry
from .base import BuiltIn, geometry_of

_RETRACTIONS = ("cayley", "qr", "polar", "exp")
_METRICS = ("canonical", "euclidean")


class StiefelGeometry(OrthonormalGeometry):
    """A tangent vector is V = XA + K, with A skew-Hermitian and XᴴK = 0.

    Attributes:
        skew_gain: the A of the metric's gradient, over the A of the same vector's `tangent`.
        proper: whether a point has determinant 1.
    """

    move_projects, proper = True, False
    restored_options = ("retraction", "metric")

    def __init__(self, manifold: "Stiefel") -> None:
        super().__init__(manifold)
        self.retraction, self.canonical = manifold.retraction, manifold.metric == "canonical"
        self.ambient = not self.canonical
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
    def project(self, x: Tensor) -> Tensor:
        """The nearest point in the Frobenius norm."""
        return nearest(x, self.proper)

    @on_tall
    def polish(self, x: Tensor) -> Tensor:
        return _linalg.cholesky_qr(x)

    @on_tall
    def orthonormalize(self, x: Tensor) -> Tensor:
        return _linalg.repair(_linalg.qr(x))

    def gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        """G − XGᴴX in the canonical metric, and G − X·sym(XᴴG) in the Euclidean one."""
        b = overlap(egrad, x)
        return add_mix(egrad, x, b, -1) if self.canonical else add_mix(egrad, x, b + b.mH, -0.5)

    def lower(self, x: Tensor, v: Tensor) -> Tensor:
        """The Euclidean gradient whose Riemannian gradient is the tangent vector `v`."""
        return add_mix(v, x, overlap(x, v), -0.5) if self.canonical else v

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return ambient_inner(u, self.lower(x, v))

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """The vector at `y` that acts on tangent vectors there as `v` does in the metric at `x`.

        For the Euclidean metric and for square matrices, that is the projection of `v`.
        """
        return self.gradient(y, self.lower(x, v))

    def ignores_basis(self, x: Tensor, g: Tensor) -> bool:
        if self.of_spans or self.overridden or x.shape[-2] == x.shape[-1]:
            return False
        a = overlap(x, g)
        turning, rounding = norm(a - a.mH), 10 * torch.finfo(x.dtype).eps * norm(g)
        return turning <= rounding and 100 * turning < norm(add_mix(g, x, a, -1))

    def measure(self, x: Tensor, g: Tensor) -> tuple[Tensor, float]:
        if not self.canonical:
            return super().measure(x, g)
        a = overlap(x, g)
        adjoint = a.mH
        covector = add_mix(g, x, a + adjoint, -0.5)
        return covector, math.hypot(norm(covector), norm(a - adjoint) / 2)

    @on_tall
    def spectral(self, x: Tensor, v: Tensor) -> Tensor:
        b = x.mH @ v
        k = add_product(v, x, b, -1) if x.shape[-2] > x.shape[-1] else None
        a, k = spectral(v, (b - b.mH) / self.skew_gain, k, careful=True)
        return x @ a if k is None else add_product(k, x, a)

    @cached_property
    def geodesics(self) -> Geodesics:
        return Geodesics(euclidean=not self.canonical)

    def admit(self, x: Tensor, name: str, dtype: torch.dtype) -> Tensor:
        x, residual = self.geodesics.admit(x, self.proper)
        self.require_near(residual, name, dtype)
        return x

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        return self.geodesics.exp(x, v)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return self.geodesics.log(x, y)

    def squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        return self.geodesics.squared_distance(x, y)

    def mean(self, points: Tensor, weights: Tensor) -> Tensor:
        return self.geodesics.mean(points, weights)

    @on_tall
    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        """The point reached from `x` along the tangent vector `v`, however long `v` is."""
        if not is_tracked(x, v):
            return self._retract(x if _is_surely_exact(x) else _formulas.settle(x), v)
        x = _formulas.settle(x)
        formula = partial(_formulas.retraction, self.retraction, not self.canonical)
        return with_derivatives_of(formula, self._retract, *torch.broadcast_tensors(x, v))

    def _retract(self, x: Tensor, v: Tensor) -> Tensor:
        if v.numel() == 0 or (is_accelerated(x) and is_recording(x)):  # with no look at a result
            return self.stable_retract(x, v)
        if is_accelerated(x) and self.retraction == "cayley":
            series = Series(x.dtype, long=True)
            y = cayley(x, v, series)
            y = torch.where(series.tail <= series.most_tail, y, torch.nan)
        else:
            y = self.quick_retract(x, v)
        e = _linalg.defect(y)
        if not has_values(e) or e.abs().max() <= _linalg.defect_limits(y.dtype, y.shape[-1])[1]:
            return add_product(y, y, e, -0.5)
        if self.retraction == "polar" and v.abs().max() < 100:  # with V's normal part, as above
            return nearest(double(x) + double(v)).to(x.dtype)
        return self.stable_retract(x, v)

    def quick_retract(self, x: Tensor, v: Tensor) -> Tensor:
        """`retract` for a tall X and an ordinary step. A step that is too long leaves a defect."""
        if self.retraction == "cayley":
            return cayley(x, v)
        if self.retraction == "qr" and not is_accelerated(x):
            return _linalg.qr(x + v)
        return self.retract_by_products(x, v)

    def retract_by_products(self, x: Tensor, v: Tensor, longest: float = 0.5) -> Tensor:
        """`quick_retract` other than Cayley's, with no QR, for ‖V‖₂ up to `longest` ≤ 2.5."""
        if self.retraction == "qr":
            return _linalg.cholesky_qr(x + v)
        if self.retraction == "polar":
            return _retractions.polar(x, v, longest)
        return _formulas.geodesic(x, v, not self.canonical, squarings=7)

    def stable_retract(self, x: Tensor, v: Tensor) -> Tensor:
        """`retract` for a tall X and any finite step, in double precision."""
        forms: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
            "cayley": _retractions.stable_cayley,
            "qr": lambda x, v: _linalg.qr(x + v),
            "polar": _retractions.stable_polar,
            "exp": partial(_retractions.stable_geodesic, euclidean=not self.canonical),
        }
        return _retractions.in_double(forms[self.retraction], x, v)


def _is_surely_exact(x: Tensor) -> bool:
    """Whether a tall X needs no repair, where asking is cheaper than making one."""
    if is_accelerated(x) or is_intercepted() or not has_values(x):
        return False
    exact = _linalg.defect_limits(x.dtype, x.shape[-1])[0]
    return x.numel() == 0 or bool(_linalg.rough_defect(x, _linalg.gram(x)).abs().max() <= exact)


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
        for key, choices in (("retraction", _RETRACTIONS), ("metric", _METRICS)):
            if getattr(self, key) not in choices:
                raise ValueError(f"unknown {key} {getattr(self, key)!r}: choose from {choices}")

    def saved_options(self) -> dict[str, Any]:
        return {"retraction": self.retraction, "metric": self.metric}

    def random(
        self,
        *shape: int | Sequence[int],
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        generator: torch.Generator | None = None,
        det: float | Tensor | None = None,
    ) -> Tensor:
        """A point from the Haar distribution.

        No step changes the sign of a real square matrix's determinant. `det` picks that sign:
        to fit a target, pass `det=target.det()`, or `target.slogdet().sign` if that may underflow.
        """
        geometry = geometry_of(self)
        x = at_point(geometry, "orthonormalize", geometry.noise(shape, dtype, device, generator))
        if det is None:
            return x
        if x.is_complex() or x.shape[-2] != x.shape[-1]:
            raise ValueError("det is for real square matrices: all others form one connected set")
        wanted = torch.as_tensor(det, device=x.device).detach().sign()
        if not (wanted.abs() == 1).all():
            raise ValueError(f"det must be positive or negative, not {det}")
        return _linalg.orient_(x, wanted)
