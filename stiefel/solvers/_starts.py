"""The starting points of a run."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..manifolds import GeneralizedStiefel, Grassmann, Manifold, SpecialOrthogonal, Stiefel
from ._space import Parts


def starts(
    manifolds: Sequence[Manifold], x0: Parts, restarts: int, generator: torch.Generator | None
) -> Iterator[Parts]:
    """`x0` on its manifolds, and then `restarts` random points."""
    first = [_settle(m, x) for m, x in zip(manifolds, x0, strict=True)]
    yield first
    for k in range(restarts):
        parts = [
            m.random(*x.shape, dtype=x.dtype, device=x.device, generator=generator)
            for m, x in zip(manifolds, first, strict=True)
        ]
        pairs = [(a, b) for m, a, b in zip(manifolds, first, parts, strict=True) if _split(m, a)]
        # No step changes the sign of a determinant. The first restart reverses every sign of x0,
        # and the next ones count through the other combinations.
        flips = k if k else -1
        for old, new in pairs:
            same = torch.linalg.slogdet(old).sign * torch.linalg.slogdet(new).sign
            wanted = [-1 if flips >> i & 1 else 1 for i in range(same.numel())]
            new[..., 0] *= (same * same.new_tensor(wanted).view(same.shape)).unsqueeze(-1)
            flips >>= same.numel()
        yield parts


def _settle(manifold: Manifold, x: Tensor) -> Tensor:
    """`x` if it is on the manifold to rounding, so that its zeros stay, or else its projection."""
    if manifold.residual(x).max() <= min(
        8 * torch.finfo(x.dtype).eps, manifold._tolerance(x.dtype)
    ):
        return x
    return manifold.project(x)


def _split(manifold: Manifold, x: Tensor) -> bool:
    """Whether the manifold has a component for each sign of det X."""
    return (
        isinstance(manifold, Stiefel | GeneralizedStiefel)
        and not isinstance(manifold, SpecialOrthogonal | Grassmann)
        and not x.is_complex()
        and x.shape[-2] == x.shape[-1]
    )
