"""Turning this package's layers back into plain ones."""

import torch
from torch import Tensor, nn

from .._base.warn import warn_the_user
from ..constraints import project_
from ..constraints._layout import is_sharded
from ..constraints._record import constrained, require_module
from ..constraints._residuals import residual_limit, residual_of
from ._factored import Factored
from ._isometric import IsometricConv2d
from ._rotated import Rotated
from ._wrapping import count_uses, replace_layers


@torch.no_grad()
def merge(model: nn.Module) -> nn.Module:
    """Replace each `Rotated`, `Factored` and `IsometricConv2d` by a plain layer that does the same.

    Factors that are not orthogonal, as averaged ones aren't, are projected, with a warning.

    Returns:
        `model` itself, or its plain layer if it is one of those.
    """
    require_module(model, "nn.merge")
    kinds = Rotated, Factored, IsometricConv2d
    found = {m: name for name, m in model.named_modules() if isinstance(m, kinds)}
    for layer, name in found.items():
        if not isinstance(layer, Rotated) and any(map(is_sharded, layer.parameters())):
            raise ValueError(
                f"{name or 'the layer'} is sharded: load its full state into a model that isn't, "
                "and merge that"
            )
    _project_factors(model, list(found))
    _merge_rotations(model, {m: name for m, name in found.items() if isinstance(m, Rotated)})
    if model in found:
        return model._plain().train(model.training)  # type: ignore[operator]
    replace_layers(model, found, lambda layer: layer._plain())
    return model


def _merge_rotations(model: nn.Module, found: dict[Rotated, str]) -> None:
    """Give each wrapped layer the weight R₂WR₁."""
    uses = count_uses(model)
    # Of the layers that share a weight, only the first to freeze it saw whether it trained.
    trained = {rotated.layer.weight for rotated in found if rotated._trained}
    for rotated, name in found.items():
        if uses[rotated.layer.weight] > 1:
            warn_the_user(
                f"the weight of {name} was tied to another, and merging unties it: set "
                "tie_word_embeddings=False, or the like, before saving the model"
            )
        rotated.layer.weight = nn.Parameter(rotated.weight, rotated.layer.weight in trained)
    for weight in trained:  # a layer that it was tied to still holds it
        weight.requires_grad_()


def _project_factors(model: nn.Module, layers: list[nn.Module]) -> None:
    """Project the layers' factors that are off by more than rounding, and say so."""
    owners: dict[Tensor, nn.Module] = {
        p: m for layer in layers for m in layer.modules() for p in m.parameters(recurse=False)
    }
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
    warn_the_user(
        f"{worst} is not orthogonal (residual {off[worst][0]:.1e}){others}, so merge projects it, "
        "which changes the model: call stiefel.project_(model) after averaging, or "
        "stiefel.unconstrain(model) to merge the factors as they are"
    )
    for _, owner in off.values():
        project_(owner)
