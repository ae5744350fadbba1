"""Nonlinear conjugate gradients."""

from ..._numerics.vectors import dot
from .._goal import Goal, Iterate, Iterates
from .._model import Model
from .._result import Status
from .line_search import search


def cg(model: Model, goal: Goal) -> Iterates:
    """Preconditioned conjugate gradients with β = max(0, min(β_HS, β_DY)) (Dai and Yuan, 2001).

    The last direction is carried along by projection (Sato, 2022).
    """
    point = model.evaluate(model.x0)
    yield Iterate(point)
    descent = direction = -model.precondition(point, point.covector)
    slope = dot(point.covector, direction)
    t: float | None = None
    while True:
        step = search(model, point, direction, t, flatness=0.1)
        if isinstance(step, Status):
            if direction is descent:
                yield Iterate(point, moved=False, stuck=True, failure=step)
                return
            direction, slope, t = descent, dot(point.covector, descent), None
            continue
        old, point = point, step.point
        yield Iterate(point)
        descent = -model.precondition(point, point.covector)
        steepest = dot(point.covector, descent)
        overlap = dot(old.covector, descent)
        rise = step.slope - slope
        beta = max(0.0, min(overlap - steepest, -steepest) / rise) if rise > 0 else 0.0
        gain, slope = step.t * slope, steepest + beta * step.slope
        if beta > 0 and slope < 0:
            direction = descent.add(model.space.tangent(point.x, direction), alpha=beta)
        else:
            direction, slope = descent, steepest
        t = min(gain / slope, 10 * step.t) if slope < 0 else None
