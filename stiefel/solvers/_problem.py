"""An objective on a space: all that a method sees."""

import math
import time
from collections.abc import Generator
from dataclasses import dataclass

import torch
from torch import Tensor

from ._geometry import Linear
from ._objective import Objective, Product
from ._result import Status
from ._space import Parts, Space
from ._vectors import dot, norm


@dataclass(slots=True)
class Point:
    """A point with its value and its Euclidean gradient, and that gradient's covector and norm."""

    x: Parts
    fun: float
    egrad: Tensor
    covector: Tensor
    grad_norm: float
    product: Product | None = None

    @property
    def finite(self) -> bool:
        return math.isfinite(self.fun) and math.isfinite(self.grad_norm)


# A method yields its starting point and each iterate, and returns why it can't go on.
Iterates = Generator[Point, None, Status]


class Problem:
    """The objective on a space, from one starting point.

    Attributes:
        size: the Frobenius norm of a typical point.
        scale: the size of the terms that make up the gradient, as `calibrate` last found it.
        noise: about the rounding error of the objective's value.
        gtol: the gradient norm that ends the run.
    """

    def __init__(
        self, objective: Objective, space: Space, x0: Parts, deadline: float = math.inf
    ) -> None:
        self.objective, self.space, self.x0, self.deadline = objective, space, x0, deadline
        self.size = norm(space.flatten(x0)) or 1.0
        self.longest = self.size if space.bounded else math.inf
        self.scale = self.noise = self.gtol = 0.0

    def out_of_time(self) -> bool:
        return time.perf_counter() >= self.deadline

    def evaluate(self, x: Parts, graph: bool = False) -> Point:
        value, grads, product = self.objective.evaluate(x, graph)
        return Point(x, value, self.space.flatten(grads), *self.space.gradient(x, grads), product)

    def move(self, point: Point, step: Tensor, graph: bool = False) -> Point:
        """The point along the tangent vector `step`."""
        return self.evaluate(self.space.retract(point.x, step), graph)

    def precondition(self, point: Point, covector: Tensor) -> Tensor:
        """The tangent vector for a covector: by the user's preconditioner, or by the metric."""
        space = self.space
        if self.objective.precondition is None:
            return space.vector(point.x, covector)
        parts = self.objective.call("precondition", point.x, space.split(covector))
        vector = space.tangent(point.x, space.flatten(parts))
        if not dot(covector, vector) > 0 and 0 < norm(covector) < math.inf:
            raise ValueError(
                "precondition is not positive definite: ⟨v, precondition(x, v)⟩ is "
                f"{dot(covector, vector):.1e}. It should approximate the Hessian's inverse"
            )
        return vector

    def hessian(self, point: Point) -> Linear:
        """The Riemannian Hessian, as a map from tangent vectors to covectors."""
        space, x = self.space, point.x
        bending = space.bending(x, point.egrad)

        def apply(v: Tensor) -> Tensor:
            if self.objective.hessp is not None:
                product = self.objective.call("hessp", x, space.split(v))
            elif point.product is not None:
                product = point.product(space.split(v))
            else:
                return self._difference(point, v)
            return space.cotangent(x, space.flatten(product) + bending(v))

        return apply

    def calibrate(self, point: Point) -> None:
        """Measure `scale` and `noise` near `point`, with one more evaluation.

        Rounding x changes the gradient by ε·‖H(x∘ξ)‖ for random ξ, and projecting it loses
        ε·‖egrad‖. Their sum over ε is a scale that holds for a start at the solution, for a
        minimum of zero and for an objective with a constant added, where ‖grad f(x₀)‖ or |f| fail.
        """
        space, spreads = self.space, []
        for manifold, x, x0 in zip(space.manifolds, point.x, self.x0, strict=True):
            typical = max(float(x.norm()), float(x0.norm())) / math.sqrt(x.numel()) or 1.0
            floor = typical * (0.1 if manifold._fixed_norm else 1e-4)
            spreads.append(_signs(x) * (x.abs() + floor))
        probe = space.tangent(point.x, space.flatten(spreads))
        change = space.cotangent(point.x, self._difference(point, probe))
        normal = space.cotangent(point.x, _signs(point.egrad) * point.egrad)
        sizes = [self.measure(point.x, covector) for covector in (change, normal)]
        self.scale = sum(size for size in sizes if math.isfinite(size))
        flat = space.flatten(point.x)
        terms = abs(point.fun) + dot(point.egrad.abs(), flat.abs())
        curvature = abs(dot(change, probe))
        self.noise = self.objective.eps * (terms + (curvature if math.isfinite(curvature) else 0))

    def measure(self, x: Parts, covector: Tensor) -> float:
        """A covector's norm, in the units of `Point.grad_norm`."""
        return abs(dot(covector, self.space.vector(x, covector))) ** 0.5

    def finish(self, point: Point) -> Point:
        """The answer, given the best iterate."""
        return point

    def _difference(self, point: Point, v: Tensor) -> Tensor:
        """The Hessian's product with `v`, by a forward difference of the gradient."""
        length = norm(v)
        if length == 0:
            return v
        reach = math.sqrt(self.objective.eps) * (norm(self.space.flatten(point.x)) or self.size)
        ahead = self.move(point, v * (reach / length))
        return self.space.cotangent(point.x, ahead.covector - point.covector) * (length / reach)


def _signs(like: Tensor) -> Tensor:
    """Random numbers of modulus one: the same each time, and not from the user's generator."""
    noise = torch.randn(like.shape, dtype=like.dtype, generator=torch.Generator().manual_seed(0))
    return noise.sgn().to(like.device)
