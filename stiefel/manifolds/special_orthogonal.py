"""Rotations."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._numerics.linalg import orient_, orientation
from .._numerics.vectors import Seed
from .stiefel import Stiefel, StiefelGeometry


class RotationGeometry(StiefelGeometry):
    proper = True

    def check(self, x: Tensor, name: str) -> None:
        super().check(x, name)
        if x.is_complex():
            raise TypeError(
                f"{name} is complex, and SpecialOrthogonal holds real rotations: "
                "use stiefel.Stiefel() for unitary matrices"
            )
        if x.shape[-2] != x.shape[-1]:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, and a rotation is square: "
                "use stiefel.Stiefel() for orthonormal columns or rows"
            )

    def off_message(self, name: str, residual: float, remedy: str) -> str:
        if residual == 2:
            remedy = f"its determinant is negative. Negate one column, or {remedy}"
        return super().off_message(name, residual, remedy)

    def _residual(self, x: Tensor) -> Tensor:
        """max|XᵀX − I|, and at least 2 where det X is negative."""
        return torch.maximum(super()._residual(x), 1 - orientation(x))


@dataclass(frozen=True, repr=False)
class SpecialOrthogonal(Stiefel):
    """Real square matrices with XᵀX = I and det X = 1. The residual of a reflection is 2.

    It takes `Stiefel`'s arguments and steps as `Stiefel` does, since no step changes det X.
    """

    _geometry_class = RotationGeometry

    def random(
        self,
        *shape: int | Sequence[int],
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        generator: Seed = None,
        det: float | Tensor | None = None,
    ) -> Tensor:
        """A rotation from the Haar distribution."""
        if det is not None and not (torch.as_tensor(det) > 0).all():
            raise ValueError(f"a rotation has determinant 1, not {det}: use Stiefel().random")
        return orient_(super().random(*shape, dtype=dtype, device=device, generator=generator), 1)
