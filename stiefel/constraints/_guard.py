"""Warns when a constrained weight is trained without its constraint, or not at all.

It needs no list of the ways in which that can happen, since torch calls one hook before the step of
every optimizer in the process. For that optimizer, each constrained weight is one of three things:

- kept, and then the optimizer checks it itself;
- held and not kept, and then `_unkept` judges what each step leaves behind;
- not held, and then `_unheld` follows its gradients until some optimizer steps it.
"""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._base.internals import never_compiled, watch_all_optimizers, watch_end_of_step
from . import _heirs, _holders
from ._complaints import Culprit, tell
from ._layout import Constraint, is_sharded, stored
from ._looks import can_read, is_far
from ._marks import Mark, changes, mark_of, note_change, note_replayed
from ._places import Places
from ._unheld import Unheld, listen
from ._unkept import UnkeptStep, end_step, judge_at_next_call, judge_step

_Fault = tuple[str, Mark]  # as `tell` calls it, and whose it is
_Kept = Mapping[Tensor, Constraint] | None

_guards: weakref.WeakKeyDictionary[Optimizer, "_Guard"] = weakref.WeakKeyDictionary()


@cache
def start_guarding() -> None:
    watch_all_optimizers(_before_any_step)
    nn.modules.module.register_module_module_registration_hook(_heirs.pass_marks_on)
    nn.modules.module.register_module_parameter_registration_hook(_heirs.follow_mark)


def _before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    # Our own optimizers call the guard themselves, where it breaks no compiled graph.
    if not hasattr(optimizer, "_guarded"):
        before_step(optimizer)


@never_compiled
def before_step(
    optimizer: Optimizer, kept: _Kept = None, modules: Iterable[nn.Module] = ()
) -> bool:
    """Warn of what has gone wrong since the last step.

    Args:
        kept: for one of our optimizers, the constraint under which it steps each parameter.
        modules: the models whose weights should all train, if no `.grad` will show that.

    Returns:
        Whether this step needs `after_step`, or the next needs this though there is no news.
    """
    guard = _guards.get(optimizer) or _guards.setdefault(optimizer, _Guard())
    params = [p for group in optimizer.param_groups for p in group["params"]]
    faults: list[_Fault] = []
    if (seen := [changes(), *map(id, params)]) != guard.seen:
        guard.seen = seen
        guard.search(optimizer, params, is_ours=kept is not None)
        faults += guard.survey()
    guard.is_waiting = False
    faults += guard.check_held(optimizer, params, kept)
    faults += guard.check_unheld({mark_of(p) for m in modules for p in m.parameters()})
    if guard.unkept and kept is None and not guard.has_end_hook:
        guard.has_end_hook = True
        watch_end_of_step(optimizer, after_step)
    if faults:
        guard.tell(faults, optimizer, params)
    return guard.is_waiting or bool(guard.unkept)


@never_compiled
def after_step(optimizer: Optimizer, *_: Any) -> None:
    """Note how the step has left the weights that it doesn't keep."""
    guard = _guards.get(optimizer)
    if guard is None or not guard.unkept:
        return
    rows = [(p, group.get("lr")) for group in optimizer.param_groups for p in group["params"]]
    is_ours = hasattr(optimizer, "_guarded")
    for mark, place, is_blind in guard.unkept:
        param, rate = rows[place] if place < len(rows) else (None, None)
        if param is None or mark_of(param) is not mark:  # the step has changed its groups
            continue
        has_stepped = param.requires_grad if is_ours else param.grad is not None
        if _keeps(optimizer, None, mark, param) or not (has_stepped or param.requires_grad):
            mark.forget_step()  # an enforcer finds a new weight during the step
        end_step(mark, param, rate if has_stepped else 0, is_blind)
    if isinstance(optimizer, torch.optim.LBFGS):  # whose one step may be the whole of training
        judge_at_next_call([mark for mark, _, _ in guard.unkept], Culprit.of(optimizer))


class _Guard:
    """What is known of one optimizer. It keeps no weight and no module alive.

    Attributes:
        seen: what the last search was made from.
        held: the marks of its parameters, each with its place among them. A look at a sharded
            weight gathers it, so they come in the same order on every rank.
        unkept: those that the latest step doesn't keep, and whether it is known to be free.
        unheld: the other constrained weights in the process.
        dismissed: those of them that it has no more to say of.
        surveyed: the frozen weights that it has looked at.
        is_waiting: whether it must look again in the next step, though there is no news.
    """

    def __init__(self) -> None:
        self.seen: list[int] = []
        self.held: list[tuple[Mark, int]] = []
        self.unkept: list[tuple[Mark, int, bool]] = []
        self.unheld: dict[Mark, Unheld] = {}
        self.surveyed: weakref.WeakSet[Mark] = weakref.WeakSet()
        self.dismissed: weakref.WeakSet[Mark] = weakref.WeakSet()
        self.has_end_hook = self.is_waiting = False

    def search(self, optimizer: Optimizer, params: list[Tensor], is_ours: bool) -> None:
        """Sort the constrained weights into those that the optimizer holds, and the others."""
        for holder in _holders.alive():
            holder.mark_weights()
        for group in optimizer.param_groups:
            note_replayed(group["params"] if group.get("capturable") else ())
        marked = ((mark_of(p), place, p) for place, p in enumerate(params))
        self.held = [(mark, place) for mark, place, p in marked if mark and mark.applies_to(p)]
        for mark, place in self.held:
            mark.trained |= not mark.has_left(params[place])
        ids, known, self.unheld = set(map(id, params)), self.unheld, {}
        shapes = set() if self.held or is_ours else {p.shape for p in params}
        for mark in _all_marks():
            if id(weight := stored(mark.weight())) in ids or mark in self.dismissed:
                continue
            if mark not in known:  # an optimizer that has stepped it may have been left behind
                listen(mark)
            if mark in known and mark.listener in (None, known[mark].listener):
                self.unheld[mark] = known[mark]
            elif mark.listener:
                self.unheld[mark] = Unheld(mark.listener, getattr(weight, "shape", 0) in shapes)

    def survey(self) -> Iterator[_Fault]:
        """The faults of weights that no step will show: frozen ones, and those that are gone."""
        held = {mark for mark, _ in self.held}
        for mark in _all_marks():
            weight = stored(mark.weight())
            if mark.told or mark in self.dismissed:
                continue
            if weight is None and mark not in held:
                yield "gone", mark
            elif weight is not None and not weight.requires_grad and mark not in self.surveyed:
                self.surveyed.add(mark)
                if not is_sharded(weight) and can_read(weight) and is_far(mark, weight):
                    yield "frozen", mark

    def check_held(
        self, optimizer: Optimizer, params: list[Tensor], kept: _Kept
    ) -> Iterator[_Fault]:
        """Judge the last step of each weight that it holds, and begin this one."""
        self.unkept = []
        for mark, place in self.held:
            param = params[place]
            mark.stop_listening()
            if mark.told:
                continue
            if mark.has_left(param):
                self.is_waiting, fault = True, _fault_of_place(mark, param, params)
            elif not (fault := judge_step(mark, param)):
                mark.forget_step()
                if not _keeps(optimizer, kept, mark, param):
                    mark.unkept = UnkeptStep(Culprit.of(optimizer))
                    self.unkept.append((mark, place, _is_blind(optimizer, kept, param)))
            if fault:
                yield fault, mark

    def check_unheld(self, needed: set[Mark | None]) -> Iterator[_Fault]:
        """Count this step against each weight that it doesn't hold."""
        for mark, unheld in self.unheld.items():
            if fault := unheld.fault(is_needed=mark in needed):
                yield fault, mark
            self.is_waiting |= mark in needed and mark.listener is not None and not mark.told

    def tell(self, faults: list[_Fault], optimizer: Optimizer, params: list[Tensor]) -> None:
        """Warn of each fault, except for weights that plainly belong to something else."""
        places, held = Places(), {mark for mark, _ in self.held}
        alike: dict[tuple[str, Culprit], list[Mark]] = {}
        for fault, mark in faults:
            if mark in held or not _is_elsewhere(fault, places.model(mark), params):
                by = mark.unkept.by if mark.unkept else Culprit.of(optimizer)
                alike.setdefault((fault, by), []).append(mark)
            else:
                self.dismissed.add(mark)
                mark.stop_listening()
        for (fault, by), marks in alike.items():
            tell(fault, marks, by, places)


def _all_marks() -> list[Mark]:
    return [mark for holder in _holders.alive() for mark in holder.marks.values()]


def _keeps(optimizer: Optimizer, kept: _Kept, mark: Mark, param: Tensor) -> bool:
    if kept is not None:
        return kept[param] == mark.constraint
    enforcer = getattr(optimizer, "_stiefel_enforcer", None)
    is_enforced = enforcer and enforcer.keeps(param) and mark.holder()
    return bool(is_enforced) or mark.constraint.geometry.unconstrained


def _is_blind(optimizer: Optimizer, kept: _Kept, param: Tensor) -> bool:
    """Whether the optimizer is known to step `param` with no regard for any constraint."""
    if kept is not None:
        return kept[param].geometry.unconstrained
    return getattr(type(optimizer).step, "__module__", "").startswith("torch.optim.")


def _fault_of_place(mark: Mark, param: Tensor, params: list[Tensor]) -> str | None:
    """What is wrong with stepping a weight that has left its place, if anything."""
    if mark.holder() and mark.weight() is None:
        return "gone"
    heir = mark.successor or mark_of(mark.weight())
    if heir is None and any(p is mark.weight() for p in params):  # it has been tied to a free one
        note_change()
        return None
    return "replaced" if param.requires_grad and not (heir and heir.trained) else None


def _is_elsewhere(fault: str, model: nn.Module | None, params: list[Tensor]) -> bool:
    """Whether the fault of a weight in `model` is no concern of an optimizer of `params`."""
    if model is None:
        return True
    if fault == "copied" or not set(map(id, params)).isdisjoint(map(id, model.parameters())):
        return False
    # A teacher is in eval mode. So may a reloaded model be, but its optimizer has no gradients.
    return fault != "missed" or (not model.training and any(p.grad is not None for p in params))
