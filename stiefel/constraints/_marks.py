"""The guard's note on each constrained weight, and the counts that tell it when to look."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._base.internals import has_values, rebind_hooks
from ._layout import Constraint, is_sharded

if TYPE_CHECKING:
    from ._holders import Holder
    from ._listener import Listener
    from ._unkept import UnkeptStep

_MARK = "_stiefel_mark"
# The faults after which a weight may yet be found to train free.
_LESSER = {"missed", "cleared", "early", "late", "replaced", "frozen", "pickled", "reloaded"}
_changes = _news = _steps = 0


def changes() -> int:
    """How often a record was written, copied or loaded, or a weight has left its module."""
    return _changes


def steps() -> int:
    """How many steps all optimizers have begun."""
    return _steps


def count_step() -> int:
    """Count a step. Returns a number that stays as it is while the guard has no news."""
    global _steps
    _steps += 1
    return _news


def note_change() -> None:
    """Have each optimizer's guard search again."""
    global _changes
    _changes += 1
    note_news()


def note_news() -> None:
    """Have our own optimizers call the guard in their next steps."""
    global _news
    _news += 1


class Mark:
    """The guard's note of one constraint, which the weight itself carries too.

    So a weight is known after its module has let go of it. A weak reference would do the same, but
    makes `torch.utils.swap_tensors` refuse the weight.

    Attributes:
        label: words for the weight, where its name in a model can't be found.
        orphaned: the key of the guard's message for this weight, once no module constrains it.
        told: the faults that the guard has warned of.
        trained: whether any optimizer has taken a step with the weight that is in its place.
        is_projected: whether `project_` has followed its latest unkept step.
        was_used_off: whether its latest gradient came between such a step and any `project_`.
        replayed: whether its steps may be in a graph, where the guard doesn't see them.
        residual, is_off: at the guard's last look.
        hook: on its gradient.
        listener: follows its gradients, until an optimizer steps it.
        unkept: its last step, if that didn't keep the constraint and has yet to be judged.
        successor: the mark of the free weight that has taken its place.
        corner: the first row of the weight that it has replaced, if that had another shape.
    """

    def __init__(
        self, holder: "Holder | None", key: str, constraint: Constraint, label: str
    ) -> None:
        self.holder: Callable[[], Holder | None] = weakref.ref(holder) if holder else lambda: None
        self.key, self.constraint, self.label = key, constraint, label
        self.orphaned = "orphaned"
        self.told: set[str] = set()
        self.trained = self.is_projected = self.was_used_off = self.replayed = False
        self.residual, self.is_off = 0.0, False
        self.hook: RemovableHandle | None = None
        self.listener: Listener | None = None
        self.unkept: UnkeptStep | None = None
        self.successor: Mark | None = None
        self.corner: Tensor | None = None

    @property
    def is_lost(self) -> bool:
        """Whether the user knows that the weight trains free, so that no more need be said."""
        return not self.told <= _LESSER

    def put_on(self, weight: Tensor) -> None:
        self.unhook()
        unmark(weight)
        vars(weight)[_MARK], self.trained = self, False

    def applies_to(self, param: Tensor) -> bool:
        """Whether `param` has, or at its first step had, the `corner` that it must begin with."""
        return self.corner is None or self.trained or begins_with(param, self.corner)

    def weight(self) -> Any:
        """What its module has in the weight's place now, or None."""
        holder = self.holder()
        return holder.parameters.get(self.key) if holder else None

    def has_left(self, param: Tensor) -> bool:
        """Whether its module has another parameter, or none, in the place of `param`."""
        if self.successor or not self.holder():
            return self.successor is not None
        now = self.weight()
        is_other = isinstance(now, nn.Parameter) and now is not param
        return now is None or (is_other and not is_sharded(param))  # FSDP2 swaps copies in and out

    def unhook(self) -> None:
        if self.hook:
            self.hook.remove()
        self.hook = self.listener = None

    def forget_step(self) -> None:
        if self.unkept and self.unkept.alarm:
            self.unkept.alarm.remove()
        self.unkept = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return OrderedDict, ()  # a saved weight loads anywhere, also with weights_only=True


def mark_of(param: Tensor) -> Mark | None:
    mark = vars(param).get(_MARK)
    return mark if isinstance(mark, Mark) else None


def unmark(param: Tensor) -> None:
    if mark := mark_of(param):
        mark.unhook()
        mark.forget_step()
    vars(param).pop(_MARK, None)
    rebind_hooks(param)


def note_projected(params: Iterable[Any]) -> None:
    """Say that these weights have been put back on their manifolds."""
    for mark in filter(None, map(mark_of, params)):
        mark.is_projected |= mark.unkept is not None
        mark.forget_step()


def note_mended(params: Iterable[Tensor]) -> None:
    """Say that an optimizer now keeps these weights, so that their next fault is told of too."""
    for mark in map(mark_of, params):
        if mark and mark.holder():
            mark.told &= {"missed"}  # which a loop of new optimizers would repeat
            mark.forget_step()


def note_replayed(params: Iterable[Tensor]) -> None:
    """Say that the steps of these weights may be in a graph from now on."""
    for mark in filter(None, map(mark_of, params)):
        mark.replayed = True
        mark.unhook()


def begins_with(new: Tensor, old: Tensor) -> bool:
    """Whether two tensors, perhaps of different sizes, agree wherever both have entries."""
    plain = all(
        t.layout == torch.strided and has_values(t) and not is_sharded(t) for t in (new, old)
    )
    both = tuple(slice(min(sizes)) for sizes in zip(new.shape, old.shape, strict=False))
    return plain and new.ndim == old.ndim and torch.equal(new[both], old[both].to(new))
