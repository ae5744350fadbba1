"""Puts the entries that a term on x itself holds at zero, or at a bound, exactly there."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...penalties import Box, _Norm
from .._methods.subproblem import restore, without_dust
from .._model import Point
from .._space import Parts, Space
from .objective import AugmentedModel
from .pieces import Piece


def exact_point(model: AugmentedModel, point: Point, allowance: float) -> Point | None:
    """A point on the manifold beside `point` with those entries, or None if there is none.

    The manifold may need a tiny entry that the multipliers can't yet tell from zero. So while the
    value rises by more than the `allowance`, ever fewer entries count.
    """
    objective, space, found = model.objective, model.space, []
    eps, fun = torch.finfo(point.x[0].dtype).eps, objective.true_value(point.reading)[0]
    rounding = max(64 * eps, 4 * space.residual(point.x))
    for reach in (math.inf, eps**0.55, eps**0.65, eps**0.75):
        x = _made_exact(objective.pieces, space, objective.unknowns.times_units(point.x), reach)
        exact = model.evaluate(objective.unknowns.over_units(x))
        if exact.finite and space.residual(exact.x) <= rounding:
            found.append((objective.true_value(exact.reading)[0], exact))
            if found[-1][0] <= fun + allowance:
                return exact
    return min(found, key=lambda pair: pair[0])[1] if found else None


def _made_exact(pieces: list[Piece], space: Space, x: Parts, reach: float) -> Parts:
    """Entries within `reach` of their kink, relatively, go there. The others make up for that."""
    parts = list(x)
    for i, factor in enumerate(space.factors):
        own = [piece for piece in pieces if piece.part == i]
        if not own:
            continue
        y, held = x[i], torch.zeros_like(x[i], dtype=torch.bool)
        for piece in own:
            z, at_kink = _nearest_kink(piece, x[i])
            at_kink &= (z - x[i]).abs() <= reach * (x[i].abs().max().item() or 1.0)
            y, held = torch.where(at_kink, z, y), held | at_kink
        if factor.linear:
            for box in (piece.term for piece in own if isinstance(piece.term, Box)):
                y = box.prox(y)
        parts[i] = y if factor.linear else restore(factor, y, partial(_hold, own, held))
    return parts


def _nearest_kink(piece: Piece, x: Tensor) -> tuple[Tensor, Tensor]:
    """The proximal point, and which of its entries don't follow a small change of the input."""
    step: Any = 1 / piece.rho if piece.rho.ndim else 1 / piece.rho.item()
    u = x + step * piece.multiplier
    z = piece.term.prox(u, step)
    return z, z == piece.term.prox(u * (1 + 64 * torch.finfo(x.dtype).eps), step)


def _hold(pieces: list[Piece], held: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """`y` with what has come within rounding of a kink put there too, and the other entries."""
    for term in (piece.term for piece in pieces):
        if isinstance(term, _Norm):
            y, free = without_dust(term, y)
            held = held | (~free & (term._weight(y) > 0))
    for term in (piece.term for piece in pieces):  # last, since a bound may exclude zero
        if isinstance(term, Box):
            dust = 16 * torch.finfo(y.dtype).eps * y.abs().max()
            for outward in (y - dust, y + dust):
                bound = term.prox(outward)
                y, held = torch.where(bound != outward, bound, y), held | (bound != outward)
    return y, ~held
