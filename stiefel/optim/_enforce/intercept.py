"""Puts an optimizer's enforcer between torch's step hooks and the step itself.

A hook of our own would not do: users' hooks could come on either side of it, and none runs when a
step raises. Nor would a new `optimizer.step`, since schedulers and Accelerate keep the old one and
call that. All of them reach the function inside torch's wrapper, so that is what is replaced. It
belongs to the class, and passes an optimizer that has no enforcer straight through.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any
from weakref import WeakSet

from torch.optim import Optimizer

from ..._base.internals import inside_hooks

Step = Callable[..., Any]

_intercepted: WeakSet[Step] = WeakSet()


def intercept(optimizer: Optimizer) -> None:
    """Send the hooked steps of the optimizer's class, and of its parents, to its enforcer."""
    for cls in type(optimizer).__mro__:
        hooked: Any = vars(cls).get("step")
        cell = inside_hooks(hooked)
        if cell is not None and cell.cell_contents not in _intercepted:
            plain: Step = cell.cell_contents
            cell.cell_contents = _through_enforcer(plain)
            _intercepted.add(cell.cell_contents)
            if getattr(hooked, "__wrapped__", None) is plain:  # and so no other code is skipped
                cls.step = _hooked_once(hooked, plain)  # type: ignore[attr-defined]


def _through_enforcer(plain: Step) -> Step:
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        enforcer = getattr(self, "_stiefel_enforcer", None)
        if enforcer is None or enforcer.lending:
            return plain(self, *args, **kwargs)
        return enforcer.step(self, plain, args, kwargs)

    return step


def _hooked_once(hooked: Any, plain: Step) -> Step:
    """`hooked`, but with no hooks for a subclass's `super().step()`: they would see stand-ins."""

    @wraps(hooked)
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        enforcer = getattr(self, "_stiefel_enforcer", None)
        if enforcer is not None and enforcer.lending:
            return plain(self, *args, **kwargs)
        return hooked(self, *args, **kwargs)

    return step
