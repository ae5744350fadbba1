"""What a rule asks for, what it acts on, and what a back end answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..._base.internals import copy_all_
from ...manifolds.base import Geometry


class Plan(NamedTuple):
    """One step. With r the Riemannian gradient of g (or of −g to `maximize`) plus decay·x,

        m ← keep·m + add·r,    v ← β₂v + (1 − β₂)r²,    x ← retract((1 − shrink)·x, −τd).

    d is m, or r + keep·m for Nesterov, or r with no momentum. τ is `size`, over √v/root_bias + eps
    if there is a v. On a curved manifold r² is a mean square, and m is carried to the new point.
    Numbers may be tensors with a value for each parameter, so that nothing is read from a device.

    Attributes:
        momentum: the name of m in the state, if there is one.
        moments: the name of v, and then of its running maximum, if that stands in for it in τ.
        direction: "gradient" as above. "spectral" follows `Geometry.spectral` of d. With "given",
            g is a direction from elsewhere, and r is its tangent part whatever the metric.
        careful: whether to cope with any finite g, and with an x that is off by rounding.
        unread: whether nothing may be read, so that a parameter that fails must stay as it is.
    """

    size: float | Tensor
    momentum: str | None = None
    keep: float = 0.0
    add: float | Tensor = 1.0
    nesterov: bool = False
    moments: tuple[str, ...] = ()
    beta2: float = 0.0
    root_bias: float | Tensor = 1.0
    eps: float = 0.0
    decay: float = 0.0
    shrink: float | Tensor | None = None
    maximize: bool = False
    direction: Literal["gradient", "spectral", "given"] = "gradient"
    careful: bool = False
    unread: bool = False


class Operands:
    """Parameters of one kind, as plain tensors in the working precision.

    Attributes:
        xs, gs: each parameter's numbers, and their gradient.
        state: each parameter's m, then its v, then v's maximum: those that the plan names.
        scratch: memory that a back end keeps from one step to the next.
        allowed: for an `unread` plan, whether each parameter may step, if that has been worked out.
    """

    geometry: Geometry
    xs: list[Tensor]
    gs: list[Tensor]
    state: list[list[Tensor]]
    scratch: Tensor | None = None
    allowed: Tensor | None = None

    @property
    def step(self) -> int | Tensor:
        """The number of this step, from 1. In a capturable group, one for each parameter."""
        raise NotImplementedError

    @cached_property
    def x(self) -> Tensor:
        return stack(self.xs)

    @cached_property
    def g(self) -> Tensor:
        return stack(self.gs)

    def spread(self, values: Tensor) -> Tensor:
        """One value a parameter, shaped to broadcast against `x`."""
        return values.reshape(() if len(values) == 1 else (-1, *[1] * self.xs[0].ndim))

    def each(self, values: Tensor, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
        """One value a parameter, from a stack with one or more for each."""
        rows = values.reshape(len(self.xs), -1)
        return rows.squeeze(1) if rows.shape[1] == 1 else reduce(rows, 1)

    def finite(self, *stacked: Tensor) -> Tensor:
        """For each parameter, whether its parts of the tensors are finite."""
        return torch.stack([self.each(t.isfinite(), torch.all) for t in stacked]).all(0)


class Proposal(ABC):
    """A back end's step, computed on the side. It reads nothing, and writes only in `commit`.

    Attributes:
        probes: the scalars that `accepts` needs from the device.
        results: the new x and state, each stacked. A careful proposal always has them.
        moved: for an `unread` plan, whether each parameter takes the step.
        shortened: and how many of its matrices take a shorter one.
    """

    probes: Sequence[Tensor] = ()
    results: list[Tensor]
    moved: Tensor
    shortened: Tensor | None = None

    def __init__(self, plan: Plan, operands: Operands) -> None:
        self.plan, self.operands = plan, operands

    @staticmethod
    @abstractmethod
    def takes(plan: Plan, operands: Operands) -> bool:
        """Whether this back end can take the step."""

    @abstractmethod
    def propose(self) -> None:
        """Compute the step."""

    def accepts(self, readings: list[float]) -> bool:
        """Whether the result can be trusted, given the values of the `probes`."""
        return True

    def tries_again(self, readings: list[float]) -> bool:
        """After a refusal: propose afresh, if a dearer way may succeed."""
        return False

    def commit(self) -> None:
        """Write the result to the operands."""
        operands = self.operands
        targets = [t for tensors in (operands.xs, *operands.state) for t in tensors]
        single = len(operands.xs) == 1
        copy_all_(
            targets, self.results if single else [t for r in self.results for t in r.unbind()]
        )


def stack(tensors: list[Tensor]) -> Tensor:
    """The tensors as one batch. A single tensor is left as it is, which saves a copy."""
    return tensors[0] if len(tensors) == 1 else torch.stack(tensors)
