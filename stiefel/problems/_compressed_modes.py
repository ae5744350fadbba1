"""Compressed modes (Ozoliņš, Lai, Caflisch and Osher, 2013)."""

import math

import torch
from torch import Tensor

from ..manifolds import Stiefel
from ..penalties import L1
from ._inputs import Device, require_between, require_rank, start
from ._problem import Answer, Problem

_LENGTH = 50


def compressed_modes(
    n: int = 128,
    rank: int = 4,
    mu: float = 0.1,
    *,
    dtype: torch.dtype = torch.float64,
    device: Device = None,
) -> Problem:
    """Find localized orbitals of a free particle on a ring: minimize tr(XᵀHX) + μ Σ|Xᵢⱼ|.

    H is the periodic tridiag(−1, 2, −1)/(2dx²), with dx = 50/n.

    Args:
        n: the number of grid points.
        rank: the number of modes.
        mu: the weight μ of the penalty. A larger one gives narrower modes.
    """
    require_rank(rank, n, "n")
    require_between("mu", mu, 0)
    stiffness = (n / _LENGTH) ** 2 / 2
    waves = (4 * stiffness * math.sin(math.pi * ((k + 1) // 2) / n) ** 2 for k in range(rank))

    def kinetic(x: Tensor) -> Tensor:
        return stiffness * (x - x.roll(1, 0)).square().sum()

    def answer(x: Tensor) -> Answer:
        x = x[:, x.abs().argmax(0).argsort()]
        zeros = (x == 0).sum().item() / x.numel()
        return Answer(x * x.sum(0).sign().add(0.5).sign(), {"zeros": zeros}, picture="modes")

    return Problem(
        kinetic,
        start(Stiefel(), n, rank, dtype=dtype, device=device),
        penalty=L1(mu) if mu else None,
        curvature=8 * stiffness,
        optimum=None if mu else sum(waves),
        answer=answer,
    )
