"""The geometry of the built-in manifolds, for the methods' inner loops.

On small problems, the checks and conversions of a manifold's public methods would cost more than
the objective. These classes leave them out, and add the exact curvature and the equations.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._linalg import add_product, sym
from ..manifolds import GeneralizedStiefel, Grassmann, Manifold, SpecialOrthogonal, Sphere, Stiefel
from ._geometry import Constraint, Geometry, Linear
from ._vectors import norm

# (1 + e)^(−1/2) = Σ _SERIES[k]·eᵏ, which is used up to ‖e‖ = _SHORT.
_SERIES = [math.comb(2 * k, k) / (-4) ** k for k in range(32)]
_SHORT = 0.25


class _StiefelGeometry(Geometry):
    """Matrices with XᴴBX = I, where B = I unless `image` says otherwise."""

    def __init__(self, manifold: Manifold, like: Tensor) -> None:
        super().__init__(manifold, like)
        if isinstance(manifold, Stiefel):
            self.ambient, self.isotropic = manifold.metric == "euclidean", True
            self.projects = not isinstance(manifold, Grassmann)
        self.wide = like.shape[-2] < like.shape[-1]
        self.eye = torch.eye(min(like.shape[-2:]), dtype=like.dtype, device=like.device)

    def gram(self, a: Tensor, b: Tensor) -> Tensor:
        """AᴴB, or its mirror image for wide matrices."""
        return b @ a.mH if self.wide else a.mH @ b

    def mix(self, a: Tensor, small: Tensor) -> Tensor:
        """A·small, or its mirror image."""
        return small @ a if self.wide else a @ small

    def image(self, x: Tensor) -> Tensor:
        """BX in the constraint XᴴBX = I."""
        return x

    def add(self, c: Tensor, a: Tensor, small: Tensor, alpha: float) -> Tensor:
        """C + alpha·A·small, or its mirror image."""
        return add_product(c, small, a, alpha) if self.wide else add_product(c, a, small, alpha)

    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        a = self.gram(x, v)
        return self.add(v, x, a + a.mH, -0.5)

    def cotangent(self, x: Tensor, g: Tensor) -> Tensor:
        return self.tangent(x, g)

    def vector(self, x: Tensor, covector: Tensor) -> Tensor:
        return covector if self.ambient else self.add(covector, x, self.gram(covector, x), -1)

    def gradient(self, x: Tensor, g: Tensor) -> tuple[Tensor, float]:
        if self.ambient or not self.isotropic:
            return super().gradient(x, g)
        a = self.gram(x, g)
        covector = self.add(g, x, a + a.mH, -0.5)
        return covector, math.hypot(norm(covector), norm(a - a.mH) / 2)

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        """The manifold's retraction, or for a short step Z(ZᴴZ)^(−1/2) at Z = X + V as a series.

        That takes two long products, corrects the drift of X too, and is as good as any other.
        """
        z = x + v
        e = self.gram(z, self.image(z)).sub_(self.eye)
        size = norm(e)
        if not size <= _SHORT:
            return self.manifold.retract(x, self.tangent(x, v))
        order = int(math.log(self.eps) / math.log(max(size, self.eps**0.75)))
        f, factor = e, _SERIES[order]
        for k in range(order - 1, 0, -1):
            f, factor = add_product(e, e, f, factor / _SERIES[k]), _SERIES[k]
        return self.add(z, z, f, factor)

    def residual(self, x: Tensor) -> float:
        return torch.dist(self.gram(x, self.image(x)), self.eye, math.inf).item()

    def bending(self, x: Tensor, g: Tensor) -> Linear:
        multiplier = -sym(self.gram(x, g))
        return lambda v: self.mix(v, multiplier)

    def constraint(self, x: Tensor) -> Constraint:
        u = self.image(x)
        return Constraint(
            apply=lambda v: sym(self.gram(u, v)),
            normal=lambda multiplier: self.mix(u, multiplier),
            squared=lambda w: sym(self.gram(u.abs().square(), w)),
            violation=lambda: sym(self.gram(x, u) - self.eye) / 2,
        )


class _GrassmannGeometry(_StiefelGeometry):
    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        return self.add(v, x, self.gram(x, v), -1)


class _SphereGeometry(Geometry):
    manifold: Sphere

    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        return torch.addcmul(v, x, self.manifold._dot(x, v), value=-1)

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        z = x + v
        return z * self.manifold._dot(z, z).rsqrt_()

    def residual(self, x: Tensor) -> float:
        return float(self.manifold._dot(x, x).sub_(1).abs_().max())

    def bending(self, x: Tensor, g: Tensor) -> Linear:
        return self.manifold._dot(x, g).neg_().mul

    def constraint(self, x: Tensor) -> Constraint:
        along = self.manifold._dot
        return Constraint(
            apply=lambda v: along(x, v),
            normal=x.mul,
            squared=lambda w: along(x.abs().square(), w),
            violation=lambda: (along(x, x) - 1) / 2,
        )


class _GeneralizedGeometry(_StiefelGeometry):
    def __init__(self, manifold: GeneralizedStiefel, like: Tensor) -> None:
        super().__init__(manifold, like)
        self.b = manifold._gram(like)
        self.last: tuple[Tensor, Tensor] | None = None

    def times(self, v: Tensor) -> Tensor:
        return self.b.times(v.mH).mH if self.wide else self.b.times(v)

    def image(self, x: Tensor) -> Tensor:
        """BX, which several operations at one point share."""
        if self.last is None or self.last[0] is not x:
            self.last = x, self.times(x)
        return self.last[1]

    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        a = self.gram(self.image(x), v)
        return self.add(v, x, a + a.mH, -0.5)

    def cotangent(self, x: Tensor, g: Tensor) -> Tensor:
        a = self.gram(x, g)
        return self.add(g, self.image(x), a + a.mH, -0.5)

    def vector(self, x: Tensor, covector: Tensor) -> Tensor:
        return self.manifold.gradient(x, covector)

    def bending(self, x: Tensor, g: Tensor) -> Linear:
        term = super().bending(x, g)
        return lambda v: term(self.times(v))

    def constraint(self, x: Tensor) -> Constraint:
        gain = float(self.image(x).abs().square().mean()) * max(x.shape[-2:])
        return super().constraint(x)._replace(gain=gain)


# By exact type: a subclass may have changed the geometry.
_FAST: dict[type, Callable[..., Geometry]] = {
    Stiefel: _StiefelGeometry,
    SpecialOrthogonal: _StiefelGeometry,
    Grassmann: _GrassmannGeometry,
    Sphere: _SphereGeometry,
    GeneralizedStiefel: _GeneralizedGeometry,
}


def geometry(manifold: Manifold, like: Tensor) -> Geometry:
    """The fastest geometry of `manifold` for tensors like `like`."""
    return _FAST.get(type(manifold), Geometry)(manifold, like)
