"""Finds a point that meets the constraints, for rounds that were caught outside them.

The violation has local minima above zero, as on a sphere within a box. Without the objective it is
cheap to lower, so many starts can be tried.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

from ..._numerics.vectors import norm
from .._goal import Goal, Method
from .._loop import descend
from .._space import Parts, Space
from .objective import Augmented, AugmentedModel
from .scales import set_scales

STARTS = 20
_ITERATIONS = 200  # from each of them


def find_haven(
    objective: Augmented, space: Space, x: Parts, methods: Sequence[Method], goal: Goal
) -> Parts | None:
    """Lower the violation alone, from `x` and from points far apart, until none is left."""
    sets = [copy(piece) for piece in objective.pieces if piece.is_set]
    violation = Augmented(objective.unknowns, None, None, None, sets)
    violation.needs_every_part = False
    set_scales(violation, space, x)
    for seed in range(STARTS):
        alone = replace(goal, gtol=0.0, automatic=True, max_iter=_ITERATIONS, going=True)
        end = descend(AugmentedModel(violation, space, x), methods, alone, lambda *_: False).point
        if end.finite and AugmentedModel(objective, space, end.x).evaluate(end.x).finite:
            gaps = zip(sets, end.reading.estimates, strict=True)
            if all(norm(mu / piece.rho / piece.spread) <= objective.eps**0.5 for piece, mu in gaps):
                return end.x
        if goal.out_of_time():
            break
        x = _far_from(space, x, seed)
    return None


def _far_from(space: Space, x: Parts, seed: int) -> Parts:
    flat = space.flatten(x)
    step = space.tangent(x, space.gaussian(flat, seed))
    length = (2 if space.bounded else 1) * (norm(flat) or 1.0)
    return space.move(x, step * (length / (norm(step) or 1.0)))
