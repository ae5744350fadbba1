"""The memory of L-BFGS, for solves that are bound by the cost of torch's calls."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from . import library
from .library import packed

_MOST_ENTRIES = 1 << 16  # past this, torch's threads win


class Pairs:
    """The last steps and gradient changes, with a learned diagonal, as in `lbfgs._Memory`."""

    def __init__(self, like: Tensor, capacity: int) -> None:
        self.dtype, self.shape, self.count = like.dtype, like.shape, 0
        self.store = like.new_ones(1 + 2 * capacity, len(like))
        setting = library.level, like.dtype == torch.float32, capacity, len(like)
        self.native = partial(library.module.on_pairs, *setting, self.store.data_ptr())

    @staticmethod
    def takes(like: Tensor) -> bool:
        return library.reads(like) and len(like) <= _MOST_ENTRIES

    def add(self, point: object, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
        vectors = [packed(v, self.dtype, self.shape) for v in (*old, *new)]
        self.count += self.native(self.count, *map(Tensor.data_ptr, vectors))

    def descent(self, point: object, g: Tensor) -> Tensor:
        g = packed(g, self.dtype, self.shape)
        direction = torch.empty_like(g)
        self.native(self.count, g.data_ptr(), direction.data_ptr())
        return direction
