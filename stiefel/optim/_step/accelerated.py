"""The step on Stiefel for an accelerator: `Fused`, in few calls and with no factorization."""

import torch
from torch import Tensor

from ..._base.devices import is_accelerated
from ..._maps.retractions import Cayley
from ..._numerics.linalg import shift_
from ..._numerics.series import Series
from .fused import Fused
from .plan import Operands, Plan


class FewCalls(Fused):
    """Spends passes over memory to save calls."""

    def stacked(self) -> tuple[Tensor, Tensor, Tensor | None]:
        operands = self.operands
        if len(operands.xs) == 1:
            return super().stacked()
        ms = operands.state[0] if operands.state else []
        x, g, *m = torch.stack([*operands.xs, *operands.gs, *ms]).split(len(operands.xs))
        return x, g, m[0] if m else None

    def mean_square(self, x: Tensor, g: Tensor) -> Tensor:
        geometry = self.operands.geometry
        if x.shape[-2] == x.shape[-1] and not geometry.of_spans:
            b = x.mH @ g
            r = b - b.mH if geometry.canonical else (b - b.mH) / 2  # type: ignore[attr-defined]
        else:
            r = geometry.gradient(x, g)
        return (r.abs() if r.is_complex() else r).square().mean((-2, -1), keepdim=True)


class Accelerated(FewCalls):
    """After the defect, a Cayley step has a second probe: the tail of its series."""

    products: Series
    long = False  # whether this is the second try

    @staticmethod
    def takes(plan: Plan, operands: Operands) -> bool:
        return not plan.careful and is_accelerated(operands.xs[0]) and Fused.takes(plan, operands)

    def propose(self) -> None:
        self.products = Series(self.operands.xs[0].dtype, self.long)
        super().propose()
        if isinstance(self.operands.geometry.retraction, Cayley):  # type: ignore[attr-defined]
            self.probes = [*self.probes, self.products.tail]

    def accepts(self, readings: list[float]) -> bool:
        converged = all(tail <= self.products.most_tail for tail in readings[1:])
        return converged and super().accepts(readings)

    def tries_again(self, readings: list[float]) -> bool:
        p = min(self.operands.xs[0].shape[-2:])
        if self.long or not any(self.products.most_tail < tail < p**0.5 for tail in readings[1:]):
            return False
        self.long, self.results = True, []
        self.propose()
        return True

    def defect(self, x: Tensor) -> Tensor:
        """As `rough_defect`, with the diagonal from a pairwise sum."""
        gram = x.mH @ x
        torch.sum(x.conj() * x, -2, out=gram.diagonal(dim1=-2, dim2=-1))
        return torch.linalg.vector_norm(shift_(gram, -1), torch.inf)
