"""Thomson's problem."""

import torch
from torch import Tensor

from ..manifolds import Sphere
from ._inputs import Device, require_between, start
from ._problem import Answer, Problem, precision


def thomson(
    points: int = 32, *, dtype: torch.dtype = torch.float64, device: Device = None
) -> Problem:
    """Place charges on the unit sphere in ℝ³ to minimize their energy Σ_{i<j} 1/‖xᵢ − xⱼ‖.

    Local minima multiply with the number of charges: from about 100, use restarts.

    Args:
        points: the number of charges.
    """
    require_between("points", points, 2, 5000)
    diagonal = torch.eye(points, dtype=dtype, device=device)

    def energy(x: Tensor) -> Tensor:
        squares = (x[:, None] - x).square().sum(-1)
        return ((squares + diagonal).rsqrt() - diagonal).sum() / 2

    # A random start has close pairs, whose forces say nothing of the sizes near a minimum.
    return Problem(
        energy,
        start(Sphere(), points, 3, dtype=dtype, device=device),
        Sphere(),
        scale=points,
        gtol=precision(dtype) * points**1.5,
        curvature=float(points**1.5),
        answer=lambda x: Answer(x, picture="sphere"),
    )
