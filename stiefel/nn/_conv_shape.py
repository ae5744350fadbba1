"""The sizes of an isometric convolution, and the refusal of those that can't be one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

Pair = tuple[int, int]


@dataclass(frozen=True)
class ConvShape:
    """The sizes of one group. Pickled layers name this class and its fields.

    Attributes:
        patch: the taps that read no pixel twice. The kernel grows from these.
        width: the number of channels at which it grows.
        margins: the padding on the left, the right, the top and the bottom.
    """

    inputs: int
    outputs: int
    kernel: Pair
    stride: Pair
    dilation: Pair
    patch: Pair
    width: int
    margins: tuple[int, int, int, int]
    circular: bool

    @classmethod
    def of(
        cls,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: int,
        padding_mode: str,
    ) -> "ConvShape":
        counts = {"groups": groups, "in_channels": in_channels, "out_channels": out_channels}
        for name, count in counts.items():
            if not _is_count(count, 1) or count % groups:
                raise ValueError(
                    f"{name} must be a positive integer that groups={groups!r} divides, "
                    f"not {count!r}"
                )
        if padding_mode not in ("circular", "zeros"):
            raise ValueError(
                f"padding_mode={padding_mode!r} can't be isometric or 1-Lipschitz, since it counts "
                'some pixels twice: use "circular" or "zeros"'
            )
        kernel = _pair("kernel_size", kernel_size)
        stride, dilation = _pair("stride", stride), _pair("dilation", dilation)
        inputs, outputs = in_channels // groups, out_channels // groups
        axes = list(zip(kernel, stride, dilation, strict=True))
        patch: Any = tuple(min(k, s // math.gcd(s, d)) for k, s, d in axes)
        if patch != stride and outputs > inputs * math.prod(patch):
            cause = f"dilation={dilation}, which shares a factor with it"
            if any(k < s for k, s, _ in axes):
                cause = f"the smaller kernel_size={kernel}"
            raise ValueError(
                f"stride={stride} skips pixels with {cause}, so the layer can be isometric only "
                f"with at most {in_channels * math.prod(patch)} out_channels, not {out_channels}"
            )
        circular = padding_mode == "circular"
        extents = [d * (k - 1) + 1 for k, _, d in axes]
        margins = _margins(padding, extents, stride, circular)
        width = inputs if kernel == patch else max(inputs, outputs // math.prod(patch))
        return cls(inputs, outputs, kernel, stride, dilation, patch, width, margins, circular)

    @property
    def mixes_first(self) -> bool:
        """Whether one matrix takes the inputs to the outputs, at whose width the kernel grows."""
        return self.patch == (1, 1) and self.width > self.inputs

    @property
    def lifts(self) -> bool:
        """Whether the inputs are widened before the kernel grows, and mixed after it."""
        return self.width > self.inputs and not self.mixes_first

    @property
    def axes(self) -> list[int]:
        """The axis along which the kernel grows each time: 0 and 1, in turn."""
        growth = [[axis] * (self.kernel[axis] - self.patch[axis]) for axis in (0, 1)]
        return [axis for both in zip_longest(*growth) for axis in both if axis is not None]

    @property
    def even_padding(self) -> Pair | None:
        """The padding as `nn.Conv2d` takes it, if opposite margins are equal."""
        left, right, top, bottom = self.margins
        return (top, left) if (top, left) == (bottom, right) else None

    def check_input(self, shape: Sequence[int]) -> None:
        if len(shape) not in (3, 4):
            raise ValueError(
                f"the input has shape {tuple(shape)}: pass (batch, channels, height, width)"
            )
        if self.circular and (shape[-2] % self.stride[0] or shape[-1] % self.stride[1]):
            raise ValueError(
                f"stride={self.stride} doesn't divide an input of {shape[-2]} × {shape[-1]}, so "
                'circular padding would not be isometric: resize it, or use padding_mode="zeros"'
            )
        if self.circular and (shape[-1] < self.margins[1] or shape[-2] < self.margins[3]):
            raise ValueError(
                f"an input of {shape[-2]} × {shape[-1]} is smaller than its circular padding: use "
                'a smaller kernel or dilation, or padding_mode="zeros"'
            )


def _margins(padding: Any, extents: list[int], stride: Pair, circular: bool) -> Any:
    """Circular padding must give each place of the kernel on the torus exactly once."""
    if padding == "same":
        rows = zip(extents, stride, strict=True)
        sides = [((e - 1) // 2, e // 2 if s == 1 else (e - 1) // 2) for e, s in rows]
        return *sides[1], *sides[0]
    pair = _pair('padding, unless "same" or "valid",', 0 if padding == "valid" else padding, 0)
    if circular and not all(
        e - s <= 2 * p < e for p, e, s in zip(pair, extents, stride, strict=True)
    ):
        raise ValueError(
            f"circular padding={padding!r} drops or repeats outputs, so it can't be isometric: "
            'use padding="same", or padding_mode="zeros" for a Lipschitz constant of at most 1'
        )
    return pair[1], pair[1], pair[0], pair[0]


def _pair(name: str, value: Any, least: int = 1) -> Pair:
    pair = tuple(value) if isinstance(value, list | tuple) else (value, value)
    if len(pair) != 2 or not all(_is_count(size, least) for size in pair):
        raise ValueError(f"{name} must be one or two integers of {least} or more, not {value!r}")
    return int(pair[0]), int(pair[1])


def _is_count(value: Any, least: int) -> bool:
    return hasattr(value, "__index__") and value >= least
