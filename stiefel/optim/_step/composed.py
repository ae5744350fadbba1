"""The step on any curved manifold, composed from its geometry."""

import torch
from torch import Tensor

from ..._base.internals import is_intercepted
from .plan import Operands, Plan, Proposal, stack


class Composed(Proposal):
    """Its one probe is large or NaN if the start was off the manifold or anything wasn't finite."""

    @staticmethod
    def takes(plan: Plan, operands: Operands) -> bool:
        return True

    def propose(self) -> None:
        plan, operands = self.plan, self.operands
        x, g, m = self.stacked()
        g = -g if plan.maximize else g
        if x.is_cpu and x.nbytes >= 1 << 17 and not is_intercepted():
            # glibc returns a step's temporaries to the system, and faulting them in again takes a
            # third of the next step. It keeps up to twice the largest block it has seen freed
            # (of at most 32 MiB), so show it one. The block is never touched.
            torch.empty(min(8 * x.nbytes, 31 << 20), dtype=torch.uint8, device="cpu")
        if plan.decay and not operands.geometry.fixed_norm:
            g = g.add(x, alpha=plan.decay)
        moments = list(map(stack, operands.state[1:]))
        if plan.unread:
            self.starts = [t for t in (x, m, *moments) if t is not None]
        size = self._adapt(x, g, moments) if moments else plan.size
        y, m = self.advance(operands.geometry.polish(x) if plan.careful else x, g, m, size)
        self.results = [t for t in (y, m, *moments) if t is not None]

    def stacked(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """x, g and m."""
        operands = self.operands
        return operands.x, operands.g, stack(operands.state[0]) if operands.state else None

    def advance(
        self, x: Tensor, g: Tensor, m: Tensor | None, size: float | Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The new point and momentum."""
        plan, geometry = self.plan, self.operands.geometry
        d = geometry.tangent(x, g) if plan.direction == "given" else geometry.gradient(x, g)
        if m is not None:
            m = plan.keep * m + plan.add * d
            d = d + plan.keep * m if plan.nesterov else m
        if plan.direction == "spectral":
            d = geometry.spectral(x, d)
        y = geometry.retract(x, d * -size)
        if not plan.careful:
            self.probes = [geometry.residual(x).max() + (0 * g).sum().abs() + (0 * y).sum().abs()]
        return y, None if m is None else geometry.transport(x, y, m)

    def mean_square(self, x: Tensor, g: Tensor) -> Tensor:
        return self.operands.geometry.mean_square(x, g)

    def accepts(self, readings: list[float]) -> bool:
        return readings[0] <= 64 * torch.finfo(self.results[0].dtype).eps

    def _adapt(self, x: Tensor, g: Tensor, moments: list) -> Tensor:
        """τ for the new second moments, which replace those in the list."""
        plan = self.plan
        v = torch.lerp(moments[0], self.mean_square(x, g), 1 - plan.beta2)
        moments[:] = v, *(torch.maximum(peak, v) for peak in moments[1:])
        v = moments[-1]
        # ε stays above zero so that a zero gradient makes a zero step even with eps=0.
        eps = max(plan.eps, torch.finfo(v.dtype).tiny ** 0.5)
        # An overflowing v would stop the parameter for good. 0·v makes that a NaN, which is caught.
        root = (v.sqrt() + eps * plan.root_bias).add(v, alpha=0)
        return torch.div(plan.size * plan.root_bias, root)
