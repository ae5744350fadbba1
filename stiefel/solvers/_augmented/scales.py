"""The units of each piece's values, and the ρ that suits them. So nothing needs tuning."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..._numerics.vectors import dot, gaussian, norm
from ...penalties import Box, Max, Term, _Norm
from .._space import Parts, Space
from .objective import Augmented
from .pieces import Piece

_SHIFT = 1e-3


def set_scales(objective: Augmented, space: Space, x: Parts, firmness: float = 0.0) -> None:
    """Smooth each kink over its values' spread, and weigh a violation against the objective.

    Args:
        firmness: the least such weight, for a descent that should stay near the constraints.
    """
    pieces, here = objective.pieces, objective.values(x)
    for piece, values in zip(pieces, here, strict=True):
        piece.term._require_fit(values, piece.name)
        if not values.isfinite().all():
            raise ValueError(
                f"{piece.name} is NaN or infinite at the start: leave out a bound that is "
                "infinite, or start elsewhere"
            )
    for piece, values, spread in zip(pieces, here, spreads(objective, space, x, here), strict=True):
        rho = _smoothing(piece.term, values, spread)
        piece.is_set, piece.spread, piece.growth = rho is None, spread, 1.0
        piece.multiplier = torch.zeros_like(values)
        piece.rho = torch.full_like(spread, torch.finfo(spread.dtype).tiny) if rho is None else rho
    if any(piece.is_set for piece in pieces):
        size = _size(objective, space, x)
        for piece in filter(lambda piece: piece.is_set, pieces):
            # Light bounds find better minima. But x may run off where nothing else holds it, or
            # into a place where a constraint is flat.
            weight = 0.01 if space.bounded and piece.part is not None else 10
            piece.rho = weight * size / piece.spread / piece.spread
            piece.stiffen(max(firmness / weight, 1.0))


def _smoothing(term: Term, values: Tensor, spread: Tensor) -> Tensor | None:
    """The ρ at which the proximal map moves the values by about their spread. None for a set."""
    if isinstance(term, Box):
        return None
    if isinstance(term, _Norm | Max):
        return (term._typical or 1.0) / spread
    probe = values + spread * gaussian(values, torch.Generator().manual_seed(0))
    low, high = 1e-30, 1e30
    nearest = term.prox(probe, low)
    furthest = norm(term.prox(probe, high) - nearest)
    if furthest <= 100 * torch.finfo(spread.dtype).eps * norm(probe):
        return None
    wanted = min(furthest, spread.item() * math.sqrt(values.numel())) / 2
    while high > 2 * low:
        step = math.sqrt(low * high)
        low, high = (step, high) if norm(term.prox(probe, step) - nearest) < wanted else (low, step)
    return torch.full_like(spread, 1 / high)


def _size(objective: Augmented, space: Space, x: Parts) -> float:
    """About how much the objective changes as x does by its own norm."""
    grads = objective.evaluate(x)[1]
    shifted = _shifted(space, x, 0)
    change = space.flatten(objective.evaluate(shifted)[1]) - space.flatten(grads)
    bending = abs(dot(change, space.flatten(shifted) - space.flatten(x))) / _SHIFT**2
    slope = sum(norm(g) * (norm(a) or 1.0) for g, a in zip(grads, x, strict=True))
    size = slope + (bending if math.isfinite(bending) else 0.0)
    return size if size > 1e10 * torch.finfo(x[0].dtype).tiny else 1.0


def follow(piece: Piece, gap: Tensor, spread: Tensor) -> bool:
    """Rescale the values whose spread has changed tenfold, and say whether there were any.

    Too large a ρ would hide the objective below the penalty's rounding, and too small a one
    leaves a gap. A spread may rightly vanish with its gap, as that of x² = 0 does.
    """
    steeper = spread > 10 * piece.spread
    if not (steeper | (spread < piece.spread / 10)).any():
        return False
    flatter = (spread < piece.spread / 10) & (piece.term._units(gap) > _SHIFT * spread)
    if not (changed := steeper | flatter).any():
        return False
    spread = torch.where(changed, spread, piece.spread)
    piece.rho = piece.rho * (piece.spread / spread) ** (2 if piece.is_set else 1)
    piece.spread = spread
    if piece.is_set:
        piece.multiplier = piece.multiplier.masked_fill(steeper, 0)
    return True


def spreads(objective: Augmented, space: Space, x: Parts, here: list[Tensor]) -> list[Tensor]:
    """How much each value changes as a part of `x` changes by its own norm, or 1 if by nothing.

    That goes by its slope. Where it is flat, it goes by a long move, up to the value's own size.
    """
    flat = space.flatten(x)
    near = [_shifted(space, x, seed) for seed in range(4)]
    steps = [space.tangent(x, space.flatten(point) - flat) for point in near]
    far = [space.move(x, v * ((norm(flat) or 1.0) / (norm(v) or 1.0))) for v in steps]

    def changes(points: list[Parts]) -> Iterator[Tensor]:
        for start, *ends in zip(here, *map(objective.values, points), strict=True):
            yield (torch.stack(ends) - start).abs().nan_to_num(0.0, 0.0, 0.0).amax(0)

    found = []
    slopes = changes(near) if any(isinstance(p.term, Box) for p in objective.pieces) else here
    for piece, value, short, long in zip(objective.pieces, here, slopes, changes(far), strict=True):
        if isinstance(piece.term, Box):
            spread = torch.maximum(short / _SHIFT, long.fmin(value.abs()))
        elif isinstance(piece.term, Max):
            spread = long
        else:
            spread = torch.maximum(long, value.abs())
        spread = piece.term._units(spread)
        found.append(torch.where(spread > 0, spread, 1))
    return found


def _shifted(space: Space, x: Parts, seed: int) -> Parts:
    """Each entry moved by a share of its part's norm, but no part by more than a tenth of it."""
    flat = space.flatten(x)
    noises = space.split(space.jitter(flat, seed))
    shares = (min(_SHIFT, 0.1 / math.sqrt(a.numel())) for a in x)
    return [a + n * (s * (norm(a) or 1.0)) for a, n, s in zip(x, noises, shares, strict=True)]
