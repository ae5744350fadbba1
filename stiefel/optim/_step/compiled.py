"""The step on small and thin Stiefel matrices, by the kernel. It computes what `Fused` does."""

from itertools import chain

from torch import Tensor

from ..._kernel import library
from ..._kernel.step import FREED, Step, is_packed
from ...manifolds.base import Geometry
from .fused import gain_of
from .operands import Operands
from .plan import Plan, Proposal


class Compiled(Proposal):
    """It has no probes, since the kernel checks and repairs its own result."""

    def __init__(self, plan: Plan, operands: Operands) -> None:
        super().__init__(plan, operands)
        memo, xs, state = operands.memo, operands.xs, operands.state
        sign = (plan.direction == "spectral") + plan.by_gram
        self.step = Step(xs[0], len(xs), len(state), sign, plan.nesterov, memo.kernel_results)
        if self.step.is_small:
            memo.kernel_step, memo.kernel_results = self.step, self.step.results
        if any(moments[0].numel() != self.step.each for moments in state[1:]):
            raise ValueError(FREED)
        self.targets = list(chain(xs, *state))
        self.packed = self.targets + operands.gs
        if not is_packed(self.packed):
            self.packed = [library.packed(t, t.dtype, t.shape) for t in self.packed]
        self.trusted = self.step.propose(self.packed, numbers_of(plan, operands.geometry))

    def accepts(self, readings: list[float]) -> bool:
        return self.trusted

    def commit(self) -> None:
        self.step.commit()
        for target, packed in zip(self.targets, self.packed, strict=False):
            if packed is not target:
                target.copy_(packed)


def numbers_of(plan: Plan, geometry: Geometry) -> tuple[float | Tensor, ...]:
    """What the kernel needs of a plan."""
    gain = gain_of(plan, geometry)
    return plan.size, plan.keep, plan.add, plan.beta2, plan.root_bias, plan.eps, gain, plan.maximize
