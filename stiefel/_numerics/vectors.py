"""Tensors as plain vectors: inner products as Python numbers or arrays, and noise."""

import math
import numbers
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .._base.precision import double
from .numbers import Number, read

Seed = torch.Generator | np.random.Generator | np.random.RandomState | int | None
Linear = Callable[[Tensor], Tensor]


def dot(u: Tensor, v: Tensor, batched: bool = False) -> Number:
    """Re⟨u, v⟩, also where it is beyond the range of single precision.

    If `batched`, it is an array with a value for each item along the first axis.
    """
    if batched:
        return read(torch.linalg.vecdot(double(u).flatten(1), double(v).flatten(1)).real)
    if u.ndim != 1:
        u, v = u.reshape(-1), v.reshape(-1)
    value = torch.vdot(u, v).item().real
    return value if 1e-28 < abs(value) < 1e36 else torch.vdot(double(u), double(v)).item().real


def as_generator(generator: Seed) -> torch.Generator | None:
    """torch's generator for a seed or a NumPy generator, which gives it one number."""
    if generator is None or isinstance(generator, torch.Generator):
        return generator
    if isinstance(generator, np.random.Generator | np.random.RandomState):
        generator = int.from_bytes(generator.bytes(7))
    if not isinstance(generator, numbers.Integral) or isinstance(generator, bool):
        raise TypeError(
            f"generator must be a seed, or torch's or NumPy's generator, not {generator!r}"
        )
    return torch.Generator().manual_seed(int(generator))


def gaussian(like: Tensor, generator: torch.Generator) -> Tensor:
    """Normal numbers from a generator on the CPU, which are the same on every device."""
    noise = torch.randn(like.shape, dtype=like.dtype, device="cpu", generator=generator)
    return noise.to(like.device)


def norm(v: Tensor, batched: bool = False) -> Number:
    """The Frobenius norm, also where its square is too small for double precision."""
    if batched:
        v = double(v).flatten(1)
        sizes = read(torch.linalg.vector_norm(v, dim=1))
        if (faint := sizes < 1e-140).any() and v.dtype.to_real() == torch.float64:
            rows = v[torch.from_numpy(faint)] * 1e150
            sizes[faint] = read(torch.linalg.vector_norm(rows, dim=1)) / 1e150
        return sizes
    if v.ndim > 1 and v.numel() <= 4096:  # a call less than below, but too rough for long sums
        size = torch.linalg.vector_norm(v).item()
        if 1e-14 < size < 1e18:
            return size
    v = v if v.ndim == 1 else v.reshape(-1)
    square = dot(v, v)
    if square < 1e-280 and (largest := v.abs().max().item()) > 0:
        return largest * (v / largest).norm().item()
    return math.sqrt(square)
