"""The manifold of free parameters."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._vectors import Linear
from ._geometry import Geometry
from .base import BuiltIn


class EuclideanGeometry(Geometry):
    linear = unconstrained = True

    def project(self, x: Tensor) -> Tensor:
        return x.clone()

    def residual(self, x: Tensor) -> Tensor:
        return torch.zeros(x.shape[:-2], dtype=x.dtype.to_real(), device=x.device)

    def equations(self, x: Tensor) -> Tensor:
        return x - self.tangent(x, x)

    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        return v

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        return x + v

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        return self.retract(x, v)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return self.tangent(x, y - x)

    def mean(self, points: Tensor, weights: Tensor) -> Tensor:
        return (points * weights).sum(0)

    def admit(self, x: Tensor, name: str, dtype: torch.dtype) -> Tensor:
        return x

    def admit_all(self, points: Tensor, dtype: torch.dtype) -> Tensor:
        return points

    def bending(self, x: Tensor, g: Tensor) -> Linear:
        return torch.zeros_like


@dataclass(frozen=True, repr=False)
class Euclidean(BuiltIn):
    """No constraint. Optimizers step such parameters exactly as `torch.optim` does."""

    _geometry_class = EuclideanGeometry
