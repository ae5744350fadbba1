"""Which rank steps which sharded matrices, and in which bucket. Every rank finds the same."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...manifolds._orthonormal import OrthonormalGeometry
from .._step.batch import Batch

# A step holds about ten copies of what a rank takes on at a time. So that is a tenth of its own
# shards, within these numbers of entries, and at least one matrix.
_COPIES, _LEAST, _MOST = 10, 1 << 16, 1 << 23


class Piece(NamedTuple):
    """A run of whole matrices of one parameter: its entries from `start`, in row-major order."""

    batch: Batch
    member: int
    start: int
    shape: tuple[int, ...]
    owner: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def cost(self) -> int:
        return self.size * min(self.shape[-2:], default=1)

    def part(self, rank: int, ranks: int) -> tuple[slice, slice]:
        """Where the entries that `rank` holds of this piece lie: in its shard, and in the piece."""
        first = rank * (held := self.held(ranks))
        start = max(self.start, first)
        stop = max(start, min(self.start + self.size, first + held))
        return slice(start - first, stop - first), slice(start - self.start, stop - self.start)

    def held(self, ranks: int) -> int:
        """The entries of a full shard. The last ranks may hold fewer."""
        rows, *rest = self.batch.params[self.member].shape
        return math.ceil(rows / ranks) * math.prod(rest)


def buckets(batches: list[Batch], ranks: int) -> list[list[Piece]]:
    """The pieces that step at one time. The dearest come first, each to the least busy rank."""
    total = sum(p.numel() for batch in batches for p in batch.params)
    room = min(max(total // (ranks * _COPIES), _LEAST), _MOST)
    pieces = [piece for batch in batches for piece in _pieces(batch, ranks, room)]
    work, filled = [0] * ranks, [0] * ranks
    found: list[list[Piece]] = [[]]
    for piece in sorted(pieces, key=lambda piece: -piece.cost):
        holder = piece.start // piece.held(ranks)  # to which it needn't travel
        owner = holder if work[holder] == min(work) else work.index(min(work))
        if filled[owner] and filled[owner] + piece.size > room:
            found.append([])
            filled = [0] * ranks
        work[owner] += piece.cost
        filled[owner] += piece.size
        found[-1].append(piece._replace(owner=owner))
    return found


def _pieces(batch: Batch, ranks: int, room: int) -> Iterator[Piece]:
    shape = tuple(batch.matrices.shape)
    # A capturable parameter is skipped as a whole, so one rank must see all of it.
    divisible = isinstance(batch.geometry, OrthonormalGeometry) and not batch.capturable
    for member in range(len(batch.params)):
        if not (divisible and len(shape) > 2 and batch.constraint.manifold.supports_batches):
            yield Piece(batch, member, 0, shape)
            continue
        count, size = math.prod(shape[:-2]), math.prod(shape[-2:])
        run = min(math.ceil(count / ranks), max(room // size, 1))
        for first in range(0, count, run):
            yield Piece(batch, member, first * size, (min(run, count - first), *shape[-2:]))
