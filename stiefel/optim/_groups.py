"""Reading a parameter group."""

import math
from collections import OrderedDict
from contextlib import suppress
from typing import Any, Literal, get_args

from torch import Tensor

from .._base.internals import has_values
from ..constraints._json import build, describe
from ..constraints._layout import Constraint

Group = dict[str, Any]

# The settings that came after the first release, with the values that give its behaviour.
ADDED = {
    "constrained_lr_scale": 1.0,
    "scale": "entry",
    "matmul_precision": "highest",
    "direction": "steepest",
    "gain": 1.0,
}
Precision = Literal["highest", "high", "medium"]
Scale = Literal["entry", "column", "matrix"]
Direction = Literal["steepest", "gram"]
_CHOICES = {
    "matmul_precision": get_args(Precision),
    "scale": get_args(Scale),
    "direction": get_args(Direction),
}


class Settings(dict[str, Any]):
    """A group that holds an `ADDED` setting only if it was given another value.

    So a state that lacks one gets its old behaviour. And torch's distributed checkpoints, which
    refuse a key that was not saved, go on loading.
    """

    def __missing__(self, key: str) -> Any:
        return ADDED[key]

    def items(self) -> Any:
        """The settings, fit for a checkpoint, in which Lightning's `BaseFinetuning` saves them."""
        settings = {key: self[key] for key in self}  # the compiler can't trace dict(self)
        if isinstance(settings.get("constraints"), list):
            settings["constraints"] = _Portable(settings["constraints"])
        return settings.items()

    def __reduce__(self) -> tuple[Any, ...]:
        return Settings, (dict(self),)  # the default would pickle what `items` gives


class _Portable(list[Constraint]):
    """Constraints that are pickled as plain data, if that describes them in full."""

    def __reduce__(self) -> tuple[Any, ...]:
        rows = [describe(constraint) for constraint in self]
        with suppress(ValueError):
            if [build("a parameter", row) for row in rows] == self:
                return OrderedDict, (list(enumerate(rows)),)
        return list, (list(self),)


def added(group: Group, key: str) -> Any:
    """An `ADDED` setting, checked at each use: users edit groups, and put plain dicts in place."""
    value = group.get(key, ADDED[key])
    if key in _CHOICES:
        require_choice(key, value)
    return value


def require_choice(key: str, value: Any) -> None:
    if value not in _CHOICES[key]:
        raise ValueError(f"unknown {key} {value!r}: choose from {_CHOICES[key]}")


def without_idle(settings: Group) -> Group:
    """`settings` less the `ADDED` ones that change nothing."""
    return {
        key: value for key, value in settings.items() if key not in ADDED or value != ADDED[key]
    }


def params_of(groups: list[Group]) -> list[Tensor]:
    return [p for group in groups for p in group["params"]]


def constraints_of(group: Group) -> list[Constraint]:
    """The constraint of each parameter: a module's own, or the one that the group shares."""
    if isinstance(rows := group["constraints"], dict):  # a `_Portable` from a checkpoint
        group["constraints"] = [build("a parameter", row) for row in rows.values()]
    if group["constraints"] is not None:
        if group["manifold"] is not None or len(group["constraints"]) != len(group["params"]):
            raise ValueError(
                "the group of a module takes its parameters and manifolds from the module: to "
                "change them, use add_param_group, or constrain and then a new optimizer"
            )
        return group["constraints"]
    layout = group["blocks"], group["flatten"], added(group, "gain")
    return [Constraint(group["manifold"], *layout)] * len(group["params"])


def kept_by(groups: list[Group]) -> dict[Tensor, Constraint]:
    """The constraint under which each parameter of the groups steps."""
    return {p: c for g in groups for p, c in zip(g["params"], constraints_of(g), strict=True)}


def names_of(group: Group) -> list[str]:
    """The name of each parameter, or its position if the user has edited the group's list."""
    names, count = group["param_names"], len(group["params"])
    return names if len(names) == count else [f"parameter {i} of its group" for i in range(count)]


def require_range(name: str, value: Any, below: float = math.inf) -> None:
    """Raise unless 0 ≤ value < below. A tensor on an accelerator is taken on trust."""
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_cpu:
        return
    try:
        valid = bool(0 <= value < below)
    except (TypeError, RuntimeError):
        raise TypeError(f"{name} must be a number, not {value!r}") from None
    if not valid:
        limit = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{name} must be at least 0 and {limit}, not {value}")


def learning_rate(group: Group, linear: bool) -> float | Tensor:
    """The group's rate: a float, or a tensor if it would take a read from a device or a graph."""
    lr = group["lr"]
    if not linear and (share := added(group, "constrained_lr_scale")) != 1:
        lr = lr * share
    if isinstance(lr, Tensor) and not (lr.is_cpu and has_values(lr)):
        return lr.reshape(())
    return float(lr)
