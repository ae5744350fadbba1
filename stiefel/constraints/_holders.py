"""The constrained modules that are alive in this process, and their places in their models."""

import gc
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .._base.internals import own_parameters
from .._base.names import plain_name
from ._layout import Constraint
from ._residuals import warn_if_saved_off

_alive: weakref.WeakValueDictionary[int, "Holder"] = weakref.WeakValueDictionary()
_count = 0


def count() -> int:
    """How often a record was written, copied or loaded. A change says to search again."""
    return _count


def alive() -> list["Holder"]:
    return list(_alive.values())


@dataclass(eq=False)
class Holder:
    """A module's constrained weights. It lives on the module, and is copied and pickled with it.

    Attributes:
        parameters: the module's own live dict of parameters.
        prefix: words for the module, where its name is not known.
        told: the weights that the guard has warned of.
    """

    parameters: dict[str, Any]
    record: dict[str, Constraint]
    prefix: str

    def __post_init__(self) -> None:
        from ._guard import start_guarding  # which reads the holders

        global _count
        _count += 1
        _alive[_count] = self
        self.told: set[str] = set()
        self._first = weakref.WeakValueDictionary(
            {key: p for key, p in self.parameters.items() if p is not None}
        )
        start_guarding()

    def first(self, key: str) -> Tensor | None:
        """The tensor that was constrained under `key`, if it still lives."""
        return self._first.get(key)

    def __getstate__(self) -> dict[str, Any]:
        warn_if_saved_off(self.parameters, self.record, self.prefix)  # torch has no hook for this
        return {"parameters": self.parameters, "record": self.record, "prefix": self.prefix}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()


class Places:
    """Where each holder is in its model.

    A module doesn't know its parent, so this searches all of Python's objects. That is slow, and
    done only for a warning.
    """

    def __init__(self) -> None:
        modules = [m for m in gc.get_objects() if issubclass(type(m), nn.Module)]
        trees = [list(m.named_modules()) for m in modules if "_modules" in vars(m)]
        self.found: dict[int, tuple[str, nn.Module]] = {}
        for tree in sorted(trees, key=len):  # so that the largest model has the last word
            for name, module in tree:
                self.found[id(own_parameters(module))] = name, tree[0][1]

    def name(self, holder: Holder, key: str) -> str:
        name, model = self.found.get(id(holder.parameters), ("", None))
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            name = f"{name}.".removeprefix("module.").rstrip(".")
        name = plain_name(f"{name}.{key}".lstrip("."))
        return holder.prefix + key if name == key else name

    def parameters_around(self, holder: Holder) -> Iterable[Tensor]:
        """Those of the model that the holder is in."""
        _, model = self.found.get(id(holder.parameters), ("", None))
        return () if model is None else model.parameters()
