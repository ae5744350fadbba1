"""The manifold of free parameters."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .base import Manifold


@dataclass(frozen=True, repr=False)
class Euclidean(Manifold):
    """No constraint. Optimizers step such parameters exactly as `torch.optim` does."""

    _free: ClassVar[bool] = True
    _flat: ClassVar[bool] = True

    def project(self, x: Tensor) -> Tensor:
        return x.clone()

    def residual(self, x: Tensor) -> Tensor:
        return torch.zeros(x.shape[:-2], dtype=x.dtype.to_real(), device=x.device)

    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        return v

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        return x + v
