"""Inner products as Python numbers, and random vectors."""

import math

import torch
from torch import Tensor

from .._precision import double


def dot(u: Tensor, v: Tensor) -> float:
    """Re⟨u, v⟩, also where it is beyond the range of single precision."""
    if u.ndim != 1:
        u, v = u.reshape(-1), v.reshape(-1)
    value = torch.vdot(u, v).item().real
    return value if 1e-28 < abs(value) < 1e36 else torch.vdot(double(u), double(v)).item().real


def gaussian(like: Tensor, generator: torch.Generator) -> Tensor:
    """Normal numbers from a generator on the CPU, which are the same on every device."""
    noise = torch.randn(like.shape, dtype=like.dtype, device="cpu", generator=generator)
    return noise.to(like.device)


def norm(v: Tensor) -> float:
    """The Frobenius norm, also where its square is too small for double precision."""
    v = v if v.ndim == 1 else v.reshape(-1)
    square = dot(v, v)
    if square < 1e-280 and (largest := v.abs().max().item()) > 0:
        return largest * (v / largest).norm().item()
    return math.sqrt(square)
