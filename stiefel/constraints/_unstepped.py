"""Counts one optimizer's steps against the constrained weights that no optimizer is stepping."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

from torch import Tensor, nn

from ._layout import is_sharded, stored
from ._listener import Listener, listen
from ._looks import UNFIT, can_read, checksum
from ._marks import Mark, mark_of
from ._places import all_optimizers

# The steps for which a weight may wait on an optimizer that has it, as a GAN's generator does.
# WGAN's critic begins with 100.
_TURNS = 128


class Unstepped:
    """The weights that an optimizer has yet to see anything step.

    Attributes:
        known: those that it has begun to follow, also if that has ended.
        walks: the steps left in which to search the graph of a loss for other weights.
        is_waiting: whether the next step must be counted, though no gradient comes.
    """

    def __init__(self) -> None:
        self.waits: dict[Mark, _Wait] = {}
        self.known: weakref.WeakSet[Mark] = weakref.WeakSet()
        self.walks, self.is_waiting = 2, False

    def follow(
        self, marks: list[Mark], originals: set[Mark], has_had_step: Callable[[Tensor], bool]
    ) -> None:
        """Follow the weights that are new. The optimizer has copies or views of the `originals`."""
        for mark in marks:
            if mark not in self.known:  # an optimizer that has stepped it may have been left behind
                self.known.add(mark)
                listen(mark, is_held=mark.trained and has_had_step(stored(mark.weight())))
            wait = self.waits.get(mark)
            if mark.listener and (wait is None or not wait.is_open):
                self.waits[mark] = self._wait(mark.listener, is_copied=mark in originals)

    def _wait(self, listener: Listener, is_copied: bool) -> "_Wait":
        """A new count, or that of an optimizer that is gone: a loop may build one for each step."""
        is_left = listener.left_off and listener.left_off[0]() is None
        wait = listener.left_off[1] if is_left else _Wait(listener, is_copied)
        listener.left_off = weakref.ref(self), wait
        return wait

    def needed(self, modules: list[nn.Module], loss: Tensor | None) -> set[Mark | None]:
        """The weights that would have had gradients, had the user called `backward`."""
        needed = {mark_of(p) for module in modules for p in module.parameters()}
        if loss is not None and self.walks:
            self.walks -= 1
            needed |= _marks_in_graph(loss)
        return needed

    def count_step(
        self, needed: set[Mark | None], ids: set[int], has_had_step: Callable[[Tensor], bool]
    ) -> Iterator[tuple[str, Mark]]:
        """The faults that this step shows.

        Args:
            ids: those of the optimizer's own parameters.
            has_had_step: whether a weight is in an optimizer that has stepped. It saves a search.
        """
        self.waits = {mark: wait for mark, wait in self.waits.items() if wait.is_open}
        self.is_waiting, in_optimizers = False, cache(_ids_in_all_optimizers)
        for mark, wait in self.waits.items():
            fault = wait.fault(is_needed=mark in needed)
            if fault == "missed" and wait.patience < _TURNS:
                weight = stored(mark.weight())
                if id(weight) in ids:
                    fault = "cleared" if weight.requires_grad else "early"
                elif has_had_step(weight) or id(weight) in in_optimizers():
                    wait.patience, fault = _TURNS, None
            self.is_waiting |= mark in needed and wait.steps <= wait.patience
            if wait.steps > wait.patience and not wait.listener.moves:  # all have had their say
                mark.listener = None
            if fault and fault not in mark.told:
                yield fault, mark


class _Wait:
    """A weight with a listener, as one optimizer sees it.

    Attributes:
        gradients: the listener's count at the last step.
        moves: its count at the first step for which the weight had a gradient.
        steps: how many such steps there have been.
        patience: that number at which the weight is missed, if it has stood still.
        is_copied: whether the optimizer has a copy or a view of it, which may get the gradient.
    """

    def __init__(self, listener: Listener, is_copied: bool) -> None:
        self.listener, self.patience = listener, 2
        self.gradients = self.moves = self.steps = 0
        self.is_copied = is_copied

    @property
    def is_open(self) -> bool:
        """Whether no optimizer has stepped the weight since."""
        return self.listener.mark.listener is self.listener

    def fault(self, is_needed: bool) -> str | None:
        """Count a step. `is_needed` says that the weight should train though it had no gradient."""
        listener, mark = self.listener, self.listener.mark
        if self.is_copied:
            listener.look()
            if listener.strays:
                return "copied"
        had_gradient, self.gradients = listener.gradients != self.gradients, listener.gradients
        if not (had_gradient or (is_needed and getattr(mark.weight(), "requires_grad", False))):
            return None
        self.steps += 1
        if self.steps == 1:
            self.moves = listener.moves
        elif listener.moves != self.moves:
            return "copied" if listener.strays else None
        return "missed" if self.steps == self.patience else None


def copied_by(params: list[Tensor], marks: list[Mark]) -> set[Mark]:
    """The marks of the trainable weights that have the values of one of `params`."""

    def key(t: Tensor) -> tuple[object, ...] | None:
        is_plain = t.shape in shapes and not is_sharded(t) and can_read(t)
        return (t.shape, *checksum(t.detach()).tolist()) if is_plain else None

    weights = {m: w for m in marks if (w := m.weight()) is not None and w.requires_grad}
    shapes = {p.shape for p in params} & {w.shape for w in weights.values()}
    with suppress(*UNFIT):
        copies = set(map(key, params)) - {None}
        return {mark for mark, weight in weights.items() if key(weight) in copies}
    return set()


def _ids_in_all_optimizers() -> set[int]:
    groups = (group for optimizer in all_optimizers() for group in optimizer.param_groups)
    return {id(p) for group in groups for p in group["params"]}


def _marks_in_graph(loss: Tensor) -> set[Mark | None]:
    """The marks of the leaves that `loss` was computed from."""
    seen, nodes = set(), [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += (earlier for earlier, _ in node.next_functions)
    leaves = (getattr(node, "variable", None) for node in seen)
    return {mark_of(leaf) for leaf in leaves if isinstance(leaf, Tensor)}
