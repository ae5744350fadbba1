"""A step of parameters that are sharded over processes. Either all ranks take it, or all raise.

Each constrained matrix has one owner. Bucket by bucket, the owners receive the shards, take an
ordinary step on these copies and send them back. Nothing is written until every rank has agreed.
"""

from collections.abc import Callable, Iterable
from inspect import currentframe
from traceback import walk_stack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._base.internals import copy_all_
from ...constraints._layout import is_sharded, local, shard_like
from .._step import transaction
from .._step.batch import Batch, Rows, States
from .._step.operands import Memo
from .._step.signals import Uninterrupted
from .schedule import Piece, buckets

_PARAM, _GRAD, _TALLY = "parameter", "gradient", "tally"  # these travel beside the state's entries


def _has_owners(batch: Batch) -> bool:
    """Whether the batch is constrained, and split along its first dimension as by FSDP2."""
    return not batch.geometry.unconstrained and _sharding_axis(batch.params[0]) is not None


def advance(batches: list[Batch], states: States) -> list[Batch]:
    """`transaction.advance` where some parameters are sharded."""
    owned, pools = list(filter(_has_owners, batches)), dict[Any, list[Batch]]()
    for batch in owned:
        first: Any = batch.params[0]
        pools.setdefault(first.device_mesh.get_group(_sharding_axis(first)), []).append(batch)
    faults: list[Exception] = []
    steps = [_SharedStep(pool, group, faults) for group, pool in pools.items()]
    try:
        proposals = transaction.propose_all([b for b in batches if b not in owned], batches)
    except Exception as fault:
        faults.append(fault)
    if not all(batch.capturable for batch in batches):
        agree(faults, [batch.params[0] for batch in batches if is_sharded(batch.params[0])])
    if faults:
        raise faults[0]
    with Uninterrupted():
        for step in steps:
            step.commit(states)
        return owned + transaction.commit(proposals, states)


def refuse_zero_redundancy() -> None:
    """Raise if torch's ZeroRedundancyOptimizer is the caller."""
    # It passes only ordinary groups and settings, and calls no hook. So only the stack can tell.
    zero = "torch.distributed.optim.zero_redundancy_optimizer"
    if any(frame.f_globals.get("__name__") == zero for frame, _ in walk_stack(currentframe())):
        raise TypeError(
            "ZeroRedundancyOptimizer can't hold this optimizer: a NaN on one rank would leave "
            "the others waiting for ever, and its checkpoints would not load. To shard the "
            "state, use fully_shard(model, reshard_after_forward=False) in place of DDP, and "
            "give this optimizer the model. Or keep DDP, and use this optimizer directly"
        )


class _SharedStep:
    """The step of the batches that are sharded over one group of ranks, computed on the side.

    Attributes:
        old: for each batch and name, each parameter's flat shard or its replicated tensor.
        new: the same after the step.
    """

    def __init__(self, batches: list[Batch], group: Any, faults: list[Exception]) -> None:
        self.group, self.faults = group, faults
        self.rank, self.ranks, self.device = group.rank(), group.size(), batches[0].params[0].device
        self.targets = {b: {_PARAM: b.params, **b.stored} for b in batches}
        self.old: dict[Batch, dict[str, list[Tensor]]] = {}
        for batch, named in self.targets.items():
            if batch.capturable:
                named |= {"step": batch.counts, _TALLY: batch.tallies}
            grads = list(map(_sharded_like, batch.grads, batch.params))
            self.old[batch] = {n: list(map(_flat, ts)) for n, ts in {**named, _GRAD: grads}.items()}
        self.new = {
            batch: {name: list(map(torch.zeros_like, self.old[batch][name])) for name in named}
            for batch, named in self.targets.items()
        }
        for bucket in buckets(batches, self.ranks):
            self._step(bucket)
        self._share_replicated()

    def commit(self, states: States) -> None:
        for batch, named in self.targets.items():
            targets = [local(t) for ts in named.values() for t in ts]
            values = (t for ts in self.new[batch].values() for t in ts)
            copy_all_(targets, [v.view(t.shape) for v, t in zip(values, targets, strict=True)])
            batch.keep_state(states)

    def _step(self, bucket: list[Piece]) -> None:
        mine = {piece: self._room_for(piece) for piece in bucket if piece.owner == self.rank}
        shards, parts = self._routes(bucket, mine, self.old, self._known)
        self._exchange(shards, parts)
        if not self.faults:  # a rank that has found one only keeps the exchanges going
            try:
                self._advance(mine)
            except Exception as fault:
                self.faults.append(fault)
        shards, parts = self._routes(bucket, mine, self.new, self._sharded)
        self._exchange(parts, shards)

    def _state_names(self, batch: Batch) -> list[str]:
        return [name for name in self.targets[batch] if name not in (_PARAM, _TALLY)]

    def _sharded(self, batch: Batch) -> list[str]:
        """The names of the targets that are sharded, and not replicated."""
        return [name for name, tensors in self.targets[batch].items() if is_sharded(tensors[0])]

    def _known(self, batch: Batch) -> list[str]:
        """The names of the shards that an owner must receive. It starts new state itself."""
        return [_GRAD, *(n for n in self._sharded(batch) if n == _PARAM or n in batch.states[0])]

    def _room_for(self, piece: Piece) -> dict[str, Tensor]:
        old = self.old[piece.batch]
        return {n: old[n][0].new_empty(piece.shape) for n in (_GRAD, *self._sharded(piece.batch))}

    def _routes(
        self,
        bucket: list[Piece],
        mine: dict[Piece, dict[str, Tensor]],
        shards: dict[Batch, dict[str, list[Tensor]]],
        names: Callable[[Batch], list[str]],
    ) -> tuple[list[list[Tensor]], list[list[Tensor]]]:
        """Two lists for each rank r, of the views that are exchanged with it.

        The first has our shards of the pieces that r owns, and the second r's parts of `mine`.
        """
        theirs: list[list[Tensor]] = [[] for _ in range(self.ranks)]
        own: list[list[Tensor]] = [[] for _ in range(self.ranks)]
        for piece in bucket:
            for name in names(piece.batch):
                shard = shards[piece.batch][name][piece.member]
                theirs[piece.owner].append(shard[piece.part(self.rank, self.ranks)[0]])
                for rank in range(self.ranks) if piece in mine else ():
                    own[rank].append(mine[piece][name].view(-1)[piece.part(rank, self.ranks)[1]])
        return theirs, own

    def _exchange(self, sent: list[list[Tensor]], received: list[list[Tensor]]) -> None:
        """Send each rank its list of flat tensors, and fill those that are listed for it."""
        sources, targets = (
            [t.view(torch.uint8) for tensors in side for t in tensors if len(t)]
            for side in (sent, received)
        )
        sizes = [[sum(t.nbytes for t in tensors) for tensors in side] for side in (received, sent)]
        inbox = torch.empty(sum(sizes[0]), dtype=torch.uint8, device=self.device)
        outbox = torch.cat(sources) if sources else inbox.new_empty(0)
        dist.all_to_all_single(inbox, outbox, sizes[0], sizes[1], group=self.group)
        copy_all_(targets, inbox.split(list(map(len, targets))) if targets else [])

    def _advance(self, mine: dict[Piece, dict[str, Tensor]]) -> None:
        """Step the pieces, and leave the results in `mine` and in the replicated tensors."""
        alike: dict[tuple[Batch, tuple[int, ...]], list[Piece]] = {}
        for piece in mine:
            alike.setdefault((piece.batch, piece.shape), []).append(piece)
        copies = [self._as_batch(pieces, mine) for pieces in alike.values()]
        transaction.advance(copies, {})
        for pieces, copy in zip(alike.values(), copies, strict=True):
            for i, piece in enumerate(pieces):
                for name in self._state_names(piece.batch):
                    if name in mine[piece]:
                        mine[piece][name] = copy.states[i][name]
                    else:
                        self._replicated(piece, self.new, name).copy_(copy.states[i][name])
                if copy.capturable:
                    self.new[piece.batch][_TALLY][piece.member].copy_(copy.tallies[i])

    def _as_batch(self, pieces: list[Piece], mine: dict[Piece, dict[str, Tensor]]) -> Batch:
        batch, rows = pieces[0].batch, Rows()
        for piece in pieces:
            whole, state = mine[piece], dict(batch.states[piece.member])
            for name in state.keys() & self._state_names(batch):
                known = whole.get(name)
                state[name] = (
                    self._replicated(piece, self.old, name).clone() if known is None else known
                )
            rows.append((whole[_PARAM], batch.names[piece.member], whole[_GRAD], state))
        tallies = [batch.tallies[piece.member].clone() for piece in pieces if batch.capturable]
        kind = batch.group, batch.constraint._replace(blocks=1, flatten=False), batch.geometry
        return Batch(*kind, rows, batch.rule, Memo(), tallies, batch.touched)

    def _replicated(self, piece: Piece, among: dict[Batch, Any], name: str) -> Tensor:
        """The piece's part of a tensor that every rank holds whole, such as Adam's moments."""
        t = among[piece.batch][name][piece.member]
        if piece.shape == piece.batch.matrices.shape:
            return t
        return t.view(-1, 1, 1).narrow(
            0, piece.start // (piece.size // piece.shape[0]), piece.shape[0]
        )

    def _share_replicated(self) -> None:
        """Give every rank the new replicated tensors, as the sum of their owners' parts."""
        tensors = [
            t
            for batch, named in self.new.items()
            for name in named
            if name not in self._sharded(batch)
            for t in named[name]
        ]
        for dtype in dict.fromkeys(t.dtype for t in tensors):
            alike = [t.view(-1) for t in tensors if t.dtype == dtype]
            dist.all_reduce(joined := torch.cat(alike), group=self.group)
            copy_all_(alike, joined.split(list(map(len, alike))))


def _sharding_axis(param: Any) -> int | None:
    """The one axis of the mesh that splits the first dimension, if all others replicate."""
    if not is_sharded(param):
        return None
    from torch.distributed.tensor import Replicate, Shard

    kinds = list(map(type, param.placements))
    if kinds.count(Shard) != 1 or kinds.count(Replicate) != len(kinds) - 1:
        return None
    axis = kinds.index(Shard)
    return axis if param.placements[axis].dim == 0 else None


def _sharded_like(g: Tensor, param: Tensor) -> Tensor:
    return g if is_sharded(g) else shard_like(g.to_dense(), param)


def _flat(t: Any) -> Tensor:
    return t.to_local().resolve_conj().reshape(-1).contiguous() if is_sharded(t) else t


def agree(faults: list[Exception], sharded: Iterable[Any]) -> None:
    """Add the other ranks' faults to this one's, so that all of them raise or none does."""
    devices = {p.device_mesh: p.device for p in sharded}
    groups = [
        (group, device) for mesh, device in devices.items() for group in mesh.get_all_groups()
    ]
    flag = torch.full((), float(bool(faults)), device=groups[0][1])
    for group, device in groups:
        dist.all_reduce(flag := flag.to(device), dist.ReduceOp.MAX, group)
    for group, _ in groups if flag.item() else ():
        found: list[Any] = [None] * group.size()
        dist.all_gather_object(found, _portable(faults[0]) if faults else None, group)
        faults.extend(filter(None, found))


def _portable(fault: Exception) -> Exception:
    """A copy that any process can unpickle."""
    kind = type(fault) if type(fault) in (FloatingPointError, ValueError) else RuntimeError
    return kind(str(fault))
