"""Many equal parts of x0 as one tensor, since each part costs a call of every operation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..manifolds import Manifold

_FEWEST = 8  # parts that are worth stacking


class Stacks:
    """Converts between the parts of x0 and fewer tensors, of which some stack several.

    Attributes:
        members: for each of those tensors, the numbers of its parts.
    """

    def __init__(self, parts: list[Tensor], manifolds: list[Manifold]) -> None:
        kinds: list[Any] = []  # a list, because a user's manifold need not be hashable
        alike: list[list[int]] = []
        for i, (x, manifold) in enumerate(zip(parts, manifolds, strict=True)):
            kind = (x.shape, x.dtype, manifold) if manifold.supports_batches else i
            if kind not in kinds:
                kinds.append(kind)
                alike.append([])
            alike[kinds.index(kind)].append(i)
        singles = [[i] for members in alike if len(members) < _FEWEST for i in members]
        self.members = sorted(singles + [members for members in alike if len(members) >= _FEWEST])
        self._shapes = [parts[members[0]].shape for members in self.members]
        listed = [i for members in self.members for i in members]
        self._places = sorted(range(len(parts)), key=listed.__getitem__)

    def join(self, parts: Sequence[Tensor]) -> list[Tensor]:
        joined = []
        for members, shape in zip(self.members, self._shapes, strict=True):
            if len(members) == 1:
                joined.append(parts[members[0]])
            else:  # a manifold takes the last two dimensions for one matrix
                stack = torch.stack([parts[i] for i in members])
                joined.append(stack.view(len(members), *(1,) * (2 - len(shape)), *shape))
        return joined

    def split(self, joined: Sequence[Tensor]) -> list[Tensor]:
        listed: list[Tensor] = []
        for t, members, shape in zip(joined, self.members, self._shapes, strict=True):
            listed += [t] if len(members) == 1 else t.reshape(len(members), *shape).unbind()
        return [listed[i] for i in self._places]
