"""The manifold of free parameters."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._numerics.vectors import Linear
from ._geometry import Geometry, unless_overridden
from .base import BuiltIn, Manifold

_IN_A_STEP = frozenset({"gradient", "tangent", "retract", "transport", "residual"})


class EuclideanGeometry(Geometry):
    linear = unconstrained = True

    def __init__(self, manifold: Manifold, overridden: frozenset[str] = frozenset()) -> None:
        super().__init__(manifold, overridden)
        if not overridden.isdisjoint(_IN_A_STEP):
            self.unconstrained = False

    def _project(self, x: Tensor) -> Tensor:
        return x.clone()

    def _residual(self, x: Tensor) -> Tensor:
        return torch.zeros(x.shape[:-2], dtype=x.dtype.to_real(), device=x.device)

    def _equations(self, x: Tensor) -> Tensor:
        return x - self.tangent(x, x)

    def _tangent(self, x: Tensor, v: Tensor) -> Tensor:
        return v

    def _retract(self, x: Tensor, v: Tensor) -> Tensor:
        return x + v

    def _exp(self, x: Tensor, v: Tensor) -> Tensor:
        return self.retract(x, v)

    def _log(self, x: Tensor, y: Tensor) -> Tensor:
        return self.tangent(x, y - x)

    @unless_overridden("exp", "log")
    def mean(self, points: Tensor, weights: Tensor) -> Tensor:
        return (points * weights).sum(0)

    def admit(self, x: Tensor, name: str, dtype: torch.dtype) -> Tensor:
        return x

    def admit_all(self, points: Tensor, dtype: torch.dtype) -> Tensor:
        return self.admit(points, "points", dtype)

    @unless_overridden("tangent")
    def bending(self, x: Tensor, g: Tensor, batched: bool = False) -> Linear:
        return torch.zeros_like


@dataclass(frozen=True, repr=False)
class Euclidean(BuiltIn):
    """No constraint. Optimizers step such parameters exactly as `torch.optim` does."""

    _geometry_class = EuclideanGeometry
