"""Tells the user of a run of capturable steps that were skipped, with no wait for the device."""

from typing import Any

import torch
from torch import Tensor

from ..._base.devices import is_recording
from ..._base.internals import has_values
from ..._base.warn import warn_the_user
from .._groups import Group, names_of
from .batch import States

_FIRST_LOOKS = (1, 2, 3, 8, 24)  # a fault is likeliest at the start
_WAIT = 64  # steps between later looks


class SkipWatch:
    """Warns, once, of a parameter that has skipped most of its steps since the last look.

    Attributes:
        tallies: each capturable parameter's numbers of skipped and shortened steps.
        seen: its numbers of taken and skipped steps when it was last seen to have moved.
        sent: for each device, the names and counts that are on their way, and their event.
    """

    def __init__(self, tallies: dict[Tensor, Tensor]) -> None:
        self.tallies, self.steps = tallies, 0
        self.seen: dict[Tensor, tuple[float, float]] = {}
        self.told: set[Tensor] = set()
        self.sent: list[tuple[dict[Tensor, str], Tensor, Any]] = []

    def count_step(self, groups: list[Group], states: States) -> None:
        self.steps += 1
        due = self.steps in _FIRST_LOOKS or self.steps % _WAIT == 0
        if (due or self.sent) and not any(map(is_recording, self.tallies)):
            if due and not self.sent:
                self._send(groups, states)
            if all(event is None or event.query() for *_, event in self.sent):
                self._receive()

    def look(self, groups: list[Group], states: States) -> None:
        """Wait for the counts as they are now."""
        if not any(map(is_recording, self.tallies)):
            self._send(groups, states)
            self._receive()

    def _send(self, groups: list[Group], states: States) -> None:
        """Begin to copy the counts to the host, behind the work that the device has queued."""
        places: dict[torch.device, dict[Tensor, str]] = {}
        for group in groups:
            for p, name in zip(group["params"], names_of(group), strict=True):
                counted = isinstance(states.get(p, {}).get("step"), Tensor)
                if counted and p in self.tallies and has_values(p):
                    places.setdefault(p.device, {})[p] = name
        self.sent = []
        for device, names in places.items():
            counts = torch.stack(
                [t for p in names for t in (states[p]["step"], self.tallies[p][0])]
            )
            counts, event = counts.to("cpu", non_blocking=True), None
            if device.type != "cpu":
                event = torch.Event(device)
                event.record(torch.accelerator.current_stream(device))
            self.sent.append((names, counts, event))

    def _receive(self) -> None:
        sent, self.sent = self.sent, []
        for names, counts, event in sent:
            if event is not None:
                event.synchronize()
            self._judge(names, counts.numpy().tolist())

    def _judge(self, names: dict[Tensor, str], counts: list[float]) -> None:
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
            warn_the_user(
                f"{untold[0]}{others} is not being trained, since its capturable steps are being "
                "skipped: its gradient is NaN, infinite or huge, or it is off its manifold. Check "
                "the loss, call stiefel.project_(model), or set capturable=False to get the error"
            )
