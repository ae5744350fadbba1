"""A manifold's operations on one tensor, in the form that the methods need.

The methods pair a tangent vector with a covector by the plain dot product. The covector of a
Euclidean gradient G is the adjoint of `tangent` applied to G: it acts on tangent vectors as G does,
and vanishes at a critical point. The metric only turns covectors into vectors, as a preconditioner
does, so that no inner product costs more than one call.

`Geometry` serves any manifold through its public methods. Its subclasses skip the checks and
conversions of those methods, which on small problems cost more than the objective.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._linalg import add_product, sym
from ..manifolds import (
    GeneralizedStiefel,
    Grassmann,
    Manifold,
    SpecialOrthogonal,
    Sphere,
    Stiefel,
)
from ._vectors import dot, norm

Linear = Callable[[Tensor], Tensor]

# (1 + e)^(−1/2) = Σ _SERIES[k]·eᵏ, which is used up to ‖e‖ = _SHORT.
_SERIES = [math.comb(2 * k, k) / (-4) ** k for k in range(32)]
_SHORT = 0.25


class Constraint(NamedTuple):
    """The equations of a manifold near a point, whose derivative there is A."""

    apply: Linear  # A
    normal: Linear  # A*
    squared: Linear  # the diagonal of A·diag(w)·A*, for weights w
    violation: Callable[[], Tensor]  # the equations' left-hand side
    gain: float = 1.0  # the mean eigenvalue of AA*


class Geometry:
    """Any manifold, for tensors of the shape and dtype of `like`."""

    def __init__(self, manifold: Manifold, like: Tensor) -> None:
        self.manifold = manifold
        self.eps = torch.finfo(like.dtype).eps
        # Whether the metric is the ambient one, in which vectors and covectors are the same.
        self.ambient = type(manifold).inner is Manifold.inner
        # Whether it is at least close to that, so that a method may learn its own scaling instead.
        self.isotropic = self.ambient

    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        return self.manifold.tangent(x, v)

    def cotangent(self, x: Tensor, g: Tensor) -> Tensor:
        """The covector of the Euclidean gradient `g`."""
        if self.ambient:
            return self.tangent(x, g)
        with torch.enable_grad():
            v = torch.zeros_like(x, requires_grad=True)
            return torch.autograd.grad(self.manifold.tangent(x, v), v, g)[0]

    def vector(self, x: Tensor, covector: Tensor) -> Tensor:
        """The tangent vector that the metric pairs with `covector`."""
        return covector if self.ambient else self.manifold.gradient(x, covector)

    def gradient(self, x: Tensor, g: Tensor) -> tuple[Tensor, float]:
        """The covector of `g`, and its norm in the metric."""
        covector = self.cotangent(x, g)
        return covector, abs(dot(covector, self.vector(x, covector))) ** 0.5

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        return self.manifold.retract(x, v)

    def residual(self, x: Tensor) -> float:
        return float(self.manifold.residual(x).max())

    def bending(self, x: Tensor, g: Tensor) -> Linear:
        """The Hessian's term from the manifold's curvature, up to a normal part.

        That is the derivative of `cotangent` along a vector, with the Euclidean gradient held
        at `g` (Absil, Mahony and Trumpf, 2013). Here it is a central difference.
        """
        reach = self.eps ** (1 / 3) * (norm(x) or 1.0)

        def difference(v: Tensor) -> Tensor:
            h = reach / (norm(v) or 1.0)
            ahead, behind = (self.cotangent(self.retract(x, v * t), g) for t in (h, -h))
            return (ahead - behind) / (2 * h)

        return difference

    def constraint(self, x: Tensor) -> Constraint | None:
        """The manifold's equations, where they are known."""
        return None


class _StiefelGeometry(Geometry):
    manifold: Stiefel

    def __init__(self, manifold: Stiefel, like: Tensor) -> None:
        super().__init__(manifold, like)
        self.ambient, self.isotropic = manifold.metric == "euclidean", True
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
            return self.manifold.retract(x, v)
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
    manifold: GeneralizedStiefel  # type: ignore[assignment]

    def __init__(self, manifold: GeneralizedStiefel, like: Tensor) -> None:
        Geometry.__init__(self, manifold, like)
        self.wide = like.shape[-2] < like.shape[-1]
        self.eye = torch.eye(min(like.shape[-2:]), dtype=like.dtype, device=like.device)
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
    return _FAST.get(type(manifold), Geometry)(manifold, like)
