"""The model of many independent problems at once. A vector is a real row for each problem."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.precision import double
from .._numerics.conjugates import dot
from .._numerics.vectors import Linear
from ..manifolds.base import geometry_of
from ._model import noise_like
from ._objective import Objective, Product
from ._space import Parts, reduced
from ._unknowns import Unknowns


class Stack:
    """A product of manifolds, whose points have one leading dimension for the problems."""

    def __init__(self, unknowns: Unknowns, batch_dims: int) -> None:
        self.factors = list(map(geometry_of, unknowns.manifolds))
        self.shape = unknowns.start[0].shape[:batch_dims]
        self.given = [x.shape for x in unknowns.start]
        self.isotropic = all(factor.isotropic for factor in self.factors)
        # A manifold takes the last two dimensions for one matrix, so they must not be the batch.
        self.items = [(1,) * (batch_dims + 2 - len(s)) + s[batch_dims:] for s in self.given]
        self.complex = [x.is_complex() for x in unknowns.start]
        self.sizes = [math.prod(s) * (1 + c) for s, c in zip(self.items, self.complex, strict=True)]
        self.single = batch_dims == 0

    def stacked(self, parts: Parts) -> list[Tensor]:
        return [x.reshape(-1, *item) for x, item in zip(parts, self.items, strict=True)]

    def unstacked(self, parts: Parts) -> list[Tensor]:
        return [x.reshape(shape) for x, shape in zip(parts, self.given, strict=True)]

    def flatten(self, parts: Parts) -> Tensor:
        real = [torch.view_as_real(v.resolve_conj()) if v.is_complex() else v for v in parts]
        rows = [v.flatten(1) for v in real]
        return rows[0] if len(rows) == 1 else torch.cat(rows, 1)

    def split(self, rows: Tensor) -> list[Tensor]:
        parts = []
        for v, item, pairs in zip(rows.split(self.sizes, 1), self.items, self.complex, strict=True):
            v = torch.complex(v[:, 0::2], v[:, 1::2]) if pairs else v
            parts.append(v.reshape(-1, *item))
        return parts

    def apply(self, method: str, x: Parts, rows: Tensor) -> list[Tensor]:
        """Each factor's `method`, on its parts of a point and a vector."""
        each = zip(self.factors, self.own(x), self.own(self.split(rows)), strict=True)
        return self.stacked([getattr(factor, method)(a, v) for factor, a, v in each])

    def map(self, method: str, x: Parts, rows: Tensor) -> Tensor:
        return self.flatten(self.apply(method, x, rows))

    def own(self, parts: Parts) -> Parts:
        """As the manifolds take them: a lone problem's need not accept batches."""
        return self.unstacked(parts) if self.single else parts

    def residual(self, x: Parts) -> Tensor:
        each = zip(self.factors, self.own(x), strict=True)
        return torch.stack([f.residual(a).reshape(len(x[0]), -1).amax(1) for f, a in each]).amax(0)


class Local:
    """The objective near the points `x` of some problems. `fun` always gets all of them.

    Attributes:
        rows: the numbers of these problems.
        fun, grad_norm: a column each. They are NaN if anything isn't finite.
        fixed: the Euclidean Hessian's product, if it is not to come from the objective.
    """

    fixed: Product | None = None

    def __init__(
        self, objective: Objective, stack: Stack, everyone: Parts, rows: Tensor, graph: bool = False
    ) -> None:
        self.objective, self.stack, self.everyone, self.rows = objective, stack, everyone, rows
        self.is_all = len(rows) == len(everyone[0])
        self.x = self._pick(everyone)
        values: Any
        values, grads, self._product = objective.evaluate(stack.unstacked(everyone), graph)
        self.egrad = stack.flatten(self._pick(stack.stacked(grads)))
        # Twice, since rounding leaves some of a large normal part.
        self.covector = self.clean(self.clean(self.egrad))
        self.fun = torch.as_tensor(values, device=rows.device).reshape(-1, 1)[rows]
        vector = stack.map("gradient", self.x, self.covector)
        self.grad_norm = dot(double(self.covector), double(vector)).abs().sqrt().to(vector.dtype)
        self.finite = self.fun.isfinite() & self.grad_norm.isfinite()

    def clean(self, rows: Tensor) -> Tensor:
        return self.stack.map("cotangent", self.x, rows)

    def at(self, x: Parts) -> "Local":
        """The same problems at other points."""
        return Local(self.objective, self.stack, self.among_all(x), self.rows)

    def moved(self, step: Tensor) -> "Local":
        return self.at(self.stack.apply("move", self.x, step.nan_to_num(0.0, 0.0, 0.0)))

    def among_all(self, x: Parts) -> Parts:
        pairs = zip(self.everyone, x, strict=True)
        return x if self.is_all else [whole.index_copy(0, self.rows, part) for whole, part in pairs]

    def with_exact_hessian(self) -> "Local":
        self._product = self.objective.exact_product(self.stack.unstacked(self.everyone))
        return self

    def across_symmetry(self, unit: Tensor) -> Linear:
        """As `Space.across_symmetry`, where all the problems share one. Otherwise `clean`."""
        stack = self.stack
        each = zip(stack.factors, self.x, stack.split(self.egrad / unit), strict=True)
        factors = [reduced(f, x, g) for f, x, g in each]
        return lambda rows: stack.flatten(
            [f.cotangent(x, v) for f, x, v in zip(factors, self.x, stack.split(rows), strict=True)]
        )

    def hessian(self) -> Linear:
        """The Riemannian Hessian, from tangent vectors to covectors that still need `clean`."""
        stack, objective = self.stack, self.objective
        each = zip(
            stack.factors, stack.own(self.x), stack.own(stack.split(self.egrad)), strict=True
        )
        bendings = [factor.curvature(x, g) for factor, x, g in each]
        everyone = stack.unstacked(self.everyone)

        def apply(v: Tensor) -> Tensor:
            whole = (
                v
                if self.is_all
                else v.new_zeros(len(self.everyone[0]), v.shape[1]).index_copy_(0, self.rows, v)
            )
            parts = stack.unstacked(stack.split(whole))
            product = (
                self.fixed(parts)
                if self.fixed
                else objective.product(everyone, self._product, parts)
            )
            if product is None:
                return self.difference(v)
            bent = [
                bend(part) for bend, part in zip(bendings, stack.own(stack.split(v)), strict=True)
            ]
            total = stack.flatten(self._pick(stack.stacked(product))) + stack.flatten(
                stack.stacked(bent)
            )
            return total

        return apply

    def sizes(self) -> list[Tensor]:
        """The norm of each part's point, or 1 where that is zero."""
        norms = map(norm, self.stack.flatten(self.x).split(self.stack.sizes, 1))
        return [torch.where(size > 0, size, 1) for size in norms]

    def random(self, seed: int) -> Tensor:
        """Numbers of about modulus one, the same for every problem."""
        return noise_like(self.covector[0], seed).expand_as(self.covector)

    def resolution(self) -> Tensor:
        """As `Model.resolution`."""
        flat = self.stack.flatten(self.x)
        near = flat + flat * self.random(2) * (2 * torch.finfo(flat.dtype).eps)
        everyone = self.stack.unstacked(self.among_all(self.stack.split(near)))
        values = self.objective.evaluate(everyone)[0]
        change = torch.as_tensor(values, device=flat.device).reshape(-1, 1)[self.rows] - self.fun
        scatter = (change - dot(self.egrad, near - flat)).abs().nan_to_num(0.0, 0.0)
        return 4 * (
            scatter + self.objective.eps * (self.fun.abs() + dot(self.egrad.abs(), flat.abs()))
        )

    def _pick(self, parts: Parts) -> Parts:
        return parts if self.is_all else [part[self.rows] for part in parts]

    def difference(self, v: Tensor) -> Tensor:
        reach = self.objective.eps**0.5 * sum(self.sizes()) / norm(v).clamp_min(1e-30)
        return self.clean(self.moved(v * reach).covector - self.covector) / reach


def norm(rows: Tensor) -> Tensor:
    """Also where the squares are beyond single precision."""
    return torch.linalg.vector_norm(double(rows), dim=1, keepdim=True).to(rows.dtype)


def choose(mask: Tensor, first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
    """For each problem, its first point or its second."""
    pairs = zip(first, second, strict=True)
    return [torch.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b) for a, b in pairs]
