"""Warns when a constrained weight is trained by something that doesn't keep its constraint.

It needs no list of the ways in which that can happen, since it checks the outcome. torch calls one
hook before the step of every optimizer in the process. A weight that is off its manifold then, and
whose residual has changed since the last look, has been moved off it and not put back.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._base.devices import is_recording
from .._base.internals import has_values, never_compiled, version, watch_all_optimizers
from . import _holders
from ._complaints import complain
from ._holders import Mark
from ._layout import Constraint, is_sharded, local, stored
from ._residuals import residual_limit, residual_of

# Steps between two looks at a weight that stays on its manifold. Every wait is odd, so that the
# looks don't keep pace with a loop that projects after each second step.
_LONGEST_WAIT = 63
_SEEN = "_stiefel_seen"  # on a gradient: the version that each asker last saw

_guards: weakref.WeakKeyDictionary[Optimizer, "_Guard"] = weakref.WeakKeyDictionary()


@cache
def start_guarding() -> None:
    watch_all_optimizers(_before_any_step)
    nn.modules.module.register_module_module_registration_hook(_holders.pass_marks_on)
    nn.modules.module.register_module_parameter_registration_hook(_holders.follow_mark)


def note_built(optimizer: Optimizer) -> None:
    """Say that the optimizer has its weights, so that it may have missed those that come later."""
    _guards.setdefault(optimizer, _Guard())


def _before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    # Our own optimizers call `guard_step` themselves, where it breaks no compiled graph.
    if not hasattr(optimizer, "_guarded"):
        guard_step(optimizer)


@never_compiled
def guard_step(
    optimizer: Optimizer,
    idle: bool | None = None,
    kept: Mapping[Tensor, Constraint] | None = None,
    modules: Iterable[nn.Module] = (),
) -> bool:
    """Look at the weights that are due, and say whether there are any to look at in later steps.

    Args:
        idle: what `is_idle` says of this step's gradients, if they may not be in `.grad`.
        kept: for one of our optimizers, the constraint under which it steps each parameter.
        modules: and the models that it was built from.
    """
    params = [p for group in optimizer.param_groups for p in group["params"]]
    guard = _guards.setdefault(optimizer, _Guard())
    guard.idle = is_idle(optimizer, (p.grad for p in params)) if idle is None else idle
    faults: dict[str, list[_Suspect]] = {}
    if (seen := [_holders.count(), guard.idle, *map(id, params)]) != guard.seen:
        if guard.idle and guard.seen[1:2] != [True]:  # it may have been left behind just now
            for suspect in guard.suspects.values():
                suspect.chances = 2
        guard.seen, guard.held = seen, set(seen[2:])
        guard.find_suspects(params, kept, modules)
        if spoilt := guard.frozen_and_off():
            faults["frozen"] = spoilt
    enforcer = getattr(optimizer, "_stiefel_enforcer", None)
    in_any_optimizer = _holders.InOptimizers()
    for suspect in guard.suspects.values():
        fault = suspect.missed(in_any_optimizer) if suspect.place is None else None
        if kept is None or suspect.place is not None:
            fault = suspect.fault(params, enforcer) or fault
        if fault:
            faults.setdefault(fault, []).append(suspect)
    for fault, suspects in faults.items():
        _tell(optimizer, fault, suspects)
    return any(s.place is not None or s.chances for s in guard.suspects.values())


def is_idle(optimizer: Optimizer, grads: Iterable[Tensor | None]) -> bool:
    """Whether no gradient has come since the last step, going by the first that there is."""
    return not _is_new(next((grad for grad in grads if grad is not None), None), optimizer)


def _is_new(grad: Tensor | None, asker: object) -> bool:
    """Whether there is a gradient, and not the one that was there when `asker` last asked."""
    if grad is None or grad.is_inference():
        return grad is not None
    seen = vars(grad).setdefault(_SEEN, {})
    now = version(grad)
    if is_sharded(grad):  # FSDP2 accumulates in the shard itself
        with torch.no_grad():
            now += version(local(grad))
    before, seen[id(asker)] = seen.get(id(asker)), now
    return before != now


class _Guard:
    """What is known of one optimizer. It keeps no weight and no module alive.

    Attributes:
        seen: what the suspects were found from.
        held: the ids of the optimizer's parameters.
        since: the count of records when it was built, if it is one of ours.
        idle: whether it has no new gradients, as when a reloaded model has left it behind.
        vetted: the frozen weights that it has looked at.
    """

    def __init__(self) -> None:
        self.since = _holders.count()
        self.seen: list[int] = []
        self.held: set[int] = set()
        self.suspects: dict[tuple[Mark, int | None], _Suspect] = {}
        self.idle = False
        self.vetted: weakref.WeakSet[Mark] = weakref.WeakSet()

    def frozen_and_off(self) -> list["_Suspect"]:
        """The frozen weights that are off their manifolds. Each is looked at once."""
        found = []
        for mark in (mark for holder in _holders.alive() for mark in holder.marks.values()):
            weight = stored(mark.weight())
            if mark.told or mark in self.vetted or weight is None or weight.requires_grad:
                continue
            self.vetted.add(mark)
            if is_sharded(weight) or is_recording(weight):
                continue
            suspect = _Suspect(mark, None)
            with suppress(TypeError, ValueError, IndexError, RuntimeError):  # it no longer fits
                suspect.residual = residual_of(weight, mark.constraint)
                if suspect.residual > mark.constraint.geometry.tolerance(torch.bfloat16):
                    found.append(suspect)
        return found

    def find_suspects(
        self,
        params: list[Tensor],
        kept: Mapping[Tensor, Constraint] | None,
        modules: Iterable[nn.Module],
    ) -> None:
        """List the weights that the optimizer may move without keeping them, or may have missed.

        A look at a sharded weight gathers it, so those come in the order of `params` on every rank.
        """
        if any(p.is_meta for p in params):  # then it has missed whatever has values now
            self.since = 0
        holders = _holders.alive()
        for holder in holders:
            holder.mark_weights()
        found: list[tuple[Mark, int | None]] = []
        held = set()
        for place, param in enumerate(params):
            if (mark := _holders.mark_of(param)) is None or not mark.applies_to(param):
                continue
            mark.trained = True
            held.add(mark)
            if kept is None or kept[param] != mark.constraint or _is_replaced(mark, param):
                found.append((mark, place))
        # Our own step doesn't pay for waiting on other models, such as an average of this one.
        near = {_holders.mark_of(p) for module in modules for p in module.parameters()}
        for mark in (mark for holder in holders for mark in holder.marks.values()):
            may_miss = kept is None or self.idle or mark in near or mark.born > self.since
            if may_miss and mark not in held:
                found.append((mark, None))
        self.suspects = {key: self.suspects.get(key) or _Suspect(*key) for key in found}
        shapes = set() if held else {p.shape for p in params}
        for suspect in self.suspects.values():
            patient = kept is None or suspect.mark in near
            if patient and not suspect.patient:  # it has been attached since
                suspect.chances = 2
            suspect.patient = patient
            suspect.copied = getattr(suspect.mark.weight(), "shape", None) in shapes


def _is_replaced(mark: Mark, param: Tensor) -> bool:
    """Whether the module has another parameter, or none, in the place of this one."""
    holder = mark.holder()
    if mark.successor is not None:
        return True
    if holder is None or is_sharded(param):  # for which FSDP2 swaps copies in and out
        return False
    now = holder.parameters.get(mark.key)
    return now is None or (isinstance(now, nn.Parameter) and now is not param)


class _Suspect:
    """One constrained weight, as one optimizer may move it.

    Attributes:
        place: among the optimizer's parameters, or None. It may then be stepping a copy.
        residual: at the last look, or None before the first.
        wait, left: the steps between two looks, and those until the next.
        chances: the steps left in which `missed` may find that no optimizer has it.
        patient: whether only steps in which it has a gradient count against those.
        copied: whether the optimizer may hold a copy or a view of it, which gets the gradient.
    """

    def __init__(self, mark: Mark, place: int | None) -> None:
        self.mark, self.place = mark, place
        self.residual: float | None = None
        self.wait = self.left = 1
        self.chances, self.patient = 2, True
        self.copied = self.has_had_grad = False

    def missed(self, in_any_optimizer: _holders.InOptimizers) -> str | None:
        """Count a step of an optimizer that doesn't hold the weight."""
        if not self.chances:
            return None
        param = self.mark.weight()
        learns = param is not None and param.requires_grad and _is_new(param.grad, self)
        if param is None or learns or not self.patient:
            self.chances -= 1
            self.mark.waiting |= not self.patient
        if self.chances or self.mark.told or not learns:
            return None
        param = stored(param)
        return None if _is_held(param) or param in in_any_optimizer else "missed"

    def fault(self, params: list[Tensor], enforcer: Any) -> str | None:
        """Count a step. Returns what has gone wrong, if anything has, as `complain` calls it."""
        mark, holder = self.mark, self.mark.holder()
        if mark.told:
            return None
        if holder and holder.parameters.get(mark.key) is None:
            return "gone" if self._is_due() else None
        if self.place is not None:
            param = params[self.place]
            if mark.successor is not None:
                return None if mark.successor.trained or not param.requires_grad else "replaced"
            if holder and param.requires_grad and _is_replaced(mark, param):
                # Tying may have put another weight there that an optimizer does hold.
                return None if _is_held(holder.parameters[mark.key]) else "replaced"
            if holder and enforcer and enforcer.keeps(param):  # and checks it at every step
                return None
        else:
            param = mark.weight()
            if param is None or is_sharded(param) or (param.grad is None and not self.copied):
                return None
        if param.grad is not None and not self.has_had_grad:  # it was only idle until now
            self.has_had_grad, self.wait, self.left = True, 1, 1
        if not (param.requires_grad and self._is_due()):
            return None
        return self._look(param, "moved" if holder else mark.unheld)

    def _is_due(self) -> bool:
        self.left = self.left - 1 or self.wait
        return self.left == self.wait

    def _look(self, param: Tensor, fault: str) -> str | None:
        # Between another optimizer's step and `project_`, that one's weights are rightly off.
        if self.place is None and _is_held(param):
            self.wait = self.left = _LONGEST_WAIT
            return None
        if is_recording(param) or not has_values(param):
            return None
        try:
            before, self.residual = self.residual, residual_of(param, self.mark.constraint)
        except (TypeError, ValueError, IndexError, RuntimeError):
            return "reshaped"
        if before is None:  # but a loop may build a new optimizer for each step
            before, self.mark.residual = self.mark.residual, self.residual
        else:
            self.mark.residual = None
        if before is None:
            return None
        moved = self.residual != before
        # One that is drifting, or that has a gradient and has yet to move, is looked at again soon.
        if self.residual <= 1.2 * before and (moved or (param.grad is None and not self.copied)):
            self.wait = self.left = min(2 * self.wait + 1, _LONGEST_WAIT)
        off = self.residual > residual_limit(param, self.mark.constraint, 2e-5, 1e-10)
        return fault if moved and off else None


def _is_held(param: Tensor) -> bool:
    """Whether any optimizer that has taken a step has `param`."""
    optimizers = (reference() for reference in _guards.keyrefs())
    return any(id(param) in _guards[each].held for each in optimizers if each is not None)


def _tell(optimizer: Optimizer, fault: str, suspects: list[_Suspect]) -> None:
    """Warn once of these weights, which have one fault."""
    places, names, guard = _holders.Places(), [], _guards[optimizer]
    shapes = Counter(p.shape for group in optimizer.param_groups for p in group["params"])
    for suspect in suspects:
        around = list(places.parameters_around(suspect.mark))
        # An optimizer that a reloaded model has left behind holds weights of the same shapes.
        is_alike = shapes <= Counter(p.shape for p in around)
        is_reloaded = fault == "missed" and guard.idle and is_alike and not suspect.mark.trained
        unsure = suspect.place is None and fault in ("gone", "missed", "frozen") and not is_reloaded
        if unsure and guard.held.isdisjoint(map(id, around)):
            suspect.wait = suspect.left = sys.maxsize  # it belongs to another model
            continue
        suspect.mark.told = True
        names.append(places.name(suspect.mark.successor or suspect.mark))
    if names:
        first = suspects[0]
        manifold, is_held = first.mark.constraint.geometry.name, first.place is not None
        complain(fault, names, optimizer, manifold, first.residual, is_held)
