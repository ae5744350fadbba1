"""Watches a constrained weight that no optimizer steps, from a hook on its gradient.

Such a weight has been forgotten, or else something other than an optimizer updates it. While
optimizers step a weight it has no `Listener`, and its hook only compares two counts.
"""

from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from .._base.internals import version
from ._complaints import tell
from ._layout import is_sharded, local, stored
from ._looks import UNFIT, are_same, can_read, checksum, is_off
from ._marks import Mark, mark_of, note_news, steps

# Gradients with no step between them, after which a write through `.data` is first looked for.
# That reads the device, which accumulating gradients should seldom pay for.
_LONG_RUN = 32


def listen(mark: Mark) -> None:
    """Follow the gradients of the mark's weight, unless that is being done or can't be."""
    weight = stored(mark.weight())
    if mark.listener or mark.is_lost or mark.replayed or not isinstance(weight, nn.Parameter):
        return
    can_learn = (weight.is_floating_point() or weight.is_complex()) and not weight.is_inference()
    if not can_learn or mark_of(weight) is not mark:
        return
    mark.listener = Listener(mark, gradients=int(weight.grad is not None))
    if mark.hook is None:
        # FSDP2 calls the second kind alone, and `torch.autograd.grad` the first.
        first, second = weight.register_hook, weight.register_post_accumulate_grad_hook
        trainable = weight.requires_grad
        weight.requires_grad = True  # a frozen weight refuses a hook, though it keeps one
        mark.hook = (second if is_sharded(weight) else first)(_Hook(mark))
        weight.requires_grad = trainable


@unserializable_hook
class _Hook:
    """Passes gradients to the listener, and calls one if the weight moves between steps.

    Attributes:
        steps, version: the count of steps, and of writes to the weight, as this run began.
        run: the gradients that have come since then.
        spot_check: looks at the weight in a long run, ever more rarely.
    """

    def __init__(self, mark: Mark) -> None:
        self.mark, self.steps, self.version, self.run = mark, -1, 0, 0
        self.spot_check = Listener(mark)

    def __call__(self, _: Tensor) -> None:
        if torch.compiler.is_compiling():
            return
        mark = self.mark
        if mark.listener:
            mark.listener.hear()
        elif self.steps != (count := steps()):
            self.steps, self.version, self.run = count, _writes(mark), 1
        else:
            self.run += 1
            self._look_between_steps()

    def _look_between_steps(self) -> None:
        mark = self.mark
        if mark.is_lost or (mark.unkept and not mark.unkept.is_over):  # LBFGS is at work
            return
        if self.run == _LONG_RUN:
            self.spot_check = Listener(mark)
        if self.run >= _LONG_RUN and self.run.bit_count() == 1:
            self.spot_check.look()
        if self.version != _writes(mark) or (self.run > _LONG_RUN and self.spot_check.moves):
            mark.listener = Listener(mark)
            mark.listener.hear(has_moved=True)


def _writes(mark: Mark) -> int:
    weight = mark.weight()
    return 0 if weight is None or is_sharded(weight) else version(weight)


class Listener:
    """What has become of a weight since an optimizer last stepped it. It holds none of its tensors.

    Attributes:
        gradients: how many have come.
        moves: how often the weight had changed since the look before.
        strays: how many of the latest moves have left it off its manifold.
    """

    def __init__(self, mark: Mark, gradients: int = 0) -> None:
        self.mark, self.gradients, self.moves, self.strays = mark, gradients, 0, 0
        self.checksum: Tensor | None = None

    def hear(self, has_moved: bool = False) -> None:
        """Count a gradient."""
        self.gradients += 1
        note_news()
        self.look(has_moved)
        if self.strays > 1:  # SAM takes one gradient off the manifold, and then goes back
            tell("updated", [self.mark])

    def look(self, has_moved: bool = False) -> None:
        weight = stored(self.mark.weight())
        if weight is None or not can_read(weight):
            return
        before, self.checksum = self.checksum, checksum(local(weight.detach()))
        if not has_moved and (before is None or are_same(before, self.checksum)):
            return
        self.moves += 1
        if not is_sharded(weight):  # other ranks may have seen no change, and would not gather
            with suppress(*UNFIT):
                self.strays = self.strays + 1 if is_off(self.mark, weight) else 0
