"""The gradient of Re⟨w, c(x)⟩, where autograd doesn't give it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._numerics.vectors import dot, norm
from .._space import Parts
from .._unknowns import Function, Unknowns

PullBack = Callable[[Parts, Tensor], Parts]  # of x and w

_MOST_DIFFERENCES = 2000  # entries of x, each of which takes two calls for every gradient


def by_vjp(unknowns: Unknowns, vjp: Any) -> PullBack:
    function = unknowns.adapt(vjp, "vjp", 1, extra=1)

    def pull_back(x: Parts, w: Tensor) -> Parts:
        weights = w.numpy().copy() if unknowns.numpy else w.clone()
        return unknowns.read(function(unknowns.export(x), weights), "vjp")

    return pull_back


def by_jacobian(unknowns: Unknowns, jac: Function, name: str) -> PullBack:
    """From SciPy's Jacobian, dense or sparse, with a row for each value."""

    def pull_back(x: Parts, w: Tensor) -> Parts:
        found, weights, pulled = jac(unknowns.export(x)), w.reshape(-1).numpy(), []
        for rows, a in zip(found if unknowns.several else [found], x, strict=True):
            rows = rows if hasattr(rows, "tocoo") else np.asarray(rows)
            if np.prod(rows.shape) != len(weights) * a.numel():
                raise ValueError(
                    f"the jac of {name} has shape {rows.shape}: it needs "
                    f"{a.numel()} entries for each of its {len(weights)} values"
                )
            # A real value's row is its gradient, and a complex one's is its complex derivative.
            rows = rows.reshape(len(weights), -1)
            image = torch.from_numpy(weights @ (rows.conj() if w.is_complex() else rows))
            pulled.append((image if a.is_complex() else image.real).to(a.dtype).view(a.shape))
        return unknowns.times_units(pulled)

    return pull_back


@dataclass
class Differences:
    """Central differences in each entry of x, as SciPy takes when it has no derivative."""

    unknowns: Unknowns
    values: Callable[[Parts], Tensor]
    missing: str

    def __post_init__(self) -> None:
        if (count := sum(map(Tensor.numel, self.unknowns.start))) > _MOST_DIFFERENCES:
            raise TypeError(
                f"x0 is a NumPy array, which autograd can't follow, and its {count} entries are "
                f"too many for differences: give the {self.missing}"
            )

    def __call__(self, x: Parts, w: Tensor) -> Parts:
        moved = [a.clone() for a in x]
        pulled = [torch.empty_like(a) for a in moved]
        for a, g in zip(moved, pulled, strict=True):
            typical = norm(a) / a.numel() ** 0.5 or 1.0
            reach = torch.finfo(a.dtype).eps ** (1 / 3) * typical
            entries, slopes = _real_entries(a), _real_entries(g)
            for k, entry in enumerate(entries.tolist()):
                entries[k] = entry + reach
                ahead, width = self.values(moved), entries[k]
                entries[k] = entry - reach
                slopes[k] = dot(w, ahead - self.values(moved)) / (width - entries[k])
                entries[k] = entry
        return pulled


def _real_entries(a: Tensor) -> np.ndarray:
    """A flat view, with two numbers for a complex entry."""
    return (torch.view_as_real(a) if a.is_complex() else a).view(-1).numpy()
