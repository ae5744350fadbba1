"""The constrained modules that are alive in this process."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._base.internals import has_values
from ._layout import Constraint, stored
from ._listener import listen
from ._marks import Mark, changes, mark_of, note_change, unmark
from ._residuals import warn_if_saved_off

HOLDER = "_stiefel_alarm"  # the attribute of a module that has its `Holder`

_alive: weakref.WeakValueDictionary[int, "Holder"] = weakref.WeakValueDictionary()


def alive() -> list["Holder"]:
    return [holder for reference in _alive.valuerefs() if (holder := reference())]


def holder_of(module: nn.Module) -> "Holder | None":
    return vars(module).get(HOLDER)


@dataclass(eq=False)
class Holder:
    """A module's constrained weights. It lives on the module, and is copied and pickled with it.

    Attributes:
        parameters: the module's own live dict of parameters.
        prefix: words for the module, where its name is not known.
    """

    parameters: dict[str, Any]
    record: dict[str, Constraint]
    prefix: str

    def __post_init__(self) -> None:
        from ._guard import start_guarding  # which reads the holders

        note_change()
        _alive[changes()] = self
        self.marks = {key: Mark(self, key, c, self.prefix + key) for key, c in self.record.items()}
        for param in filter(torch.is_tensor, self.parameters.values()):
            unmark(param)
        self.mark_weights()
        start_guarding()

    def mark_weights(self) -> None:
        """Mark the weights that are new to their places. A tied one keeps the mark that it has."""
        for key, mark in self.marks.items():
            weight = stored(self.parameters.get(key))
            if weight is None or not has_values(weight):
                continue
            if not (known := mark_of(weight)) or stored(known.weight()) is not weight:
                mark.put_on(weight)
                listen(mark)

    def unhook(self) -> None:
        for mark in self.marks.values():
            mark.unhook()

    def __getstate__(self) -> dict[str, Any]:
        warn_if_saved_off(self.parameters, self.record, self.prefix)  # torch has no hook for this
        return {"parameters": self.parameters, "record": self.record, "prefix": self.prefix}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()
