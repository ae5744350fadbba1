"""The plain tensors that a back end steps."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..._kernel.step import Step
from ...manifolds.base import Geometry
from ...sparse._entries import values_on, with_values


@dataclass
class Memo:
    """What a batch remembers from one step to the next. None of it is saved."""

    marks: list[Any] | None = None  # what changes when one of its parameters is written to
    kernel_results: Tensor | None = None  # memory for `Compiled` to use again
    kernel_step: Step | None = None  # and its step, if that is the one that the batch takes
    defect_limits: Tensor | None = None  # for each parameter, the most that `Bounded` repairs


@dataclass
class Operands:
    """Parameters of one kind, as dense tensors in the working precision.

    Attributes:
        xs, gs: each parameter's numbers, and their gradient. In a linear space that may be sparse.
        state: each parameter's m, then its v, then v's maximum: those that the plan names.
        pattern: the sparse parameter whose stored entries these are, if they are.
        with_gain: the xs as they are stored, if they have been divided by a gain.
    """

    geometry: Geometry
    xs: list[Tensor]
    gs: list[Tensor]
    state: list[list[Tensor]]
    memo: Memo = field(default_factory=Memo)
    pattern: Tensor | None = None
    with_gain: list[Tensor] | None = None

    @cached_property
    def x(self) -> Tensor:
        return stack(self.xs)

    @cached_property
    def g(self) -> Tensor:
        return stack(self.gs)

    def as_tensor(self, entries: Tensor) -> Tensor:
        """What the manifold's methods take for these numbers: with a `pattern`, a sparse tensor."""
        return entries if self.pattern is None else with_values(self.pattern, entries)

    def as_entries(self, t: Tensor) -> Tensor:
        """The inverse of `as_tensor`."""
        return t if self.pattern is None else values_on(self.pattern, t)

    def spread(self, values: Tensor) -> Tensor:
        """One value a parameter, shaped to broadcast against `x`."""
        return spread(values, self.xs[0].ndim)

    def each(self, values: Tensor, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
        """One value a parameter, from a stack with one or more for each."""
        rows = values.reshape(len(self.xs), -1)
        return rows.squeeze(1) if rows.shape[1] == 1 else reduce(rows, 1)

    def finite(self, *stacked: Tensor) -> Tensor:
        """For each parameter, whether its parts of the tensors are finite."""
        return torch.stack([self.each(t.isfinite(), torch.all) for t in stacked]).all(0)

    def where(self, moved: Tensor, new: list[Tensor], old: list[Tensor]) -> list[Tensor]:
        """The `new` stacks, with the `old` values for each parameter that has not `moved`."""
        moved = self.spread(moved)
        return [torch.where(moved, *pair) for pair in zip(new, old, strict=True)]


def stack(tensors: list[Tensor]) -> Tensor:
    """The tensors as one batch. A single tensor is left as it is, which saves a copy."""
    return tensors[0] if len(tensors) == 1 else torch.stack(tensors)


def spread(values: Tensor, ndim: int) -> Tensor:
    """One value a tensor, shaped to broadcast against the `stack` of tensors of `ndim` axes."""
    return values.reshape(() if len(values) == 1 else (-1, *[1] * ndim))
