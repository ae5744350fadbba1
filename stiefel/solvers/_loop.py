"""The one loop: from a start to the best point, and why the descent ended there."""

import math
from collections.abc import Sequence

from .._numerics.numbers import Flags, some, where
from ._goal import Goal, Iterate, Method
from ._model import Model, Point
from ._monitor import Monitor, Watch
from ._outcome import IMPRECISE, Outcome
from ._result import Status
from ._second_look import SecondLook

# A method is slow if it doesn't halve the gradient in so many iterations. Newton's method is no
# better if one step takes so many products. Each time that it isn't, both grow by the factor.
# A window under 30 gives up on L-BFGS before it has learned a diagonal scaling.
_WINDOW, _PRODUCTS, _GROWTH = 40, 80, 8


def descend(model: Model, methods: Sequence[Method], goal: Goal, watch: Watch) -> Outcome:
    """Follow a method's iterates until every problem has ended.

    Where the gradient has become small, the `SecondLook` may still find a lower point, from which
    that problem goes on.
    """
    course, look = _Course(model, methods, goal), SecondLook(model, goal)
    monitor = Monitor(model, goal, watch, course.point)
    unseen: Flags = not goal.reduction
    while True:
        while some(goal.going):
            monitor.see(course.advance(monitor), course.method.patience)
        converged = monitor.status == Status.CONVERGED
        lower, unseen = look.lower(monitor.best, converged & unseen, monitor.wanted)
        if not monitor.resume(unseen, lower):
            break
        course.begin_again(lower, newton_only=look.found_valley)
        monitor.see(Iterate(lower, goal.going), course.method.patience)

    converged, status, note = monitor.status == Status.CONVERGED, monitor.status, ""
    best = model.finish(monitor.best) if some(converged | (monitor.nit > 0)) else monitor.best
    if some(imprecise := converged & goal.automatic & model.is_imprecise()):
        status, note = where(imprecise, Status.STALLED, status), where(imprecise, IMPRECISE, "")
    end = Outcome(best, status, goal.gtol, monitor.nit, look.curvature, note, 0, course.method.name)
    return end._replace(at_floor=monitor.at_floor)


class _Course:
    """The method that is running. Of two, the last takes over while the first is slow."""

    def __init__(self, model: Model, methods: Sequence[Method], goal: Goal) -> None:
        self.model, self.goal, self.first, self.last = model, goal, methods[0], methods[-1]
        self.method, self.iterates = self.first, self.first.iterates(model, goal)
        self.point, self.moved = next(self.iterates).point, True
        self.leniency, self.products, self.mark = 1, 0, math.inf

    def advance(self, monitor: Monitor) -> Iterate:
        if self.first is not self.last and self.moved and self._should_change(monitor):
            self.method = self.last if self.method is self.first else self.first
            self.begin_again(self.point)
        iterate = next(self.iterates)
        self.point, self.moved = iterate.point, iterate.moved
        return iterate

    def begin_again(self, point: Point, newton_only: bool = False) -> None:
        if newton_only:
            self.method = self.first = self.last
        self.point, self.model.x0, self.moved, self.model.memory = point, point.x, True, None
        self.iterates = self.method.iterates(self.model, self.goal)
        next(self.iterates)

    def _should_change(self, monitor: Monitor) -> bool:
        """Whether the other method is likely to do better. Only a lone problem has two."""
        spent = self.model.objective.products - self.products
        self.products += spent
        if self.method is self.last:
            if spent <= _PRODUCTS * self.leniency:
                return False
            self.leniency, self.mark = self.leniency * _GROWTH, math.inf
            return True
        if monitor.nit % (_WINDOW * self.leniency):
            return False
        before, self.mark = self.mark, monitor.least
        return monitor.least > before / 2
