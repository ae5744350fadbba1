"""Before a small gradient counts as success: is there a lower point that it doesn't show?

Near a saddle, or in a valley whose walls are steep enough for their rounding to hide its slope,
there is. Only a value that really is lower counts, so an inexact Hessian costs time at worst.
"""

import math
from dataclasses import replace

import torch

from .._numerics.vectors import dot, gaussian, norm
from ._lanczos import budget, lowest_curvature
from ._loop import Goal
from ._methods.trust_region import attempt, first_radius, newton_step
from ._model import Model, Point

_NEWTON_PRODUCTS = 30
_TRIALS = 8


class SecondLook:
    """Attributes:
    curvature: the lowest that the last look found, or NaN.
    found_valley: whether Newton's step has found a lower point.
    """

    def __init__(self, model: Model, goal: Goal) -> None:
        self.model, self.goal = model, goal
        self.curvature, self.found_valley = math.nan, False
        self.radius: float | None = None

    def lower(self, point: Point) -> Point | None:
        model, goal = self.model, self.goal
        self.curvature = math.nan
        # Below the tolerance that was wanted, only parts in different units can hide anything.
        in_doubt = goal.automatic and (point.grad_norm > goal.wanted or len(point.x) > 1)
        if not (model.smooth and (in_doubt or goal.escape_saddles)):
            return None
        point = replace(point, product=model.objective.exact_product(point.x))
        model.balance(point)
        if in_doubt and point.grad_norm and (found := self._along_valley(point)):
            self.found_valley = True
            return found
        return self._off_saddle(point) if goal.escape_saddles else None

    def _along_valley(self, point: Point) -> Point | None:
        model, margin = self.model, self.model.resolution(point)
        radius = max(first_radius(model, point), 4 * (self.radius or 0.0))
        for _ in range(_TRIALS):
            newton = newton_step(model, self.goal, point, radius, 1e-4, _NEWTON_PRODUCTS)
            if not margin < newton.decrease < math.inf:
                return None
            trial = attempt(model, point, newton)
            if trial.finite and trial.fun < point.fun - margin:
                self.radius = newton.radius
                return trial
            radius = newton.radius / 4
        return None

    def _off_saddle(self, point: Point) -> Point | None:
        model, space = self.model, self.model.space
        unit, hessian = model.scale / model.size or 1.0, model.hessian(point)

        def precondition(rows: torch.Tensor) -> torch.Tensor:
            return model.balanced(point, rows[0])[None]

        plain = space.isotropic and len(point.x) == 1 and model.objective.precondition is None
        start = space.cotangent(point.x, gaussian(point.covector, torch.Generator().manual_seed(1)))
        if norm(start) <= 100 * model.objective.eps * math.sqrt(len(start)):  # no way to move
            return None
        # Along a symmetry, the curvature is as large as the gradient, and of either sign.
        below = -4 * point.grad_norm / min(model.size, 1) / unit - 10 * model.objective.eps
        lowest, directions = lowest_curvature(
            lambda rows: (hessian(rows[0]) / unit)[None],
            lambda rows: space.cotangent(point.x, rows[0])[None],
            space.cotangent(point.x, start)[None],
            None if plain else precondition,
            start.new_full((1,), below),
            budget(point.x),
        )
        self.curvature = lowest.item() * unit
        if not lowest.item() < below:
            return None
        direction = space.tangent(point.x, directions[0])
        direction = -direction if dot(point.covector, direction) > 0 else direction
        margin, t = model.resolution(point), min(model.size, 1) if space.bounded else model.size
        while -self.curvature * t * t / 2 > margin and t > 1e-6 * model.size:
            trial = model.move(point, direction * (t := t / 3))
            if trial.finite and trial.fun < point.fun - margin:
                return trial
        return None
