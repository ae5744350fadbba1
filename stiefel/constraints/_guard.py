"""Warns when a constrained weight is trained without its constraint, or not at all.

It needs no list of the ways in which that can happen, since torch calls one hook before the step of
every optimizer in the process. For that optimizer, each constrained weight is one of three things:

- kept, and then the optimizer checks it itself;
- stepped and not kept, and then `_unkept` judges what each step leaves behind;
- not stepped, and then `_unstepped` counts the steps for which `_listener` hears gradients.
"""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._base.internals import never_compiled, watch_all_optimizers, watch_end_of_step
from . import _heirs, _holders
from ._complaints import Culprit, tell
from ._layout import Constraint, is_sharded, shards_by_copy, stored
from ._looks import can_read, is_far
from ._marks import Mark, changes, count_step, mark_of, note_change, note_replayed
from ._places import Places
from ._reloads import warn_of_lost
from ._unkept import UnkeptStep, end_step, judge_at_next_call, judge_step
from ._unstepped import Unstepped, copied_by

_Fault = tuple[str, Mark]  # as `tell` calls it, and whose it is

_guards: weakref.WeakKeyDictionary[Optimizer, "_Guard"] = weakref.WeakKeyDictionary()


class OwnStep(NamedTuple):
    """What one of our optimizers knows of its step.

    Attributes:
        kept: the constraint under which it steps each parameter.
        grads: the gradient of each.
        modules: the models that it was built from.
        is_given: whether it got `grads` or `loss`, so that no other weight has had a gradient.
    """

    kept: Mapping[Tensor, Constraint]
    grads: Sequence[Tensor | None]
    modules: list[nn.Module]
    is_given: bool
    loss: Tensor | None


@cache
def start_guarding() -> None:
    watch_all_optimizers(_before_any_step)
    nn.modules.module.register_module_module_registration_hook(_heirs.pass_marks_on)
    nn.modules.module.register_module_parameter_registration_hook(_heirs.follow_mark)


def _before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    # Our own optimizers call the guard themselves, where it breaks no compiled graph.
    if not hasattr(optimizer, "_guarded"):
        before_step(optimizer, has_closure=any(map(callable, (*args[1:], *kwargs.values()))))


@never_compiled
def before_step(
    optimizer: Optimizer, own: OwnStep | None = None, has_closure: bool = False
) -> bool:
    """Warn of what has gone wrong since the last step.

    Returns:
        Whether this step needs `after_step`, or the next needs this though there is no news.
    """
    guard = _guards.get(optimizer) or _guards.setdefault(optimizer, _Guard())
    params = [p for group in optimizer.param_groups for p in group["params"]]
    faults: list[_Fault] = []
    if own is None:
        count_step()
    warn_of_lost()
    if (seen := [changes(), *map(id, params)]) != guard.seen:
        is_first, guard.seen = not guard.seen, seen
        guard.search(optimizer, params, may_have_copies=is_first and own is None)
        faults += guard.survey(_sharded_marks(optimizer, params, own) if is_first else [])
    guard.is_waiting = False
    faults += guard.check_held(optimizer, params, own, has_closure)
    faults += guard.check_unstepped(own)
    if guard.unkept and own is None and not guard.has_end_hook:
        guard.has_end_hook = True
        watch_end_of_step(optimizer, after_step)
    if faults:
        guard.tell(faults, Culprit.of(optimizer))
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
        is_kept = _keeps(optimizer, None, mark, param)  # an enforcer may have found it just now
        if is_kept or not (has_stepped or param.requires_grad):
            mark.forget_step()
        else:
            end_step(mark, param, rate if has_stepped else 0, is_blind)
    if isinstance(optimizer, torch.optim.LBFGS):  # whose one step may be the whole of training
        judge_at_next_call([mark for mark, _, _ in guard.unkept], Culprit.of(optimizer))


class _Guard:
    """What is known of one optimizer. It keeps no weight and no module alive.

    Attributes:
        seen: what the last search was made from.
        ids: those of its parameters.
        held: the marks of its parameters, each with its place among them. A look at a sharded
            weight gathers it, so they come in the same order on every rank.
        marks: the same, as a set.
        unkept: those that the latest step doesn't keep, and whether it is known to be free.
        surveyed: the weights that it has looked at for being frozen or gone.
        is_waiting: whether it must look again in the next step, though there is no news.
    """

    def __init__(self) -> None:
        self.seen: list[int] = []
        self.ids: set[int] = set()
        self.held: list[tuple[Mark, int]] = []
        self.marks: set[Mark] = set()
        self.unkept: list[tuple[Mark, int, bool]] = []
        self.unstepped = Unstepped()
        self.surveyed: weakref.WeakSet[Mark] = weakref.WeakSet()
        self.has_end_hook = self.is_waiting = False

    def search(self, optimizer: Optimizer, params: list[Tensor], may_have_copies: bool) -> None:
        """Find the constrained weights that the optimizer holds, and follow those that are new."""
        for holder in _holders.alive():
            holder.mark_weights()
        for group in optimizer.param_groups:
            note_replayed(group["params"] if group.get("capturable") else ())
        marked = ((mark_of(p), place, p) for place, p in enumerate(params))
        self.held = [(mark, place) for mark, place, p in marked if mark and mark.applies_to(p)]
        for mark, place in self.held:
            mark.trained |= not mark.has_left(params[place])
        ids = set(map(id, params))
        if ids != self.ids:  # it may have let go of a weight
            self.ids, self.unstepped = ids, Unstepped()
        self.marks = {mark for mark, _ in self.held}
        everywhere = _all_marks()
        originals = copied_by(params, everywhere) if may_have_copies and not self.held else set()
        self.unstepped.follow(everywhere, originals, _has_had_step)

    def survey(self, sharded: list[Mark]) -> Iterator[_Fault]:
        """The faults of weights that no step will show: frozen ones, and those that are gone.

        Args:
            sharded: the weights that every rank will gather now. Other sharded ones are left out.
        """
        for mark in (*sharded, *(m for m in _all_marks() if not is_sharded(stored(m.weight())))):
            weight = stored(mark.weight())
            is_stepped = mark in self.marks if weight is None else weight.requires_grad
            if is_stepped or mark in self.surveyed:
                continue
            self.surveyed.add(mark)
            if weight is None:
                yield "gone", mark
            elif can_read(weight) and is_far(mark, weight):
                yield "frozen", mark

    def check_held(
        self, optimizer: Optimizer, params: list[Tensor], own: OwnStep | None, has_closure: bool
    ) -> Iterator[_Fault]:
        """Judge the last step of each weight that it holds, and begin this one."""
        self.unkept = []
        for mark, place in self.held:
            param = params[place]
            if mark.listener:
                grad = own.grads[place] if own else param.grad
                has_gradient = grad is not None and not mark.listener.has_been_zeroed(grad)
                is_left_out = not param.requires_grad and _keeps(optimizer, own, mark, param)
                if has_closure or (has_gradient and not is_left_out):
                    mark.listener = None
            if mark.is_lost:
                continue
            if mark.has_left(param):
                self.is_waiting, fault = True, _fault_of_place(mark, param, params)
            elif not (fault := judge_step(mark, param)):
                self._begin(optimizer, own, mark, param, place)
            if fault and fault not in mark.told:
                yield fault, mark

    def _begin(
        self, optimizer: Optimizer, own: OwnStep | None, mark: Mark, param: Tensor, place: int
    ) -> None:
        """Note an unkept step. One that is open is a wrapper's, which then answers for both."""
        is_kept, outer = _keeps(optimizer, own, mark, param), mark.unkept
        if outer and not outer.is_over and outer.by != Culprit.of(optimizer):
            outer.is_kept_within = is_kept
            return
        mark.forget_step()
        if not is_kept:
            mark.unkept = UnkeptStep(Culprit.of(optimizer))
            self.unkept.append((mark, place, _is_blind(optimizer, own, param)))

    def check_unstepped(self, own: OwnStep | None) -> Iterator[_Fault]:
        """Count this step against each weight that it doesn't step."""
        if not self.unstepped.waits:
            return
        needed: set[Mark | None] = set()
        if own and own.is_given:
            needed = self.unstepped.needed(own.modules, own.loss) - self.marks
        for fault, mark in self.unstepped.count_step(needed, self.ids, _has_had_step):
            if not (fault == "missed" and mark in self.marks):  # "replaced" says more
                yield fault, mark
        self.is_waiting |= self.unstepped.is_waiting

    def tell(self, faults: list[_Fault], culprit: Culprit) -> None:
        """Warn of each fault, except for weights that plainly belong to something else."""
        places = Places()
        alike: dict[tuple[str, Culprit], list[Mark]] = {}
        for fault, mark in faults:
            if mark in self.marks or self._concerns(fault, mark, places.model(mark)):
                by = mark.unkept.by if mark.unkept else culprit
                alike.setdefault((fault, by), []).append(mark)
        for (fault, by), marks in alike.items():
            tell(fault, marks, by, places)

    def _concerns(self, fault: str, mark: Mark, model: nn.Module | None) -> bool:
        """Whether to warn of a weight in `model` that the optimizer doesn't hold."""
        if model is None:
            return False
        if fault == "copied" or not self.ids.isdisjoint(map(id, model.parameters())):
            return True
        has_finished = mark.trained and not model.training  # and now serves as a teacher
        return fault == "missed" and not has_finished


def _all_marks() -> list[Mark]:
    return [mark for holder in _holders.alive() for mark in holder.marks.values()]


def _has_had_step(weight: Tensor) -> bool:
    guards = (_guards.get(o) for reference in _guards.keyrefs() if (o := reference()) is not None)
    return any(guard and id(weight) in guard.ids for guard in guards)


def _sharded_marks(optimizer: Optimizer, params: list[Tensor], own: OwnStep | None) -> list[Mark]:
    """Those of the optimizer and of its models, which every rank has, and in the same order."""
    enforcer = getattr(optimizer, "_stiefel_enforcer", None)
    modules = own.modules if own else enforcer.follower.modules if enforcer else []
    shards = shards_by_copy()
    weights = (*params, *(shards.get(id(p), p) for m in modules for p in m.parameters()))
    marks = (mark_of(p) for p in weights if is_sharded(p))
    return [mark for mark in marks if mark and mark.weight() is not None]


def _keeps(optimizer: Optimizer, own: OwnStep | None, mark: Mark, param: Tensor) -> bool:
    if own:
        return own.kept[param] == mark.constraint
    enforcer = getattr(optimizer, "_stiefel_enforcer", None)
    is_enforced = enforcer and enforcer.keeps(param) and mark.holder()
    return bool(is_enforced) or mark.constraint.geometry.unconstrained


def _is_blind(optimizer: Optimizer, own: OwnStep | None, param: Tensor) -> bool:
    """Whether the optimizer is known to step `param` with no regard for any constraint."""
    if own:
        return own.kept[param].geometry.unconstrained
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
