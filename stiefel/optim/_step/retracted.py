"""The step on a user's subclass of `Euclidean` or `SparseSupport`."""

import torch
from torch import Tensor

from ...sparse._entries import dense
from .linear import InPlace
from .masked_linear import MaskedInPlace
from .operands import Operands
from .plan import Plan, Proposal


class Retracted(Proposal):
    """The parent's entrywise rule moves a copy, and then x ← retract(x, tangent(x, that move)).

    So the state has the parent's keys and shapes. The probe is NaN unless the result is finite.
    """

    def __init__(self, plan: Plan, operands: Operands) -> None:
        super().__init__(plan, operands)
        geometry, x = operands.geometry, operands.x
        whole, entries = operands.as_tensor, operands.as_entries
        starts = [x, *(t for (t,) in operands.state)]
        copies = [t.clone() for t in starts]
        self._step_entrywise(copies, self._gradient())
        proposed, move = copies[0], copies[0] - x
        y = entries(geometry.retract(whole(x), geometry.tangent(whole(x), whole(move))))
        y = torch.where(y == x + move, proposed, y)  # which spares these entries two roundings
        self.results = [y, *copies[1:]]
        if plan.momentum:
            self.results[1] = entries(geometry.transport(whole(x), whole(y), whole(copies[1])))
        if plan.allowed is None:
            self.probes = [(0 * y).sum().abs()]
        else:
            self.moved = plan.allowed & operands.finite(y)
            self.results = operands.where(self.moved, self.results, starts)

    def accepts(self, readings: list[float]) -> bool:
        return readings[0] == 0

    def _gradient(self) -> Tensor:
        """The r of the plan."""
        plan, operands = self.plan, self.operands
        x, g = operands.x, dense(operands.g)
        if plan.direction == "given":
            return g
        g = -g if plan.maximize else g
        g = g.add(x, alpha=plan.decay) if plan.decay else g
        return operands.as_entries(operands.geometry.gradient(*map(operands.as_tensor, (x, g))))

    def _step_entrywise(self, copies: list[Tensor], r: Tensor) -> None:
        """Step the copies of x and of the state in place, as the parent would."""
        plan = self.plan._replace(maximize=False, decay=0.0)
        operands = Operands(self.operands.geometry, copies[:1], [r], [[t] for t in copies[1:]])
        (MaskedInPlace if plan.unread else InPlace)(plan, operands).commit()
