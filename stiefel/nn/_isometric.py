"""A convolution that is an orthogonal operator on images.

With P = MMᴴ for M on Stiefel, y[i] = Px[i] + (I − P)x[i + 1] is an isometry of kernel size 2 (Li
et al., 2019). So is an orthonormal matrix on the patches of a tiling. Composed, they give any size
and stride (Boissin et al., 2025).
"""

import math
from collections.abc import Callable
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._base.devices import is_recording
from .._base.internals import has_values, is_forward_mode, is_intercepted, is_transformed
from .._base.precision import exact_products, no_inference, widen
from .._base.warn import warn_the_user
from ..constraints import constrain, project_
from ._conv_shape import ConvShape, Pair
from ._orthogonal import draw_


class IsometricConv2d(nn.Module):
    """A 2-D convolution whose singular values are all 1, or with zero padding at most 1.

    It keeps the norm of its input if out_channels ≥ in_channels·stride², and else that of its
    gradient. The bias aside, it is 1-Lipschitz. The kernel is a product of constrained parameters,
    which eval mode keeps between calls. `merge` turns the layer into an `nn.Conv2d`.

    The arguments are those of `nn.Conv2d`, except for these.

    Args:
        padding: "same" gives an output of the input's size over the stride. With circular padding,
            a number must give that size too, and the stride must divide the input's size.
        padding_mode: "circular" or "zeros".

    Attributes:
        lift: (groups, width, inputs), if the kernel first widens its input.
        subspaces: (count, groups, width, width // 2): bases that each add a row or column of taps.
        mixing: (groups, outputs, patch), the matrix that gives the outputs.
    """

    lift: nn.Parameter | None
    subspaces: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Pair,
        stride: int | Pair = 1,
        padding: str | int | Pair = "same",
        dilation: int | Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["circular", "zeros"] = "circular",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        self._shape = shape = ConvShape.of(*sizes, padding_mode)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation = shape.kernel, shape.stride, shape.dilation
        self.padding, self.padding_mode = padding, padding_mode
        if shape.width == 1 and shape.axes:
            warn_the_user(
                f"this IsometricConv2d works on a single channel a group, which it can only shift, "
                f"so it trains {shape.patch[0]} × {shape.patch[1]} of its kernel's taps: use "
                "that kernel_size, or fewer groups"
            )

        def factor(needed: bool, *size: int) -> nn.Parameter | None:
            return nn.Parameter(torch.empty(size, device=device, dtype=dtype)) if needed else None

        width, count = shape.width, len(shape.axes)
        self.register_parameter("lift", factor(shape.lifts, groups, width, shape.inputs))
        self.register_parameter(
            "subspaces", factor(count > 0 and width > 1, count, groups, width, width // 2)
        )
        columns = shape.inputs if shape.mixes_first else width * math.prod(shape.patch)
        self.register_parameter("mixing", factor(True, groups, shape.outputs, columns))
        self.register_parameter("bias", factor(bias, out_channels))
        self._kept: tuple[Tensor, list[Tensor]] | None = None  # a kernel, and its factors' values
        self.reset_parameters()
        constrain(self, list(self._factors()))

    def reset_parameters(self) -> None:
        """Draw the factors uniformly from their manifolds, and set the bias to zero."""
        for factor in self._factors().values():
            draw_(factor, factor.shape[:-2].numel(), factor.shape[-2])
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        project_(self)

    @property
    def weight(self) -> Tensor:
        """The kernel as `nn.Conv2d` has it, built afresh. Writing to it changes nothing."""
        return self._compose(self._factors())

    def forward(self, input: Tensor) -> Tensor:
        shape = self._shape
        shape.check_input(input.shape)
        kernel = self.weight if self.training else self._kept_kernel()
        padding = None if shape.circular else shape.even_padding
        if shape.circular:
            input = _wrapped(_wrapped(input, -1, *shape.margins[:2]), -2, *shape.margins[2:])
        elif padding is None:
            input = functional.pad(input, shape.margins)
        geometry = shape.stride, padding or 0, shape.dilation, self.groups
        return functional.conv2d(input, kernel, self.bias, *geometry)

    def _factors(self) -> dict[str, Any]:
        named = {"lift": self.lift, "subspaces": self.subspaces, "mixing": self.mixing}
        return {name: factor for name, factor in named.items() if factor is not None}

    def _compose(self, factors: dict[str, Tensor]) -> Tensor:
        """The kernel. While it grows it is (groups, channels, height, breadth, working width)."""
        shape = self._shape
        with exact_products(factors["mixing"].device):
            mixing = _polished(factors["mixing"])
            start = mixing.mT if shape.mixes_first else mixing
            kernel = start.unflatten(2, (*shape.patch, shape.width))
            if "subspaces" in factors:
                bases = _polished(factors["subspaces"])
                for axis, projector in zip(shape.axes, (bases @ bases.mH).unbind(), strict=True):
                    here = _times(kernel, projector)
                    kernel = _grown(here, axis, 0, 1) + _grown(kernel - here, axis, 1, 0)
            else:
                for axis in (0, 1):
                    extra = shape.axes.count(axis)
                    kernel = _grown(kernel, axis, extra // 2, extra - extra // 2)
            if "lift" in factors:
                kernel = _times(kernel, _polished(factors["lift"]))
        order = (0, 4, 1, 2, 3) if shape.mixes_first else (0, 1, 4, 2, 3)
        return kernel.permute(order).flatten(0, 1).to(factors["mixing"].dtype).contiguous()

    def _kept_kernel(self) -> Tensor:
        """The kernel, built only if the factors' values have changed.

        Their values are compared, because torch doesn't count a write through `.data`.
        """
        factors = self._factors()
        values = list(factors.values())
        if _is_traced(values[0]):
            return self._compose(factors)
        kept = self._kept
        if kept is None or not all(map(_is_same, values, kept[1])):
            with no_inference(), torch.no_grad():
                kept = self._kept = self._compose(factors).clone(), [t.clone() for t in values]

        def compose(*values: Tensor) -> Tensor:
            return self._compose(dict(zip(factors, values, strict=True)))

        return _KnownResult.apply(compose, kept[0], *values)

    def train(self, mode: bool = True) -> Self:
        if mode:
            self._kept = None
        return super().train(mode)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kept": None}

    def _plain(self) -> nn.Module:
        """A convolution that does the same, behind a layer that pads if `nn.Conv2d` can't."""
        shape = self._shape
        padding: Any = shape.even_padding or ("same" if shape.stride == (1, 1) else 0)
        sizes = self.in_channels, self.out_channels, shape.kernel, shape.stride, padding
        conv = nn.Conv2d(*sizes, shape.dilation, self.groups, False, self.padding_mode, "meta")
        trains = any(factor.requires_grad for factor in self._factors().values())
        conv.weight, conv.bias = nn.Parameter(self.weight.clone(), trains), self.bias
        if padding == 0:
            pad = nn.CircularPad2d if shape.circular else nn.ZeroPad2d
            return nn.Sequential(pad(shape.margins), conv)
        return conv

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding!r}, dilation={self.dilation}, "
            f"groups={self.groups}, bias={self.bias is not None}, "
            f"padding_mode={self.padding_mode!r}"
        )


class _KnownResult(torch.autograd.Function):
    """`function(*inputs)`, whose value is known. Only a backward pass that needs it calls it."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], value: Tensor, *inputs: Tensor) -> Any:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, *torch.func.vjp(ctx.function, *ctx.saved_tensors)[1](*grads)


def _polished(factor: Tensor) -> Tensor:
    """X(3I − XᴴX)/2, which squares the error of X. In a long product the errors would add up."""
    x = widen(factor).flatten(0, -3)
    pair = (x, x.mH @ x) if x.shape[1] >= x.shape[2] else (x @ x.mH, x)
    return torch.baddbmm(x, *pair, beta=1.5, alpha=-0.5).view(factor.shape)


def _times(kernel: Tensor, matrices: Tensor) -> Tensor:
    """Each tap times its group's matrix."""
    return (kernel.flatten(1, 3) @ matrices).unflatten(1, kernel.shape[1:4])


def _grown(kernel: Tensor, axis: int, before: int, after: int) -> Tensor:
    """With taps of zero added along the height (axis 0) or the breadth."""
    return functional.pad(kernel, (0, 0) * (2 - axis) + (before, after))


def _wrapped(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    """Circular padding along one axis. The backward pass of torch's own takes twice as long."""
    if not (before or after):
        return x
    ends = x.narrow(axis, x.shape[axis] - before, before), x.narrow(axis, 0, after)
    return torch.cat([ends[0], x, ends[1]], axis)


def _is_same(a: Tensor, b: Tensor) -> bool:
    return (a.device, a.dtype) == (b.device, b.dtype) and torch.equal(a, b)


def _is_traced(factor: Tensor) -> bool:
    """Whether this call is being recorded or transformed, so that values can't be compared."""
    if is_intercepted() or torch.jit.is_tracing() or is_transformed() or is_forward_mode():
        return True
    return not has_values(factor) or is_recording(factor)
