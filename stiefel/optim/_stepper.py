"""An optimizer's step, from its groups and their gradients."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .._base.precision import full_precision, no_inference
from ..constraints._layout import is_sharded
from ._groups import Group
from ._sharded import ranks
from ._step import transaction
from ._step.batch import Batch, Rule, States, sort_alike
from ._step.operands import Memo
from ._step.routine import Grads, Routine
from ._step.skips import SkipWatch


class Stepper:
    """Steps by one rule, and holds what lasts between steps without being saved.

    Attributes:
        memos: for each batch of the last step, by the id of its first parameter.
        routine: the last step, if the next may simply repeat it.
        tallies: each capturable parameter's numbers of skipped and shortened steps.
    """

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.memos: dict[int, Memo] = {}
        self.routine: Routine | None = None
        self.tallies: dict[Tensor, Tensor] = {}
        self.skips = SkipWatch(self.tallies)

    def step(self, groups: list[Group], grads: Grads, states: States) -> None:
        """Step each parameter that has a gradient, or raise and change nothing."""
        if self.routine is not None and self.routine.step(groups, grads, states):
            return
        self.routine = None
        with no_inference(), torch.set_grad_enabled(False), full_precision():
            batches = self.batches(groups, grads, states)
            sharded = any(is_sharded(batch.params[0]) for batch in batches)
            stepped = (ranks if sharded else transaction).advance(batches, states)
        self.memos = {}
        for batch in stepped:
            batch.memo.marks = batch.marks()
            self.memos[id(batch.params[0])] = batch.memo
        if Routine.suits(batches, grads):
            self.routine = Routine(groups, grads, batches, states)
        if self.tallies:
            self.skips.count_step(groups, states)

    def batches(
        self,
        groups: list[Group],
        grads: Iterable[Tensor | None],
        states: States,
        touched: bool | None = None,
    ) -> list[Batch]:
        """The batches of a step. Pass `touched=False` if the parameters have been checked."""
        batches, grads = [], iter(grads)
        for group in groups:
            for constraint, geometry, rows in sort_alike(group, grads, states):
                first = rows[0][0]
                if geometry.unconstrained or first.numel():
                    memo = self.memos.get(id(first)) or Memo()
                    tallies = [self._tally(p) for p, *_ in rows] if group["capturable"] else []
                    kind = group, constraint, geometry
                    batches.append(Batch(*kind, rows, self.rule, memo, tallies, touched))
        return batches

    def _tally(self, param: Tensor) -> Tensor:
        tally = self.tallies.get(param)
        if tally is None:
            tally = torch.zeros(2, dtype=torch.int64, device=param.device)
        self.tallies[param] = tally if tally.device == param.device else tally.to(param.device)
        return self.tallies[param]
