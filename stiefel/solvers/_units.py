"""A unit for each free entry of x, for the methods whose tolerance no second look backs up.

An income's coefficient and an intercept differ by many powers of ten. In x itself, the gradient of
the one hides that of the other, and a step that suits the one is a leap for the other.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from ._augmented.objective import Augmented
from ._objective import Objective
from ._space import Parts, Space

_UNEVEN = 100  # the ratio of two entries' sensitivities from which they get units
_PROBES, _SWEEPS = 3, 8


def uneven_units(objective: Objective, space: Space, x: Parts) -> Parts | None:
    """Powers of two that even out how much the entries of the linear parts matter, or None.

    Like `x`, they are in the present units.
    """
    if not any(factor.linear for factor in space.factors):
        return None
    found = [_of_fun(objective, space, x)]
    if isinstance(objective, Augmented):
        slopes = (
            partial(p.random_slope, objective.unknowns) for p in objective.pieces if p.function
        )
        found += [_of_values(slope, space, x) for slope in slopes]
    linear = _linear(space, x)
    sensitivity = torch.stack([_relative(s, linear) for s in found]).amax(0)
    known = sensitivity[sensitivity > 0]
    if not len(known) or known.max() < _UNEVEN * known.min():
        return None
    unusual = linear & (sensitivity > 0) & (sensitivity.log2().abs() > 2)
    units = torch.where(unusual, (-sensitivity.log2().round()).exp2(), 1)
    pairs = zip(x, units.split(space.sizes), space.shapes, strict=True)
    parts = [u.view(shape).amin(-1) if a.is_complex() else u.view(shape) for a, u, shape in pairs]
    return parts if unusual.any() else None


def _of_fun(objective: Objective, space: Space, x: Parts) -> Tensor:
    """The d for which the change of the gradient, over d on both sides, has even rows (Ruiz, 2001).

    It is zero for an entry whose slope doesn't change.
    """

    def gradient(flat: Tensor) -> Tensor:
        with objective.without_terms() if isinstance(objective, Augmented) else nullcontext():
            return space.flatten(objective.evaluate(space.split(flat))[1])

    flat = space.flatten(x)
    here, d, known = gradient(flat), torch.ones_like(flat), torch.zeros_like(flat, dtype=torch.bool)
    # Along a curved part, even a constant gradient turns.
    bending = torch.where(_linear(space, x), 0, _typical([here]) / 10)
    for sweep in range(_SWEEPS):
        steps = (_step(space, x, d, _PROBES * sweep + k) for k in range(_PROBES))
        rows = (_typical([gradient(flat + step) - here for step in steps]) + bending) / d
        if sweep < 2 and (unseen := (rows == 0) & (here != 0)).any():
            d = torch.where(unseen, d / 1000, d)  # rounding may have hidden so short a step
            continue
        if not (changes := rows[rows > 0]).numel():
            break
        known = known | (rows > 0)
        if changes.max() < (_UNEVEN if (d == 1).all() else 10) * changes.min():
            break
        d = d * torch.where(rows > 0, rows / changes.median(), 1).sqrt()
    return d * known


def _of_values(slope: Callable[[Parts, int], Parts], space: Space, x: Parts) -> Tensor:
    """The sizes of a Jacobian's columns, near `x` since one may vanish there by chance."""
    flat = space.flatten(x)
    near = (space.split(flat + _step(space, x, torch.ones_like(flat), k)) for k in range(_PROBES))
    return _typical([space.flatten(slope(point, k)) for k, point in enumerate(near)])


def _step(space: Space, x: Parts, d: Tensor, seed: int) -> Tensor:
    """A random tangent vector whose entries, times d, are about a tenth of those of x.

    Curved parts set that size if there are any, since a linear one may lie anywhere.
    """
    flat, curved = space.flatten(x), ~_linear(space, x)
    entries = (flat * d)[curved] if curved.any() else flat * d
    size = entries.square().mean().sqrt().item() or 1.0
    return space.tangent(x, space.jitter(flat, seed) * (size / 10) / d)


def _typical(vectors: list[Tensor]) -> Tensor:
    return torch.stack(vectors).nan_to_num(0.0, 0.0, 0.0).abs().amax(0)


def _relative(sensitivity: Tensor, linear: Tensor) -> Tensor:
    """Over its median. The entries of curved parts set that if they can, and all count as 1."""
    known = sensitivity > 0
    usual = sensitivity[known & ~linear if (known & ~linear).any() else known]
    relative = sensitivity / usual.median() if len(usual) else sensitivity
    return torch.where(linear, relative, known)


def _linear(space: Space, x: Parts) -> Tensor:
    """For each entry of a flat vector, whether its part is linear."""
    pairs = zip(space.sizes, space.factors, strict=True)
    return torch.cat([torch.full((n,), factor.linear, device=x[0].device) for n, factor in pairs])
