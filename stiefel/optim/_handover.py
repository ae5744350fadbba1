"""Lets optimizers go on when a parameter is given other entries, or another constraint."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .._base.names import plain_name
from ..constraints._json import build, entries_of
from ..constraints._layout import Constraint
from ..constraints._places import all_optimizers
from ..constraints._record import constrained, is_fitted, note_fitted, write_record
from ..manifolds import SparseSupport
from ._enforce.foreign import unwrapped
from ._groups import constraints_of, params_of
from .base import _ManifoldOptimizer


def holding(params: list[Tensor], given: Optimizer | None = None) -> list[Optimizer]:
    """The optimizers that have any of `params`: the `given` one, or else all in the process."""
    optimizers = all_optimizers() if given is None else [unwrapped(given)]
    if not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise TypeError(f"optimizer must be a torch optimizer, not a {type(given).__name__}")
    return [o for o in optimizers if not set(params).isdisjoint(params_of(o.param_groups))]


def hand_over(
    optimizers: list[Optimizer], old: Tensor, new: Tensor, carry: Callable[[Tensor], Tensor]
) -> None:
    """Put `new`, which may be `old` itself, in its place, with `carry` of each tensor of state."""
    for states in {id(o.state): o.state for o in optimizers}.values():  # a wrapper may share them
        if old in states:
            states[new] = _carried(states.pop(old), carry)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = [new if p is old else p for p in group["params"]]
        if isinstance(optimizer, _ManifoldOptimizer):
            optimizer._loaded_supports.pop(old, None)


def _carried(state: Any, carry: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(state, dict):
        return {key: _carried(value, carry) for key, value in state.items()}
    return carry(state) if isinstance(state, Tensor) and state.ndim else state


def refit(
    module: nn.Module, changes: dict[Tensor, Constraint], optimizers: list[Optimizer]
) -> None:
    """Give weights another mask or gain, in `module` and in the optimizers. Their values stay."""
    write_record(module, changes)
    note_fitted(module, changes)
    for optimizer in optimizers:
        if not isinstance(optimizer, _ManifoldOptimizer):  # `enforce` reads the module's record
            continue
        for group in optimizer.param_groups:
            old = constraints_of(group)
            new = [changes.get(p, c) for p, c in zip(group["params"], old, strict=True)]
            if new == old:
                continue
            if group["constraints"] is None and new.count(new[0]) == len(new):
                group["manifold"] = new[0].manifold
                if new[0].gain != old[0].gain:
                    group["gain"] = new[0].gain
            else:
                group.update(manifold=None, constraints=new)
        for watch in optimizer._watches:
            watch.accept(changes)


def resume_fitted(module: nn.Module, spec: dict[str, Any]) -> None:
    """For a trainer: take the saved masks from `set_support`, and gains from `gain="keep"`."""
    entries, changes = entries_of(spec), {}
    for name, param, own in constrained(module):
        entry = entries.get(plain_name(name, module), {})
        if not entry.get("fitted"):
            continue
        saved = build(name, entry)
        if all(isinstance(c.manifold, SparseSupport) for c in (own, saved)):
            changes[param] = own._replace(manifold=saved.manifold)
        elif is_fitted(module, name, own):
            changes[param] = own._replace(gain=saved.gain)
    if changes:
        refit(module, changes, holding(list(changes)))
