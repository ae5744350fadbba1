"""A product of manifolds, whose points are lists of tensors and whose vectors are flat and real.

The methods pair a tangent vector with a covector by the plain dot product. The metric only turns
covectors into vectors, so that no inner product costs more than one call.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import torch
from torch import Tensor

from .._numerics.numbers import Flags, Number, choose, hypot, larger, no, read, some
from .._numerics.vectors import Linear, dot, gaussian, norm
from ..manifolds import Grassmann
from ..manifolds.base import Manifold, geometry_of
from ._quick import quickest

Parts = Sequence[Tensor]


class Space:
    """The product of `manifolds`, at points shaped like `parts`.

    If `batched`, the first axis of every part counts independent problems. A vector then has a row
    for each, and every number that comes out is an array.
    """

    def __init__(self, manifolds: Sequence[Manifold], parts: Parts, batched: bool = False) -> None:
        self.factors, self.batched = list(map(geometry_of, manifolds)), batched
        self.quick = [quickest(f, x, batched) for f, x in zip(self.factors, parts, strict=True)]
        self.dot: Callable[[Tensor, Tensor], Number] = partial(dot, batched=batched)
        self.norm: Callable[[Tensor], Number] = partial(norm, batched=batched)
        self.ambient = all(factor.ambient for factor in self.factors)
        self.isotropic = all(factor.isotropic for factor in self.factors)
        self.move_projects = all(factor.move_projects for factor in self.factors)
        self.bounded = all(factor.fixed_norm for factor in self.factors)
        self.complex = [x.is_complex() for x in parts]
        shapes = [x.shape[batched:] + (2,) * x.is_complex() for x in parts]
        self.sizes = list(map(math.prod, shapes))
        self.shapes = [(-1, *shape) if batched else shape for shape in shapes]
        # One problem with one real part is usual, and saving its calls is a tenth of a small solve.
        self.plain, self.like = self.complex == [False] and not batched, parts[0]

    def flatten(self, parts: Parts) -> Tensor:
        if self.plain:
            return parts[0].ravel()
        real = [torch.view_as_real(v.resolve_conj()) if v.is_complex() else v for v in parts]
        flat = [v.flatten(int(self.batched)) for v in real]
        return flat[0] if len(flat) == 1 else torch.cat(flat, -1)

    def split(self, flat: Tensor) -> Parts:
        if self.plain:
            return [flat.view_as(self.like)]
        pieces = zip(flat.split(self.sizes, -1), self.shapes, self.complex, strict=True)
        # A complex view must start at an even offset, which a copy does.
        return [
            torch.view_as_complex(v.reshape(shape).clone()) if pairs else v.reshape(shape)
            for v, shape, pairs in pieces
        ]

    def each(self, x: Parts, v: Tensor) -> zip:
        """Each factor, with its parts of a point and of a vector."""
        return zip(self.factors, x, self.split(v), strict=True)

    def gaussian(self, like: Tensor, seed: int) -> Tensor:
        """Normal numbers that are the same each time, for each problem, and not the user's."""
        one = like[0] if self.batched else like
        return gaussian(one, torch.Generator().manual_seed(seed)).expand_as(like)

    def jitter(self, like: Tensor, seed: int = 0) -> Tensor:
        """`gaussian`, with every number brought to about modulus one."""
        numbers = self.gaussian(like, seed)
        return 0.8 * numbers.sgn() + 0.25 * numbers

    def peak(self, values: Tensor) -> Number:
        """Each problem's largest value."""
        if self.batched:
            return read(values.reshape(len(values), -1).amax(1))
        return (values.max() if values.ndim else values).item()

    def tangent(self, x: Parts, v: Tensor) -> Tensor:
        return self.flatten([f.tangent(a, b) for f, a, b in self.each(x, v)])

    def cotangent(self, x: Parts, g: Tensor) -> Tensor:
        if self.plain:
            return self.quick[0].cotangent(x[0], g.view_as(self.like)).ravel()
        parts = zip(self.quick, x, self.split(g), strict=True)
        return self.flatten([f.cotangent(a, b) for f, a, b in parts])

    def measure(self, x: Parts, g: Parts) -> tuple[Tensor, Number]:
        """The covector of the Euclidean gradient `g`, and its norm in the metric."""
        if self.plain:
            covector, size = self.quick[0].measure(x[0], g[0])
            return covector.ravel(), size
        found = [f.measure(a, b, self.batched) for f, a, b in zip(self.quick, x, g, strict=True)]
        covectors, norms = zip(*found, strict=True)
        return self.flatten(covectors), hypot(*norms)

    def vector(self, x: Parts, covector: Tensor) -> Tensor:
        """The tangent vector that the metric pairs with `covector`."""
        if self.ambient:
            return covector
        parts = self.each(x, covector)
        return self.flatten([b if f.ambient else f.gradient(a, b) for f, a, b in parts])

    def move(self, x: Parts, v: Tensor) -> Parts:
        if self.plain:
            return [self.quick[0].move(x[0], v.view_as(self.like))]
        if self.batched:  # a problem that has failed must not upset the others' factorizations
            v = v.nan_to_num(0.0, 0.0, 0.0)
        parts = zip(self.quick, x, self.split(v), strict=True)
        return [f.move(a, b, self.batched) for f, a, b in parts]

    def longest_multiple(self, x: Parts, v: Tensor) -> float:
        """The multiple of `v` that moves a bounded part by its own norm, beside one that isn't.

        A retraction saturates beyond that, and the other part's size may be far larger.
        """
        if self.bounded or len(x) == 1:
            return math.inf
        lengths = [(norm(a), norm(b)) for f, a, b in self.each(x, v) if f.fixed_norm]
        return min((size / step for size, step in lengths if step), default=math.inf)

    def residual(self, x: Parts) -> Number:
        if self.plain:
            return self.peak(self.quick[0].residual(x[0]))
        each = [self.peak(f.residual(a)) for f, a in zip(self.quick, x, strict=True)]
        return reduce(larger, each)

    def curvature(self, x: Parts, g: Tensor) -> Linear:
        """The Hessian's term from the manifolds' curvature, for the Euclidean gradient `g`."""
        terms = [f.curvature(a, b, self.batched) for f, a, b in self.each(x, g)]
        return lambda v: self.flatten([t(b) for t, b in zip(terms, self.split(v), strict=True)])

    def across_symmetry(self, x: Parts, g: Tensor, among: Flags) -> tuple[Linear, bool]:
        """`cotangent`, less any turns of a basis that the gradient `g` of these problems ignores.

        Newton's steps would otherwise chase the small curvature of either sign along them.

        Returns:
            That projection, and whether the metric is the ambient one on its range.
        """
        maps, ambient = [], True
        for quick, (factor, a, b) in zip(self.quick, self.each(x, g), strict=True):
            blind = among & factor.ignores_basis(a, b, self.batched)
            whole = projection = partial(quick.cotangent, a)
            if some(blind):
                projection = partial(quickest(geometry_of(Grassmann()), a).cotangent, a)
            if some(seeing := among & no(blind)):
                projection = partial(_either, blind, projection, whole) if some(blind) else whole
            maps.append(projection)
            ambient = ambient and (factor.ambient or not some(seeing))

        def clean(v: Tensor) -> Tensor:
            return self.flatten([f(part) for f, part in zip(maps, self.split(v), strict=True)])

        return clean, ambient


def _either(flags: Flags, chosen: Linear, otherwise: Linear, v: Tensor) -> Tensor:
    return choose(flags, chosen(v), otherwise(v))
