"""Tells a kink from the other reasons for which a smooth method stalls."""

from ._model import Model, Point
from ._outcome import Outcome
from ._result import Status

_LONGER = 30


def noting_kinks(end: Outcome, model: Model, note: str) -> Outcome:
    """`end`, with the `note` and as no success if it is stuck on a kink of the model."""
    if not ((end.is_stuck or _is_on_a_ridge(end, model)) and has_kink(model, end.point)):
        return end
    return end._replace(
        status=Status.STALLED if end.status == Status.CONVERGED else end.status, note=note
    )


def _is_on_a_ridge(end: Outcome, model: Model) -> bool:
    """Whether a success at exact zeros, where autograd gives abs no slope, has lower neighbours."""
    point = end.point
    if not (
        end.status == Status.CONVERGED and model.movable and any((x == 0).any() for x in point.x)
    ):
        return False
    step = model.probe(point) * model.objective.eps**0.375
    return sum(model.move(point, v).fun - point.fun for v in (step, -step)) < -100 * model.noise


def has_kink(model: Model, point: Point) -> bool:
    """Whether the gradient jumps at `point`, and is the same each time that it is asked for.

    A smooth gradient changes in proportion to the length of a step across the point.
    """
    space, eps = model.space, model.objective.eps
    if not (point.finite and model.movable):
        return False
    step = model.probe(point) * eps**0.375
    short, long = (
        space.norm(model.move(point, v).covector - model.move(point, -v).covector)
        for v in (step, _LONGER * step)
    )
    rounding = 1e3 * eps * max(space.norm(point.egrad), model.steepness)
    if not short > max(5 * long / _LONGER, rounding):
        return False
    first, second = (model.move(point, step).covector for _ in range(2))
    return space.norm(first - second) < short / 100
