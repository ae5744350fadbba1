"""The line search of the first-order methods."""

import math
from typing import NamedTuple

from torch import Tensor

from ..._numerics.vectors import dot, norm
from .._model import Model, Point
from .._result import Status

_DECREASE = 1e-4
_TRIALS = 60
# Values within this many `Model.noise` of each other are not trusted to differ.
BLUR = 100


class Trial(NamedTuple):
    """A point at `t` times the direction, with the objective's slope in t there."""

    t: float
    point: Point
    slope: float


def search(
    model: Model,
    start: Point,
    direction: Tensor,
    t: float | None,
    flatness: float = math.inf,
    reference: float | None = None,
) -> Trial | Status:
    """A step that meets the strong Wolfe conditions (Nocedal and Wright, 2006, section 3.5).

    Near a minimum, rounding hides the decrease of the value long before that of the gradient. There
    the decrease is judged from the slopes, as by Hager and Zhang (2005).

    Args:
        t: the first trial, or None if the method has no idea of the scale yet.
        flatness: the largest ratio of the last slope to the first. Without it, this backtracks.
        reference: the value to fall below, for a non-monotone search.
    """
    slope, length = dot(start.covector, direction), norm(direction)
    if not (slope < 0 < length < math.inf):
        return Status.STALLED
    reference = start.fun if reference is None else reference
    blur = BLUR * model.noise
    longest = min(model.longest / length, model.space.longest_multiple(start.x, direction))
    t = min(longest, 0.2 * model.size / length if t is None else t)
    low, high = Trial(0.0, start, slope), None
    failure = Status.STALLED
    for _ in range(_TRIALS):
        point = model.move(start, direction if t == 1 else direction * t)
        trial = Trial(t, point, dot(point.covector, direction))
        fell = point.fun <= reference + _DECREASE * t * slope
        level = point.fun <= reference + blur and trial.slope <= -0.9 * slope
        # A wrong gradient also makes short steps look level, but its slope doesn't ease.
        eased = flatness if high is None or point.fun < reference - blur else min(flatness, 0.9)
        if not point.finite:
            high, failure = trial, Status.NON_FINITE
        elif not (fell or level):
            high = trial
        elif abs(trial.slope) <= -eased * slope or (t == longest and trial.slope < 0):
            return trial
        elif trial.slope > 0 or point.fun > low.point.fun + blur:
            high = trial
        else:
            low = trial
        if high is None:
            t = min(longest, _extrapolate(slope, low))
            continue
        t = _interpolate(low, high, blur)
        if high.t - low.t <= 0.01 * low.t or t * length <= model.objective.eps**2 * model.size:
            break
    return low if low.point.fun < start.fun - model.noise else failure


def _extrapolate(slope: float, low: Trial) -> float:
    """Where the slope would vanish, going by its change since t = 0."""
    growth = slope / (slope - low.slope) if low.slope > slope else math.inf
    return low.t * min(max(growth, 1.1), 10.0)


def _interpolate(low: Trial, high: Trial, blur: float) -> float:
    """The minimum of a parabola through two steps, kept off their ends."""
    width = high.t - low.t
    rise = high.point.fun - low.point.fun
    if not high.point.finite:
        share = 0.25
    elif high.slope > 0 and rise <= max(blur, high.slope * width):
        share = low.slope / (low.slope - high.slope)
    elif rise > low.slope * width:
        share = -low.slope * width / (2 * (rise - low.slope * width))
    else:
        share = 0.5
    return low.t + width * min(max(share, 0.05), 0.95)
