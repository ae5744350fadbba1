"""When a run from one start has converged or stalled, and which of its points is best."""

from ._problem import Point, Problem
from ._result import Status

_TOLERANCE = 1e-10  # of `Problem.scale`
_RECALIBRATE = 100  # iterations
_PATIENCE_AT_FLOOR = 30  # iterations


class Monitor:
    """Follows the iterates from one start.

    The default tolerance is a fraction of `Problem.scale`. That scale changes on the way, so it is
    measured again before any point is said to have converged.

    Attributes:
        best: the lowest point.
        flattest: the point of the last progress, in the value or in the gradient's norm.
    """

    def __init__(self, problem: Problem, start: Point, gtol: float | None, patience: int) -> None:
        self.problem, self.gtol, self.patience = problem, gtol, patience
        self.best = self.flattest = start
        self.lowest = self.record = start.fun
        self.nit = self.advanced = 0
        if start.finite:
            self._calibrate(start)

    def see(self, point: Point) -> None:
        self.nit += 1
        if self.nit - self.calibrated >= _RECALIBRATE or point.grad_norm < 1e-4 * self.reference:
            self._calibrate(point)
        self.lowest = min(self.lowest, point.fun)
        # Among values that only rounding tells apart, the smaller gradient is the better point.
        level = self.lowest + 4 * self.problem.objective.eps * abs(self.lowest)
        if point.fun <= level and (self.best.fun > level or point.grad_norm < self.best.grad_norm):
            self.best = point
        fell = point.fun < self.record - self.problem.noise
        if fell or point.grad_norm < 0.99 * self.flattest.grad_norm:
            self.record, self.advanced, self.flattest = self.lowest, self.nit, point

    def verdict(self, point: Point) -> Status | None:
        """Whether the run ends at `point`, the last one seen."""
        problem = self.problem
        if not point.finite or problem.escaped(point):
            return Status.NON_FINITE
        if self.gtol is None and self.calibrated < self.nit and point.grad_norm <= problem.gtol:
            self._calibrate(point)
        if point.grad_norm <= problem.gtol:
            self.best = point
            return Status.CONVERGED
        at_floor = self.flattest.grad_norm <= 100 * problem.objective.eps * problem.scale
        patience = (_PATIENCE_AT_FLOOR if at_floor else self.patience) + self.nit // 5
        return self.give_up(Status.STALLED) if self.nit - self.advanced > patience else None

    def give_up(self, status: Status) -> Status:
        """The status of a run that can't go on. Without a `gtol`, rounding level is convergence."""
        problem = self.problem
        if status is Status.STALLED and self.gtol is None:
            self._calibrate(self.flattest)
            floor = max(_TOLERANCE, 100 * problem.objective.eps) * problem.scale
            if self.flattest.grad_norm <= floor:
                self.best, problem.gtol = self.flattest, floor
                return Status.CONVERGED
        return status

    def _calibrate(self, point: Point) -> None:
        problem = self.problem
        problem.calibrate(point)
        self.calibrated, self.reference = self.nit, point.grad_norm
        if self.gtol is not None:
            problem.gtol = self.gtol
            return
        # The scale follows the stiffest directions. Where they dwarf the objective itself, as for
        # the smallest eigenvalues of a stiffness matrix, go on as far as rounding allows.
        wanted = min(_TOLERANCE * problem.scale, 1e-6 * problem.steepness)
        problem.gtol = max(wanted, 4 * problem.objective.eps * problem.scale)
