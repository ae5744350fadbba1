"""The kernel's closed forms for stacks of real 3 × 3 matrices. They carry no gradient."""

import torch
from torch import Tensor

from .._numerics.derivatives import is_tracked
from . import library


def takes(*stacks: Tensor) -> bool:
    """Whether the functions here take these."""
    fit = all(t.shape[-2:] == (3, 3) and library.reads(t) and t.numel() for t in stacks)
    return fit and not is_tracked(*stacks)


def residual(x: Tensor, proper: bool) -> Tensor:
    """max|XᵀX − I|, and if `proper` at least 2 for a reflection."""
    return _run(library.module.ROTATION_RESIDUAL, x.shape, x, proper)[0]


def repair(x: Tensor) -> Tensor:
    """`x` after a Newton–Schulz step."""
    return _run(library.module.ROTATION_REPAIR, x.shape, x, False)[0]


def nearest(z: Tensor, proper: bool) -> tuple[Tensor, bool]:
    """The nearest orthogonal matrices or rotations, and whether all were found.

    A matrix of low rank gives NaN.
    """
    return _run(library.module.ROTATION_NEAREST, z.shape, z, proper)


def log(x: Tensor, y: Tensor) -> tuple[Tensor, bool]:
    """X·log(XᵀY), and whether every pair has a logarithm."""
    shape = torch.broadcast_shapes(x.shape, y.shape)
    y, step = _packed(y, shape, x.dtype)
    return _run(library.module.ROTATION_LOG, shape, x, False, y.data_ptr(), step)


def _run(
    task: int, shape: torch.Size, x: Tensor, proper: bool, other: int = 0, other_step: int = 0
) -> tuple[Tensor, bool]:
    x, step = _packed(x, shape, x.dtype)
    out = x.new_empty(shape[:-2] if task == library.module.ROTATION_RESIDUAL else shape)
    setting = x.dtype == torch.float32, torch.get_num_threads(), task, proper, shape.numel() // 9
    operands = x.data_ptr(), step, other, other_step, out.data_ptr()
    return out, library.module.on_rotations(*setting, *operands)


def _packed(t: Tensor, shape: torch.Size, dtype: torch.dtype) -> tuple[Tensor, int]:
    """Memory for a stack of that shape, and the entries from one of its matrices to the next."""
    alone = t.numel() == 9
    return library.packed(t, dtype, t.shape if alone else shape), 0 if alone else 9
