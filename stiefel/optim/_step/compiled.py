"""The step on small and thin Stiefel matrices, by the kernel. It computes what `Fused` does."""

from ..._kernel.step import Step
from .fused import gain_of
from .operands import Operands
from .plan import Plan, Proposal


class Compiled(Proposal):
    """It has no probes, since the kernel checks and repairs its own result."""

    def __init__(self, plan: Plan, operands: Operands) -> None:
        super().__init__(plan, operands)
        memo, spectral = operands.memo, plan.direction == "spectral"
        self.step = Step(
            operands.xs, operands.gs, operands.state, spectral, plan.nesterov, memo.kernel_results
        )
        if self.step.is_small:
            memo.kernel_results = self.step.results
        numbers = plan.size, plan.keep, plan.add, plan.beta2, plan.root_bias, plan.eps
        self.trusted = self.step.propose(*numbers, gain_of(plan, operands.geometry), plan.maximize)

    def accepts(self, readings: list[float]) -> bool:
        return self.trusted

    def commit(self) -> None:
        self.step.commit()
