"""Watches a constrained weight that no optimizer steps, from a hook on its gradient.

Such a weight has been forgotten, or else something other than an optimizer updates it. The first
step that takes the weight removes the hook, so ordinary training doesn't pay for it.
"""

from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from ._complaints import tell
from ._layout import is_sharded, local, stored
from ._looks import UNFIT, are_same, can_read, checksum, is_off
from ._marks import Mark, mark_of, note_news


def listen(mark: Mark) -> None:
    """Follow the gradients of the mark's weight, unless that is being done or can't be."""
    weight = stored(mark.weight())
    if mark.listener or mark.told or mark.replayed or not isinstance(weight, nn.Parameter):
        return
    can_learn = (weight.is_floating_point() or weight.is_complex()) and not weight.is_inference()
    if can_learn and mark_of(weight) is mark:
        mark.listener = Listener(mark, weight)


@unserializable_hook
class Listener:
    """The hook. It holds no tensor of the model.

    Attributes:
        gradients: how many have come.
        moves: how often the weight had changed since the look before.
        strays: how many of the latest moves have left it off its manifold.
    """

    def __init__(self, mark: Mark, weight: Tensor) -> None:
        self.mark = mark
        self.checksum: Tensor | None = None
        self.gradients, self.moves, self.strays = int(weight.grad is not None), 0, 0
        # FSDP2 calls the second kind alone, and `torch.autograd.grad` the first.
        first, second = weight.register_hook, weight.register_post_accumulate_grad_hook
        trainable = weight.requires_grad
        weight.requires_grad = True  # a frozen weight refuses a hook, though it keeps one
        self.handle = (second if is_sharded(weight) else first)(self)
        weight.requires_grad = trainable

    def __call__(self, _: Tensor) -> None:
        if torch.compiler.is_compiling() or self.mark.told:
            return
        self.gradients += 1
        note_news()
        self.look()
        if self.strays > 1:  # SAM takes one gradient off the manifold, and then goes back
            tell("updated", [self.mark])

    def look(self) -> None:
        weight = stored(self.mark.weight())
        if weight is None or not can_read(weight):
            return
        before, self.checksum = self.checksum, checksum(local(weight.detach()))
        if before is None or are_same(before, self.checksum):
            return
        self.moves += 1
        if not is_sharded(weight):  # other ranks may have seen no change, and would not gather
            with suppress(*UNFIT):
                self.strays = self.strays + 1 if is_off(self.mark, weight) else 0


class Unheld:
    """A weight with a listener, as one optimizer that doesn't hold it sees it.

    Attributes:
        gradients: the listener's count at the last step.
        moves: its count at the first step for which the weight had a gradient.
        looks: the steps left in which to look for a move, if the optimizer may hold a copy or a
            view of the weight, which gets the gradient.
    """

    def __init__(self, listener: Listener, may_be_copied: bool) -> None:
        self.listener, self.gradients = listener, 0
        self.moves: int | None = None
        self.looks = 3 if may_be_copied else 0

    def fault(self, is_needed: bool) -> str | None:
        """Count a step. `is_needed` says that the weight should train though it had no gradient."""
        listener, mark = self.listener, self.listener.mark
        if mark.told or mark.listener is not listener:
            return None
        if self.looks:
            listener.look()
            self.looks -= not listener.moves
            if listener.strays:
                return "copied"
        had_gradient, self.gradients = listener.gradients != self.gradients, listener.gradients
        if not ((had_gradient or is_needed) and getattr(mark.weight(), "requires_grad", False)):
            return None
        if self.moves is None:
            self.moves = listener.moves
            return None
        if listener.moves == self.moves:
            return "missed"
        return "copied" if listener.strays else None
