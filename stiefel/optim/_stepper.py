"""An optimizer's step, from its groups and their gradients."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._base.internals import version
from .._base.precision import full_precision, no_inference
from ..constraints._layout import is_sharded
from ._groups import Group
from ._sharded import ranks
from ._step import transaction
from ._step.batch import Batch, Rule, States, sort_alike
from ._step.operands import Memo


class Stepper:
    """Steps by one rule, and holds what lasts between steps without being saved.

    Attributes:
        memos: for each batch of the last step, by the id of its first parameter.
        tallies: each capturable parameter's numbers of skipped and shortened steps.
    """

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.memos: dict[int, Memo] = {}
        self.tallies: dict[Tensor, Tensor] = {}

    def step(self, groups: list[Group], grads: Iterable[Tensor | None], states: States) -> None:
        """Step each parameter that has a gradient, or raise and change nothing."""
        with no_inference(), torch.no_grad(), full_precision():
            batches = self.batches(groups, grads, states)
            sharded = any(is_sharded(batch.params[0]) for batch in batches)
            stepped = (ranks if sharded else transaction).advance(batches, states)
        for batch in stepped:
            batch.memo.marks = _marks(batch.params)
        self.memos = {id(batch.params[0]): batch.memo for batch in stepped}

    def batches(
        self,
        groups: list[Group],
        grads: Iterable[Tensor | None],
        states: States,
        trusted: bool = False,
    ) -> list[Batch]:
        """The batches of a step. If `trusted`, the caller has checked the parameters."""
        batches, grads = [], iter(grads)
        for group in groups:
            for constraint, geometry, members in sort_alike(group, grads, states):
                params, _, _, known = zip(*members, strict=True)
                memo = self.memos.get(id(params[0])) or Memo()
                touched = not trusted and (memo.marks != _marks(params) or not all(known))
                tallies = list(map(self._tally, params)) if group["capturable"] else []
                batches.append(
                    Batch(group, constraint, geometry, members, self.rule, touched, tallies, memo)
                )
        return batches

    def _tally(self, param: Tensor) -> Tensor:
        tally = self.tallies.get(param)
        if tally is None:
            tally = torch.zeros(2, dtype=torch.int64, device=param.device)
        self.tallies[param] = tally if tally.device == param.device else tally.to(param.device)
        return self.tallies[param]


def _marks(params: Any) -> list[Any]:
    """What changes when a parameter is written to, other than through `.data`."""
    return [*map(id, params), *map(version, params), params[0].shape]
