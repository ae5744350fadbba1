"""What a rule asks for, and what a back end answers."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from ..._base.internals import copy_all_
from .operands import Operands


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
        by_gram: whether a spectral direction on Stiefel is the cheaper one of `gram_sign`.
        precision: the `matmul_precision` that the step may use.
        careful: whether to cope with any finite g, and with an x that is off by rounding.
        unread: whether nothing may be read, so that a parameter that fails must stay as it is.
        allowed: for an `unread` plan, whether each parameter may step, if that has been worked out.
        rounded: for an `unread` plan, whether x may be off by the rounding of half precision.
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
    by_gram: bool = False
    precision: str = "highest"
    careful: bool = False
    unread: bool = False
    allowed: Tensor | None = None
    rounded: bool = False


class Proposal:
    """A back end's step. Building it reads nothing from a device, and only `commit` writes.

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

    def accepts(self, readings: list[float]) -> bool:
        """Whether the result can be trusted, given the values of the `probes`."""
        return True

    def second_try(self, readings: list[float]) -> "Proposal | None":
        """After a refusal: the step by a dearer way, if there is one that may succeed."""
        return None

    def commit(self) -> None:
        """Write the result to the operands."""
        operands = self.operands
        targets = [t for tensors in (operands.xs, *operands.state) for t in tensors]
        single = len(operands.xs) == 1
        copy_all_(
            targets, self.results if single else [t for r in self.results for t in r.unbind()]
        )


class Idle(Proposal):
    """No step. The batch only gets its first state."""

    def commit(self) -> None:
        pass
