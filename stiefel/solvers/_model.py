"""The model of an objective on a space: its value, gradient, Hessian product and rounding."""

import math
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._numerics.numbers import (
    Flags,
    Number,
    choose,
    finite,
    hypot,
    larger,
    no,
    nonzero,
    ratio,
    smaller,
    some,
    sqrt,
    times,
    where,
)
from .._numerics.vectors import Linear, norm
from ..manifolds._orthonormal import OrthonormalGeometry
from ._objective import Objective, Product
from ._space import Parts, Space

_COARSEST = 1e-2  # the gradient's rounding over `Model.curved`, past which no minimum can be told
_FLAT = 40  # a `Model.curved` of so many roundings may be nothing else


@dataclass(slots=True)
class Point:
    """A point with its value and its Euclidean gradient, and that gradient's covector and norm."""

    x: Parts
    fun: Number
    egrad: Tensor
    covector: Tensor
    grad_norm: Number
    product: Product | None = None
    corrected: Flags = False  # whether it is off the straight step that led to it
    reading: Any = None  # what else a subclass of the model has found there

    @property
    def finite(self) -> Flags:
        return (abs(self.fun) < math.inf) & (abs(self.grad_norm) < math.inf)

    def where(self, flags: Flags, otherwise: "Point") -> "Point":
        """This point for some problems, and another for the rest. A mixture has no `product`."""
        if flags is True or not some(no(flags)):
            return self
        if not some(flags):
            return otherwise
        return Point(
            [choose(flags, a, b) for a, b in zip(self.x, otherwise.x, strict=True)],
            where(flags, self.fun, otherwise.fun),
            choose(flags, self.egrad, otherwise.egrad),
            choose(flags, self.covector, otherwise.covector),
            where(flags, self.grad_norm, otherwise.grad_norm),
            corrected=where(flags, self.corrected, otherwise.corrected),
        )


class Model:
    """The objective on a space, at points of about the size of `x0`. Numbers are per problem.

    Attributes:
        size: the Frobenius norm of a typical point.
        longest: the norm of the longest step worth trying.
        scale: the gradient's rounding error over ε, as `calibrate` last found it.
        curved: the curvature's share of that. The rest is from the gradient's normal part.
        steepness: the Euclidean gradient's share of `scale`, or |f|/‖x‖ if that is more.
        reach: the length of a finite difference, over ‖x‖.
        noise: about the rounding error of the objective's value.
        movable: whether the tangent space holds more than zero.
        weights: after `balance`, the factor that evens out each entry's part with the stiffest.
        memory: what L-BFGS has learned, which serves its next descent on this model too.
    """

    smooth = True

    def __init__(self, objective: Objective, space: Space, x0: Parts) -> None:
        self.objective, self.space = objective, space
        self.begin_at(x0)
        self.scale = self.curved = self.steepness = self.noise = self.reach = 0.0 * self.size
        self.movable: Flags = True
        self.weights: Tensor | None = None
        self.memory: Any = None

    def begin_at(self, x0: Parts) -> None:
        space, eps = self.space, self.objective.eps
        self.x0, self.size = x0, nonzero(space.norm(space.flatten(x0)))
        self.longest = self.size if space.bounded else larger(self.size, 1.0) / eps**2

    @property
    def has_parts(self) -> bool:
        """Whether x0 has several, which may be in very different units."""
        return len(self.objective.unknowns.names) > 1

    @property
    def stiffness(self) -> Number:
        """About the norm of the Hessian. Dividing by it keeps products within range."""
        return nonzero(self.scale / self.size)

    def flatness(self, point: Point) -> Number:
        """The curvature, over `stiffness`, up to which a direction counts as flat.

        Along a symmetry of the objective, the curvature is about as large as the gradient.
        """
        return 4 * point.grad_norm / smaller(self.size, 1.0) / self.stiffness

    def escaped(self, point: Point) -> Flags:
        """Whether `point` is on its way to infinity, after an objective with no minimum."""
        space = self.space
        return not space.bounded and space.norm(space.flatten(point.x)) > self.longest / 2

    def evaluate(self, x: Parts, graph: bool = False) -> Point:
        value, grads, product = self.objective.evaluate(x, graph)
        covector, size = self.space.measure(x, grads)
        if some(size < 1e4 * self.objective.eps * self.scale):
            # What rounding leaves of the normal part is no longer small beside the rest.
            covector, size = self.space.measure(x, self.space.split(covector))
        return Point(x, value, self.space.flatten(grads), covector, size, product)

    def move(self, point: Point, step: Tensor, graph: bool = False) -> Point:
        """The point along the tangent vector `step`."""
        return self.evaluate(self.space.move(point.x, step), graph)

    def precondition(self, point: Point, covector: Tensor) -> Tensor:
        """The tangent vector for a covector: by the user's preconditioner, or by the metric."""
        space = self.space
        if self.objective.precondition is None:
            return space.vector(point.x, covector)
        parts = self.objective.call("precondition", point.x, space.split(covector))
        vector = space.tangent(point.x, space.flatten(parts))
        if covector is point.covector and not space.dot(covector, vector) > 0:
            raise ValueError(
                "precondition is not positive definite: ⟨grad, precondition(x, grad)⟩ "
                f"is {space.dot(covector, vector):.1e}. It should approximate the Hessian's inverse"
            )
        return vector

    def hessian(self, point: Point, clean: Linear | None = None) -> Linear:
        """The Riemannian Hessian, as a map from tangent vectors to covectors.

        `clean` projects on the covectors, or on a part of them.
        """
        space, x = self.space, point.x
        curvature, project = space.curvature(x, point.egrad), clean or partial(space.cotangent, x)

        def apply(v: Tensor) -> Tensor:
            self.objective.products += 1
            product = point.product(space.split(v)) if point.product else None
            if product is None:
                return self.difference(point, v, self.reach, project)
            image = project(space.flatten(product) + curvature(v))
            if space.batched and some(failed := point.finite & no(finite(space.norm(image)))):
                return choose(failed, self.difference(point, v, self.reach, project), image)
            return image

        return apply

    def difference(
        self, point: Point, v: Tensor, reach: Number = 0.0, clean: Linear | None = None
    ) -> Tensor:
        """The Hessian's product with `v`, by a forward difference over reach·‖x‖, or √ε·‖x‖."""
        space, length = self.space, self.space.norm(v)
        if not some(length != 0):
            return v
        reach = nonzero(reach, math.sqrt(self.objective.eps))
        reach = reach * nonzero(space.norm(space.flatten(point.x)), self.size)
        change = self.move(point, times(v, ratio(reach, length))).covector - point.covector
        return times(clean(change) if clean else space.cotangent(point.x, change), length / reach)

    def calibrate(self, point: Point, among: Flags = True) -> None:
        """Measure these problems' `scale` and `noise` near `point`, with one more evaluation.

        Rounding x changes the gradient by ε·‖H(x∘ξ)‖ for random ξ, and projecting it loses
        ε·‖egrad‖. Their sum over ε is a scale that holds for a start at the solution, for a
        minimum of zero and for an objective with a constant added, where ‖grad f(x₀)‖ or |f| fail.
        """
        space, norm, eps = self.space, self.space.norm, self.objective.eps
        probe, projection = self.probe(point), self._projection_loss(point)
        reach, longer = math.sqrt(eps), among
        while some(longer):
            change = self.difference(point, probe, reach).nan_to_num(0.0, 0.0, 0.0)
            curved = self.grad_norm(point.x, change)
            # A large normal part adds to a difference's rounding, and calls for a longer one.
            best = smaller(sqrt(eps * projection / nonzero(curved, math.inf)), 0.1)
            longer = among & (best > 3 * reach)
            reach = where(longer, best, reach)
        noise = eps * (self._terms(point) + abs(space.dot(change, probe)))
        steepness = larger(projection, abs(point.fun) / nonzero(norm(probe), self.size))
        movable = norm(space.tangent(point.x, probe)) > 0.5 * norm(probe)
        usable = finite(curved + projection + noise)
        self.scale = where(among, where(usable, curved + projection, 0.0), self.scale)
        self.curved = where(among, where(usable, curved, 0.0), self.curved)
        self.noise = where(among, where(usable, noise, 0.0), self.noise)
        self.steepness = where(among, steepness, self.steepness)
        self.reach = where(among, reach, self.reach)
        self.movable = where(among, movable, self.movable)

    def is_imprecise(self) -> Flags:
        """Whether the gradient's rounding hides its change over much of the space."""
        rounding = self.objective.eps * self.scale
        # All square bases have one span, so a function of spans is rightly constant there.
        pairs = zip(self.space.factors, self.x0, strict=True)
        square = all(
            isinstance(f, OrthonormalGeometry) and x.size(-2) == x.size(-1) for f, x in pairs
        )
        constant = square & (self.curved <= _FLAT * rounding)
        return self.movable & no(constant) & (4 * rounding > _COARSEST * self.curved)

    def resolution(self, point: Point) -> Number:
        """The least change of the value that is not rounding, by its scatter over a few ε of x."""
        space, flat = self.space, self.space.flatten(point.x)
        near = flat + flat * space.jitter(flat, 2) * (2 * torch.finfo(flat.dtype).eps)
        change = self.objective.evaluate(space.split(near))[0] - point.fun
        scatter = where(finite(change), abs(change - space.dot(point.egrad, near - flat)), 0.0)
        return 4 * (scatter + self.objective.eps * self._terms(point))

    def balance(self, point: Point) -> None:
        """Measure each part's own curvature, since parts may be in very different units."""
        space = self.space
        if not self.has_parts or self.objective.precondition is not None:
            return
        hessian, curvatures = self.hessian(point), []
        probes = self.probe(point).split(space.sizes, -1)
        for i, (probe, count) in enumerate(
            zip(probes, self.objective.unknowns.counts, strict=True)
        ):
            alone = [p if k == i else torch.zeros_like(p) for k, p in enumerate(probes)]
            image = hessian(torch.cat(alone, -1)).split(space.sizes, -1)[i]
            # The parts of a stack share one product, and each gets a curvature of its own.
            lengths = [
                norm(v.reshape(count, -1), batched=True) if count > 1 else space.norm(v)
                for v in (image, probe)
            ]
            curvature = lengths[0] / nonzero(lengths[1])
            curvatures.append(where(finite(curvature), curvature, 0.0))
        stiffest = reduce(
            larger, curvatures if space.batched else [float(np.max(c)) for c in curvatures]
        )
        weights = []
        for probe, curvature in zip(probes, curvatures, strict=True):
            share = smaller(ratio(stiffest, curvature, 1.0), self.objective.eps**-2)
            rows = torch.ones_like(probe if space.batched else probe.view(np.size(share), -1))
            weights.append(times(rows, share).view_as(probe))
        self.weights = torch.cat(weights, -1)

    def balanced(self, point: Point, covector: Tensor) -> Tensor:
        """`precondition`, with the parts evened out."""
        vector = self.precondition(point, covector)
        return vector if self.weights is None else vector * self.weights

    def grad_norm(self, x: Parts, covector: Tensor) -> Number:
        """A covector's norm, in the units of `Point.grad_norm`."""
        return self.space.measure(x, self.space.split(covector))[1]

    def shown(self, point: Point) -> Number:
        """The value that the history and the callback get."""
        return point.fun

    def finish(self, point: Point) -> Point:
        """The answer, given the best iterate."""
        return point

    def _terms(self, point: Point) -> Number:
        """|f| + Σ|gᵢxᵢ|, about the size of the terms whose rounding shows in the value."""
        return abs(point.fun) + self.space.dot(point.egrad.abs(), self.space.flatten(point.x).abs())

    def _projection_loss(self, point: Point) -> Number:
        """The rounding error of projecting the Euclidean gradient, over ε."""
        space, egrad = self.space, point.egrad
        # A mask drops entries exactly, where a curved manifold subtracts its normal part.
        parts = zip(space.factors, space.split(egrad), space.split(point.covector), strict=True)
        loss = hypot(*(space.norm(c if factor.linear else g) for factor, g, c in parts))
        if space.isotropic:
            return loss
        sample = space.cotangent(point.x, space.jitter(egrad) * egrad)
        return loss * (self.grad_norm(point.x, sample) / nonzero(space.norm(sample)))

    def probe(self, point: Point) -> Tensor:
        """A random tangent vector with entries about as large as those of x, but never zero."""
        space, norm, parts = self.space, self.space.norm, []
        for factor, x, x0 in zip(space.factors, point.x, self.x0, strict=True):
            entries = math.prod(x.shape[space.batched :])
            typical = nonzero(larger(norm(x), norm(x0)) / math.sqrt(entries))
            least = times(torch.ones_like(x.real), typical * (0.1 if factor.fixed_norm else 1e-4))
            spread = space.jitter(x) * (x.abs() + least)
            v = factor.tangent(x, spread)
            # In few dimensions a random vector may be all but normal.
            parts.append(v if factor.linear else times(v, norm(spread) / nonzero(norm(v))))
        return space.flatten(parts)
