"""The one rule for when a problem has ended, and at which point."""

from collections.abc import Callable
from typing import Any

from .._numerics.numbers import Flags, larger, no, smaller, some, where
from ._goal import Goal, Iterate
from ._model import Model, Point
from ._result import Status

_TOLERANCE = 1e-10  # of `Model.curved`
_RECALIBRATE = 100  # iterations
_PATIENCE_AT_FLOOR = 30  # iterations

Watch = Callable[[Point, Any], bool]  # sees each iterate with its number, and may ask to stop


class Monitor:
    """Follows the iterates from one start, and clears each problem in `Goal.going` as it ends.

    The default tolerance is a fraction of `Model.curved`. That scale changes on the way, so it is
    measured again before any point is said to have converged.

    Attributes:
        status: why each problem has ended, if it has.
        best: the lowest point.
        wanted: the automatic tolerance if rounding were no limit.
        latest: the last point at which the value or the gradient's norm clearly fell.
        lowest_then, advanced: the lowest value up to that point, and its iteration.
        lowest, least: the lowest value so far, and the least norm of the gradient.
        at_floor: whether a stall has counted as success, being at the level of rounding.
        calibrated, reference: the iteration of the last calibration, and its gradient's norm.
    """

    def __init__(self, model: Model, goal: Goal, watch: Watch, start: Point) -> None:
        self.model, self.goal, self.watch = model, goal, watch
        self.status: Any = Status.STALLED
        self.best = self.latest = start
        self.lowest = self.lowest_then = start.fun
        self.least = self.reference = start.grad_norm
        self.wanted, self.enough = 0.0, goal.reduction * start.grad_norm
        self.nit = self.advanced = self.calibrated = 0
        self.at_floor: Flags = False
        # A rough solve makes do with what the last one has measured.
        self._calibrate(start, start.finite, measure=not (goal.reduction and model.noise))
        self._judge(start, True, _PATIENCE_AT_FLOOR)

    def see(self, iterate: Iterate, patience: int) -> None:
        """Take note of an iterate, and end the problems that should end there."""
        point, moved = iterate.point, iterate.moved & self.goal.going
        self._give_up(iterate.stuck, iterate.failure)
        if not some(moved):
            return
        self.nit = self.nit + moved
        due = (self.nit - self.calibrated >= _RECALIBRATE) | (
            point.grad_norm < 1e-4 * self.reference
        )
        about_to_end = self.goal.automatic & (point.grad_norm <= self.goal.gtol)
        self._calibrate(point, moved & (due | about_to_end))
        self._note_progress(point, moved)
        self._judge(point, moved, patience)

    def resume(self, among: Flags, lower: Point) -> bool:
        """Let these problems go on from `lower` if the limits allow, and say whether any does."""
        self.goal.going = among
        if some(among):
            self._apply_limits()
            self.latest = lower.where(self.goal.going, self.latest)
        return some(self.goal.going)

    def _note_progress(self, point: Point, moved: Flags) -> None:
        self.lowest = where(moved & (point.fun < self.lowest), point.fun, self.lowest)
        self.least = smaller(self.least, point.grad_norm)
        # Among values that only rounding tells apart, the smaller gradient is the better point.
        level = self.lowest + 4 * self.model.objective.eps * abs(self.lowest)
        better = (self.best.fun > level) | (point.grad_norm < self.best.grad_norm)
        self.best = point.where(moved & (point.fun <= level) & better, self.best)
        fell = point.fun < self.lowest_then - self.model.noise
        progress = moved & (fell | (point.grad_norm < 0.99 * self.latest.grad_norm))
        self.lowest_then = where(progress, self.lowest, self.lowest_then)
        self.advanced = where(progress, self.nit, self.advanced)
        self.latest = point.where(progress, self.latest)

    def _judge(self, point: Point, moved: Flags, patience: int) -> None:
        """End problems at `point`, each for the first of these reasons that holds."""
        model, goal = self.model, self.goal
        self._end(self.watch(point, self.nit), Status.CALLBACK)
        self._end(moved & (no(point.finite) | model.escaped(point)), Status.NON_FINITE)
        small = point.grad_norm <= larger(goal.gtol, self.enough)
        self._end(moved & small, Status.CONVERGED, point)
        at_floor = self.latest.grad_norm <= 100 * model.objective.eps * model.scale
        patience = where(at_floor, _PATIENCE_AT_FLOOR, patience) + self.nit // 5
        self._give_up(self.nit - self.advanced > patience, Status.STALLED)
        self._apply_limits()

    def _apply_limits(self) -> None:
        self._end(self.nit >= self.goal.max_iter, Status.MAX_ITER)
        self._end(some(self.goal.going) and self.goal.out_of_time(), Status.MAX_TIME)

    def _give_up(self, among: Flags, status: Any) -> None:
        """End problems that can't go on. Without a `gtol`, a stall at rounding level is success."""
        model, goal = self.model, self.goal
        if among is False or not some(among := among & goal.going):
            return
        stalled = among & (status == Status.STALLED) & goal.automatic
        self._calibrate(self.latest, stalled)
        floor = larger(_TOLERANCE * model.curved, 100 * model.objective.eps * model.scale)
        at_floor = stalled & (self.latest.grad_norm <= floor)
        goal.gtol, self.at_floor = where(at_floor, floor, goal.gtol), self.at_floor | at_floor
        self._end(at_floor, Status.CONVERGED, self.latest)
        self._end(among, status)

    def _end(self, among: Flags, status: Any, answer: Point | None = None) -> None:
        if among is not False and some(among := among & self.goal.going):
            self.status = where(among, status, self.status)
            self.goal.going = self.goal.going & no(among)
            self.best = self.best if answer is None else answer.where(among, self.best)

    def _calibrate(self, point: Point, among: Flags, measure: bool = True) -> None:
        if not some(among):
            return
        model, goal = self.model, self.goal
        if measure:
            model.calibrate(point, among)
        self.calibrated = where(among, self.nit, self.calibrated)
        self.reference = where(among, point.grad_norm, self.reference)
        if goal.automatic:
            # The scale follows the stiffest directions. Where they dwarf the objective itself, as
            # for the smallest eigenvalues of a stiffness matrix, go on as far as rounding allows.
            self.wanted = smaller(
                _TOLERANCE / goal.strictness * model.curved, 1e-6 * model.steepness
            )
            rounding = 4 * model.objective.eps * model.scale
            goal.gtol = where(among, larger(self.wanted, rounding), goal.gtol)
