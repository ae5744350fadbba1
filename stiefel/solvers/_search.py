"""The descents from all the starts of one call, and the `Result` for the best of their ends."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from .._numerics.numbers import Flags, larger, some, where
from ..manifolds import Stiefel
from ._augmented.objective import Augmented, AugmentedModel
from ._augmented.solver import TermSolver
from ._goal import Goal, Method
from ._kinks import noting_kinks
from ._loop import descend
from ._model import Model, Point
from ._outcome import DETERMINANT_HINT, KINK, UNCERTIFIED, Outcome, explain
from ._record import Record
from ._result import Result, Status
from ._space import Parts
from ._starts import improves, restart
from ._units import uneven_units

_UNIT_CHANGES = 3


class Choice(NamedTuple):
    """The methods that run from each start.

    Attributes:
        in_units: those for uneven unknowns, on which the tolerance of the `usual` can't be trusted.
            There are none if a second look backs that up.
        only_check: whether they must wait for the usual ones' answer, since the user named that.
    """

    usual: list[Method]
    in_units: list[Method]
    only_check: bool = False


class Search:
    """Runs the chosen methods from each start."""

    def __init__(self, choice: Choice, record: Record) -> None:
        self.choice, self.record = choice, record
        self.objective, self.space = record.objective, record.space
        self.nit: Any = 0
        self.has_begun = self.depends_on_bases = False

    def run(self, first: Parts, goal: Goal, restarts: int, generator: Any) -> Result:
        manifolds = self.objective.unknowns.manifolds
        best: Any = None
        for start in range(restarts + 1):
            x = restart(manifolds, first, start, generator, self.space.batched) if start else first
            self.record.start = start
            end = self._solve_from(x, goal)._replace(start=start)
            best = end if best is None else end.where(_beats(end, best, self.model.noise), best)
            cut_short = (end.status == Status.CALLBACK) | (end.status == Status.MAX_TIME)
            late = start < restarts and goal.out_of_time()
            if some(cut_short) or late:
                status = where(cut_short, end.status, Status.MAX_TIME if late else best.status)
                best = best._replace(status=status)
                break
        if self.depends_on_bases:
            warnings.warn(
                "fun depends on the basis and not only on its span, so it has no minimum on "
                "Grassmann: use manifold=stiefel.Stiefel()",
                stacklevel=3,
            )
        pairs = zip(self.space.factors, first, strict=True)
        return self._result(best, not restarts and any(f.two_sided(x) for f, x in pairs))

    def _solve_from(self, x: Parts, goal: Goal) -> Outcome:
        objective, (usual, in_units, only_check) = self.objective, self.choice
        if not (in_units and goal.automatic and objective.precondition is None):
            return self._solve(x, usual, goal)
        if not only_check:
            return self._solve_in_units(x, usual, goal)
        before, end = self.nit, self._solve(x, usual, goal)
        if end.status == Status.CONVERGED and uneven_units(objective, self.space, end.point.x):
            left = replace(goal, max_iter=goal.max_iter - (self.nit - before))
            other = self._solve_in_units(end.point.x, in_units, left)
            margin = objective.eps**0.5 * (abs(end.point.fun) + abs(other.point.fun))
            return other if other.point.fun < end.point.fun - margin else end
        return end

    def _solve_in_units(self, x: Parts, usual: list[Method], goal: Goal) -> Outcome:
        """Solve in units that suit the start, and go on in others if the answer calls for them."""
        objective, unknowns = self.objective, self.objective.unknowns
        end, spent = None, self.nit
        for _ in range(_UNIT_CHANGES):
            units = uneven_units(objective, self.space, x)
            if end is not None and units is None:
                break
            if units is not None:
                x, unknowns.units = list(map(torch.div, x, units)), unknowns.times_units(units)
            left = replace(goal, max_iter=goal.max_iter - (self.nit - spent))
            end = self._solve(x, self.choice.in_units if unknowns.units else usual, left)
            if end.status not in (Status.CONVERGED, Status.STALLED) or not end.point.finite:
                break
            x = end.point.x
        assert end is not None
        end = end._replace(point=replace(end.point, x=unknowns.times_units(end.point.x)))
        unknowns.units = None
        return end

    def _solve(self, x: Parts, methods: list[Method], goal: Goal) -> Outcome:
        objective, space = self.objective, self.space
        if isinstance(objective, Augmented):
            end = TermSolver(objective, space, methods, self._descend).solve(x, goal)
            # Only at the answer do the multipliers of a constraint on spans ignore the basis.
            if end.status == Status.CONVERGED and end.method != "proximal":
                self.depends_on_bases |= _depends_on_bases(self.model, end.point)
            return end
        end = self._descend(Model(objective, space, x), methods, replace(goal))
        if end.method == "subgradient":
            return end._replace(note=UNCERTIFIED)
        return end if space.batched else noting_kinks(end, self.model, KINK)

    def _descend(self, model: Model, methods: Sequence[Method], goal: Goal) -> Outcome:
        self.model = model
        end = descend(model, methods, goal, self._watch)
        self.nit = self.nit + end.nit
        return end

    def _watch(self, point: Point, nit: Any) -> bool:
        model = self.model
        if not (self.has_begun or isinstance(model, AugmentedModel)):
            self.has_begun, self.depends_on_bases = True, _depends_on_bases(model, point)
        return not self.space.batched and self.record.watch(point, model.shown(point), nit)

    def _result(self, best: Outcome, one_sign: bool) -> Result:
        """With `one_sign`, only one of the two signs of a determinant has been searched."""
        objective, unknowns, point = self.objective, self.objective.unknowns, best.point

        def message(status: str, grad_norm: float, gtol: float, note: str) -> str:
            hint = DETERMINANT_HINT if one_sign and status == Status.CONVERGED else ""
            return explain(Status(status), grad_norm, gtol, note) + hint

        def objects(function: Callable[..., Any], *columns: Any) -> Any:
            if not self.space.batched:
                return function(*columns)
            rows = (np.broadcast_to(column, point.fun.shape).tolist() for column in columns)
            return np.array(list(map(function, *rows)), dtype=object).reshape(unknowns.batch)

        size, residual = (
            where(point.finite, point.grad_norm, torch.nan),
            self.space.residual(point.x),
        )
        return Result(
            x=unknowns.export(point.x),
            fun=unknowns.export_numbers(point.fun),
            grad_norm=unknowns.export_numbers(point.grad_norm),
            residual=unknowns.export_numbers(larger(residual, best.violation)),
            nit=unknowns.export_numbers(self.nit),
            nfev=objective.calls,
            seconds=time.perf_counter() - self.record.began,
            start=unknowns.export_numbers(best.start),
            status=objects(Status, best.status),
            message=objects(message, best.status, size, best.gtol, best.note),
            method=best.method,
            history={} if self.space.batched else self.record.history,
            nhev=objective.products,
            curvature=unknowns.export_numbers(best.curvature),
            multipliers=tuple(m.numpy() if unknowns.numpy else m for m in best.multipliers),
        )


def _beats(new: Outcome, old: Outcome, noise: Any) -> Flags:
    if new.feasible != old.feasible:
        return new.feasible
    if not new.feasible:
        return new.violation < old.violation
    return improves(new.standing, old.standing, noise)


def _depends_on_bases(model: Model, point: Point) -> bool:
    """Whether the objective changes as a basis turns, which steps on Grassmann can't follow."""
    norm, allowed = model.space.norm, 10 * model.objective.eps**0.5
    for factor, x, g in model.space.each(point.x, point.egrad):
        if factor.of_spans:
            turning = norm(Stiefel().tangent(x, g) - factor.tangent(x, g))
            if some(point.finite & (turning > allowed * (model.scale + norm(g)))):
                return True
    return False
