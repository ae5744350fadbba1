"""Changing the pattern of a sparse weight, to prune and regrow it."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._base.internals import has_values, own_parameters
from .._base.names import matching
from ..constraints._layout import Constraint, is_sharded, stored_parameters
from ..constraints._record import parameters_of, require_module
from ..manifolds import SparseSupport
from ..optim._handover import hand_over, holding, refit
from ..sparse._entries import canonical
from ..sparse._pattern import Pattern
from ._indices import Indices
from ._sparse_input import entries
from ._sparse_linear import SparseLinear
from ._wrapping import refuse_under_ddp

_Module = TypeVar("_Module", bound=nn.Module)


@torch.no_grad()
def set_support(
    module: _Module, name: str, mask: Any, optimizer: Optimizer | None = None
) -> _Module:
    """Change the pattern of a `SparseLinear`, or of a weight on `SparseSupport`.

    Kept entries keep their values, gradients and optimizer state, and new ones start at zero.

    Args:
        name: the weight, as in "fc.weight". For a `SparseLinear` it is "fc.values", or "fc".
        mask: of the weight's shape, true where an entry may be non-zero. A torch or SciPy sparse
            matrix stands for its stored entries, less any that are False.
        optimizer: the one that trains the weight. Without it, all optimizers in the process are
            searched for the weight, which may take a tenth of a second.

    Returns:
        `module` itself.
    """
    require_module(module, "set_support")
    name, param, constraint = _sparse_weight(module, name)
    optimizers = holding([param], optimizer)
    if optimizer is not None and not optimizers:
        raise ValueError(
            f"this {type(optimizer).__name__} doesn't train {name}: pass the one that does, or none"
        )
    owner = module.get_submodule(name.rpartition(".")[0])
    if isinstance(owner, SparseLinear):
        _set_layer(module, owner, name, mask, optimizers)
    elif param.layout == torch.strided:
        _set_dense(module, param, constraint, name, mask, optimizers)
    else:
        _set_sparse(module, param, name, mask, optimizers)
    return module


def _sparse_weight(module: nn.Module, name: str) -> tuple[str, Any, Constraint]:
    layers = {n: m for n, m in module.named_modules() if isinstance(m, SparseLinear)}
    values = {layer.values for layer in layers.values()}
    sparse = {
        param: constraint
        for _, param, constraint in parameters_of(module)
        if param in values or isinstance(constraint.manifold, SparseSupport)
    }
    params = {key: p for key, p in stored_parameters(module).items() if p in sparse}
    names = {key: key for key in params} | {key: f"{key}.values".lstrip(".") for key in layers}
    lack = f"{type(module).__name__} has no SparseLinear or weight on SparseSupport(mask) named"
    found = {params[names[key]]: names[key] for key in matching(name, names, lack, module)}
    if len(found) > 1:
        raise ValueError(f"{name!r} matches {len(found)} weights: call set_support for each one")
    ((param, name),) = found.items()
    if is_sharded(param) or not has_values(param):
        raise ValueError(
            f"{name} is sharded or has no values: call set_support after loading it, and before "
            "fully_shard"
        )
    return name, param, sparse[param]


def _set_dense(
    module: nn.Module,
    param: Tensor,
    constraint: Constraint,
    name: str,
    mask: Any,
    optimizers: list[Optimizer],
) -> None:
    if _is_sparse(mask):
        pattern = _pattern(mask, param.shape, name)
        mask = pattern.matrix(torch.ones(len(pattern.col), device=pattern.col.device))
    # A new manifold, since other weights may share the old one.
    old: Any = constraint.manifold
    new = type(old)(torch.as_tensor(mask).clone())
    constraint = constraint._replace(manifold=new)
    constraint.check(param, name)
    kept = (old.mask.to(param.device) & new.mask.to(param.device)).expand_as(
        constraint.matrices(param)
    )

    def carry(t: Tensor) -> Tensor:
        if t.shape != param.shape:
            return t
        return torch.where(kept.reshape(t.shape).to(t.device), t.to_dense(), 0)

    param.copy_(carry(param))
    param.grad = None if param.grad is None else carry(param.grad)
    hand_over(optimizers, param, param, carry)
    refit(module, {param: constraint}, optimizers)


def _set_layer(
    module: nn.Module, layer: SparseLinear, name: str, mask: Any, optimizers: list[Optimizer]
) -> None:
    old, before = layer.values, layer._pattern()
    after = _pattern(mask, before.shape, name)
    carry = _carrier(_places(before), _places(after))
    grad = None if old.grad is None else carry(old.grad)
    if len(after.col) == len(old):  # the parameter stays, and so do DDP's hooks on it
        old.copy_(carry(old))
    else:
        refuse_under_ddp(module, f"another number of entries in {name}")
        layer.values = nn.Parameter(carry(old), old.requires_grad)
    layer.values.grad = grad
    layer.crow_indices, layer.col_indices = after.crow.to(old.device), after.col.to(old.device)
    for indices in (layer.crow_indices, layer.col_indices):
        cast(Indices, indices).regrown = True
    hand_over(optimizers, old, layer.values, carry)


def _set_sparse(
    module: nn.Module, old: Tensor, name: str, mask: Any, optimizers: list[Optimizer]
) -> None:
    """For a parameter that is a COO or CSR matrix."""
    before, values = entries(canonical(old.detach()))
    after = _pattern(mask, before.shape, name)
    carry = _carrier(_places(before), _places(after))
    after = Pattern(after.crow.to(old.device), after.col.to(old.device), after.shape)
    matrix = after.matrix(carry(values))
    new = nn.Parameter(matrix.to_sparse_coo() if old.is_sparse else matrix, old.requires_grad)
    for holder in module.modules():
        for key in [key for key, param in own_parameters(holder).items() if param is old]:
            setattr(holder, key, new)
    hand_over(optimizers, old, new, carry)


def _is_sparse(mask: Any) -> bool:
    return hasattr(mask, "tocoo") or getattr(mask, "layout", torch.strided) != torch.strided


def _pattern(mask: Any, shape: tuple[int, ...], name: str) -> Pattern:
    pattern, values = entries(mask)
    if pattern.shape != tuple(shape):
        raise ValueError(
            f"{name} has shape {tuple(shape)} and the mask {pattern.shape}: give the mask the "
            "weight's shape"
        )
    if not _is_sparse(mask) and (values != 1).any():
        raise ValueError("mask has entries other than 0 and 1: pass mask != 0 for its support")
    if _is_sparse(mask) and str(mask.dtype).endswith("bool"):
        indices = torch.stack([pattern.rows(), pattern.col]).long()
        return Pattern.from_coo(indices[:, values != 0], pattern.shape)[0]
    return pattern


def _places(pattern: Pattern) -> Tensor:
    """Where each entry is in the flattened matrix."""
    return pattern.rows().long() * pattern.shape[1] + pattern.col


def _carrier(before: Tensor, after: Tensor) -> Callable[[Tensor], Tensor]:
    """Maps one number for each place `before` to one for each place `after`, which are sorted."""
    after = after.to(before.device)
    sources = torch.isin(before, after).nonzero().squeeze(1)
    targets = torch.searchsorted(after, before[sources])

    def carry(t: Tensor) -> Tensor:
        if t.shape != before.shape:
            return t
        moved = t.new_zeros(after.shape)
        moved[targets.to(t.device)] = t[sources.to(t.device)]
        return moved

    return carry
