"""When a run from one start has converged or stalled, and which of its points is best."""

import math

from ._problem import Point, Problem
from ._result import Status

_RECALIBRATE = 100  # iterations


class Monitor:
    """Follows the iterates from one start.

    The default tolerance is a fraction of `Problem.scale`. That scale changes on the way, so it is
    measured again before any point is said to have converged.
    """

    def __init__(self, problem: Problem, start: Point, gtol: float | None, patience: int) -> None:
        self.problem, self.gtol, self.patience = problem, gtol, patience
        self.best = self.flattest = start
        self.lowest = self.record = start.fun
        self.first = start.grad_norm
        self.nit = self.advanced = self.calibrated = 0
        if start.finite:
            self._calibrate(start)

    def see(self, point: Point) -> None:
        self.nit += 1
        noise = self.problem.noise
        self.lowest = min(self.lowest, point.fun)
        # Among values that only rounding tells apart, the smaller gradient is the better point.
        level = self.lowest + noise
        if point.fun <= level and (self.best.fun > level or point.grad_norm < self.best.grad_norm):
            self.best = point
        if point.fun < self.record - noise or point.grad_norm < 0.99 * self.flattest.grad_norm:
            self.record, self.advanced = self.lowest, self.nit
            self.flattest = point
        if self.nit - self.calibrated >= _RECALIBRATE or point.grad_norm < 1e-4 * self.reference:
            self._calibrate(point)

    def verdict(self, point: Point) -> Status | None:
        """Whether the run ends at `point`, the last one seen."""
        if not point.finite:
            return Status.NON_FINITE
        stale = self.gtol is None and self.calibrated < self.nit
        if stale and point.grad_norm <= self.problem.gtol:
            self._calibrate(point)
        if point.grad_norm <= self.problem.gtol:
            self.best = point
            return Status.CONVERGED
        near_floor = self.flattest.grad_norm <= self._floor()
        if self.nit - self.advanced > (30 if near_floor else self.patience) + self.nit // 5:
            return self.give_up(Status.STALLED)
        return None

    def give_up(self, status: Status) -> Status:
        """The status of a run that can't go on. Without a `gtol`, rounding level is convergence."""
        if status is Status.STALLED and self.gtol is None:
            self._calibrate(self.flattest)
            if self.flattest.grad_norm <= self._floor():
                self.best, self.problem.gtol = self.flattest, self._floor()
                return Status.CONVERGED
        return status

    def _floor(self) -> float:
        return 100 * self.problem.objective.eps * self.problem.scale

    def _calibrate(self, point: Point) -> None:
        problem = self.problem
        problem.calibrate(point)
        self.calibrated, self.reference = self.nit, point.grad_norm
        default = max(1e-10, 4 * problem.objective.eps) * problem.scale
        problem.gtol = default if self.gtol is None else self.gtol
        assert not math.isnan(problem.gtol)
