"""What the layers that stand in for a plain one have in common."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from .._base.internals import has_values
from .._base.warn import warn_the_user
from ..constraints._layout import is_sharded
from ..constraints._record import constrained

CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d


def is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or is_transposed_linear(layer)


def is_transposed_linear(layer: nn.Module) -> bool:
    """Whether this is Transformers' `Conv1D`, whose weight is inputs × outputs."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def is_plain(layer: Any) -> bool:
    """Whether it computes what torch's own class does, from a whole weight in floating point."""
    weight = layer.weight
    if not isinstance(weight, nn.Parameter) or nn.parameter.is_lazy(weight) or is_sharded(weight):
        return False
    bases = [cls for cls in (nn.Linear, *CONVOLUTIONS) if isinstance(layer, cls)]
    inherits = all(type(layer).forward is cls.forward for cls in bases)
    return inherits and (weight.is_floating_point() or weight.is_complex())


def require_free(layer: nn.Module, name: str, reason: str) -> None:
    if constrained(layer):
        raise ValueError(f"{name} is constrained, and {reason}: call stiefel.unconstrain first")


def require_finite(weight: Any, name: str) -> None:
    if has_values(weight) and not weight.isfinite().all():
        raise ValueError(f"{name} has NaN or infinite entries: initialise or load it first")


def count_uses(model: nn.Module) -> Counter[nn.Parameter]:
    """How many modules hold each parameter. A tied one has several."""
    return Counter(p for module in model.modules() for p in module.parameters(recurse=False))


def replace_layers(
    model: nn.Module, chosen: Iterable[nn.Module], make: Callable[[Any], nn.Module]
) -> None:
    """Put `make(layer)` wherever each chosen layer is, so that a shared one stays shared."""
    places = [(name, m) for name, m in model.named_modules(remove_duplicate=False) if name]
    made = {layer: make(layer).train(layer.training) for layer in dict.fromkeys(chosen)}
    for name, layer in places:
        if layer in made:
            model.set_submodule(name, made[layer])


def warn_if_adapted(model: nn.Module, verb: str) -> None:
    if any("peft_config" in vars(module) for module in model.modules()):
        warn_the_user(
            "this model has a PEFT adapter, and PEFT neither saves the new parameters nor merges "
            f"an adapter into them: {verb} other layers first, and list them in modules_to_save"
        )


def warn_of_others(matched: dict[str, nn.Module], takes: str, remedy: str) -> None:
    """Name those of the modules, which match a pattern and are passed over, that hold a matrix."""
    kinds: dict[str, list[str]] = {}
    for name, module in matched.items():
        if _holds_matrix(module):
            kinds.setdefault(type(module).__name__, []).append(name or "the model itself")
    listed = [
        f"{names[0]} ({kind}{f', like {len(names) - 1} more' if len(names) > 1 else ''})"
        for kind, names in kinds.items()
    ]
    if listed:
        warn_the_user(
            f"{takes}, and leaves the weights of {', '.join(listed)} as they are: {remedy}"
        )


def _holds_matrix(module: nn.Module) -> bool:
    if any(nn.parameter.is_lazy(p) or p.ndim > 1 for p in module.parameters(recurse=False)):
        return True
    # Sparse and quantized layers hold theirs in another form.
    return hasattr(module, "in_features") and not any(map(is_linear, module.modules()))


def refuse_under_ddp(module: nn.Module, change: str) -> None:
    if any(isinstance(m, nn.parallel.DistributedDataParallel) for m in module.modules()):
        raise ValueError(
            f"DistributedDataParallel can't follow {change}: change its .module, and wrap that anew"
        )
