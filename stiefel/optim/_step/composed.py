"""The step on any curved manifold, composed from its geometry's methods."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._base.internals import is_intercepted
from .operands import Operands, stack
from .plan import Plan, Proposal


class Composed(Proposal):
    """Its one probe is large or NaN if the start was off the manifold or anything wasn't finite."""

    def __init__(self, plan: Plan, operands: Operands) -> None:
        super().__init__(plan, operands)
        self.results = self.step(*gather(plan, operands))

    def step(self, x: Tensor, g: Tensor, state: list[Tensor]) -> list[Tensor]:
        """The new point, and the new state."""
        plan, geometry = self.plan, self.operands.geometry
        size, moments = adapt(plan, x, g, state[1:], geometry.mean_square)
        x = geometry.polish(x) if plan.careful else x
        d = geometry.tangent(x, g) if plan.direction == "given" else geometry.gradient(x, g)
        if state:
            m = plan.keep * state[0] + plan.add * d
            d = d + plan.keep * m if plan.nesterov else m
        if plan.direction == "spectral":
            d = geometry.spectral(x, d)
        y = geometry.retract(x, d * -size)
        if not plan.careful:
            self.probes = [geometry.residual(x).max() + (0 * g).sum().abs() + (0 * y).sum().abs()]
        return [y, geometry.transport(x, y, m), *moments] if state else [y]

    def accepts(self, readings: list[float]) -> bool:
        return readings[0] <= 64 * torch.finfo(self.results[0].dtype).eps


class Masked(Composed):
    """For a capturable group: the careful step, taken by each parameter for which it is finite."""

    def __init__(self, plan: Plan, operands: Operands) -> None:
        super().__init__(plan._replace(careful=True), operands)

    def step(self, x: Tensor, g: Tensor, state: list[Tensor]) -> list[Tensor]:
        operands, allowed = self.operands, self.plan.allowed
        assert allowed is not None
        results = super().step(x, torch.where(operands.spread(allowed), g, 0), state)
        self.moved = allowed & operands.finite(*results)
        return operands.where(self.moved, results, [x, *state])


def gather(
    plan: Plan, operands: Operands, in_one_call: bool = False
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The stacks of x, of the gradient with its sign and weight decay, and of each state."""
    if in_one_call and len(operands.xs) > 1:
        ms = operands.state[0] if operands.state else []
        x, g, *state = torch.stack([*operands.xs, *operands.gs, *ms]).split(len(operands.xs))
        state += map(stack, operands.state[1:])
    else:
        x, g, state = operands.x, operands.g, list(map(stack, operands.state))
    if x.is_cpu and x.nbytes >= 1 << 17 and not is_intercepted():
        _keep_freed_memory(8 * x.nbytes)
    g = -g if plan.maximize else g
    if plan.decay and not operands.geometry.fixed_norm:
        g = g.add(x, alpha=plan.decay)
    return x, g, state


def adapt(
    plan: Plan,
    x: Tensor,
    g: Tensor,
    moments: list[Tensor],
    mean_square: Callable[[Tensor, Tensor], Tensor],
) -> tuple[float | Tensor, list[Tensor]]:
    """The step size τ, and Adam's new second moments if it has any."""
    if not moments:
        return plan.size, []
    v = torch.lerp(moments[0], mean_square(x, g), 1 - plan.beta2)
    moments = [v, *(torch.maximum(peak, v) for peak in moments[1:])]
    v = moments[-1]
    # ε stays above zero so that a zero gradient makes a zero step even with eps=0.
    eps = max(plan.eps, torch.finfo(v.dtype).tiny ** 0.5)
    # An overflowing v would stop the parameter for good. 0·v makes that a NaN, which is caught.
    root = (v.sqrt() + eps * plan.root_bias).add(v, alpha=0)
    return torch.div(plan.size * plan.root_bias, root), moments


def _keep_freed_memory(size: int) -> None:
    """Have glibc keep a step's temporaries, which the next step would otherwise fault in again.

    Without this a step of 4096 × 64 takes half as long again. glibc keeps up to twice the largest
    block that it has seen freed (of at most 32 MiB), so this frees one, which is never touched.
    `mallopt` would end that adaptation for the whole process, and buffers of our own would be held
    between steps.
    """
    torch.empty(min(size, 31 << 20), dtype=torch.uint8, device="cpu")
