"""Rounds of smooth descents, between which the multipliers and ρ change.

Each round lowers the augmented objective, and then takes its μ = ρ(u − prox(u)) for the next λ
(Rockafellar, 1976). The Lagrangian's gradient at μ is the round's own, so the answer is certified
once that is small and μ is a subgradient at c(x).
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..._numerics.vectors import norm
from ...penalties import Box
from .._goal import Goal
from .._kinks import has_kink
from .._model import Model
from .._outcome import Outcome
from .._result import Status
from .._space import Parts
from .objective import AugmentedModel, Reading
from .pieces import Piece
from .scales import follow, set_scales, spreads

Descend = Callable[[Model, Goal], Outcome]

_MOST_ROUNDS, _MOST_RESIZES, _MOST_GROWTH = 100, 8, 1e9
# Far from a minimum, multipliers tilt a term that is not yet stiff, and x chases them to and fro.
# So the first rounds only sharpen the kinks.
_SMOOTHING_ROUNDS = 2
_FIRST_REDUCTION = 0.01
_CHEAP = 5  # iterations of a round, after which ρ may grow faster
_STREAK = 5  # rough rounds in a row that meet the terms, after which a full one ends the run


class Rounds:
    """One run of the method, from the pieces' present multipliers and ρ.

    Attributes:
        allowed: the largest `_error` of an answer.
        error: the largest after the last round.
        kinked: whether the last round has met a kink that is no term's.
        sized, resizes: the point at which the scales were chosen, and how often they may yet be.
        needs_full_round: whether the last round looks along valleys, which parts in different
            units can hide. Otherwise it is spared that: where a term has a symmetry, such as the
            phase of a complex entry, the multiplier tilts it, and that look would follow the tilt.
        spreads: each piece's, as measured at the point `measured`.
    """

    def __init__(self, model: AugmentedModel, descend: Descend) -> None:
        self.model, self.descend, self.pieces = model, descend, model.objective.pieces
        self.allowed = 1e-10 if model.objective.eps < 1e-10 else 1e-5
        self.error, self.kinked = math.inf, False
        self.sized, self.resizes = model.x0, _MOST_RESIZES
        self.needs_full_round = len(model.x0) > 1 or all(piece.is_set for piece in self.pieces)
        self.measured, self.spreads = model.x0, [piece.spread for piece in self.pieces]

    @property
    def growth(self) -> float:
        return max(piece.growth for piece in self.pieces)

    @property
    def is_nearly_met(self) -> bool:
        return self.error <= 1e3 * self.allowed

    @property
    def was_caught(self) -> bool:
        """Whether a set is not met, or only at a ρ that leaves the objective no say."""
        is_lost = not self.is_nearly_met or self.growth > _MOST_GROWTH
        return is_lost and not self.kinked and any(piece.is_set for piece in self.pieces)

    def run(self, goal: Goal, warm: bool = False) -> Outcome:
        """The last round's end. It has converged only if it is certified."""
        model, nit, reduction, strictness = self.model, 0, _FIRST_REDUCTION, 1.0
        gaps, smoothing = [math.inf] * len(self.pieces), 0 if warm else _SMOOTHING_ROUNDS
        streak = 0
        for _ in range(_MOST_ROUNDS):
            rough = replace(goal, reduction=reduction, strictness=strictness, escape_saddles=False)
            end = self.descend(model, replace(rough, max_iter=goal.max_iter - nit))
            spent, nit = end.nit, nit + end.nit
            end = end._replace(nit=nit)
            if not end.point.finite:
                return end
            model.begin_at(end.point.x)
            self.kinked = end.is_stuck and self._has_kink()
            goes_on = end.status in (Status.CONVERGED, Status.STALLED) and not self.kinked
            if goes_on and self._resize():
                gaps, reduction = [math.inf] * len(gaps), _FIRST_REDUCTION
                continue
            before, (gaps, errors, rescaled) = gaps, self._update(end.point.reading)
            met = self.error <= self.allowed and not rescaled
            small = end.point.grad_norm <= end.gtol
            done = met and (not reduction or (small and not self.needs_full_round))
            if not goes_on or (done and self._is_stationary(end, goal)):
                return end
            if done or self.growth > _MOST_GROWTH:
                break
            for piece, gap, last, error in zip(self.pieces, gaps, before, errors, strict=True):
                sharpens = smoothing > 0 and not piece.is_set
                if error > self.allowed and not rescaled and (sharpens or gap > last / 4):
                    piece.stiffen(10 if spent <= _CHEAP else 4)
                    if sharpens:
                        piece.multiplier = 0 * piece.multiplier
            # As ρ grows, its directions fill the gradient and inflate the tolerance.
            streak = streak + 1 if met else 0
            is_last = met and (small or end.status == Status.STALLED or streak >= _STREAK)
            reduction, smoothing = 0.0 if is_last else 0.1 / self.growth**0.25, smoothing - 1
            strictness = min(self.growth, 1000) if spent <= 4 * _CHEAP and not met else 1
        return end._replace(status=Status.STALLED)

    def _has_kink(self) -> bool:
        with self.model.objective.softened():
            return has_kink(self.model, self.model.evaluate(self.model.x0))

    def _resize(self) -> bool:
        """Choose all scales anew if the start was no guide to the size of x, and say if so."""
        model = self.model
        sizes = [(norm(a), norm(b) or 1.0) for a, b in zip(model.x0, self.sized, strict=True)]
        # One part may well tend to zero.
        shrunk = all(0 < now < then / 30 for now, then in sizes)
        if not (self.resizes and (shrunk or any(now > then * 30 for now, then in sizes))):
            return False
        self.resizes -= 1
        set_scales(model.objective, model.space, model.x0)
        self.sized = self.measured = model.x0
        self.spreads, model.memory, model.noise = [p.spread for p in self.pieces], None, 0.0
        return True

    def _update(self, reading: Reading) -> tuple[list[float], list[float], bool]:
        """Take the new multipliers. Gives each piece's gap and error, and whether units changed."""
        self._measure(self.model.x0, reading.values)
        gaps, errors, rescaled = [], [], False
        each = zip(self.pieces, reading.values, reading.estimates, self.spreads, strict=True)
        for piece, c, estimate, spread in each:
            gap = (estimate - piece.multiplier).abs() / piece.rho
            # A start that was far too large must not make the tolerance so.
            unit = spread.clamp(1e-3 * piece.spread, piece.spread)
            gaps.append(norm(gap / piece.spread))
            errors.append(_error(piece, c, gap, unit))
            piece.multiplier = estimate
            rescaled |= follow(piece, gap, spread)
        self.error = max(errors)
        return gaps, errors, rescaled

    def _measure(self, x: Parts, values: list[Tensor]) -> None:
        """Measure the spreads again if they may have changed."""
        space = self.model.space
        if space.bounded and not any(piece.is_set for piece in self.pieces):
            return
        if any(norm(a - b) > 1e-3 * norm(b) for a, b in zip(x, self.measured, strict=True)):
            self.measured, self.spreads = x, spreads(self.model.objective, space, x, values)

    def _is_stationary(self, end: Outcome, goal: Goal) -> bool:
        """Whether the gradient is small beside the problem's own scale, which ρ has inflated."""
        model = self.model
        scale = model.steepness + model.curved / self.growth
        return not goal.automatic or end.point.grad_norm <= 3 * self.allowed**0.5 * scale


def _error(piece: Piece, c: Tensor, gap: Tensor, unit: Tensor) -> float:
    """How far the next multiplier is from being a subgradient of h at c, in the term's own units.

    That is how far h(c) lies above the tangent with that slope. For a set it is the `gap` from c
    to the point of the set at which the multiplier is normal.
    """
    term = piece.term
    # A far translation inflates the unit. So the value's own size counts too, down to its rounding.
    share, floor = (1e4, 1e-3) if c.dtype.to_real() == torch.float64 else (10, 3e-2)
    if not piece.is_set and (value := term.value(c)).isfinite():
        excess = value - term._respond(c, piece.multiplier, piece.rho)[1]
        size = (piece.rho * piece.spread * unit).sum().item() / piece.growth
        return excess.item() / min(size, max(share * abs(value.item()), floor * size))
    if isinstance(term, Box):  # of which a bound of zero tells nothing
        own = share * term.prox(c).abs()
        unit = torch.where(own > 0, own.clamp(floor * unit, unit), unit)
    return (gap / unit).max().item()
