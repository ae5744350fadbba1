"""Watches a constrained weight that no optimizer steps, from a hook on its gradient.

Such a weight has been forgotten, or else something other than an optimizer updates it. While
optimizers step a weight it has no `Listener`, and its hook reads nothing from the device.
"""

from collections import OrderedDict
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from .._base.internals import add_lasting_hook, is_autograd_compiled, never_compiled, version
from ..sparse._entries import stored_values
from ._complaints import tell
from ._layout import is_sharded, local, stored
from ._looks import UNFIT, are_same, can_read, checksum, is_off
from ._marks import Mark, mark_of, note_news, steps

# Gradients after which a write through `.data` is first looked for, in a weight that an optimizer
# may yet step. That reads the device, which accumulating gradients should not pay for.
_LONG_RUN = 32


def listen(mark: Mark, is_held: bool = False) -> None:
    """Follow the gradients of the mark's weight, unless that is being done or can't be.

    Args:
        is_held: whether an optimizer that has stepped it still has it.
    """
    weight = stored(mark.weight())
    if mark.listener or mark.is_lost or mark.replayed or not isinstance(weight, nn.Parameter):
        return
    can_learn = (weight.is_floating_point() or weight.is_complex()) and not weight.is_inference()
    if not can_learn or mark_of(weight) is not mark:
        return
    mark.listener = Listener(mark, _LONG_RUN if is_held else 1)
    mark.listener.gradients += weight.requires_grad and weight.grad is not None
    if mark.hook is None:
        trainable = weight.requires_grad
        weight.requires_grad = True  # a frozen weight refuses a hook, though it keeps one
        if is_sharded(weight):  # FSDP2 calls no other kind
            mark.hook = weight.register_post_accumulate_grad_hook(_Hook(mark))
        else:
            mark.hook = add_lasting_hook(lambda: stored(mark.weight()), _Hook(mark))
        weight.requires_grad = trainable


@unserializable_hook
class _Hook:
    """Passes gradients to the listener, and calls one if they go on coming with no step.

    Attributes:
        steps, writes: the count of steps, and the weight's version, as this run of gradients began.
        run: the gradients that have come since then.
        long_run: a number of them that no step has ever come after.
    """

    def __init__(self, mark: Mark) -> None:
        self.mark, self.steps, self.writes, self.run, self.long_run = mark, -1, 0, 0, _LONG_RUN

    def __call__(self, gradient: Tensor) -> None:
        if not torch.compiler.is_compiling():
            self._count(gradient)
        elif not is_autograd_compiled():  # a compiled function has called `backward`
            self._count_uncompiled(gradient)

    @never_compiled
    def _count_uncompiled(self, gradient: Tensor) -> None:
        self._count(gradient)

    def _count(self, gradient: Tensor) -> None:
        mark = self.mark
        if self.steps != (count := steps()):
            self.long_run = max(self.long_run, self.run + 1)
            self.steps, self.writes, self.run = count, _writes(mark), 0
        self.run += 1
        mark.was_used_off = mark.unkept is not None and mark.unkept.is_over
        is_within_step = mark.unkept is not None and not mark.unkept.is_over  # of LBFGS
        if mark.listener:
            self.run = 1 if mark.listener.moves else self.run  # which is then no accumulation
            mark.listener.hear(gradient)
        elif self.run > 1 and not mark.is_lost and not is_within_step:
            is_written = self.writes != _writes(mark)
            if is_written or self.run >= self.long_run:
                mark.listener = Listener(mark)
                mark.listener.hear(gradient, is_written)

    def __reduce__(self) -> tuple[type, tuple[()]]:  # a user's handle pickles its dict of hooks
        return OrderedDict, ()


def _writes(mark: Mark) -> int:
    weight = mark.weight()
    return 0 if weight is None or is_sharded(weight) or weight.is_inference() else version(weight)


class Listener:
    """What has become of a weight since an optimizer last stepped it. It holds none of its tensors.

    Attributes:
        first_look: the gradient at which it first reads the weight, unless that is written to.
        gradients: how many have come.
        left_off: a weak reference to whoever last began to count steps against it, and that count.
        was_nonzero: whether the latest that it looked at was.
        moves: how often the weight had changed since the look before.
        strays: how many of the latest moves have left it off its manifold.
    """

    def __init__(self, mark: Mark, first_look: int = 1) -> None:
        self.mark, self.first_look, self.writes = mark, first_look, _writes(mark)
        self.gradients = self.moves = self.strays = 0
        self.checksum: Tensor | None = None
        self.left_off: Any = None
        self.was_nonzero: Tensor | None = None

    def hear(self, gradient: Tensor, is_written: bool = False) -> None:
        """Count a gradient. A weight that stands still is looked at ever more rarely."""
        self.gradients += 1
        note_news()
        count = self.gradients
        is_due = count >= self.first_look and (count <= 3 or count.bit_count() == 1)
        if not (is_due or is_written or self.moves or self.writes != _writes(self.mark)):
            return
        self.look(is_written)
        with suppress(*UNFIT):  # a batch of gradients has no storage to ask about
            if not is_sharded(gradient) and can_read(gradient):
                self.was_nonzero = stored_values(gradient.detach()).any()
        if self.strays > 1:  # SAM takes one gradient off the manifold, and then goes back
            tell("updated", [self.mark])

    def look(self, is_written: bool = False) -> None:
        weight = stored(self.mark.weight())
        if weight is None or not can_read(weight):
            return
        self.writes = _writes(self.mark)
        with suppress(*UNFIT):
            before, self.checksum = self.checksum, checksum(local(weight.detach()))
            if is_written or (before is not None and not are_same(before, self.checksum)):
                self.moves += 1
                # Other ranks may have seen no change in their shards, and would not gather.
                has_strayed = not is_sharded(weight) and is_off(self.mark, weight)
                self.strays = self.strays + 1 if has_strayed else 0

    def has_been_zeroed(self, gradient: Tensor) -> bool:
        """Whether a step's gradient is all zeros, though the one that came was not."""
        with suppress(*UNFIT):
            if self.was_nonzero is not None and can_read(gradient):
                return bool(self.was_nonzero & ~stored_values(gradient).any())
        return False
