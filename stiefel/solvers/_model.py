"""The model of an objective on a space: its value, gradient, Hessian product and rounding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .._numerics.vectors import Linear, dot, gaussian, norm
from ..manifolds._orthonormal import OrthonormalGeometry
from ..manifolds.base import Geometry
from ._objective import Objective, Product
from ._space import Parts, Space

COARSEST = 1e-2  # the gradient's rounding over `Model.curved`, past which no minimum can be told
FLAT = 40  # a `Model.curved` of so many roundings may be nothing else


@dataclass(slots=True)
class Point:
    """A point with its value and its Euclidean gradient, and that gradient's covector and norm."""

    x: Parts
    fun: float
    egrad: Tensor
    covector: Tensor
    grad_norm: float
    product: Product | None = None
    corrected: bool = False  # whether it is off the straight step that led to it

    @property
    def finite(self) -> bool:
        return math.isfinite(self.fun) and math.isfinite(self.grad_norm)


class Model:
    """The objective on a space, at points of about the size of `x0`.

    Attributes:
        size: the Frobenius norm of a typical point.
        longest: the norm of the longest step worth trying.
        scale: the gradient's rounding error over ε, as `calibrate` last found it.
        curved: the curvature's share of that. The rest is from the gradient's normal part.
        steepness: the same without the share of the curvature, and at least |f|/‖x‖.
        reach: the length of a finite difference, over ‖x‖.
        noise: about the rounding error of the objective's value.
        weights: after `balance`, the factor that evens out each entry's part with the stiffest.
    """

    smooth = movable = True
    weights: Tensor | None = None

    def __init__(self, objective: Objective, space: Space, x0: Parts) -> None:
        self.objective, self.space, self.x0 = objective, space, x0
        self.size = norm(space.flatten(x0)) or 1.0
        self.longest = self.size if space.bounded else max(self.size, 1.0) / objective.eps**2
        self.scale = self.curved = self.steepness = self.noise = self.reach = 0.0

    def escaped(self, point: Point) -> bool:
        """Whether `point` is on its way to infinity, after an objective with no minimum."""
        space = self.space
        return not space.bounded and norm(space.flatten(point.x)) > self.longest / 2

    def evaluate(self, x: Parts, graph: bool = False) -> Point:
        value, grads, product = self.objective.evaluate(x, graph)
        covector, size = self.space.measure(x, grads)
        if size < 1e4 * self.objective.eps * self.scale:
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
        if covector is point.covector and not dot(covector, vector) > 0:
            raise ValueError(
                "precondition is not positive definite: ⟨grad, precondition(x, grad)⟩ "
                f"is {dot(covector, vector):.1e}. It should approximate the Hessian's inverse"
            )
        return vector

    def hessian(self, point: Point, clean: Linear | None = None) -> Linear:
        """The Riemannian Hessian, as a map from tangent vectors to covectors.

        `clean` projects on the covectors, or on a part of them.
        """
        space, x = self.space, point.x
        curvature, project = space.curvature(x, point.egrad), clean or partial(space.cotangent, x)

        def apply(v: Tensor) -> Tensor:
            product = self.objective.product(x, point.product, space.split(v))
            if product is None:
                return self._difference(point, v, project)
            return project(space.flatten(product) + curvature(v))

        return apply

    def calibrate(self, point: Point) -> None:
        """Measure `scale` and `noise` near `point`, with one more evaluation.

        Rounding x changes the gradient by ε·‖H(x∘ξ)‖ for random ξ, and projecting it loses
        ε·‖egrad‖. Their sum over ε is a scale that holds for a start at the solution, for a
        minimum of zero and for an objective with a constant added, where ‖grad f(x₀)‖ or |f| fail.
        """
        space, egrad = self.space, point.egrad
        probes = map(_probe, space.factors, point.x, self.x0)
        probe = space.flatten(list(probes))
        self.movable = norm(space.tangent(point.x, probe)) > 0.5 * norm(probe)
        # A mask drops entries exactly, where a curved manifold subtracts its normal part.
        parts = zip(space.factors, space.split(egrad), space.split(point.covector), strict=True)
        projection = math.hypot(*(norm(c if factor.linear else g) for factor, g, c in parts))
        if not space.isotropic:
            sample = space.cotangent(point.x, noise_like(egrad) * egrad)
            projection *= self.measure(point.x, sample) / (norm(sample) or 1.0)
        eps, self.reach = self.objective.eps, math.sqrt(self.objective.eps)
        while True:
            change = self._difference(point, probe, partial(space.cotangent, point.x))
            change = change.nan_to_num(0.0, 0.0, 0.0)
            self.curved = self.measure(point.x, change)
            # A large normal part adds to a difference's rounding, and calls for a longer one.
            best = min(math.sqrt(eps * projection / (self.curved or math.inf)), 0.1)
            if not best > 3 * self.reach:
                break
            self.reach = best
        self.scale = self.curved + projection
        self.steepness = max(projection, abs(point.fun) / (norm(probe) or self.size))
        terms = abs(point.fun) + dot(egrad.abs(), space.flatten(point.x).abs())
        self.noise = self.objective.eps * (terms + abs(dot(change, probe)))
        if not math.isfinite(self.scale + self.noise):
            self.scale = self.curved = self.noise = 0.0

    def is_imprecise(self) -> bool:
        """Whether the gradient's rounding hides its change over much of the space."""
        rounding = self.objective.eps * self.scale
        constant = has_one_span(self.space.factors, self.x0) and self.curved <= FLAT * rounding
        return self.movable and not constant and 4 * rounding > COARSEST * self.curved

    def resolution(self, point: Point) -> float:
        """The least change of the value that is not rounding, by its scatter over a few ε of x."""
        space, flat = self.space, self.space.flatten(point.x)
        near = flat + flat * noise_like(flat, 2) * (2 * torch.finfo(flat.dtype).eps)
        change = self.objective.evaluate(space.split(near))[0] - point.fun
        scatter = abs(change - dot(point.egrad, near - flat)) if math.isfinite(change) else 0.0
        terms = abs(point.fun) + dot(point.egrad.abs(), flat.abs())
        return 4 * (scatter + self.objective.eps * terms)

    def balance(self, point: Point) -> None:
        """Measure each part's own curvature, since parts may be in very different units."""
        space = self.space
        if len(point.x) == 1 or self.objective.precondition is not None:
            return
        hessian, curvatures = self.hessian(point), []
        probes = space.flatten(list(map(_probe, space.factors, point.x, self.x0))).split(
            space.sizes
        )
        for i, probe in enumerate(probes):
            alone = torch.cat([p if k == i else torch.zeros_like(p) for k, p in enumerate(probes)])
            curvature = norm(hessian(alone).split(space.sizes)[i]) / (norm(probe) or 1.0)
            curvatures.append(curvature if math.isfinite(curvature) else 0.0)
        ratios = [max(curvatures) / c if c else 1.0 for c in curvatures]
        limit = self.objective.eps**-2
        self.weights = torch.cat(
            [torch.full_like(p, min(r, limit)) for p, r in zip(probes, ratios, strict=True)]
        )

    def balanced(self, point: Point, covector: Tensor) -> Tensor:
        """`precondition`, with the parts evened out."""
        vector = self.precondition(point, covector)
        return vector if self.weights is None else vector * self.weights

    def measure(self, x: Parts, covector: Tensor) -> float:
        """A covector's norm, in the units of `Point.grad_norm`."""
        return self.space.measure(x, self.space.split(covector))[1]

    def finish(self, point: Point) -> Point:
        """The answer, given the best iterate."""
        return point

    def _difference(self, point: Point, v: Tensor, project: Linear) -> Tensor:
        """The Hessian's product with `v`, by a forward difference of the gradient."""
        length = norm(v)
        if length == 0:
            return v
        reach = self.reach or math.sqrt(self.objective.eps)
        reach *= norm(self.space.flatten(point.x)) or self.size
        ahead = self.move(point, v * (reach / length))
        return project(ahead.covector - point.covector) * (length / reach)


def has_one_span(factors: Sequence[Geometry], x: Parts) -> bool:
    """Whether all are square bases. A function of their spans is then constant, and rightly so."""
    pairs = zip(factors, x, strict=True)
    return all(isinstance(f, OrthonormalGeometry) and a.shape[-2] == a.shape[-1] for f, a in pairs)


def _probe(geometry: Geometry, x: Tensor, x0: Tensor) -> Tensor:
    """A random tangent vector whose entries are about as large as those of `x`, but never zero."""
    typical = max(norm(x), norm(x0)) / math.sqrt(x.numel()) or 1.0
    spread = noise_like(x) * (x.abs() + typical * (0.1 if geometry.fixed_norm else 1e-4))
    v = geometry.tangent(x, spread)
    # In few dimensions a random vector may be all but normal.
    return v if geometry.linear else v * (norm(spread) / (norm(v) or 1.0))


def noise_like(like: Tensor, seed: int = 0) -> Tensor:
    """Random numbers of about modulus one: the same each time, and not from the user's source."""
    noise = gaussian(like, torch.Generator().manual_seed(seed))
    return 0.8 * noise.sgn() + 0.25 * noise
