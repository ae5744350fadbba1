"""The kernel's cache-blocked products, for the step on large real matrices."""

import math

import torch
from torch import Tensor

from .._numerics.products import Products, by_columns
from . import library

_FEWEST_COLUMNS = 32  # below this, packing the operands takes longer than the product
_MOST_RESOLVED = 128  # the size of the kernel's room for `resolve`


class BlockedProducts(Products):
    """Products that compute half of a symmetric result, which MKL, torch's BLAS on x86, doesn't.

    MKL is slow on AMD's processors. On Intel's it is up to a tenth faster at a whole product, and
    keeps those. Operands that aren't plain stacks of matrices go to torch too.
    """

    @staticmethod
    def takes(x: Tensor) -> bool:
        """Whether these are quicker than torch's for the step of `x`, which the kernel can read."""
        return library.has_blocks and x.is_floating_point() and min(x.shape[-2:]) >= _FEWEST_COLUMNS

    def __init__(self, dtype: torch.dtype) -> None:
        self.native, threads = library.module, torch.get_num_threads()
        self.setting = library.level, dtype == torch.float32, threads
        self.room = library.room(self.native.packing_bytes(threads))

    def product(
        self,
        a: Tensor,
        b: Tensor,
        alpha: float = 1.0,
        start: Tensor | None = None,
        beta: float = 1.0,
        symmetry: int = 0,
    ) -> Tensor:
        if not (symmetry or library.beats_blas):
            return super().product(a, b, alpha, start, beta)
        *batch, rows, _ = a.shape
        if start is not None:
            c = torch.empty_like(start)
        elif by_columns(a):
            c = a.new_empty(*batch, b.shape[-1], rows).mT
        else:
            c = a.new_empty(*batch, rows, b.shape[-1])
        if self._multiply(c, a, b, alpha, start, beta, symmetry):
            return c
        return super().product(a, b, alpha, start, beta)

    def add_(self, c: Tensor, a: Tensor, b: Tensor, alpha: float = 1.0) -> Tensor:
        done = library.beats_blas and self._multiply(c, a, b, alpha, c, 1.0, 0)
        return c if done else super().add_(c, a, b, alpha)

    def gram(self, x: Tensor) -> Tensor:
        return self.product(x.mT, x, symmetry=1)

    def resolve(self, n: Tensor, h: float | Tensor) -> Tensor:
        if n.shape[-1] > _MOST_RESOLVED:
            return super().resolve(n, h)
        result = n.clone(memory_format=torch.contiguous_format)
        sizes = torch.as_tensor(h, dtype=n.dtype, device="cpu").expand(*n.shape[:-2], 1, 1)
        sizes, count = sizes.contiguous(), math.prod(n.shape[:-2])
        pointers = result.data_ptr(), sizes.data_ptr(), self.room.data_ptr()
        self.native.resolve(self.setting, count, n.shape[-1], *pointers)
        return result

    def _multiply(
        self,
        c: Tensor,
        a: Tensor,
        b: Tensor,
        alpha: float,
        start: Tensor | None,
        beta: float,
        symmetry: int,
    ) -> bool:
        """Write beta·start + alpha·AB to C, if the kernel can reach all of them."""
        if c.stride(-1) != 1 and c.stride(-2) == 1:
            start = None if start is None else start.mT
            return self._multiply(c.mT, b.mT, a.mT, alpha, start, beta, symmetry)
        *batch, rows, columns = c.shape
        depth = a.shape[-1]
        fits = a.shape == (*batch, rows, depth) and b.shape == (*batch, depth, columns)
        operands = [_strided(t) for t in (c, a, b)]
        if not fits or None in operands or not a.dtype == b.dtype == c.dtype:
            return False
        if start is not None and (start.shape, start.stride()) != (c.shape, c.stride()):
            return False
        first = 0 if start is None else start.data_ptr()
        sizes = math.prod(batch), rows, columns, depth
        self.native.multiply(
            self.setting, sizes, *operands, alpha, first, beta, symmetry, self.room.data_ptr()
        )
        return True


def _strided(t: Tensor) -> tuple[int, int, int, int] | None:
    """The address, and the strides of matrices, rows and columns, if one of the last two is 1."""
    *outer, down, across = t.stride()
    evenly = all(outer[i] == outer[i + 1] * t.shape[i + 1] for i in range(len(outer) - 1))
    if not evenly or 1 not in (down, across) or t.is_neg() or not t.data_ptr():
        return None
    return t.data_ptr(), outer[-1] if outer else 0, down, across
