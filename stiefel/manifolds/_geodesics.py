"""Geodesics between orthonormal bases, and between their spans, with their derivatives."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from .. import _formulas, _linalg, _logarithms, _retractions, _rotations
from .._derivatives import is_tracked, require, with_derivatives_of, with_pullback
from .._devices import off_mps
from .._linalg import is_wide, on_tall, orientation
from .._polar import nearest
from .._precision import double
from .._roots import root
from .._torch import has_values
from ._geometry import ambient_inner
from ._mean import batched_mean, weighted_sum


class Geodesics:
    """Those of the canonical or the Euclidean metric. All arguments broadcast."""

    def __init__(self, euclidean: bool) -> None:
        self.euclidean = euclidean

    def admit(self, x: Tensor, proper: bool) -> tuple[Tensor, Tensor]:
        """`x` less its rounding, and its residual."""
        if is_wide(x):
            x, residual = self.admit(x.mT, proper)
            return x.mT, residual
        residual = _residual(x.detach(), proper)
        if is_tracked(x):
            return with_derivatives_of(_formulas.settle, _settled, x), residual
        return _settled(x, residual), residual

    @on_tall
    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        formula = partial(_formulas.geodesic, euclidean=self.euclidean)
        return with_derivatives_of(formula, self._exp, *torch.broadcast_tensors(x, v))

    @on_tall
    def log(self, x: Tensor, y: Tensor) -> Tensor:
        if _rotations.is_compiled(x, y):
            v, found = _rotations.compiled_log(x, y)
            if found:
                return v
        if _rotations.fits(x):
            _require_joined(_rotations.orientation(x), _rotations.orientation(y))
            return _rotations.log(x, y)
        gap = partial(_formulas.basis_gap, self.euclidean)
        return root(partial(_in_double, self._log), gap, *torch.broadcast_tensors(x, y))

    def squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        def pullback(g: Tensor, _: Tensor, x: Tensor, y: Tensor) -> Sequence[Tensor]:
            g = -2 * g[..., None, None]
            return g * self._lower(x, self.log(x, y)), g * self._lower(y, self.log(y, x))

        pair = (x.mT, y.mT) if is_wide(x) else (x, y)
        return with_pullback(self._squared_distance, pullback, *torch.broadcast_tensors(*pair))

    def mean(self, points: Tensor, weights: Tensor) -> Tensor:
        if is_wide(points):
            return self.mean(points.mT, weights).mT
        functions = self.exp, self.log, _formulas.settle, self._guess, self._align
        return batched_mean(points, weights, *functions)

    def _exp(self, x: Tensor, v: Tensor) -> Tensor:
        """The formula's errors grow as ε‖V‖², so a long step takes the stable form."""
        if v.numel() and not v.is_meta and not v.abs().max() * v.shape[-2] ** 0.5 <= 100:
            stable = partial(_retractions.stable_geodesic, euclidean=self.euclidean)
            return _retractions.in_double(stable, x, v)
        y = _in_double(partial(_formulas.geodesic, euclidean=self.euclidean), x, v)
        return _linalg.repair(y)

    def _log(self, x: Tensor, y: Tensor) -> Tensor:
        if x.shape[-2] > x.shape[-1]:
            v = _logarithms.basis_log(x, y, self.euclidean)
            require(
                v.isfinite().all((-2, -1)),
                lambda item: (
                    f"the iteration for log{item} has not converged, since the points are "
                    "too far apart: go by way of a point between them, or use Grassmann for spans"
                ),
            )
            return v
        if not x.is_complex():
            _require_joined(orientation(x), orientation(y))
        return x @ _logarithms.unitary_log(_linalg.shift_(x.mH @ (y - x), 1))

    def _squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        v = self.log(x, y)
        return ambient_inner(v, self._lower(x, v))

    def _lower(self, x: Tensor, v: Tensor) -> Tensor:
        if self.euclidean:
            return v
        return v / 2 if x.shape[-2] == x.shape[-1] else v - x @ (x.mH @ v) / 2

    def _guess(self, points: Tensor, weights: Tensor) -> Tensor:
        """The mean in the surrounding space, projected, with the determinant of the first point."""
        total = weighted_sum(points, weights)
        if points.is_complex() or points.shape[-2] > points.shape[-1]:
            return nearest(total)
        first = points[..., 0, :, :]
        return first @ nearest(first.mT @ total, proper=True)

    def _align(self, m: Tensor, points: Tensor) -> Tensor:
        return m


class SubspaceGeodesics(Geodesics):
    """Those of Grassmann's manifold, which are Stiefel's along horizontal vectors."""

    @on_tall
    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        return super().exp(x, v - x @ (x.mH @ v))

    @on_tall
    def log(self, x: Tensor, y: Tensor) -> Tensor:
        if x.shape[-2] == x.shape[-1]:  # both span the whole space
            return 0 * (x + y)
        solve = partial(_in_double, _logarithms.subspace_log)
        return root(solve, _formulas.subspace_gap, *torch.broadcast_tensors(x, y))

    def _squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        if x.shape[-2] == x.shape[-1]:
            return super()._squared_distance(x, y)
        return _logarithms.squared_angles(x, y)

    def _guess(self, points: Tensor, weights: Tensor) -> Tensor:
        """Towards the leading eigenspace of Σ wXXᴴ, from the heaviest point."""
        m = points.take_along_dim(weights.argmax(-3, keepdim=True), -3)
        for _ in range(5):
            m = _linalg.qr((points @ (points.mH @ m) * weights).sum(-3, keepdim=True))
        return m.squeeze(-3)

    def _align(self, m: Tensor, points: Tensor) -> Tensor:
        """The basis of the same span that is nearest to the first point."""
        return m @ nearest(m.mH @ points[..., 0, :, :])


@off_mps
def _in_double(function: Callable[[Tensor, Tensor], Tensor], x: Tensor, other: Tensor) -> Tensor:
    if not x.numel():
        return x.clone()
    return function(double(x), double(other)).to(x.dtype)


def _residual(x: Tensor, proper: bool) -> Tensor:
    if _rotations.is_compiled(x):
        return _rotations.compiled_residual(x, proper)
    residual = _linalg.defect(x).abs().amax((-2, -1))
    return torch.maximum(residual, 1 - orientation(x)) if proper else residual


def _settled(x: Tensor, residual: Tensor | None = None) -> Tensor:
    """`x` after a Newton–Schulz step, or itself and no copy if it is exact to its last digits."""
    residual = _residual(x, False) if residual is None else residual
    if has_values(x) and (residual <= 16 * torch.finfo(x.dtype).eps).all():
        return x
    return _rotations.compiled_repair(x) if _rotations.is_compiled(x) else _linalg.repair(x)


def _require_joined(first: Tensor, second: Tensor) -> None:
    require(
        first * second > 0,
        lambda item: (
            f"there is no logarithm{item}: the two determinants have opposite signs, and "
            "no path joins those. Negate a column of one of them"
        ),
    )
