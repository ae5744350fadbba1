"""Adapting a pretrained layer by rotating its inputs and outputs."""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import Tensor, fx, nn

from .._base.internals import convolve, has_hooks
from .._base.names import matching
from .._base.precision import full_precision, working
from ..constraints import constrain
from ..constraints._record import require_module
from . import _wrapping

_Module = TypeVar("_Module", bound=nn.Module)
_Side = Literal["input", "output", "both"]


class BlockRotation(nn.Module):
    """v ↦ Rv on the last dimension, for a block-diagonal R that begins at I.

    `blocks` holds the full blocks, and `rest` a smaller one if the size leaves room for it.
    """

    def __init__(self, size: int, block_size: int, like: Tensor) -> None:
        super().__init__()
        count, rest = divmod(size, block_size)
        kind: Any = {"dtype": working(like.dtype), "device": like.device}
        self.blocks = nn.Parameter(torch.empty(count, block_size, block_size, **kind))
        self.rest = nn.Parameter(torch.empty(rest, rest, **kind)) if rest else None
        self.reset_parameters()
        constrain(self, "*")

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for p in self.parameters():
            p.copy_(torch.eye(p.shape[-1], dtype=p.dtype, device=p.device))

    def forward(self, v: Any, inverse: bool = False) -> Tensor:
        """Rv or Rᵀv for each v along the last dimension."""
        if isinstance(v, fx.Proxy):  # traced through, this module would lose its constraints
            tracer: Any = v.tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), (v, inverse), {})
        if v.layout == torch.jagged:
            if not v.is_contiguous():
                raise ValueError(
                    "this jagged input is transposed or has holes: as for nn.Linear, make it "
                    "contiguous, with the ragged dimension second"
                )
            values = self._turn(v.values(), inverse).contiguous()
            return torch.nested.nested_tensor_from_jagged(values, v.offsets())
        return self._turn(v, inverse)

    def _turn(self, v: Tensor, inverse: bool) -> Tensor:
        """The result is stored by columns, which saves a later copy."""
        count, size, _ = self.blocks.shape
        blocks = self.blocks.to(v.dtype)
        columns = v.reshape(-1, v.shape[-1]).T
        whole = columns if self.rest is None else columns[: count * size]
        turned = (blocks.mT if inverse else blocks) @ whole.unflatten(0, (count, size))
        turned = turned.flatten(0, 1)
        if self.rest is not None:
            rest = self.rest.to(v.dtype)
            turned = torch.cat([turned, (rest.T if inverse else rest) @ columns[count * size :]])
        return turned.T.view(v.shape)


class Rotated(nn.Module):
    """A layer whose weight W is frozen and acts as R₂WR₁, with rotations that begin at I.

    The rotations are block-diagonal constrained parameters, in at least float32. They turn the
    activations, so no new weight is built. The bias is added last, and trains if it did. The
    layer's own hooks still run, and see R₁x and WR₁x + b. An input may be a contiguous jagged
    tensor. Code that reads `weight`, as `nn.MultiheadAttention` does, is right but slower.

    Args:
        layer: an `nn.Linear`, Transformers' `Conv1D`, or a convolution, whose channels are turned.
        block_size: the size of a block, or None for one block. The last may be smaller.
        side: "input" for R₁ alone, which is orthogonal fine-tuning; "output" for R₂; or "both".
    """

    def __init__(
        self, layer: nn.Module, block_size: int | None = None, side: _Side = "input"
    ) -> None:
        super().__init__()
        _require_rotatable(layer, "the layer")
        _require_options(block_size, side)
        self.layer: Any = layer
        self.block_size, self.side = block_size, side
        self.out_features, self.in_features = self._frozen.shape[:2]

        def rotation(size: int, idle: str) -> BlockRotation | None:
            if side == idle:
                return None
            return BlockRotation(size, min(block_size or size, size), self._frozen)

        self.input_rotation = rotation(self.in_features, idle="output")
        self.output_rotation = rotation(self.out_features, idle="input")
        self._trained = bool(self.layer.weight.requires_grad)
        self.layer.weight.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        # The features of a convolution are its channels, which come before the image's axes.
        axis = -1 - len(getattr(self.layer, "kernel_size", ()))
        if not isinstance(x, fx.Proxy) and (x.ndim < -axis or x.shape[axis] != self.in_features):
            raise ValueError(
                f"this layer takes {self.in_features} features, not shape {tuple(x.shape)}"
            )
        x = _turned(x, self.input_rotation, axis)
        if self.output_rotation is None:
            return self.layer(x)
        bias = None if self.bias is None else self.bias.view(-1, *[1] * (-1 - axis))
        # Taking the bias off again loses digits in half precision, so it is done only for hooks.
        if has_hooks(self.layer):
            y = self.layer(x)
            y = y if bias is None else y - bias.to(y.dtype)
        elif axis == -1:
            y = nn.functional.linear(x, self._frozen)
        else:
            y = convolve(self.layer, x, self._frozen)
        y = _turned(y, self.output_rotation, axis).contiguous()
        return y if bias is None else y + bias.to(y.dtype)

    @property
    def weight(self) -> Tensor:
        """R₂WR₁ in the layer's own layout, built afresh for code that reads a layer's weight."""
        w = self._frozen.to(working(self._frozen.dtype))
        with full_precision():
            w = _turned(_turned(w, self.input_rotation, 1, inverse=True), self.output_rotation, 0)
        w = w.T if _wrapping.is_transposed_linear(self.layer) else w
        return w.to(self._frozen.dtype).contiguous()

    @property
    def bias(self) -> Tensor | None:
        return self.layer.bias

    @property
    def _frozen(self) -> Tensor:
        """W, as outputs × inputs, and then any axes of a kernel."""
        weight = self.layer.weight
        return weight.T if _wrapping.is_transposed_linear(self.layer) else weight

    def _plain(self) -> nn.Module:
        return self.layer

    def extra_repr(self) -> str:
        return f"block_size={self.block_size}, side={self.side!r}"


def _turned(v: Tensor, rotation: BlockRotation | None, axis: int, inverse: bool = False) -> Tensor:
    """`v` with its vectors along `axis` rotated."""
    if rotation is None:
        return v
    if axis == -1:
        return rotation(v, inverse)
    return rotation(v.movedim(axis, -1), inverse).movedim(-1, axis)


def rotate(
    model: _Module,
    pattern: str | Sequence[str],
    block_size: int | None = None,
    side: _Side = "input",
    *,
    convolutions: bool = False,
) -> _Module:
    """Wrap the layers whose names match, such as "*.q_proj", in `Rotated`, in place.

    Only their weights are frozen. To train nothing else, call `model.requires_grad_(False)` first.
    A warning names the other layers that match and hold a matrix, such as embeddings.

    Args:
        block_size, side: as for `Rotated`.
        convolutions: whether a pattern that matches linear layers wraps the convolutions that it
            matches too. One that matches only convolutions always does.

    Returns:
        `model` itself.
    """
    require_module(model, "nn.rotate")
    _require_options(block_size, side)
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: m for name, m in modules.items() if name and _is_rotatable(m)}
    names = []
    for each in pattern if isinstance(pattern, list | tuple) and pattern else [pattern]:
        found = matching(
            each, layers, f"{type(model).__name__} has no linear layer or ungrouped convolution"
        )
        linear = [name for name in found if _wrapping.is_linear(layers[name])]
        names += linear if linear and not convolutions else found
    for name in names:
        if isinstance(modules[name.rpartition(".")[0]], Rotated):
            raise ValueError(f"{name} is rotated already: call stiefel.nn.merge first")
        _require_rotatable(layers[name], name)
    _wrapping.warn_of_others(
        {
            name: modules[name]
            for name in matching(pattern, modules, "no module")
            if name not in names
        },
        "rotate wraps linear layers, and with convolutions=True convolutions of one group",
        "give a pattern that matches only those",
    )
    _wrapping.warn_if_adapted(model, "rotate")
    chosen = (layers[name] for name in names)
    _wrapping.replace_layers(model, chosen, lambda layer: Rotated(layer, block_size, side))
    return model


def rotations(model: nn.Module) -> dict[str, Tensor]:
    """The rotations' part of `model.state_dict()`. Load it with `strict=False`, after `rotate`."""
    require_module(model, "nn.rotations")
    return {
        key: p.detach()
        for name, module in model.named_modules()
        if isinstance(module, BlockRotation)
        for key, p in module.named_parameters(prefix=name)
    }


def _is_rotatable(layer: nn.Module) -> bool:
    """With groups, a rotation of the channels would give a kernel that the layer can't hold."""
    is_convolution = isinstance(layer, _wrapping.CONVOLUTIONS) and layer.groups == 1
    return is_convolution or _wrapping.is_linear(layer)


def _require_rotatable(layer: Any, name: str) -> None:
    if not _is_rotatable(layer):
        raise TypeError(
            "Rotated takes nn.Linear, Transformers' Conv1D or a convolution of one group, not "
            f"{type(layer).__name__}: for the layers of a model, use stiefel.nn.rotate"
        )
    if not _wrapping.is_plain(layer) or layer.weight.is_complex():
        raise TypeError(
            f"{name} is complex, has its own forward or is not a plain layer: rotate it before "
            "quantizing, parametrizing or sharding it, and after a lazy layer's first call"
        )
    _wrapping.require_free(layer, name, "W must be frozen")


def _require_options(block_size: Any, side: Any) -> None:
    if side not in get_args(_Side):
        raise ValueError(f"unknown side {side!r}: choose from {get_args(_Side)}")
    if block_size is not None and (type(block_size) is not int or block_size < 2):
        raise ValueError(f"block_size must be None or an integer of 2 or more, not {block_size!r}")
