"""Keeps old pickles loading. A pickle names each class and function by the module it was in."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType

# For each module that a release's pickles name: where each of those names is now, and after a
# colon its new name.
MOVED = {
    "stiefel._layout": {"Constraint": "stiefel.constraints._layout"},
    "stiefel.constraints": {
        "Members": "stiefel.constraints._groups",
        "_PickleAlarm": "stiefel.constraints._holders:Holder",
        "_warn_if_off": "stiefel.constraints._record",
    },
}
_STILL_THERE = {"stiefel.constraints"}  # each of these sets its own `__getattr__`


def finder(module: str) -> Callable[[str], object]:
    """A `__getattr__` for `module` that imports its moved names from their new homes."""

    def find(name: str) -> object:
        if name not in MOVED[module]:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, _, renamed = MOVED[module][name].partition(":")
        return getattr(importlib.import_module(home), renamed or name)

    return find


def register_old_modules() -> None:
    """Make the modules that no longer exist importable, with only their moved names."""
    for name in MOVED.keys() - _STILL_THERE:
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__getattr__ = finder(name)  # type: ignore[method-assign,assignment]
