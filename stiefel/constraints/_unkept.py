"""Judges the steps of an optimizer that holds a constrained weight and doesn't keep it.

The user may still put the weight back, so a step is judged when the next one begins. `project_`
has it forgotten before that, and so a loop that calls it reads nothing here after its first step.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._base.precision import working
from ..sparse._entries import stored_values
from ._complaints import Culprit, tell
from ._layout import is_sharded, stored
from ._looks import UNFIT, are_same, can_read, checksum, is_off
from ._marks import Mark, note_news


@dataclass
class UnkeptStep:
    """One step of one weight.

    Attributes:
        is_over: false while the optimizer is at work, which may call `project_` itself.
        is_kept_within: whether the optimizer has passed it on to one that keeps the constraint.
        rate: the learning rate. A step at rate 0 has done no harm,
        has_gradient: and nor has one whose gradient was zero.
        checksum: of the weight as the step left it, if the step is taken to have been free.
        alarm: the hook that judges the step when a model is next called, if one does.
    """

    by: Culprit
    is_over: bool = False
    is_kept_within: bool = False
    rate: Any = None
    has_gradient: Any = True
    checksum: Tensor | None = None
    alarm: RemovableHandle | None = None


def end_step(mark: Mark, param: Tensor, rate: Any, is_blind: bool) -> None:
    """Note how the step has left the weight.

    Args:
        is_blind: whether the optimizer is known to ignore every constraint. Any other may keep this
            one in its own way, which the residual shows unless half precision hides it.
    """
    if (step := mark.unkept) is None:
        return
    step.is_over, step.rate = True, rate
    note_news()
    is_free = is_blind or working(param.dtype) != param.dtype
    is_excused = step.is_kept_within or mark.is_projected or mark.constraint.geometry.linear
    if is_free and not is_excused and can_read(param):
        with suppress(*UNFIT):
            step.checksum = _checksum(mark, param)
            if param.grad is not None and not is_sharded(param):
                step.has_gradient = stored_values(param.grad).any()


def judge_step(mark: Mark, param: Tensor) -> str | None:
    """What the weight's last step has done wrong, if anything, as `tell` calls it.

    A free step that nothing has followed is a fault before the residual shows it, which at a small
    rate or in half precision takes many steps.
    """
    step, was_used_off, mark.was_used_off = mark.unkept, mark.was_used_off, False
    if step is None:
        return "late" if was_used_off and mark.is_projected else None
    if not step.is_over or not can_read(param):
        return None
    mark.is_projected = False
    try:
        is_faulty = is_off(mark, param)
    except UNFIT:
        return "reshaped"
    if not is_faulty and step.checksum is not None and step.rate != 0 and step.has_gradient:
        is_faulty = are_same(step.checksum, _checksum(mark, param))
    if not is_faulty:
        return None
    return "moved" if mark.holder() else mark.orphaned


def judge_at_next_call(marks: list[Mark], by: Culprit) -> None:
    """Judge these weights' steps as soon as any module is called, since no other may follow."""

    def judge(module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return
        alarm.remove()
        weights = ((mark, stored(mark.weight())) for mark in marks if not mark.is_lost)
        faulty = [m for m, w in weights if w is not None and judge_step(m, w) == "moved"]
        tell("moved", faulty, by)

    if steps := [mark.unkept for mark in marks if mark.unkept]:
        alarm = nn.modules.module.register_module_forward_pre_hook(judge)
        for step in steps:
            step.alarm = alarm


def _checksum(mark: Mark, param: Tensor) -> Tensor:
    """That of the whole weight, so that all ranks come to one verdict."""
    return checksum(mark.constraint.load(param.detach()))
