"""The one loop: from a start to the best point, and why the descent ended there."""

import math
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ._model import Model, Point
from ._outcome import IMPRECISE, Outcome
from ._result import Status

TOLERANCE = 1e-10  # of `Model.curved`
_RECALIBRATE = 100  # iterations
_PATIENCE_AT_FLOOR = 30  # iterations
# A method is slow if it doesn't halve the gradient in so many iterations. Newton's method is no
# better if one step takes so many products. Each time that it isn't, both grow by the factor.
# A window under 30 gives up on L-BFGS before it has learned a diagonal scaling.
_WINDOW, _PRODUCTS, _GROWTH = 40, 80, 8


# A method yields its starting point and each iterate, and returns why it can't go on.
Iterates = Generator[Point, None, Status]


@dataclass
class Goal:
    """When to stop. With `automatic`, the loop keeps `gtol` in step with the model's scale.

    Attributes:
        wanted: the automatic tolerance if rounding were no limit.
        slack: a factor on the tolerance. Above 1, the end is not looked at twice.
    """

    gtol: float
    automatic: bool
    max_iter: int
    deadline: float
    escape_saddles: bool
    wanted: float = 0.0
    slack: float = 1.0

    def out_of_time(self) -> bool:
        return time.perf_counter() >= self.deadline


class Look(Protocol):
    """A search for a lower point than one whose gradient is small: see `SecondLook`."""

    curvature: float
    found_valley: bool

    def lower(self, point: Point) -> Point | None: ...


class Method(NamedTuple):
    name: str
    iterates: Callable[[Any, Goal], Iterates]
    takes: tuple[str, ...]  # of the optional arguments
    max_iter: int
    patience: int  # the iterations without progress that make a stall


def descend(
    model: Model,
    methods: Sequence[Method],
    goal: Goal,
    look: Look,
    watch: Callable[[Point, int], bool],
) -> Outcome:
    """Follow a method's iterates. `watch` sees each with its number, and may ask to stop.

    A second method takes over while the first is slow. Where the gradient has become small, the
    `SecondLook` may still find a lower point, which is then the next iterate.
    """
    first, last = methods[0], methods[-1]
    method, iterates = first, first.iterates(model, goal)
    point = next(iterates)
    monitor = _Monitor(model, point, goal)

    def begin_again() -> Iterates:
        model.x0 = point.x
        fresh = method.iterates(model, goal)
        next(fresh)
        return fresh

    while True:
        status = Status.CALLBACK if watch(point, monitor.nit) else monitor.verdict(point, method)
        if status is None:
            may_change = first is not last and not look.found_valley
            if may_change and monitor.should_change(method is first):
                method = last if method is first else first
                iterates = begin_again()
            try:
                point = next(iterates)
            except StopIteration as end:
                status = monitor.give_up(end.value)
        if status is Status.CONVERGED and goal.slack == 1 and (lower := look.lower(monitor.best)):
            if status := monitor.limit():
                break
            point, method = lower, last if look.found_valley else method
            iterates = begin_again()
            monitor.flattest = point
        elif status:
            break
        monitor.see(point)
    moved = monitor.nit > 0 or status is Status.CONVERGED
    best, note = model.finish(monitor.best) if moved else monitor.best, None
    if status is Status.CONVERGED and goal.automatic and model.is_imprecise():
        status, note = Status.STALLED, IMPRECISE
    return Outcome(best, status, goal.gtol, monitor.nit, method.name, look.curvature, note)


class _Monitor:
    """Follows the iterates from one start.

    The default tolerance is a fraction of `Model.curved`. That scale changes on the way, so it is
    measured again before any point is said to have converged.

    Attributes:
        best: the lowest point.
        flattest: the point of the last progress, in the value or in the gradient's norm.
    """

    def __init__(self, model: Model, start: Point, goal: Goal) -> None:
        self.model, self.goal = model, goal
        self.best = self.flattest = start
        self.lowest = self.record = start.fun
        self.nit = self.advanced = self.products = 0
        self.leniency = 1
        self.least, self.mark = start.grad_norm, math.inf  # of the gradient's norm: now, and before
        if start.finite:
            self._calibrate(start)

    def see(self, point: Point) -> None:
        self.nit += 1
        if self.nit - self.calibrated >= _RECALIBRATE or point.grad_norm < 1e-4 * self.reference:
            self._calibrate(point)
        self.lowest, self.least = min(self.lowest, point.fun), min(self.least, point.grad_norm)
        # Among values that only rounding tells apart, the smaller gradient is the better point.
        level = self.lowest + 4 * self.model.objective.eps * abs(self.lowest)
        if point.fun <= level and (self.best.fun > level or point.grad_norm < self.best.grad_norm):
            self.best = point
        fell = point.fun < self.record - self.model.noise
        if fell or point.grad_norm < 0.99 * self.flattest.grad_norm:
            self.record, self.advanced, self.flattest = self.lowest, self.nit, point

    def verdict(self, point: Point, method: Method) -> Status | None:
        """Whether the run ends at `point`, the last one seen."""
        model = self.model
        if not point.finite or model.escaped(point):
            return Status.NON_FINITE
        if self.goal.automatic and self.calibrated < self.nit and point.grad_norm <= self.goal.gtol:
            self._calibrate(point)
        if point.grad_norm <= self.goal.gtol * self.goal.slack:
            self.best = point
            return Status.CONVERGED
        at_floor = self.flattest.grad_norm <= 100 * model.objective.eps * model.scale
        patience = (_PATIENCE_AT_FLOOR if at_floor else method.patience) + self.nit // 5
        if self.nit - self.advanced > patience:
            return self.give_up(Status.STALLED)
        return self.limit()

    def limit(self) -> Status | None:
        if self.nit >= self.goal.max_iter:
            return Status.MAX_ITER
        return Status.MAX_TIME if self.goal.out_of_time() else None

    def should_change(self, first_order: bool) -> bool:
        """Whether the other of two methods is likely to do better."""
        spent = self.model.objective.products - self.products
        self.products += spent
        if not first_order:
            if spent <= _PRODUCTS * self.leniency:
                return False
            self.leniency, self.mark = self.leniency * _GROWTH, math.inf
            return True
        if self.nit % (_WINDOW * self.leniency):
            return False
        before, self.mark = self.mark, self.least
        return self.least > before / 2

    def give_up(self, status: Status) -> Status:
        """The status of a run that can't go on. Without a `gtol`, rounding level is convergence."""
        model = self.model
        if status is Status.STALLED and self.goal.automatic:
            self._calibrate(self.flattest)
            floor = max(TOLERANCE * model.curved, 100 * model.objective.eps * model.scale)
            if self.flattest.grad_norm <= floor:
                self.best, self.goal.gtol = self.flattest, floor
                return Status.CONVERGED
        return status

    def _calibrate(self, point: Point) -> None:
        model = self.model
        model.calibrate(point)
        self.calibrated, self.reference = self.nit, point.grad_norm
        if not self.goal.automatic:
            return
        # The scale follows the stiffest directions. Where they dwarf the objective itself, as for
        # the smallest eigenvalues of a stiffness matrix, go on as far as rounding allows.
        self.goal.wanted = min(TOLERANCE * model.curved, 1e-6 * model.steepness)
        self.goal.gtol = max(self.goal.wanted, 4 * model.objective.eps * model.scale)
