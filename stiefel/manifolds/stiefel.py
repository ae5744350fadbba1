"""Matrices with orthonormal columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor

from .. import _linalg
from .._linalg import add_product, skew, sym
from .._precision import double, full_precision, widen
from .base import Manifold, _Momentum, _Proposal

_RETRACTIONS = ("cayley", "qr", "polar", "exp")
# How much faster than `tangent` the gradient of each metric turns X within its own span.
_SPIN = {"canonical": 2.0, "euclidean": 1.0}

_Method = TypeVar("_Method", bound=Callable[..., Tensor])


def _on_tall(method: _Method) -> _Method:
    """Extend a method written for tall matrices to wide ones and to half precision."""

    @wraps(method)
    def extended(self: Manifold, x: Tensor, *others: Tensor, **named: Tensor) -> Tensor:
        self._check(x, "x")
        wide = _is_wide(x)

        def tall(a: Tensor) -> Tensor:
            if a.shape[-2:] != x.shape[-2:]:
                raise ValueError(
                    f"{method.__name__} got shapes {tuple(x.shape)} and {tuple(a.shape)}: "
                    "a vector has the shape of its point"
                )
            a = widen(a if a.layout == torch.strided else a.to_dense())
            return a.mT if wide else a

        with full_precision():
            y = method(self, tall(x), *map(tall, others), **{k: tall(a) for k, a in named.items()})
        y = (y.mT if wide else y).to(x.dtype)
        return y if y.is_contiguous() else y.clone(memory_format=torch.contiguous_format)

    return cast(_Method, extended)


@dataclass(frozen=True, repr=False)
class Stiefel(Manifold):
    """Real or complex matrices with XᴴX = I. A wide matrix has orthonormal rows instead.

    Args:
        retraction: "cayley", "qr", "polar" or "exp" (the geodesic of the metric).
        metric: "canonical", ⟨U, V⟩ = Re tr(Uᴴ(I − XXᴴ/2)V), or "euclidean", Re tr(UᴴV).
    """

    retraction: str = "cayley"
    metric: str = "canonical"

    _stacks: ClassVar[bool] = True
    _fixed_norm: ClassVar[bool] = True
    _fused: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for key, choices in (("retraction", _RETRACTIONS), ("metric", tuple(_SPIN))):
            if getattr(self, key) not in choices:
                raise ValueError(f"unknown {key} {getattr(self, key)!r}: choose from {choices}")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # The fused step would bypass a subclass's own geometry.
        cls._fused = all(
            getattr(cls, name) is getattr(Stiefel, name)
            for name in ("tangent", "gradient", "retract", "transport")
        )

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
        x = self._orthonormalize(self._gaussian(shape, dtype, device, generator))
        if det is None:
            return x
        if x.is_complex() or x.shape[-2] != x.shape[-1]:
            raise ValueError("det is for real square matrices: all others form one connected set")
        wanted = torch.as_tensor(det, device=x.device).detach().sign()
        if not (wanted.abs() == 1).all():
            raise ValueError(f"det must be positive or negative, not {det}")
        x[..., 0] *= (wanted * torch.linalg.slogdet(widen(x)).sign).unsqueeze(-1)
        return x

    @_on_tall
    def project(self, x: Tensor) -> Tensor:
        """The nearest point in the Frobenius norm: the polar factor of `x`."""
        _require_finite(x)
        return _linalg.nearest(x)

    def residual(self, x: Tensor) -> Tensor:
        """max|XᴴX − I|, one value a matrix."""
        self._check(x, "x")
        with full_precision():
            return _linalg.defect(widen(x.mT if _is_wide(x) else x)).abs().amax((-2, -1))

    @_on_tall
    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        """V − X·sym(XᴴV), which is orthogonal in both metrics."""
        return add_product(v, x, sym(x.mH @ v), -1)

    @_on_tall
    def gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        """G − XGᴴX in the canonical metric, and G − X·sym(XᴴG) in the Euclidean one."""
        b = egrad.mH @ x
        return add_product(egrad, x, b if self.metric == "canonical" else sym(b), -1)

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return super().inner(x, u, self._lower(x, v))

    @_on_tall
    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        """The point reached from `x` along the tangent vector `v`, however long `v` is."""
        if x.is_cpu:  # where it costs nothing to look at the quick form's result
            y = self._quick(x, v)
            e = _linalg.defect(y)
            if y.numel() == 0 or e.abs().max() <= _linalg.defect_limits(y.dtype, y.shape[-1])[1]:
                return _linalg.repair(y, e)
        return self._stable(x, v)

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """The vector at `y` that acts on tangent vectors there as `v` does in the metric at `x`.

        For the Euclidean metric and for square matrices, that is the projection of `v`.
        """
        return self.gradient(y, self._lower(x, v))

    @_on_tall
    def _lower(self, x: Tensor, v: Tensor) -> Tensor:
        """The Euclidean gradient whose Riemannian gradient is the tangent vector `v`."""
        return add_product(v, x, x.mH @ v, -0.5) if self.metric == "canonical" else v

    @_on_tall
    def _orthonormalize(self, x: Tensor) -> Tensor:
        y = _linalg.qr(x)
        return _linalg.repair(y, _linalg.defect(y))

    @_on_tall
    def _polish(self, x: Tensor) -> Tensor:
        return _linalg.cholesky_qr(x)

    def _quick(self, x: Tensor, v: Tensor) -> Tensor:
        if self.retraction == "cayley":
            return _linalg.cayley(x, v, skew(x.mH @ v), -1.0, 1.0)
        if self.retraction == "qr":
            return _linalg.qr(x + v)
        if self.retraction == "polar":
            return _linalg.polar(x, v)
        return _linalg.geodesic(x, v, self.metric == "euclidean")

    def _stable(self, x: Tensor, v: Tensor) -> Tensor:
        forms: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
            "cayley": _linalg.stable_cayley,
            "qr": self._quick,
            "polar": _linalg.stable_polar,
            "exp": partial(_linalg.stable_geodesic, euclidean=self.metric == "euclidean"),
        }
        return _linalg.in_double(forms[self.retraction], x, v)

    def _options(self) -> dict[str, str | int]:
        return {"retraction": self.retraction, "metric": self.metric}

    def _check(self, x: Tensor, name: str) -> None:
        super()._check(x, name)
        if x.ndim < 2:
            raise ValueError(
                f"{name} is {x.ndim}-D, and {type(self).__name__} holds matrices. For a unit "
                "vector, use shape (n, 1) or stiefel.Sphere(). For a bias, pass the optimizer the "
                'module itself, or a group with "manifold": stiefel.Euclidean()'
            )
        if 0 in x.shape[-2:]:
            raise ValueError(f"{name} has shape {tuple(x.shape)}: a matrix needs rows and columns")

    def _mean_square(self, x: Tensor, g: Tensor) -> Tensor:
        if not self._fused or x.shape[-2] != x.shape[-1]:
            return super()._mean_square(x, g)
        b = x.mH @ g  # a square X is an isometry, so XΩ need not be formed
        norm = torch.linalg.matrix_norm(b - b.mH, keepdim=True)
        return (norm * (_SPIN[self.metric] / 2 / x.shape[-1])).square()

    def _spectral(self, x: Tensor, v: Tensor) -> Tensor:
        if _is_wide(x):
            return self._spectral(x.mT, v.mT).mT
        return _linalg.spectral(x, v, skew(x.mH @ v) / _SPIN[self.metric])

    def _step(
        self,
        x: Tensor,
        g: Tensor,
        m: Tensor | None,
        rule: _Momentum,
        size: float | Tensor,
        careful: bool,
    ) -> _Proposal:
        """The composed step, with the products that its parts have in common done once.

        The momentum is kept lowered, as a Euclidean gradient. One projection of keep·m + add·g
        then both transports it and takes the gradient's tangent part.
        """
        if not self._fused:
            return super()._step(x, g, m, rule, size, careful)
        if _is_wide(x):
            step = self._step(x.mT, g.mT, m if m is None else m.mT, rule, size, careful)
            m = None if step.momentum is None else step.momentum.mT
            return step._replace(point=step.point.mT, momentum=m)

        if careful:
            x = _linalg.cholesky_qr(x)
        if m is None:
            t, omega = _split_(x, g.clone())
        else:
            m, omega = _split_(x, (g * rule.add).add_(m, alpha=rule.keep))
            t, omega = _split_(x, g.add(m, alpha=rule.keep)) if rule.nesterov else (m, omega)
        spin = _SPIN[self.metric]
        if rule.spectral:
            # What rounding leaves of a normal gradient would be blown up to a whole step.
            noise = 64 * torch.finfo(x.dtype).eps * g.abs().amax((-2, -1), keepdim=True)
            t = _linalg.spectral(x, t, omega) * (t.abs().amax((-2, -1), keepdim=True) > noise)
            omega, spin = skew(x.mH @ t), 1.0

        if careful:
            v = double(add_product(t, x, omega, spin - 1)).mul_(-size)
            return _Proposal(self._stable(x, v), m)
        if self.retraction == "cayley":
            y = _linalg.cayley(x, t, omega, size, spin)
        else:
            y = self._quick(x, add_product(t, x, omega, spin - 1) * -size)
        e = _linalg.defect(y)
        doubt = e.abs().max()
        if self.retraction != "cayley":  # these would hide a bad start by mending it
            doubt = doubt + _linalg.defect(x).abs().max()
        return _Proposal(y, m, doubt, e)

    def _accept(self, proposal: _Proposal, doubt: float) -> Tensor | None:
        y, e = proposal.point, proposal.defect
        if e is None:
            return super()._accept(proposal, doubt)
        exact, mendable = _linalg.defect_limits(y.dtype, e.shape[-1])
        if doubt <= exact:
            return y
        if doubt <= mendable:
            return _linalg.repair(y.mT, e).mT if _is_wide(y) else _linalg.repair(y, e)
        return None

    def _cayley_spin(self) -> float | None:
        return _SPIN[self.metric] if self._fused and self.retraction == "cayley" else None


def _require_finite(x: Tensor) -> None:
    if not x.is_meta and not x.isfinite().all():
        raise ValueError("can't project a matrix with NaN or infinite entries: initialise it")


def _is_wide(x: Tensor) -> bool:
    return x.shape[-2] < x.shape[-1]


def _split_(x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """Reduce G to its tangent part T = XΩ + K, in place. Returns T and Ω."""
    b = x.mH @ g
    omega = skew(b)
    return _linalg.add_product_(g, x, b.sub_(omega), -1), omega
