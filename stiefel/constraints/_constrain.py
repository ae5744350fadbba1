"""Constraining a module's parameters, and putting them on their manifolds."""

import warnings
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from .._base.internals import Convolution, has_values
from .._base.names import matching
from .._base.precision import full_precision, widen
from ..manifolds import Euclidean, Manifold, SparseSupport, Stiefel
from ..manifolds._orthonormal import OrthonormalGeometry
from ._layout import Constraint, stored_parameters
from ._record import constrained, recorded, require_module, write_record
from ._residuals import residual_limit, residual_of

_Module = TypeVar("_Module", bound=nn.Module)
_STIEFEL = Stiefel()


def constrain(
    module: _Module,
    name: str | Sequence[str] = "weight",
    manifold: Manifold = _STIEFEL,
    *,
    blocks: int = 1,
    flatten: bool | None = None,
) -> _Module:
    """Keep parameters of `module` on `manifold`, under this library's optimizers or `enforce`.

    A weight that is on the manifold already is kept, and any other is projected.

    Args:
        name: the parameter, perhaps of a submodule: "encoder.fc.weight". Or a pattern such as
            "*.q_proj.weight", or a list of these. Each must match something.
        blocks: split the rows into this many matrices, one for each gate or head.
        flatten: treat the parameter as one (first dimension, rest) matrix, and not as a batch.
            The default is true for convolutions.

    Returns:
        `module` itself.
    """
    require_module(module, "constrain")
    params, wanted = stored_parameters(module), {}
    for key in matching(name, params, f"{type(module).__name__} has no parameter"):
        owner, flat = module.get_submodule(key.rpartition(".")[0]), flatten
        if flat is None and not nn.parameter.is_lazy(params[key]):
            is_kernel = isinstance(owner, Convolution) and params[key].ndim > 2
            flat = is_kernel and not isinstance(manifold, Euclidean | SparseSupport)
        wanted[key] = constraint = Constraint(manifold, blocks, bool(flat))
        groups = owner.groups if isinstance(owner, Convolution) and flat else 1
        if groups > 1:
            constraint.check(params[key], key)
        if groups > 1 and blocks % groups and isinstance(constraint.geometry, OrthonormalGeometry):
            warnings.warn(
                f"{key} belongs to a convolution of {groups} groups, each with its own inputs, so "
                f"one constraint over them leaves none orthogonal: pass blocks={groups}",
                stacklevel=2,
            )
    impose(module, wanted)
    return module


def unconstrain(module: _Module, name: str | Sequence[str] = "*") -> _Module:
    """Free the constrained parameters that match, as in `constrain`. Their values stay.

    Returns:
        `module` itself.
    """
    require_module(module, "unconstrain")
    own = {param for _, param, _ in constrained(module)}
    params = {key: p for key, p in stored_parameters(module).items() if p in own}
    if params or name != "*":
        keys = matching(name, params, f"{type(module).__name__} has no constrained parameter")
        write_record(module, {params[key]: None for key in keys})
    return module


def project_(module: _Module) -> _Module:
    """Put every constrained parameter on its manifold: after initialising, loading or averaging."""
    require_module(module, "project_")
    impose(module, recorded(module))
    return module


def residuals(module: nn.Module) -> dict[str, float]:
    """How far each constrained parameter is off its manifold, by name."""
    require_module(module, "residuals")
    return {name: residual_of(p, c) for name, p, c in constrained(module)}


def impose(module: nn.Module, wanted: dict[str, Constraint], expected_on: bool = False) -> None:
    """Record all of the constraints and project their weights, or raise and change nothing.

    If they are `expected_on` their manifolds, one that is off by more than rounding gets a warning.
    """
    params, updates = stored_parameters(module), {}
    for name, constraint in wanted.items():
        if name not in params:
            raise ValueError(
                f"{type(module).__name__} has no parameter {name!r}: pass the module that these "
                "constraints came from, with the same wrappers"
            )
        if nn.parameter.is_lazy(param := params[name]):
            raise ValueError(
                f"{name} has no shape yet: run the lazy module once, then constrain it"
            )
        constraint.check(param, name)
        updates[param] = constraint, _projection(param, name, constraint, expected_on)
    with torch.no_grad():
        for param, (constraint, value) in updates.items():
            if value is not None:
                constraint.store(param, value)
    write_record(module, {param: constraint for param, (constraint, _) in updates.items()})


def _projection(
    param: Tensor, name: str, constraint: Constraint, expected_on: bool
) -> Tensor | None:
    """The new value of a parameter, or None if it can stay as it is."""
    if not has_values(param):
        return None
    if (residual := residual_of(param, constraint)) <= residual_limit(
        param, constraint, 1e-5, 1e-12
    ):
        return None
    x = widen(constraint.load(param.detach()))
    if not x.isfinite().all():
        raise ValueError(f"{name} has NaN or infinite entries: initialise it first")
    if degeneracy := constraint.geometry.degeneracy(x):
        warnings.warn(
            f"{name} has {degeneracy}, so projecting it on {constraint.geometry.name} makes up "
            "new directions and changes the model. Initialise it first, or leave it free: a "
            "weight that must start at zero, as LoRA's B does, can't be constrained",
            stacklevel=4,
        )
    elif expected_on and not constraint.geometry.holds(x, param.dtype).all():
        remedy = "it has been projected, which changes the model"
        warnings.warn(constraint.geometry.off_message(name, residual, remedy), stacklevel=4)
    with full_precision():
        return constraint.manifold.project(x)
