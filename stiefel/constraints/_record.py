"""The record of a module's constraints.

A weight stays a plain parameter under its own key. The constraint is a record on the module, so
it outlives everything that replaces parameters: `load_state_dict(assign=True)`, `to_empty` and
`fully_shard`.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._base.internals import own_parameters
from ..manifolds import Euclidean, SparseSupport
from ._holders import HOLDER, Holder, holder_of
from ._layout import Constraint, refuse_flattened, reshard, shards_by_copy
from ._reloads import note_loaded, note_saved
from ._residuals import warn_if_saved_off

_RECORD = "_stiefel_constraints_v1"  # the attribute that holds {parameter name: Constraint}
_FITTED = "_stiefel_fitted"  # and those of them that `note_fitted` was told of
FREE = Constraint(Euclidean())
_SPARSE = Constraint(SparseSupport())

_edits = 0


def edit_count() -> int:
    """How often any record has changed, which tells an optimizer when to look at its own again."""
    return _edits


def write_record(module: nn.Module, changes: Mapping[Any, Constraint | None]) -> None:
    """Record each parameter's constraint, or remove it for None.

    Each holder of a tied weight gets the record, since `to_empty` unties it. FSDP2's copies of
    these parameters are dropped, since the caller may have projected them.
    """
    global _edits
    reshard(changes)
    for holder in module.modules():
        own = {key: changes[p] for key, p in own_parameters(holder).items() if p in changes}
        old = vars(holder).get(_RECORD, {})
        record = {key: c for key, c in {**old, **own}.items() if c is not None}
        if record == old:
            _mark_weights(holder)  # `to_empty` may have replaced them
            continue
        if _RECORD not in vars(holder):
            holder.register_state_dict_pre_hook(_warn_if_off)
            holder.register_state_dict_post_hook(note_saved)
            holder.register_load_state_dict_pre_hook(note_loaded)
            holder.register_load_state_dict_post_hook(_mark_weights)
        if earlier := holder_of(holder):
            earlier.unhook()
        weights = Holder(own_parameters(holder), record, f"the {type(holder).__name__}'s ")
        vars(holder).update({_RECORD: record, HOLDER: weights})
        _edits += 1


def note_fitted(module: nn.Module, params: Iterable[Tensor]) -> None:
    """Say that the gain or the mask of these came from their values or from training.

    A script can't repeat such a constraint, so on a resume the saved one takes its place.
    """
    wanted = set(params)
    for holder in module.modules():
        for key, constraint in vars(holder).get(_RECORD, {}).items():
            if own_parameters(holder).get(key) in wanted:
                vars(holder)[_FITTED] = {**vars(holder).get(_FITTED, {}), key: constraint}


def is_fitted(module: nn.Module, name: str, constraint: Constraint) -> bool:
    place, _, key = name.rpartition(".")
    return vars(module.get_submodule(place)).get(_FITTED, {}).get(key) == constraint


def require_module(module: object, function: str) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"{function} takes the module, which holds the constraints, not a "
            f"{type(module).__name__}: call stiefel.{function}(model, ...)"
        )


def constrained(module: nn.Module) -> list[tuple[str, Tensor, Constraint]]:
    """The parameters that `constrain` was called on. A tied one comes once.

    Here and in `parameters_of`, a sharded parameter is itself, and never FSDP2's copy.
    """
    found: dict[int, tuple[str, Tensor, Constraint]] = {}
    shards = shards_by_copy()
    for prefix, owner in module.named_modules():
        for key, constraint in vars(owner).get(_RECORD, {}).items():
            name, param = f"{prefix}.{key}" if prefix else key, own_parameters(owner).get(key)
            refuse_flattened(vars(owner).get(key, param), name)
            param = shards.get(id(param), param)
            if param is None:
                raise ValueError(
                    f"{name} was constrained and is no longer a parameter: constraints don't "
                    "combine with pruning, weight_norm or parametrizations of the same weight"
                )
            first, _, known = found.setdefault(id(param), (name, param, constraint))
            if known != constraint:
                raise ValueError(
                    f"{first} and {name} are tied, with different constraints: "
                    "constrain only one of them, or both alike"
                )
    # AdaLoRA may have cut a factor to rank 0 since, which leaves nothing to constrain.
    return [(name, p, c) for name, p, c in found.values() if p.ndim < 2 or 0 not in p.shape[-2:]]


def parameters_of(module: nn.Module) -> Iterator[tuple[str, Tensor, Constraint]]:
    """Every parameter with its constraint, in the order of `module.parameters()`."""
    known = {id(param): constraint for _, param, constraint in constrained(module)}
    shards = shards_by_copy()
    for name, held in module.named_parameters():
        param = shards.get(id(held), held)
        default = FREE if param.layout == torch.strided else _SPARSE
        yield name, param, known.get(id(param), default)


def _mark_weights(module: nn.Module, *_: Any) -> None:
    """Have the guard watch weights that a load has replaced or swapped. Pickles name this."""
    if holder := holder_of(module):
        holder.mark_weights()


def _warn_if_off(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    """Warn of each weight that is off its manifold, as a state is saved. Pickles name this."""
    warn_if_saved_off(own_parameters(module), vars(module).get(_RECORD, {}), prefix)
