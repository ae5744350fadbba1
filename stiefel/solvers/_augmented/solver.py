"""From one start to a certified answer, for a problem with terms or constraints."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from .._goal import Goal, Method
from .._kinks import noting_kinks
from .._methods.proximal import PenalizedModel
from .._model import Model
from .._outcome import KINK_BESIDE_TERMS, Outcome
from .._result import Status
from .._space import Parts, Space
from .exact import exact_point
from .havens import STARTS, find_haven
from .objective import Augmented, AugmentedModel
from .pieces import plain_penalties
from .rounds import Rounds
from .saddles import way_down
from .scales import set_scales

Descend = Callable[[Model, Sequence[Method], Goal], Outcome]

_CUT_SHORT = Status.MAX_ITER, Status.MAX_TIME, Status.CALLBACK
_FIRMNESS = 1e2, 1e3, 1e4  # of the constraints, in the descents from a point that meets them
_UNMET = (
    "the constraints are not met: the largest violation is {:.1e}, and a search from "
    f"{STARTS} places found no point that meets them. It is local, so other starts (restarts=) "
    "may find one, if there is any"
)
_LEFT = (
    "the constraints are not met: the largest violation is {:.1e}. Some points meet them, or very "
    "nearly, but each descent from one has left them: try other starts (restarts=)"
)
_UNSETTLED = (
    "precision ran out before the answer could be certified: the problem is degenerate here, as "
    "when a constraint follows from others, or badly conditioned"
)
_INEXACT = (
    "the answer is stationary, but no point beside it has its zeros and bounds exactly: pass "
    "of=lambda x: x to do without that"
)


class TermSolver:
    """Solves by the proximal method, or in rounds of smooth `methods`.

    Attributes:
        scale: about the size of the objective's changes, as the last descent found it.
        was_caught: whether that descent failed since it couldn't meet a constraint.
    """

    def __init__(
        self, objective: Augmented, space: Space, methods: Sequence[Method], descend: Descend
    ) -> None:
        self.objective, self.space, self.descend = objective, space, descend
        self.methods, self.is_proximal = methods, methods[0].name == "proximal"
        self.scale, self.was_caught = 0.0, False

    def solve(self, x: Parts, goal: Goal) -> Outcome:
        """The end of the descent from `x`, or of one from a lower point that a look has found."""
        end = self._feasible_end(x, goal)
        nit = end.nit
        while end.status == Status.CONVERGED and goal.escape_saddles and self.objective.pieces:
            model = AugmentedModel(self.objective, self.space, end.point.x)
            start, curvature = way_down(model, goal, settled=not self.is_proximal)
            end = end._replace(curvature=curvature)
            if start is None:
                break
            other = self._descend(start, replace(goal, max_iter=goal.max_iter - nit), warm=True)
            nit += other.nit
            margin = 1e-1 * self.objective.eps**0.5 * (abs(end.point.fun) + self.scale)
            if not (other.feasible and other.point.fun < end.point.fun - margin):
                cut_short = other.status not in (Status.CONVERGED, Status.STALLED)
                return end._replace(status=other.status) if cut_short else end
            end = other
        return end

    def _feasible_end(self, x: Parts, goal: Goal) -> Outcome:
        """The end of the descent from `x`, or if that was caught outside, of one from within."""
        end = self._descend(x, goal, warm=False)
        if not (self.was_caught and end.point.finite):
            return end
        x = end.point.x if end.status == Status.STALLED else x
        if not (haven := find_haven(self.objective, self.space, x, self.methods, goal)):
            return end._replace(status=Status.MAX_TIME) if goal.out_of_time() else end
        for firmness in _FIRMNESS:
            left = replace(goal, max_iter=goal.max_iter - end.nit)
            other = self._descend(haven, left, warm=False, firmness=firmness)
            end = other._replace(nit=end.nit + other.nit)
            if not self.was_caught:
                return end
        return end if end.feasible else end._replace(note=_LEFT.format(end.violation))

    def _descend(self, x: Parts, goal: Goal, warm: bool, firmness: float = 0.0) -> Outcome:
        if self.is_proximal:
            return self._by_proximal(x, goal)
        if not warm:
            set_scales(self.objective, self.space, x, firmness)
        if not warm and goal.escape_saddles and self._is_poised(x):
            flat = self.space.flatten(x)
            typical = self.space.norm(flat) / len(flat) ** 0.5 or 1.0
            x = self.space.move(x, self.space.tangent(x, self.space.jitter(flat) * (typical / 10)))
            set_scales(self.objective, self.space, x, firmness)
        model = AugmentedModel(self.objective, self.space, x)
        rounds = Rounds(model, lambda model, goal: self.descend(model, self.methods, goal))
        end = rounds.run(goal, warm)
        # Outside the constraints, the objective may also fall faster than their penalty rises.
        self.was_caught = end.status in (Status.STALLED, Status.NON_FINITE) and rounds.was_caught
        self.scale = model.steepness * model.size
        # The first rounds may climb far above a good start. With sets, a low point may be outside.
        if end.status in _CUT_SHORT and not any(piece.is_set for piece in self.objective.pieces):
            end = end._replace(point=model.lowest[1] or end.point)
        return self._finish(model, end, rounds) if end.point.finite else end

    def _is_poised(self, x: Parts) -> bool:
        """Whether the pieces pull on `x` and only symmetry holds it, as at a violation's peak."""
        point = AugmentedModel(self.objective, self.space, x).evaluate(x)
        still = point.grad_norm <= 1e3 * self.objective.eps * self.space.norm(point.egrad)
        return still and any(estimate.any() for estimate in point.reading.estimates)

    def _by_proximal(self, x: Parts, goal: Goal) -> Outcome:
        """Also leaves the pieces as rounds would, for the look."""
        objective = self.objective
        penalties = plain_penalties(objective.pieces, len(x))
        assert penalties is not None
        model = PenalizedModel(objective, self.space, x, penalties)
        with objective.without_terms():
            end = self.descend(model, self.methods, replace(goal))
            end = noting_kinks(end, Model(objective, self.space, x), KINK_BESIDE_TERMS)
        self.scale = model.steepness * model.size
        for piece in objective.pieces:
            assert piece.part is not None
            piece.multiplier = model.subgradients[piece.part]
            piece.rho = x[0].real.new_tensor(100 * model.stiffness)
            piece.growth = 100.0
        multipliers = [piece.multiplier for piece in objective.pieces]
        return end._replace(multipliers=multipliers)

    def _finish(self, model: AugmentedModel, end: Outcome, rounds: Rounds) -> Outcome:
        """The outcome at the exact point, with the true value, and words for why it stalled."""
        objective, point = self.objective, end.point
        converged, feasible = end.status == Status.CONVERGED, rounds.is_nearly_met
        fun, violation = objective.true_value(point.reading)
        feasible = feasible or violation == 0
        status, note = end.status, ""
        if any(piece.part is not None for piece in objective.pieces):
            allowance = 10 * max(rounds.allowed, rounds.error) * self.scale
            exact = exact_point(model, point, allowance)
            rise = objective.true_value(exact.reading)[0] - fun if exact else math.inf
            if exact and (not converged or rise <= 100 * allowance + rounds.allowed * abs(fun)):
                point = replace(exact, grad_norm=point.grad_norm)
                fun, violation = objective.true_value(exact.reading)
            elif converged:
                status, note = Status.STALLED, _INEXACT
        if rounds.kinked:
            status, note = Status.STALLED if converged else status, KINK_BESIDE_TERMS
        elif end.status == Status.STALLED and rounds.error > rounds.allowed:
            note = _UNSETTLED if feasible else _UNMET.format(violation)
        elif end.status == Status.STALLED:
            note = end.note or (_UNSETTLED if rounds.growth > 1e3 else "")
        if note in (_UNSETTLED, _INEXACT) and objective.eps > 1e-10:
            note += ". Double precision may help"
        return end._replace(
            point=replace(point, fun=fun),
            status=status,
            note=note,
            multipliers=[piece.sign * piece.multiplier for piece in objective.pieces],
            violation=violation,
            feasible=feasible,
        )
