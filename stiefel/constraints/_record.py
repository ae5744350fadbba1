"""Ties a module's parameters to manifolds.

A weight stays a plain parameter under its own key. The constraint is a record on the module, so
it outlives everything that replaces parameters: `load_state_dict(assign=True)`, `to_empty` and
`fully_shard`.
"""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._base.internals import Convolution, has_values, own_parameters
from .._base.names import matching
from .._base.precision import full_precision, widen, working
from ..manifolds import Euclidean, Manifold, SparseSupport, Stiefel
from ..manifolds._orthonormal import OrthonormalGeometry
from ._layout import Constraint, is_sharded

_Module = TypeVar("_Module", bound=nn.Module)

_RECORD = "_stiefel_constraints_v1"  # the attribute that holds {parameter name: Constraint}
FREE = Constraint(Euclidean())
_SPARSE = Constraint(SparseSupport())
_STIEFEL = Stiefel()

# Counts the calls of `constrain`, so that an optimizer knows when to look at its module again.
edits = 0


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
    params, wanted = dict(module.named_parameters(remove_duplicate=False)), {}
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
    apply(module, wanted)
    return module


def unconstrain(module: _Module, name: str | Sequence[str] = "*") -> _Module:
    """Free the constrained parameters that match, as in `constrain`. Their values stay.

    Returns:
        `module` itself.
    """
    require_module(module, "unconstrain")
    own = {param for _, param, _ in constrained(module)}
    params = {key: p for key, p in module.named_parameters(remove_duplicate=False) if p in own}
    if params or name != "*":
        keys = matching(name, params, f"{type(module).__name__} has no constrained parameter")
        _record(module, {params[key]: None for key in keys})
    return module


def apply(module: nn.Module, wanted: dict[str, Constraint], expected_on: bool = False) -> None:
    """Record all of the constraints and project their weights, or raise and change nothing."""
    params, updates = dict(module.named_parameters(remove_duplicate=False)), {}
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
        updates[param] = param, _projection(param, name, constraint, expected_on), constraint
    _assign(list(updates.values()))
    _record(module, {param: constraint for param, _, constraint in updates.values()})


def _record(module: nn.Module, changes: Mapping[Any, Constraint | None]) -> None:
    """Each holder of a tied weight gets the record, since `to_empty` unties it."""
    global edits
    for holder in module.modules():
        own = {key: changes[p] for key, p in own_parameters(holder).items() if p in changes}
        old = vars(holder).get(_RECORD, {})
        record = {key: c for key, c in {**old, **own}.items() if c is not None}
        if record == old:
            continue
        if _RECORD not in vars(holder):
            holder.register_state_dict_pre_hook(_warn_if_off)
        alarm = _PickleAlarm(own_parameters(holder), record, f"a {type(holder).__name__}'s ")
        vars(holder).update({_RECORD: record, "_stiefel_alarm": alarm})
        edits += 1


def mend_(module: nn.Module) -> None:
    """`project_`, with a warning for a weight that is off by more than rounding."""
    apply(module, {name: constraint for name, _, constraint in constrained(module)}, True)


def project_(module: _Module) -> _Module:
    """Put every constrained parameter on its manifold: after initialising, loading or averaging."""
    require_module(module, "project_")
    apply(module, {name: constraint for name, _, constraint in constrained(module)})
    return module


def residuals(module: nn.Module) -> dict[str, float]:
    """How far each constrained parameter is off its manifold, by name."""
    require_module(module, "residuals")
    return {name: residual_of(p, c) for name, p, c in constrained(module)}


def param_groups(module: nn.Module) -> list[dict[str, Any]]:
    """The module's parameters as optimizer groups to edit, one for each kind of constraint."""
    require_module(module, "param_groups")
    groups: list[tuple[Constraint, dict[str, Any]]] = []
    everything = Members(module)
    for name, param, constraint in everything.found:
        group = next((group for known, group in groups if known == constraint), None)
        if group is None:
            group = {"params": everything.none(), "param_names": [], **constraint._asdict()}
            if constraint == FREE:
                group["manifold"] = _PlainEuclidean()
            groups.append((constraint, group))
        group["params"].append(param)
        group["param_names"].append(name)
    return [group for _, group in groups]


class Members(list[Tensor]):
    """A module's parameters, and where they were found, so that an optimizer can watch them."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.edits, self.found = module, edits, list(parameters_of(module))
        self.places = [
            (f"{prefix}.{key}".lstrip("."), owner, key, param)
            for prefix, owner in module.named_modules()
            for key, param in own_parameters(owner).items()
        ]
        super().__init__(param for _, param, _ in self.found)

    def none(self) -> "Members":
        """An empty list with the same record."""
        empty = copy.copy(self)
        empty.clear()
        return empty


class _PlainEuclidean(Euclidean):
    """`Euclidean()` that is saved as plain data, for torch's optimizers save all of a group."""

    def __eq__(self, other: object) -> bool:
        return type(other) in (Euclidean, _PlainEuclidean)

    def __hash__(self) -> int:
        return hash(Euclidean())

    def __repr__(self) -> str:
        return repr(Euclidean())

    def __copy__(self) -> "_PlainEuclidean":
        return self

    def __deepcopy__(self, memo: object) -> "_PlainEuclidean":
        return self

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return OrderedDict, ([("name", "Euclidean")],)


def revived(manifold: Any) -> Any:
    """`Euclidean()` for the manifold of a free group from `param_groups`, saved or not."""
    saved = isinstance(manifold, dict) and manifold == {"name": "Euclidean"}
    return Euclidean() if saved or isinstance(manifold, _PlainEuclidean) else manifold


def require_module(module: object, function: str) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"{function} takes the module, which holds the constraints, not a "
            f"{type(module).__name__}: call stiefel.{function}(model, ...)"
        )


def constrained(module: nn.Module) -> list[tuple[str, Tensor, Constraint]]:
    """The parameters that `constrain` was called on. A tied one comes once."""
    found: dict[int, tuple[str, Tensor, Constraint]] = {}
    for prefix, owner in module.named_modules():
        for key, constraint in vars(owner).get(_RECORD, {}).items():
            name, param = f"{prefix}.{key}" if prefix else key, own_parameters(owner).get(key)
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
    return list(found.values())


def parameters_of(module: nn.Module) -> Iterator[tuple[str, Tensor, Constraint]]:
    """Every parameter with its constraint, in the order of `module.parameters()`."""
    recorded = {id(param): constraint for _, param, constraint in constrained(module)}
    for name, param in module.named_parameters():
        default = FREE if param.layout == torch.strided else _SPARSE
        yield name, param, recorded.get(id(param), default)


@torch.no_grad()
def residual_of(param: Tensor, constraint: Constraint) -> float:
    if not has_values(param):
        return float("nan")
    if param.numel() == 0:
        return 0.0
    with full_precision():
        return constraint.manifold.residual(widen(constraint.load(param))).max().item()


def _precision(param: Tensor, constraint: Constraint, single: float, double: float) -> float:
    """A limit on the residual by the parameter's precision, never above the manifold's own."""
    tolerance = constraint.geometry.tolerance(param.dtype)
    if working(param.dtype) != param.dtype:
        return tolerance
    return min(tolerance, single if param.dtype.to_real() == torch.float32 else double)


def _projection(
    param: Tensor, name: str, constraint: Constraint, expected_on: bool = False
) -> Tensor | None:
    """The new value of a parameter, or None if it can stay as it is."""
    if not has_values(param):
        return None
    if (residual := residual_of(param, constraint)) <= _precision(param, constraint, 1e-5, 1e-12):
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


@torch.no_grad()
def _assign(updates: list[tuple[Tensor, Tensor | None, Constraint]]) -> None:
    for param, value, constraint in updates:
        if value is not None:
            constraint.store(param, value)


def _warn_if_off(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    """Runs when a module is saved. Pickled modules name this function."""
    _warn(own_parameters(module), vars(module).get(_RECORD, {}), prefix)


@dataclass
class _PickleAlarm:
    """Does the same when a module is saved whole, for which torch has no hook."""

    parameters: dict[str, Any]
    record: dict[str, Constraint]
    prefix: str

    def __getstate__(self) -> dict[str, Any]:
        _warn(self.parameters, self.record, self.prefix)
        return vars(self)


def _warn(parameters: dict[str, Any], record: dict[str, Constraint], prefix: str) -> None:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return
    for key, constraint in record.items():
        param = parameters.get(key)
        # Gathering shards here would hang a program that saves on one rank alone.
        if param is None or not has_values(param) or is_sharded(param):
            continue
        residual = residual_of(param, constraint)
        if not residual <= _precision(param, constraint, 1e-4, 1e-5):
            remedy = (
                "train it with one of stiefel's optimizers or with stiefel.enforce, since "
                "torch.optim's ignore the constraint, or call "
                "stiefel.project_(model) after changing it"
            )
            message = constraint.geometry.off_message(prefix + key, residual, remedy)
            warnings.warn(message, stacklevel=4)
