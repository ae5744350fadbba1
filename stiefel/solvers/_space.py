"""A product of manifolds, whose points are lists of tensors and whose vectors are flat and real.

The methods pair a tangent vector with a covector by the plain dot product. The metric only turns
covectors into vectors, so that no inner product costs more than one call.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._numerics.vectors import Linear, norm
from ..manifolds import Grassmann
from ..manifolds.base import Geometry, Manifold, geometry_of
from ._quick import quickest

Parts = Sequence[Tensor]


class Space:
    """The product of `manifolds`, at points shaped like `parts`."""

    def __init__(self, manifolds: Sequence[Manifold], parts: Parts) -> None:
        self.factors = list(map(geometry_of, manifolds))
        self.quick = list(map(quickest, self.factors, parts))
        self.ambient = all(factor.ambient for factor in self.factors)
        self.isotropic = all(factor.isotropic for factor in self.factors)
        self.move_projects = all(factor.move_projects for factor in self.factors)
        self.bounded = all(factor.fixed_norm for factor in self.factors)
        self.shapes = [(*x.shape, 2) if x.is_complex() else tuple(x.shape) for x in parts]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.complex = [x.is_complex() for x in parts]
        # One real part is the usual case, and saving its calls is a tenth of a small solve.
        self.plain, self.like = self.complex == [False], parts[0]

    def flatten(self, parts: Parts) -> Tensor:
        if self.plain:
            return parts[0].ravel()
        real = [torch.view_as_real(v.resolve_conj()) if v.is_complex() else v for v in parts]
        return torch.cat([v.reshape(-1) for v in real])

    def split(self, flat: Tensor) -> Parts:
        if self.plain:
            return [flat.view_as(self.like)]
        parts = []
        for v, shape, pairs in zip(flat.split(self.sizes), self.shapes, self.complex, strict=True):
            v = v.view(shape)
            # A complex view must start at an even offset.
            parts.append(torch.view_as_complex(v.clone()) if pairs else v)
        return parts

    def tangent(self, x: Parts, v: Tensor) -> Tensor:
        return self.flatten([f.tangent(a, b) for f, a, b in self.each(x, v)])

    def cotangent(self, x: Parts, g: Tensor) -> Tensor:
        if self.plain:
            return self.quick[0].cotangent(x[0], g.view_as(self.like)).ravel()
        return self.flatten([f.cotangent(a, b) for f, a, b in self.each(x, g)])

    def measure(self, x: Parts, g: Parts) -> tuple[Tensor, float]:
        """The covector of the Euclidean gradient `g`, and its norm in the metric."""
        if self.plain:
            covector, size = self.quick[0].measure(x[0], g[0])
            return covector.ravel(), size
        found = [f.measure(a, b) for f, a, b in zip(self.factors, x, g, strict=True)]
        covectors, norms = zip(*found, strict=True)
        return self.flatten(covectors), math.hypot(*norms)

    def vector(self, x: Parts, covector: Tensor) -> Tensor:
        """The tangent vector that the metric pairs with `covector`."""
        if self.ambient:
            return covector
        parts = self.each(x, covector)
        return self.flatten([b if f.ambient else f.gradient(a, b) for f, a, b in parts])

    def move(self, x: Parts, v: Tensor) -> Parts:
        if self.plain:
            return [self.quick[0].move(x[0], v.view_as(self.like))]
        return [f.move(a, b) for f, a, b in self.each(x, v)]

    def reach(self, x: Parts, v: Tensor) -> float:
        """The multiple of `v` that moves a bounded part by its own norm, beside one that isn't.

        A retraction saturates beyond that, and the other part's size may be far larger.
        """
        if self.bounded or len(x) == 1:
            return math.inf
        lengths = [(norm(a), norm(b)) for f, a, b in self.each(x, v) if f.fixed_norm]
        return min((size / step for size, step in lengths if step), default=math.inf)

    def residual(self, x: Parts) -> float:
        each = [f.residual(a) for f, a in zip(self.factors, x, strict=True)]
        return max((r.max() if r.ndim else r).item() for r in each)

    def curvature(self, x: Parts, g: Tensor) -> Linear:
        terms = [f.curvature(a, b) for f, a, b in self.each(x, g)]
        return lambda v: self.flatten([t(b) for t, b in zip(terms, self.split(v), strict=True)])

    def across_symmetry(self, x: Parts, g: Tensor) -> Linear | None:
        """`cotangent`, less any turns of a basis that the gradient `g` ignores, if there are such.

        Newton's steps would otherwise chase the small curvature of either sign along them.
        """
        factors = [reduced(factor, a, b) for factor, a, b in self.each(x, g)]
        if factors == self.factors:
            return None
        return lambda v: self.flatten(
            [f.cotangent(a, b) for f, a, b in zip(factors, x, self.split(v), strict=True)]
        )

    def each(self, x: Parts, v: Tensor) -> zip:
        """Each factor, with its parts of a point and of a vector."""
        return zip(self.factors, x, self.split(v), strict=True)


def reduced(geometry: Geometry, x: Tensor, g: Tensor) -> Geometry:
    """Grassmann's geometry in place of one whose bases the gradient `g` doesn't tell apart."""
    return geometry_of(Grassmann()) if geometry.ignores_basis(x, g) else geometry
