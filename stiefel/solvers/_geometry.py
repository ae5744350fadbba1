"""A manifold's operations on one tensor, in the form that the methods need.

The methods pair a tangent vector with a covector by the plain dot product. The covector of a
Euclidean gradient G is the adjoint of `tangent` applied to G: it acts on tangent vectors as G does,
and vanishes at a critical point. The metric only turns covectors into vectors, as a preconditioner
does, so that no inner product costs more than one call.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..manifolds import Manifold
from ._vectors import dot, norm

Linear = Callable[[Tensor], Tensor]


class Constraint(NamedTuple):
    """The equations of a manifold near a point, whose derivative there is A."""

    apply: Linear  # A
    normal: Linear  # A*
    squared: Linear  # the diagonal of A·diag(w)·A*, for weights w
    violation: Callable[[], Tensor]  # the equations' left-hand side
    gain: float = 1.0  # the mean eigenvalue of AA*


class Geometry:
    """Any manifold, through its public methods, for tensors of the shape and dtype of `like`."""

    def __init__(self, manifold: Manifold, like: Tensor) -> None:
        self.manifold = manifold
        self.eps = torch.finfo(like.dtype).eps
        # Whether the metric is the ambient one, in which vectors and covectors are the same.
        self.ambient = type(manifold).inner is Manifold.inner
        # Whether it is at least close to that, so that a method may learn its own scaling instead.
        self.isotropic = self.ambient
        # Whether `retract` ignores a vector's normal part, so that `tangent` need not come first.
        self.projects = False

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
        size = norm(covector)
        if self.ambient or not 0 < size < math.inf:
            return covector, size
        unit = covector / size
        return covector, size * abs(dot(unit, self.vector(x, unit))) ** 0.5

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
