"""Adapting a pretrained layer by rotating its inputs and outputs."""

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import Tensor, fx, nn

from .._base.internals import has_hooks
from .._base.names import matching
from .._base.precision import full_precision, working
from ..constraints import constrain, project_
from ..constraints._record import constrained, require_module
from ..constraints._residuals import residual_limit, residual_of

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
    """A linear layer whose weight W is frozen and acts as R₂WR₁, with rotations that begin at I.

    The rotations are block-diagonal constrained parameters, in at least float32. They turn the
    activations, so no new weight is built. The bias is added last, and trains if it did. The
    layer's own hooks still run, and see R₁x and WR₁x + b.

    Args:
        layer: an `nn.Linear`, or Transformers' `Conv1D`.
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
        self.out_features, self.in_features = self._frozen.shape

        def rotation(size: int, idle: str) -> BlockRotation | None:
            if side == idle:
                return None
            return BlockRotation(size, min(block_size or size, size), self._frozen)

        self.input_rotation = rotation(self.in_features, idle="output")
        self.output_rotation = rotation(self.out_features, idle="input")
        self._trained = bool(self.layer.weight.requires_grad)
        self.layer.weight.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, fx.Proxy) and x.shape[-1] != self.in_features:
            raise ValueError(
                f"this layer takes {self.in_features} features, not shape {tuple(x.shape)}"
            )
        x = x if self.input_rotation is None else self.input_rotation(x)
        if self.output_rotation is None:
            return self.layer(x)
        # Taking the bias off again loses digits in half precision, so it is done only for hooks.
        if has_hooks(self.layer):
            y = self.layer(x)
            y = y if self.bias is None else y - self.bias.to(y.dtype)
        else:
            y = nn.functional.linear(x, self._frozen)
        y = self.output_rotation(y).contiguous()
        return y if self.bias is None else y + self.bias.to(y.dtype)

    @property
    def weight(self) -> Tensor:
        """R₂WR₁ in the layer's own layout, built afresh for code that reads a layer's weight."""
        w = self._frozen.to(working(self._frozen.dtype))
        with full_precision():
            w = w if self.input_rotation is None else self.input_rotation(w, inverse=True)
            w = w if self.output_rotation is None else self.output_rotation(w.T).T
        return (w if isinstance(self.layer, nn.Linear) else w.T).to(self._frozen.dtype).contiguous()

    @property
    def bias(self) -> Tensor | None:
        return self.layer.bias

    @property
    def _frozen(self) -> Tensor:
        """W, as outputs × inputs."""
        return self.layer.weight if isinstance(self.layer, nn.Linear) else self.layer.weight.T

    def extra_repr(self) -> str:
        return f"block_size={self.block_size}, side={self.side!r}"


def rotate(
    model: _Module,
    pattern: str | Sequence[str],
    block_size: int | None = None,
    side: _Side = "input",
) -> _Module:
    """Wrap the linear layers whose names match, such as "*.q_proj", in `Rotated`, in place.

    Only their weights are frozen. To train nothing else, call `model.requires_grad_(False)` first.
    A warning names the other layers that match and hold a matrix, such as convolutions.

    Returns:
        `model` itself.
    """
    require_module(model, "nn.rotate")
    _require_options(block_size, side)
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: m for name, m in modules.items() if name and _is_linear(m)}
    names = matching(pattern, layers, f"{type(model).__name__} has no linear layer")
    for name in names:
        if isinstance(modules[name.rpartition(".")[0]], Rotated):
            raise ValueError(f"{name} is rotated already: call stiefel.nn.merge first")
        _require_rotatable(layers[name], name)
    _warn_of_others({name: modules[name] for name in matching(pattern, modules, "no module")})
    chosen = dict.fromkeys(layers[name] for name in names)
    wrapped = {layer: Rotated(layer, block_size, side).train(layer.training) for layer in chosen}
    for name, layer in layers.items():  # a shared layer stays shared
        if layer in wrapped:
            model.set_submodule(name, wrapped[layer])
    return model


@torch.no_grad()
def merge(model: nn.Module) -> nn.Module:
    """Replace each `Rotated` by its plain layer with the weight R₂WR₁, under the original keys.

    Rotations that are not orthogonal, as averaged ones aren't, are projected, with a warning.

    Returns:
        `model` itself, or its layer if it is a `Rotated`.
    """
    require_module(model, "nn.merge")
    modules = model.named_modules(remove_duplicate=False)
    found = {name: m for name, m in modules if isinstance(m, Rotated)}
    uses = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    # Of the layers that share a weight, only the first to freeze it saw whether it trained.
    trained = {rotated.layer.weight for rotated in found.values() if rotated._trained}
    _project_rotations(model)
    for rotated, name in {m: name for name, m in found.items()}.items():
        if uses[rotated.layer.weight] > 1:
            warnings.warn(
                f"the weight of {name} was tied to another, and merging unties it: set "
                "tie_word_embeddings=False, or the like, before saving the model",
                stacklevel=3,
            )
        rotated.layer.weight = nn.Parameter(rotated.weight, rotated.layer.weight in trained)
    for weight in trained:  # a layer that it was tied to still holds it
        weight.requires_grad_()
    for name, rotated in found.items():
        if name:
            model.set_submodule(name, rotated.layer)
    return found[""].layer if "" in found else model


def rotations(model: nn.Module) -> dict[str, Tensor]:
    """The rotations' part of `model.state_dict()`. Load it with `strict=False`, after `rotate`."""
    require_module(model, "nn.rotations")
    return {
        key: p.detach()
        for name, module in model.named_modules()
        if isinstance(module, BlockRotation)
        for key, p in module.named_parameters(prefix=name)
    }


def _project_rotations(model: nn.Module) -> None:
    """Project the rotations that are off by more than rounding, and say so."""
    modules = [m for m in model.modules() if isinstance(m, BlockRotation)]
    owners: dict[Tensor, nn.Module] = {p: m for m in modules for p in m.parameters()}
    off = {}
    for name, param, constraint in constrained(model):
        if param in owners:
            residual = residual_of(param, constraint)
            if residual > residual_limit(param, constraint, 1e-4, 1e-5):
                off[name] = residual, owners[param]
    if not off:
        return
    worst = max(off, key=lambda name: off[name][0])
    others = f", like {len(off) - 1} more" if len(off) > 1 else ""
    warnings.warn(
        f"{worst} is not orthogonal (residual {off[worst][0]:.1e}){others}, so merge projects it, "
        "which changes the model: call stiefel.project_(model) after averaging, or "
        "stiefel.unconstrain(model) to merge the rotations as they are",
        stacklevel=4,
    )
    for _, rotation in off.values():
        project_(rotation)


def _warn_of_others(matched: dict[str, nn.Module]) -> None:
    """Name the modules that hold a matrix which `Rotated` can't wrap."""
    kinds: dict[str, list[str]] = {}
    for name, module in matched.items():
        if _holds_matrix(module) and not (name and _is_linear(module)):
            kinds.setdefault(type(module).__name__, []).append(name or "the model itself")
    listed = [
        f"{names[0]} ({kind}{f', like {len(names) - 1} more' if len(names) > 1 else ''})"
        for kind, names in kinds.items()
    ]
    if listed:
        warnings.warn(
            f"rotate wraps only nn.Linear and Transformers' Conv1D, and leaves the weights of "
            f"{', '.join(listed)} as they are: give a pattern that matches only linear layers",
            stacklevel=3,
        )


def _holds_matrix(module: nn.Module) -> bool:
    if any(nn.parameter.is_lazy(p) or p.ndim > 1 for p in module.parameters(recurse=False)):
        return True
    # Sparse and quantized layers hold theirs in another form.
    return hasattr(module, "in_features") and not any(map(_is_linear, module.modules()))


def _is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or (
        type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")
    )


def _require_rotatable(layer: Any, name: str) -> None:
    if not _is_linear(layer):
        raise TypeError(
            f"Rotated takes nn.Linear or Transformers' Conv1D, not {type(layer).__name__}: "
            "for the layers of a model, use stiefel.nn.rotate(model, pattern)"
        )
    weight = layer.weight
    plain = isinstance(weight, nn.Parameter) and not nn.parameter.is_lazy(weight)
    own_forward = isinstance(layer, nn.Linear) and type(layer).forward is not nn.Linear.forward
    if own_forward or not plain or not weight.is_floating_point() or hasattr(weight, "device_mesh"):
        raise TypeError(
            f"{name} is not a plain real linear layer: rotate it before quantizing, parametrizing "
            "or sharding it, and after a lazy layer's first call"
        )
    if constrained(layer):
        raise ValueError(
            f"{name} is constrained, and W must be frozen: call stiefel.unconstrain first"
        )


def _require_options(block_size: Any, side: Any) -> None:
    if side not in get_args(_Side):
        raise ValueError(f"unknown side {side!r}: choose from {get_args(_Side)}")
    if block_size is not None and (type(block_size) is not int or block_size < 2):
        raise ValueError(f"block_size must be None or an integer of 2 or more, not {block_size!r}")
