"""Tammes's problem, in any dimension."""

import math

import torch
from torch import Tensor

from ..manifolds import Sphere
from ..penalties import Max
from ._inputs import Device, require_between, start
from ._problem import Answer, Problem


def packing(
    points: int = 12,
    dimension: int = 3,
    *,
    dtype: torch.dtype = torch.float64,
    device: Device = None,
) -> Problem:
    """Spread points on the unit sphere as far apart as they go: minimize max_{i<j} xᵢ·xⱼ.

    Local minima multiply with the number of points: from about 13, use more restarts.

    Args:
        points: the number of points.
        dimension: that of the space around the sphere.
    """
    require_between("points", points, 2, 2000)
    require_between("dimension", dimension, 2, 10_000)
    i, j = torch.triu_indices(points, points, 1, device=device)
    pairs = i * points + j

    def cosines(x: Tensor) -> Tensor:
        return (x @ x.T).take(pairs)

    def answer(x: Tensor) -> Answer:
        degrees = math.degrees(math.acos(cosines(x).max().clamp(-1, 1)))
        return Answer(
            x, {"least_degrees": degrees}, picture="sphere" if dimension == 3 else "cosines"
        )

    x0 = start(Sphere(), points, dimension, dtype=dtype, device=device)
    return Problem(None, x0, Sphere(), penalty=Max(cosines), answer=answer)
