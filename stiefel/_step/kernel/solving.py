"""The kernel for solvers, whose small iterations are bound by the cost of torch's calls."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..._cpp import _library
from ..._cpp._library import packed
from ...manifolds._orthonormal import OrthonormalGeometry
from ...manifolds.base import Geometry
from ...manifolds.stiefel import StiefelGeometry

_EUCLIDEAN, _CANONICAL, _HORIZONTAL, _MOVE, _RESIDUAL = range(5)  # the tasks of C++'s `Basis`
# Past these, torch's threads win.
_MOST_COLUMNS, _MOST_ROWS, _MOST_PRODUCT, _MOST_ENTRIES = 64, 1 << 14, 2e6, 1 << 16


def quickened(geometry: Geometry, x: Tensor) -> Geometry:
    """The geometry, on the kernel where that serves stacks of matrices like those of `x`."""
    if not (isinstance(geometry, StiefelGeometry) and _library.reads(x)) or geometry.overridden:
        return geometry
    n, p = x.shape[-2:]
    if p <= min(n, _MOST_COLUMNS) and n <= _MOST_ROWS and n * p * p <= _MOST_PRODUCT:
        bases = _Bases(geometry, x)
        vars(geometry).update(cotangent=bases.cotangent, measure=bases.measure, move=bases.move)
        if type(geometry).residual is OrthonormalGeometry.residual:
            vars(geometry).update(residual=bases.residual)
    return geometry


class _Bases:
    """Four of Stiefel's methods. They carry no gradient."""

    def __init__(self, geometry: StiefelGeometry, x: Tensor) -> None:
        self.slow_measure = partial(type(geometry).measure, geometry)
        self.slow_move = partial(type(geometry).move, geometry)
        metric = _CANONICAL if geometry.canonical else _EUCLIDEAN
        self.projection = _HORIZONTAL if geometry.of_spans else metric
        (n, p), self.dtype = x.shape[-2:], x.dtype
        self.matrix, self.entries = (n, p), n * p
        threads = torch.get_num_threads() if x.ndim > 2 else 1
        self.room = x.new_empty(threads * (2 * n + 3 * p) * (p + 16) + 16)
        setting = _library.level, x.dtype == torch.float32, threads, self.room.data_ptr()
        self.native = partial(_library.module.on_bases, *setting, n, p)

    def cotangent(self, x: Tensor, g: Tensor) -> Tensor:
        return self._apply(self.projection, x, g)[0]

    def measure(self, x: Tensor, g: Tensor) -> tuple[Tensor, float]:
        covector, square = self._apply(self.projection, x, g)
        return (covector, math.sqrt(square)) if 1e-28 < square < 1e36 else self.slow_measure(x, g)

    def move(self, x: Tensor, v: Tensor) -> Tensor:
        y, failures = self._apply(_MOVE, x, v)
        return self.slow_move(x, v) if failures else y

    def residual(self, x: Tensor) -> Tensor:
        found = x.new_empty(x.shape[:-2], dtype=self.dtype)
        x = packed(x, self.dtype, (*found.shape, *self.matrix))
        self.native(_RESIDUAL, found.numel(), x.data_ptr(), 0, found.data_ptr())
        return found

    def _apply(self, task: int, x: Tensor, v: Tensor) -> tuple[Tensor, float]:
        shape = self.matrix if x.ndim == 2 else (*x.shape[:-2], *self.matrix)
        x, v = packed(x, self.dtype, shape), packed(v, self.dtype, shape)
        out = torch.empty_like(x)
        count = x.numel() // self.entries
        return out, self.native(task, count, x.data_ptr(), v.data_ptr(), out.data_ptr())


class Pairs:
    """L-BFGS's memory with a learned diagonal, and the methods of `_lbfgs._Memory`."""

    def __init__(self, like: Tensor, capacity: int) -> None:
        self.dtype, self.shape, self.count = like.dtype, like.shape, 0
        self.store = like.new_ones(1 + 2 * capacity, len(like))
        setting = _library.level, like.dtype == torch.float32, capacity, len(like)
        self.native = partial(_library.module.on_pairs, *setting, self.store.data_ptr())

    @staticmethod
    def takes(like: Tensor) -> bool:
        return _library.reads(like) and len(like) <= _MOST_ENTRIES

    def add(self, point: object, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
        vectors = [packed(v, self.dtype, self.shape) for v in (*old, *new)]
        self.count += self.native(self.count, *map(Tensor.data_ptr, vectors))

    def descent(self, point: object, g: Tensor) -> Tensor:
        g = packed(g, self.dtype, self.shape)
        direction = torch.empty_like(g)
        self.native(self.count, g.data_ptr(), direction.data_ptr())
        return direction
