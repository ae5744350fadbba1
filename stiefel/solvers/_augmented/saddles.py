"""The second look at a point where the terms' multipliers balance the gradient."""

import math
from dataclasses import replace

from torch import Tensor

from .._goal import Goal
from .._second_look import SecondLook
from .._space import Parts
from .objective import AugmentedModel


def way_down(model: AugmentedModel, goal: Goal, settled: bool) -> tuple[Parts | None, float]:
    """A start near `model.x0` that may lead lower, or None, and the lowest curvature found.

    The first direction respects the kinks. The second ignores them, for a slight kink may be all
    that holds the point on a saddle of the smooth part.

    Args:
        settled: whether rounds have converged at this ρ. If not, it may be too small to trust.
    """
    objective = model.objective
    curvature, direction = _lowest(model, goal)
    with objective.stiffened(1 if settled else 1e4):
        if direction is not None and (lower := _along(model, direction, 1e-4)):
            return lower, curvature
    if direction is not None and settled:
        # It crosses bounds that hold with no force, whichever its sign. Rounds will bend it.
        return model.space.move(model.x0, direction * (1e-2 * _reach(model))), curvature
    with objective.softened():
        direction = _lowest(model, goal, brief=True)[1]
    with objective.stiffened(1 if settled else 1e4):
        return None if direction is None else _along(model, direction, 3e-2), curvature


def _lowest(model: AugmentedModel, goal: Goal, brief: bool = False) -> tuple[float, Tensor | None]:
    """The lowest curvature, and if that is negative its direction."""
    point = model.evaluate(model.x0)
    model.calibrate(point)
    point = replace(point, product=model.objective.exact_product(point.x))
    model.balance(point)
    look = SecondLook(model, goal)
    negative, direction = look.lowest(point, True, brief)
    return look.curvature, direction if negative else None


def _along(model: AugmentedModel, direction: Tensor, shortest: float) -> Parts | None:
    """A lower point on either side, by ever shorter steps."""
    here = model.evaluate(model.x0)
    level = here.fun - model.resolution(here)
    for k in range(1, 1 + math.ceil(math.log(1 / shortest, 4))):
        for sign in (1, -1):
            trial = model.move(here, direction * (sign * 2 * _reach(model) / 4**k))
            if trial.finite and trial.fun < level:
                return trial.x
    return None


def _reach(model: AugmentedModel) -> float:
    return min(model.size, 1.0) if model.space.bounded else model.size
