"""Stiefel's geometry for solvers, whose small iterations are bound by the cost of torch's calls."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from .._numerics.numbers import Flags, Number
from . import library

# Past these, torch's threads win.
_MOST_COLUMNS, _MOST_ROWS, _MOST_PRODUCT = 64, 1 << 14, 2e6


class Bases:
    """Operations on stacks of tall real matrices of the shape of `x`. They carry no gradient.

    If `batched`, a stack's first axis counts problems, and each gets a number of its own.
    """

    def __init__(self, x: Tensor, canonical: bool, horizontal: bool, batched: bool) -> None:
        native = library.module
        metric = native.BASIS_CANONICAL if canonical else native.BASIS_EUCLIDEAN
        self.projection = native.BASIS_HORIZONTAL if horizontal else metric
        (n, p), self.dtype, self.batched = x.shape[-2:], x.dtype, batched
        self.matrix, self.entries = (n, p), n * p
        threads = torch.get_num_threads() if x.ndim > 2 else 1
        self.room = x.new_empty(threads * (2 * n + 3 * p) * (p + 16) + 16)
        setting = library.level, x.dtype == torch.float32, threads, self.room.data_ptr()
        self.native = partial(native.on_bases, *setting, n, p)

    @staticmethod
    def takes(x: Tensor) -> bool:
        n, p = x.shape[-2:]
        small = p <= min(n, _MOST_COLUMNS) and n <= _MOST_ROWS and n * p * p <= _MOST_PRODUCT
        return small and library.reads(x)

    def project(self, x: Tensor, g: Tensor) -> tuple[Tensor, Number]:
        """G less its normal part, and the square of its norm in the metric."""
        return self._apply(self.projection, x, g)

    def move(self, x: Tensor, v: Tensor) -> tuple[Tensor, Flags]:
        """The polar factor of X + V by a series, and whether V was too long for that."""
        y, failures = self._apply(library.module.BASIS_MOVE, x, v)
        return y, failures > 0

    def residual(self, x: Tensor) -> Tensor:
        """max|XᵀX − I| for each matrix."""
        found = x.new_empty(x.shape[:-2], dtype=self.dtype)
        x = library.packed(x, self.dtype, (*found.shape, *self.matrix))
        task = library.module.BASIS_RESIDUAL
        self.native(task, found.numel(), x.data_ptr(), 0, found.data_ptr())
        return found

    def _apply(self, task: int, x: Tensor, v: Tensor) -> tuple[Tensor, Number]:
        """The task's matrices, and for each problem the sum of their numbers."""
        shape = self.matrix if x.ndim == 2 else (*x.shape[:-2], *self.matrix)
        x, v = library.packed(x, self.dtype, shape), library.packed(v, self.dtype, shape)
        out, count = torch.empty_like(x), x.numel() // self.entries
        operands = task, count, x.data_ptr(), v.data_ptr(), out.data_ptr()
        if not self.batched:
            return out, self.native(*operands)
        each = np.empty((len(x), count // len(x)))
        self.native(*operands, each.ctypes.data)
        return out, each.sum(1)
