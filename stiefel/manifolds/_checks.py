"""From a user's tensors to a geometry's methods, and back."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from .._base.precision import full_precision, widen, working
from .._numerics.derivatives import require
from ..sparse._entries import dense
from ._geometry import Geometry, matrix_dims
from ._mean import normalized


def at_point(geometry: Geometry, name: str, x: Tensor, *vectors: Tensor) -> Tensor:
    """The geometry's method `name` on checked input, computed in at least single precision."""
    method, name = getattr(geometry, name), name.lstrip("_")
    _require_tensors(name, x, *vectors)
    if not geometry.unconstrained:
        geometry.check(x, "x")
    if geometry.linear:  # nothing is rounded, and sparse tensors stay sparse
        return method(x, *vectors)
    if name == "project":
        require(
            _is_finite(x),
            lambda item: (
                f"can't project a tensor with NaN or infinite entries{item}: initialise it"
            ),
        )
    for v in vectors:
        if v.shape[-min(x.ndim, 2) :] != x.shape[-2:]:
            raise ValueError(
                f"{name} got shapes {tuple(x.shape)} and {tuple(v.shape)}: "
                "a vector has the shape of its point"
            )
        if v.is_complex() and not x.is_complex() and name != "inner":  # whose result is real
            raise TypeError(f"{name} got a real x and a complex vector: convert x to {v.dtype}")
    dtype = working(reduce(torch.promote_types, (v.dtype for v in vectors), x.dtype))
    with full_precision() if geometry.multiplies else nullcontext():
        y = method(x.to(dtype), *(dense(v).to(dtype) for v in vectors))
    if name in ("residual", "equations"):
        return y
    return _stored(y, vectors[0].dtype.to_real() if name == "inner" else x.dtype)


def between(geometry: Geometry, name: str, x: Tensor, other: Tensor, *time: Any) -> Tensor:
    """`exp`, `log`, `dist` or `geodesic`, whose arguments broadcast against each other."""
    _require_tensors(name, x, other)
    geometry.check(x, "x")
    geometry.check(other, "v" if name == "exp" else "y")
    rank = min(x.ndim, 2)
    if other.shape[-2:] != x.shape[-2:]:
        hint = ". Give each vector of a batch the shape (1, n)" if 1 in (x.ndim, other.ndim) else ""
        raise ValueError(
            f"{name} got shapes {tuple(x.shape)} and {tuple(other.shape)}: the last two dimensions "
            f"are one point and must agree{hint}"
        )
    dtype = torch.promote_types(x.dtype, other.dtype)
    times = [_times(t, working(dtype).to_real(), x.device) for t in time]
    batches = [t.shape[: t.ndim - rank] for t in (x, other)] + [t.shape for t in times]
    try:
        torch.broadcast_shapes(*batches)
    except RuntimeError:
        raise ValueError(
            f"{name} got batches of shapes {', '.join(str(tuple(b)) for b in batches)}, which "
            "don't broadcast: for all pairs, index one with [:, None]"
        ) from None
    geometry = _for_batches(geometry, rank)
    with full_precision():
        x = geometry.admit(x.to(working(dtype)), "x", x.dtype)
        wide = other.to(working(dtype))
        other = wide if name == "exp" else geometry.admit(wide, "y", other.dtype)
        times = [t.reshape(t.shape + (1,) * rank) if t.ndim else t for t in times]
        y = getattr(geometry, name)(x, other, *times)
    return _stored(y, dtype.to_real() if name == "dist" else dtype)


def over_points(geometry: Geometry, points: Any, weights: Any) -> Tensor:
    """The geometry's `mean` of checked points and weights."""
    if isinstance(points, list | tuple) and points:
        _require_tensors("mean", *points)
        points = torch.stack(points)
    _require_tensors("mean", points)
    if not (points.ndim and len(points)):
        raise ValueError(f"points has shape {tuple(points.shape)}: stack at least one along axis 0")
    geometry.check(points[0], "points[0]")
    stack, rank = widen(points), min(points.ndim - 1, 2)
    weights = normalized(weights, stack, rank)
    geometry = _for_batches(geometry, rank)
    with full_precision():
        m = geometry.mean(geometry.admit_all(stack, points.dtype), weights)
    return _stored(m, points.dtype)


def _for_batches(geometry: Geometry, rank: int) -> Geometry:
    """The geometry, or one that loops for a user's manifold that takes one point at a time."""
    if type(geometry) is Geometry and not geometry.manifold.supports_batches:
        return _OneByOne(geometry, rank)
    return geometry


class _OneByOne(Geometry):
    """Calls a user's methods on each point of a batch in turn. A point has `rank` axes."""

    def __init__(self, geometry: Geometry, rank: int) -> None:
        super().__init__(geometry.manifold, geometry.overridden)
        self.rank = rank

    def project(self, x: Tensor) -> Tensor:
        return self._each(super().project, x)

    def residual(self, x: Tensor) -> Tensor:
        return self._each(super().residual, x)

    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        return self._each(super().tangent, x, v)

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return self._each(super().inner, x, u, v)

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        return self._each(super().exp, x, v)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return self._each(super().log, x, y)

    def _each(self, method: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        tensors = torch.broadcast_tensors(*tensors)
        if tensors[0].ndim == self.rank or not tensors[0].numel():
            return method(*tensors)
        return torch.stack([self._each(method, *item) for item in zip(*tensors, strict=True)])


def _require_tensors(name: str, *given: Any) -> None:
    for t in given:
        if not isinstance(t, Tensor):
            raise TypeError(f"{name} takes tensors or NumPy arrays, not {type(t).__name__}")


def _is_finite(x: Tensor) -> Tensor:
    return (x.detach() * 0).sum(matrix_dims(x)) == 0


def _times(t: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(t, complex | str | None) or (isinstance(t, Tensor) and t.is_complex()):
        raise TypeError(f"t is the share of the way from x to y, a real number, not {t!r}")
    return torch.as_tensor(t, dtype=dtype, device=device)


def _stored(y: Tensor, dtype: torch.dtype) -> Tensor:
    y = y.to(dtype)
    return y.resolve_conj().contiguous() if y.layout == torch.strided else y
