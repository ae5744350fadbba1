"""The step on Stiefel for an accelerator: `Fused`, in few calls and with no factorization."""

import math

import torch
from torch import Tensor

from ..._maps.retractions import Cayley
from ..._numerics.linalg import shift_
from ..._numerics.series import Series, ShortSeries
from .fused import Fused
from .operands import Operands
from .plan import Plan, Proposal

_LARGE = 256  # columns, from which one product fewer is worth a narrower range of turns
_SHORT = 0.1  # the Schatten 6-norm of the longest step for which one term is enough


class Accelerated(Fused):
    """After the defect, a Cayley step has a second probe: the tail of its series."""

    products: Series

    def __init__(self, plan: Plan, operands: Operands, long: bool = False) -> None:
        super().__init__(plan, operands, _series(plan, operands.xs[0], long))
        self.long = long
        if isinstance(self.geometry.retraction, Cayley):
            self.probes = [*self.probes, self.products.tail]

    def accepts(self, readings: list[float]) -> bool:
        converged = all(tail <= self.products.most_tail for tail in readings[1:])
        return converged and super().accepts(readings)

    def second_try(self, readings: list[float]) -> Proposal | None:
        """The step with a longer series, if this one was too short but was converging."""
        p = min(self.operands.xs[0].shape[-2:])
        if self.long or not any(self.products.most_tail < tail < p**0.5 for tail in readings[1:]):
            return None
        self.results = []  # make room
        return Accelerated(self.plan, self.operands, long=True)

    def defect(self, x: Tensor) -> Tensor:
        """max|XᴴX − I|, with the diagonal from a pairwise sum."""
        gram = x.mH @ x
        torch.sum(x.conj() * x, -2, out=gram.diagonal(dim1=-2, dim2=-1))
        return torch.linalg.vector_norm(shift_(gram, -1), torch.inf)


def _series(plan: Plan, x: Tensor, long: bool) -> Series:
    """The shortest series that is likely to do. Adam and Muon know their steps' lengths."""
    if long or x.dtype.to_real() != torch.float32 or min(x.shape[-2:]) < _LARGE:
        return Series(x.dtype, long)
    length = math.inf
    if isinstance(plan.size, float) and plan.moments:
        length = plan.size * (x.shape[-2] * x.shape[-1]) ** 0.5
    elif isinstance(plan.size, float) and plan.direction == "spectral":
        length = plan.size * 1.1 * min(x.shape[-2:]) ** (1 / 6)
    return ShortSeries(x.dtype, 1 if length <= _SHORT else 2)
