"""Warns when a constrained weight is trained by something that doesn't keep its constraint.

It needs no list of the ways in which that can happen, since it checks the outcome. torch calls one
hook before the step of every optimizer in the process. A weight that is off its manifold then, and
whose residual has changed since the last look, has been moved off it and not put back.
"""

import warnings
import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .._base.devices import is_recording
from .._base.internals import has_values, never_compiled, watch_all_optimizers
from . import _holders
from ._holders import Holder
from ._layout import Constraint, is_sharded, stored
from ._residuals import residual_limit, residual_of

_LONGEST_WAIT = 64  # steps between two looks at a weight that stays on its manifold
_ENFORCE = "call stiefel.enforce(optimizer, model) before training"
_FROM_MODULE = "give the optimizer the model itself, or its groups and module=model"

_guards: weakref.WeakKeyDictionary[Optimizer, "_Guard"] = weakref.WeakKeyDictionary()


def start_guarding() -> None:
    watch_all_optimizers(_before_any_step)


def _before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    # Our own optimizers call `guard_step` themselves, where it breaks no compiled graph.
    if not hasattr(optimizer, "_guarded"):
        guard_step(optimizer)


@never_compiled
def guard_step(optimizer: Optimizer, kept: Mapping[Tensor, Constraint] | None = None) -> bool:
    """Look at the weights that are due, and say whether there are any to look at in later steps.

    Args:
        kept: for one of our optimizers, the constraint under which it steps each parameter.
    """
    guard = _guards.setdefault(optimizer, _Guard())
    marks = _holders.count(), [len(group["params"]) for group in optimizer.param_groups]
    if marks != guard.marks:
        guard.marks = marks
        guard.search(optimizer, kept)
    faults: dict[str, list[_Suspect]] = {}
    for suspect in guard.suspects.values():
        if fault := suspect.fault():
            faults.setdefault(fault, []).append(suspect)
    for fault, suspects in faults.items():
        _tell(optimizer, fault, suspects, _ENFORCE if kept is None else _FROM_MODULE)
    return bool(guard.suspects)


class _Guard:
    """What is known of one optimizer. It keeps no weight and no module alive.

    Attributes:
        held: the ids of the optimizer's parameters.
    """

    def __init__(self) -> None:
        self.marks: Any = None
        self.held: set[int] = set()
        self.suspects: dict[tuple[Any, ...], _Suspect] = {}

    def search(self, optimizer: Optimizer, kept: Mapping[Tensor, Constraint] | None) -> None:
        """Find the constrained weights that the optimizer may move without keeping them."""
        params = [p for group in optimizer.param_groups for p in group["params"]]
        order = {id(p): i for i, p in enumerate(params)}
        found = []
        for holder in _holders.alive():
            for key, constraint in holder.record.items():
                now = stored(holder.parameters.get(key))
                param = next((p for p in (now, holder.first(key)) if id(p) in order), now)
                held = id(param) in order
                if kept is None or (held and (param is not now or kept[param] != constraint)):
                    found.append((order.get(id(param), -1), _Suspect(holder, key, param, held)))
        # A look at a sharded weight gathers it, so all ranks must take them in one order.
        found.sort(key=lambda pair: pair[0])
        self.suspects = {s.identity: self.suspects.get(s.identity, s) for _, s in found}
        self.held = set(order)


class _Suspect:
    """One constrained weight, as one optimizer may move it.

    Attributes:
        held: whether the optimizer has this very tensor. If not, it may be stepping a copy.
        residual: at the last look, or None before the first.
        wait, left: the steps between two looks, and those until the next.
    """

    def __init__(self, holder: Holder, key: str, param: Tensor | None, held: bool) -> None:
        self.holder, self.key, self.held = weakref.ref(holder), key, held
        self.constraint, self.identity = holder.record[key], (id(holder), key, id(param), held)
        self.param = (lambda: None) if param is None else weakref.ref(param)
        self.residual: float | None = None
        self.wait = self.left = 1

    def fault(self) -> str | None:
        """Count a step. Returns the key in `_MESSAGES` of what has gone wrong, if anything has."""
        holder, param = self.holder(), self.param()
        if holder is None or self.key in holder.told:
            return None
        now = holder.parameters.get(self.key)
        if now is None:
            return "gone" if self._is_due() else None
        if param is None or not param.requires_grad:
            return None
        if now is not param and isinstance(now, nn.Parameter) and not is_sharded(param):
            return "replaced" if self.held and stored(now) is not param else None
        if not self.held and (param.grad is None or is_sharded(param)):
            return None
        return self._look(param) if self._is_due() else None

    def _is_due(self) -> bool:
        self.left = self.left - 1 or self.wait
        return self.left == self.wait

    def _look(self, param: Tensor) -> str | None:
        # Between another optimizer's step and `project_`, that one's weights are rightly off.
        if not self.held and any(id(param) in guard.held for guard in _guards.values()):
            self.wait = self.left = _LONGEST_WAIT
            return None
        if is_recording(param) or not has_values(param):
            return None
        try:
            before, self.residual = self.residual, residual_of(param, self.constraint)
        except (TypeError, ValueError, RuntimeError):
            return "reshaped"
        if before is None:
            return None
        moved = self.residual != before
        # One that is drifting, or that has a gradient and has yet to move, is looked at again soon.
        if self.residual <= 1.2 * before and (moved or param.grad is None):
            self.wait = self.left = min(2 * self.wait, _LONGEST_WAIT)
        off = self.residual > residual_limit(param, self.constraint, 2e-5, 1e-10)
        return "moved" if moved and off else None


_MESSAGES = {
    "moved": "{names} is not on {manifold} (residual {residual:.1e}), since {optimizer} trains it "
    "without its constraint: {remedy}, or call stiefel.project_(model) after each step",
    "replaced": "{names} is not being trained, since it was replaced after this {optimizer} was "
    "built, as assign=True, to_empty and fully_shard do: build the optimizer afterwards",
    "gone": "{names} is constrained and no longer a parameter, so {optimizer} trains it without "
    "its constraint: leave out pruning, weight_norm or a parametrization of that weight, and use "
    "fully_shard in place of FullyShardedDataParallel",
    "reshaped": "{names} no longer fits {manifold}, so {optimizer} trains it without its "
    "constraint: call stiefel.constrain on it again, and use fully_shard in place of "
    "FullyShardedDataParallel",
}


def _tell(optimizer: Optimizer, fault: str, suspects: list[_Suspect], remedy: str) -> None:
    """Warn once of these weights, which have one fault."""
    places, names, held = _holders.Places(), [], _guards[optimizer].held
    for suspect in suspects:
        holder = suspect.holder()
        assert holder is not None
        if fault == "gone" and held.isdisjoint(map(id, places.parameters_around(holder))):
            suspect.wait = suspect.left = 2**62  # it belongs to another model
            continue
        holder.told.add(suspect.key)
        names.append(places.name(holder, suspect.key))
    if not names:
        return
    first = suspects[0]
    if not first.held:
        remedy = "give the optimizer the weight itself and not a copy, and " + remedy
    others = f" (like {len(names) - 1} more, such as {names[-1]})" if len(names) > 1 else ""
    message = _MESSAGES[fault].format(
        names=names[0] + others,
        manifold=first.constraint.geometry.name,
        residual=first.residual,
        optimizer=type(optimizer).__name__,
        remedy=remedy,
    )
    warnings.warn(message, stacklevel=2)
