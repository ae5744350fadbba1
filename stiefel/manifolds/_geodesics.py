"""Geodesics between orthonormal bases, and between their spans, with their derivatives."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from .._base.devices import off_mps
from .._base.internals import has_values
from .._base.precision import double
from .._kernel import rotations as compiled
from .._maps import formulas, logarithms, retractions, rotations
from .._maps.polar import nearest
from .._numerics import linalg
from .._numerics.derivatives import is_tracked, require, with_derivatives_of, with_pullback
from .._numerics.linalg import is_wide, on_tall, orientation
from .._numerics.roots import root
from ._geometry import ambient_inner
from ._mean import batched_mean, weighted_sum


class Geodesics:
    """Those of the canonical or the Euclidean metric. All arguments broadcast."""

    def __init__(self, euclidean: bool) -> None:
        self.euclidean = euclidean

    def admit(self, x: Tensor, proper: bool) -> tuple[Tensor, Tensor]:
        """`x` with its rounding error repaired, and its residual before that."""
        if is_wide(x):
            x, residual = self.admit(x.mT, proper)
            return x.mT, residual
        residual = _residual(x.detach(), proper)
        if is_tracked(x):
            return with_derivatives_of(formulas.repair, _repaired, x), residual
        return _repaired(x, residual), residual

    @on_tall
    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        formula = partial(formulas.geodesic, euclidean=self.euclidean)
        return with_derivatives_of(formula, self._exp, *torch.broadcast_tensors(x, v))

    @on_tall
    def log(self, x: Tensor, y: Tensor) -> Tensor:
        if compiled.takes(x, y):
            v, found = compiled.log(x, y)
            if found:
                return v
        if rotations.fits(x):
            _require_joined(rotations.orientation(x), rotations.orientation(y))
            return rotations.log(x, y)
        gap = partial(formulas.basis_gap, self.euclidean)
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
        functions = self.exp, self.log, formulas.repair, self._guess, self._align
        return batched_mean(points, weights, *functions)

    def _exp(self, x: Tensor, v: Tensor) -> Tensor:
        """The formula's errors grow as ε‖V‖², so a long step takes the stable form."""
        if v.numel() and not v.is_meta and not v.abs().max() * v.shape[-2] ** 0.5 <= 100:
            return retractions.Exponential(self.euclidean).stable(x, v)
        y = _in_double(partial(formulas.geodesic, euclidean=self.euclidean), x, v)
        return linalg.repair(y)

    def _log(self, x: Tensor, y: Tensor) -> Tensor:
        if x.shape[-2] > x.shape[-1]:
            v = logarithms.basis_log(x, y, self.euclidean)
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
        return x @ logarithms.unitary_log(linalg.shift_(x.mH @ (y - x), 1))

    def _squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        v = self.log(x, y)
        return ambient_inner(v, self._lower(x, v))

    def _lower(self, x: Tensor, v: Tensor) -> Tensor:
        """The W with ⟨U, V⟩ = Re tr(UᴴW) for every tangent U."""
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
        solve = partial(_in_double, logarithms.subspace_log)
        return root(solve, formulas.subspace_gap, *torch.broadcast_tensors(x, y))

    def _squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        if x.shape[-2] == x.shape[-1]:
            return super()._squared_distance(x, y)
        return logarithms.squared_angles(x, y)

    def _guess(self, points: Tensor, weights: Tensor) -> Tensor:
        """Towards the leading eigenspace of Σ wXXᴴ, from the heaviest point."""
        m = points.take_along_dim(weights.argmax(-3, keepdim=True), -3)
        for _ in range(5):
            m = linalg.qr((points @ (points.mH @ m) * weights).sum(-3, keepdim=True))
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
    if compiled.takes(x):
        return compiled.residual(x, proper)
    residual = linalg.defect(x).abs().amax((-2, -1))
    return torch.maximum(residual, 1 - orientation(x)) if proper else residual


def _repaired(x: Tensor, residual: Tensor | None = None) -> Tensor:
    """`x` after a Newton–Schulz step, or itself and no copy if it is exact to its last digits."""
    residual = _residual(x, False) if residual is None else residual
    if has_values(x) and (residual <= 16 * torch.finfo(x.dtype).eps).all():
        return x
    return compiled.repair(x) if compiled.takes(x) else linalg.repair(x)


def _require_joined(first: Tensor, second: Tensor) -> None:
    require(
        first * second > 0,
        lambda item: (
            f"there is no logarithm{item}: the two determinants have opposite signs, and "
            "no path joins those. Negate a column of one of them"
        ),
    )
