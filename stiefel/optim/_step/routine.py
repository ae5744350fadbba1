"""A step like the last one, which needs no sorting, no checks of the state and no choices.

Whatever differs from last time, however slightly, sends the step the whole way round again.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from operator import call, itemgetter, setitem
from typing import Any

import torch
from torch import Tensor, nn

from ..._base import devices
from ..._base.internals import increment_versions, is_zero_tensor, traits_check, version
from ..._base.precision import full_precision, no_inference
from ..._kernel import library
from ..._kernel.step import is_packed
from .._groups import Group, params_of
from . import transaction
from .back_ends import is_fusible
from .batch import Batch, States
from .compiled import numbers_of
from .signals import Uninterrupted

Grads = Sequence[Tensor | None]

_geometric = itemgetter("manifold", "blocks", "flatten", "capturable")


class Routine:
    """The batches of a step that has just been taken. It holds neither gradients nor state.

    Attributes:
        outline: all that decided which parameters step together, and by which code.
        marks: what changes when a parameter is written to, or given other memory.
    """

    @staticmethod
    def suits(batches: list[Batch], grads: Grads) -> bool:
        """Whether these are plain dense tensors on built-in manifolds, and nobody else writes."""
        return bool(batches) and all(map(_is_usual, batches)) and all(map(_is_plain, grads))

    def __init__(self, groups: list[Group], grads: Grads, batches: list[Batch], states: States):
        places = {id(p): i for i, p in enumerate(params_of(groups))}
        self.members = [
            _Member(b, [places[id(p)] for p in b.params], grads, states) for b in batches
        ]
        self.params = [p for batch in batches for p in batch.params]
        self.outline, self.marks = _outline(groups, grads), self._marks()
        # A frozen parameter may still have a gradient, and then steps as soon as it thaws.
        stepping = set(map(id, self.params))
        pairs = zip(params_of(groups), grads, strict=False)
        self.frozen = [p for p, g in pairs if g is not None and id(p) not in stepping]

    def step(self, groups: list[Group], grads: Grads, states: States) -> bool:
        """Take the step as `transaction.advance` would, or else return False and change nothing."""
        try:
            if _outline(groups, grads) != self.outline or any(p.requires_grad for p in self.frozen):
                return False
            for member in self.members:
                if not member.renew(grads, states):
                    return False
            if self._marks() != self.marks:
                return False
            self._advance(states)
            self.marks[: len(self.params)] = map(version, self.params)
            return True
        finally:
            for member in self.members:
                member.release()

    def _advance(self, states: States) -> None:
        writes, others = [], []
        for member in self.members:
            if member.proposes():
                writes.append(member.writes())
            else:
                others.append(member.batch)
        if not others:  # a signal's handler runs only between Python's own instructions
            deque(chain(*writes), 0)
            return
        with no_inference(), torch.set_grad_enabled(False), full_precision():
            proposals = transaction.propose_all(others, others)
            with Uninterrupted():
                transaction.commit(proposals, states)
                deque(chain(*writes), 0)

    def _marks(self) -> list[int]:
        return [*map(version, self.params), *map(Tensor.data_ptr, self.params)]


class _Member:
    """One batch of a routine.

    Attributes:
        places: of its parameters among the optimizer's.
        kernel: the kernel's step, if that can work on the stored tensors themselves.
    """

    def __init__(self, batch: Batch, places: list[int], grads: Grads, states: States) -> None:
        self.batch, self.places = batch, places
        tensors = self._tensors(grads, states)
        self.is_alike = traits_check(tensors)
        as_stored = all(t.dtype == batch.dtype for t in (tensors[0], *batch.grads))
        as_stored = as_stored and batch.constraint.gain == 1
        self.kernel = batch.memo.kernel_step if as_stored and is_packed(tensors) else None
        self.release()

    def renew(self, grads: Grads, states: States) -> bool:
        """Plan the next step, and say whether it is like the last."""
        self.tensors = self._tensors(grads, states)
        return bool(self.tensors) and self.is_alike(*self.tensors)

    def proposes(self) -> bool:
        """Whether the kernel has computed a step that can be trusted."""
        batch, kernel = self.batch, self.kernel
        return kernel is not None and kernel.propose(
            self.tensors, numbers_of(batch.plan, batch.geometry)
        )

    def writes(self) -> Iterator[Any]:
        """Commits the kernel's step and counts it as it is run through, with no Python between."""
        assert self.kernel is not None
        batch = self.batch
        counts = map(setitem, batch.states, repeat("step"), repeat(batch.step))
        return chain(
            map(call, [self.kernel.commit]), counts, map(increment_versions, [batch.params])
        )

    def release(self) -> None:
        self.tensors = []
        self.batch.release()

    def _tensors(self, grads: Grads, states: States) -> list[Any]:
        own = list(map(states.get, self.batch.params, repeat({})))  # type: ignore[var-annotated]
        return self.batch.renew([grads[i] for i in self.places], own) or []


def _outline(groups: list[Group], grads: Grads) -> list[Any]:
    outline = [library.module, library.level, devices.emulated, torch.get_num_threads()]
    outline += map(type, grads)
    for group in groups:
        outline += id(group), _geometric(group), group.get("gain"), *map(id, group["params"])
        outline += group["constraints"] or ()
    return outline


def _is_usual(batch: Batch) -> bool:
    geometry = batch.geometry
    built_in = (geometry.unconstrained or is_fusible(geometry)) and not geometry.overridden
    return built_in and not (batch.touched or batch.capturable) and _is_plain(batch.params[0])


def _is_plain(t: Tensor | None) -> bool:
    if t is None:
        return True
    return type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided and not is_zero_tensor(t)
