"""Before a small gradient counts as success: is there a lower point that it doesn't show?

Near a saddle, or in a valley whose walls are steep enough for their rounding to hide its slope,
there is. Only a value that really is lower counts, so an inexact Hessian costs time at worst.
"""

import math
from dataclasses import replace
from functools import partial

from torch import Tensor

from .._numerics.numbers import (
    Flags,
    Number,
    choose,
    finite,
    larger,
    no,
    over,
    smaller,
    some,
    times,
    where,
)
from ._goal import Goal
from ._lanczos import lowest_curvature
from ._methods.trust_region import attempt, first_radius, newton_step
from ._model import Model, Point

_NEWTON_PRODUCTS = 30
_TRIALS = 8
# The most products of the look for saddles, and the most at a point with exact zeros. Those are
# the mark of a symmetry that has held the whole descent.
_LANCZOS_PRODUCTS, _SYMMETRIC_PRODUCTS = 24, 150


class SecondLook:
    """The looks of one descent.

    Attributes:
        curvature: the lowest that each problem's last look found, or NaN.
        found_valley: whether Newton's step has found a lower point.
        radius: of the last step that did, or 0.
    """

    def __init__(self, model: Model, goal: Goal) -> None:
        self.model, self.found_valley = model, False
        self.goal = replace(goal, deadline=math.inf)  # a look that is cut short would find nothing
        self.curvature: Number = math.nan
        self.radius: Number = 0.0

    def lower(self, point: Point, among: Flags, wanted: Number) -> tuple[Point, Flags]:
        """A lower point for some of these problems, and which ones they are.

        Args:
            wanted: the tolerance on the gradient if rounding were no limit.
        """
        model, goal = self.model, self.goal
        self.curvature = where(among, math.nan, self.curvature)
        # Below the tolerance that was wanted, only parts in different units can hide anything.
        in_doubt = among & goal.automatic & ((point.grad_norm > wanted) | model.has_parts)
        if not (model.smooth and some(among if goal.escape_saddles else in_doubt)):
            return point, False
        point = replace(point, product=model.objective.exact_product(point.x))
        model.balance(point)
        lower, found = self._along_valley(point, in_doubt & (point.grad_norm > 0))
        self.found_valley |= some(found)
        if goal.escape_saddles and some(rest := among & no(found)):
            below, escaped = self._off_saddle(point, rest)
            lower, found = below.where(escaped, lower), found | escaped
        return lower, found

    def _along_valley(self, point: Point, searching: Flags) -> tuple[Point, Flags]:
        """Newton's step, within ever smaller radii."""
        model, lower, found = self.model, point, False
        if not some(searching):
            return lower, found
        margin = model.resolution(point)
        radius = larger(first_radius(model, point), 4 * self.radius)
        for _ in range(_TRIALS):
            newton = newton_step(model, self.goal, point, searching, radius, 1e-4, _NEWTON_PRODUCTS)
            searching = searching & (newton.decrease > margin) & finite(newton.decrease)
            if not some(searching):
                break
            trial = attempt(model, point, newton, searching)
            fell = searching & trial.finite & (trial.fun < point.fun - margin)
            self.radius = where(fell, newton.radius, self.radius)
            lower, found, searching = trial.where(fell, lower), found | fell, searching & no(fell)
            if not some(searching):
                break
            radius = newton.radius / 4
        return lower, found

    def lowest(self, point: Point, among: Flags, brief: bool = False) -> tuple[Flags, Tensor]:
        """Which of these problems have negative curvature, and their lowest one's direction."""
        model, space, eps = self.model, self.model.space, self.model.objective.eps
        clean = partial(space.cotangent, point.x)
        start = clean(space.gaussian(point.covector, 1))
        among = among & (space.norm(start) > 100 * eps * math.sqrt(start.shape[-1]))  # can it move?
        if not some(among):
            return False, start
        plain = space.isotropic and not model.has_parts and model.objective.precondition is None
        has_zeros = not brief and sum(space.peak(x == 0) for x in point.x) > 0
        hessian, negative = model.hessian(point), -model.flatness(point) - 10 * eps
        lowest, direction = lowest_curvature(
            lambda v: over(hessian(v), model.stiffness),
            clean,
            choose(among, clean(start), 0.0),
            None if plain else partial(model.balanced, point),
            negative,
            where(has_zeros, _SYMMETRIC_PRODUCTS, _LANCZOS_PRODUCTS),
        )
        self.curvature = where(among, lowest * model.stiffness, self.curvature)
        return among & (lowest < negative), space.tangent(point.x, direction)

    def _off_saddle(self, point: Point, among: Flags) -> tuple[Point, Flags]:
        """Ever shorter steps along the direction of the lowest curvature, if that is negative."""
        model, space, lower, found = self.model, self.model.space, point, False
        searching, direction = self.lowest(point, among)
        if not some(searching):
            return lower, found
        direction = choose(space.dot(point.covector, direction) > 0, -direction, direction)
        margin, t = (
            model.resolution(point),
            smaller(model.size, 1.0) if space.bounded else model.size,
        )
        while True:
            searching = searching & (-self.curvature * t * t / 2 > margin) & (t > 1e-6 * model.size)
            if not some(searching):
                return lower, found
            t = t / 3
            trial = model.move(point, times(direction, t * searching))
            fell = searching & trial.finite & (trial.fun < point.fun - margin)
            lower, found, searching = trial.where(fell, lower), found | fell, searching & no(fell)
