"""Where the descents of a run begin, and which of their ends is the best."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._numerics.linalg import orient_, orientation
from .._numerics.numbers import Flags, Number, finite, no
from ..manifolds.base import Manifold, geometry_of
from ._result import Status
from ._space import Parts


def on_manifold(manifold: Manifold, x: Tensor) -> Tensor:
    """`x` if it is on the manifold to rounding, so that its zeros stay, or else its projection."""
    rounding = min(8 * torch.finfo(x.dtype).eps, geometry_of(manifold).tolerance(x.dtype))
    if manifold.residual(x).max() <= rounding:
        return x
    if degeneracy := geometry_of(manifold).degeneracy(x):
        warnings.warn(
            f"x0 has {degeneracy}, so projecting it makes up directions, and may start the search "
            "at a special point: start from manifold.random(...)",
            stacklevel=3,
        )
    return manifold.project(x)


def restart(
    manifolds: Sequence[Manifold],
    x0: Parts,
    number: int,
    generator: torch.Generator | None,
    batched: bool = False,
) -> Parts:
    """The random point of restart `number`, from 1.

    No step changes the sign of a determinant. The first restart reverses every sign of x0, and
    the next ones count through the other combinations.
    """
    parts, flips = [], number - 1 or -1
    for manifold, x in zip(manifolds, x0, strict=True):
        parts.append(manifold.random(*x.shape, dtype=x.dtype, device=x.device, generator=generator))
        if geometry_of(manifold).two_sided(x):
            signs = orientation(x)
            own = signs.shape[batched:]
            changes = [-1 if flips >> i & 1 else 1 for i in range(own.numel())]
            orient_(parts[-1], signs * signs.new_tensor(changes).view(own))
            flips >>= own.numel()
    return parts


def improves(new: tuple[Number, Any], old: tuple[Number, Any], noise: Number) -> Flags:
    """Whether one (value, status) beats another: lower, or as low to `noise` and converged."""
    lead = 1 * (new[1] == Status.CONVERGED) - 1 * (old[1] == Status.CONVERGED)
    return finite(new[0]) & (no(finite(old[0])) | (new[0] < old[0] + 100 * noise * lead))
