"""Conjugate gradients on many systems at once, one a row."""

import torch
from torch import Tensor

from .vectors import Linear


def dot(u: Tensor, v: Tensor) -> Tensor:
    """A column with each row's inner product."""
    return (u * v).sum(1, keepdim=True)


class Conjugates:
    """Solves As = −residual from s = 0. The caller picks each row's steps, and when it stops.

    An iteration is `curvature`, `advance` and `turn`. `clean` removes what rounding adds outside
    the range of A.

    Attributes:
        square: of the residual, in the preconditioner's norm. Over the curvature, it is the step.
    """

    def __init__(
        self,
        apply: Linear,
        residual: Tensor,
        precondition: Linear = lambda v: v,
        clean: Linear = lambda v: v,
    ) -> None:
        self.apply, self.precondition, self.clean = apply, precondition, clean
        self.residual, self.z = residual, precondition(residual)
        self.solution, self.direction = torch.zeros_like(self.z), -self.z
        self.square = dot(residual, self.z)

    def curvature(self) -> Tensor:
        """⟨d, Ad⟩ for the direction d."""
        self.image = self.apply(self.direction)
        return dot(self.direction, self.image)

    def advance(self, t: Tensor) -> None:
        """Move the solution by `t` times the direction."""
        self.solution.addcmul_(self.direction, t)
        self.residual = self.clean(self.residual.addcmul(self.image, t))
        self.z = self.precondition(self.residual)
        self.square, self.previous = dot(self.residual, self.z), self.square

    def turn(self, going: Tensor) -> Tensor:
        """Find the next direction, which is zero unless `going`. Returns the last one's share."""
        beta = torch.where(going, self.square / self.previous, 0)
        self.direction = torch.where(going, self.direction * beta - self.z, 0)
        return beta
