"""Conjugate gradients, for one linear system or for a batch of them."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .numbers import Flags, Number, choose, no, plus, ratio, some, times, where
from .vectors import Linear, dot

# From a residual and its square in the preconditioner's norm, to whether that is small enough.
Solved = Callable[[Tensor, Number], Flags]


class Conjugates:
    """Solves As = −residual from s = 0, for a Hermitian A.

    Args:
        clean: removes what rounding adds outside the range of A.
        batched: whether the first axis counts independent systems.
        going: the systems to solve. A caller may clear more of them between two directions.

    Attributes:
        square: of the residual, in the preconditioner's norm.
        curvature: ⟨d, Ad⟩ for the last direction d.
        length: the multiple of d that the solution moves by, or 0 with no positive curvature.
        beta: the share of the direction before it in d.
    """

    def __init__(
        self,
        apply: Linear,
        residual: Tensor,
        precondition: Linear = lambda v: v,
        clean: Linear = lambda v: v,
        batched: bool = False,
        going: Flags = True,
    ) -> None:
        self.apply, self.precondition, self.clean = apply, precondition, clean
        self.residual, self.batched, self.going = residual, batched, going
        self.z = precondition(residual)
        self.square = dot(residual, self.z, batched)
        self.curvature = self.length = self.beta = 0.0

    def directions(self, solved: Solved, limit: int) -> Iterator[Tensor]:
        """At most `limit` directions, which the caller adds up.

        A system stops once it is `solved`, or after a direction with no positive curvature. Its
        later directions are zero.
        """
        direction = -self.z
        for _ in range(limit):
            if not some(self.going):
                return
            direction = choose(self.going, direction, 0.0)
            image = self.apply(direction)
            self.curvature = dot(direction, image, self.batched)
            self.length = where(self.curvature > 0, ratio(self.square, self.curvature), 0.0)
            yield direction
            self.going = self.going & (self.curvature > 0)
            if not some(self.going):
                return
            self.residual = self.clean(plus(self.residual, image, self.length))
            self.z = self.precondition(self.residual)
            square = where(self.going, dot(self.residual, self.z, self.batched), self.square)
            self.beta, self.square = ratio(square, self.square), square
            self.going = self.going & no(solved(self.residual, square))
            direction = times(direction, self.beta).sub_(self.z)

    def solution(self, solved: Solved, limit: int) -> Tensor:
        """The sum of the `directions`, each times its length."""
        total = torch.zeros_like(self.z)
        for direction in self.directions(solved, limit):
            total = plus(total, direction, self.length)
        return total
