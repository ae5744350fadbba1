"""torch's linear and convolutional layers, with their weights constrained."""

from typing import Literal

import torch
from torch import Tensor, nn

from .._base.internals import has_values
from ..constraints import constrain, project_
from ..constraints._layout import is_sharded
from ..manifolds import Stiefel


class OrthogonalLinear(nn.Linear):
    """`nn.Linear` whose weight has orthonormal columns, or orthonormal rows if it is wide.

    Train it with one of stiefel's optimizers, given the model itself, or with `stiefel.enforce`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        constrain(self)

    def reset_parameters(self) -> None:
        """Draw the weight uniformly from the manifold, and the bias as torch does."""
        super().reset_parameters()
        draw_(self.weight)
        project_(self)


class OrthogonalConv2d(nn.Conv2d):
    """`nn.Conv2d` whose kernel, flattened to (out_channels, rest), is orthogonal in each group.

    The convolution as an operator on images is not orthogonal, because patches overlap.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: str | int | tuple[int, int] = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)
        constrain(self, blocks=groups)

    def reset_parameters(self) -> None:
        """Draw the kernel uniformly from the manifold, and the bias as torch does."""
        super().reset_parameters()
        draw_(self.weight, self.groups)
        project_(self)


@torch.no_grad()
def draw_(weight: Tensor, blocks: int = 1, rows: int | None = None) -> None:
    """Fill `weight` so that, after `project_`, each block of `rows` has the Haar distribution."""
    if is_sharded(weight) or not has_values(weight):
        weight.normal_()  # no rank holds the whole matrix; its polar factor is Haar too
        return
    rows = rows or len(weight) // blocks
    shape = blocks, rows, weight.numel() // (blocks * rows)
    point = Stiefel().random(shape, dtype=weight.dtype, device=weight.device)
    weight.copy_(point.reshape(weight.shape))
