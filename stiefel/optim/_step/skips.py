"""Tells the user of a run of capturable steps that were skipped, and seldom reads the device."""

import warnings

from torch import Tensor

from ..._base.devices import is_recording
from ..._base.internals import has_values
from .._groups import Group, names_of
from . import guard
from .batch import States

_FIRST_LOOKS = (1, 2, 3, 8, 24)  # a fault is likeliest at the start
_WAIT = 64  # steps between later looks


class SkipWatch:
    """Warns, once, of a parameter that has skipped most of its steps since the last look.

    Attributes:
        tallies: each capturable parameter's numbers of skipped and shortened steps.
        seen: its numbers of taken and skipped steps when it was last seen to have moved.
    """

    def __init__(self, tallies: dict[Tensor, Tensor]) -> None:
        self.tallies, self.steps = tallies, 0
        self.seen: dict[Tensor, tuple[float, float]] = {}
        self.told: set[Tensor] = set()

    def count_step(self, groups: list[Group], states: States) -> None:
        self.steps += 1
        if self.steps in _FIRST_LOOKS or self.steps % _WAIT == 0:
            self.look(groups, states)

    def look(self, groups: list[Group], states: States) -> None:
        names = {
            p: name
            for group in groups
            for p, name in zip(group["params"], names_of(group), strict=True)
            if p in self.tallies and isinstance(states.get(p, {}).get("step"), Tensor)
        }
        if any(is_recording(p) or not has_values(p) for p in names):
            return
        counts = guard.read([t for p in names for t in (states[p]["step"], self.tallies[p][0])])
        stuck = []
        for param, taken, skipped in zip(names, counts[::2], counts[1::2], strict=True):
            taken_before, skipped_before = self.seen.setdefault(param, (taken, 0))
            if skipped - skipped_before > max(1, abs(taken - taken_before)):
                stuck.append(param)
            if taken != taken_before:
                self.seen[param] = taken, skipped
        if untold := [names[p] for p in stuck if p not in self.told]:
            self.told.update(stuck)
            others = f" (like {len(untold) - 1} more)" if len(untold) > 1 else ""
            warnings.warn(
                f"{untold[0]}{others} is not being trained, since its capturable steps are being "
                "skipped: its gradient is NaN, infinite or huge, or it is off its manifold. Check "
                "the loss, call stiefel.project_(model), or set capturable=False to get the error",
                stacklevel=2,
            )
