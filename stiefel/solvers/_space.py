"""A product of manifolds, whose points are lists of tensors and whose vectors are flat and real."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..manifolds import Manifold
from ._geometry import Linear
from ._shortcuts import geometry

Parts = Sequence[Tensor]


class Space:
    """The product of `manifolds`, at points shaped like `parts`."""

    def __init__(self, manifolds: Sequence[Manifold], parts: Parts) -> None:
        self.manifolds = manifolds
        self.factors = [geometry(m, x) for m, x in zip(manifolds, parts, strict=True)]
        self.ambient = all(factor.ambient for factor in self.factors)
        self.isotropic = all(factor.isotropic for factor in self.factors)
        self.projects = all(factor.projects for factor in self.factors)
        self.bounded = all(m._fixed_norm for m in manifolds)
        self.shapes = [(*x.shape, 2) if x.is_complex() else tuple(x.shape) for x in parts]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.complex = [x.is_complex() for x in parts]
        self.plain = self.complex == [False]

    def flatten(self, parts: Parts) -> Tensor:
        if self.plain:
            return parts[0].reshape(-1)
        real = [torch.view_as_real(v.resolve_conj()) if v.is_complex() else v for v in parts]
        return torch.cat([v.reshape(-1) for v in real])

    def split(self, flat: Tensor) -> Parts:
        if self.plain:
            return [flat.view(self.shapes[0])]
        parts = []
        for v, shape, pairs in zip(flat.split(self.sizes), self.shapes, self.complex, strict=True):
            v = v.view(shape)
            # A complex view must start at an even offset.
            parts.append(torch.view_as_complex(v.clone()) if pairs else v)
        return parts

    def tangent(self, x: Parts, v: Tensor) -> Tensor:
        return self.flatten([f.tangent(a, b) for f, a, b in self._zip(x, v)])

    def cotangent(self, x: Parts, g: Tensor) -> Tensor:
        return self.flatten([f.cotangent(a, b) for f, a, b in self._zip(x, g)])

    def gradient(self, x: Parts, g: Parts) -> tuple[Tensor, float]:
        """The covector of the Euclidean gradient `g`, and its norm in the metric."""
        if self.plain:
            covector, size = self.factors[0].gradient(x[0], g[0])
            return covector.reshape(-1), size
        covectors, norms = zip(
            *[f.gradient(a, b) for f, a, b in zip(self.factors, x, g, strict=True)], strict=True
        )
        return self.flatten(covectors), math.hypot(*norms)

    def vector(self, x: Parts, covector: Tensor) -> Tensor:
        if self.ambient:
            return covector
        return self.flatten([f.vector(a, b) for f, a, b in self._zip(x, covector)])

    def retract(self, x: Parts, v: Tensor) -> Parts:
        if self.plain:
            return [self.factors[0].retract(x[0], v.view(self.shapes[0]))]
        return [f.retract(a, b) for f, a, b in self._zip(x, v)]

    def residual(self, x: Parts) -> float:
        return max(f.residual(a) for f, a in zip(self.factors, x, strict=True))

    def bending(self, x: Parts, g: Tensor) -> Linear:
        terms = [f.bending(a, b) for f, a, b in self._zip(x, g)]
        return lambda v: self.flatten([t(b) for t, b in zip(terms, self.split(v), strict=True)])

    def _zip(self, x: Parts, v: Tensor) -> zip:
        return zip(self.factors, x, self.split(v), strict=True)
