"""Constraining a module's parameters, and putting them on their manifolds."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from .._base.internals import Convolution, has_values
from .._base.names import matching, plain_name
from .._base.precision import double, full_precision, widen
from .._base.warn import warn_the_user
from ..manifolds import Euclidean, Manifold, SparseSupport, Stiefel
from ..manifolds._orthonormal import OrthonormalGeometry
from ._layout import Constraint, local, stored_parameters
from ._marks import mark_of, note_change, note_projected, unmark
from ._record import constrained, note_fitted, require_module, write_record
from ._residuals import residual_limit, residual_of

_Module = TypeVar("_Module", bound=nn.Module)
_Entry = tuple[str, Tensor, Constraint]
_STIEFEL = Stiefel()
_LORA_FACTOR = re.compile(r"(?<=lora_)[AB](?=\.)|(?<=lora_embedding_)[AB](?=\.)")

PROJECTED = (
    "{name} is not on {manifold} (residual {residual:.1e}): it has been projected, which changes "
    "the model"
)
_ADAPTED = (
    "{name} is a factor of an adapter that isn't zero, as after PiSSA, OLoRA or training, so "
    "projecting it on {manifold} (residual {residual:.1e}) changes the model: constrain a fresh "
    "adapter that has init_lora_weights=True, or leave this factor free"
)


def constrain(
    module: _Module,
    name: str | Sequence[str] = "weight",
    manifold: Manifold = _STIEFEL,
    *,
    blocks: int = 1,
    flatten: bool | None = None,
    gain: float | Literal["keep"] = 1.0,
) -> _Module:
    """Keep parameters of `module` on `manifold`, under this library's optimizers or `enforce`.

    A weight that is on the manifold already is kept, and any other is projected.

    Args:
        name: the parameter, perhaps of a submodule: "encoder.fc.weight". Or a pattern such as
            "*.q_proj.weight", or a list of these. Each must match something. The parts that
            `torch.compile`, checkpointing and DDP add to a name may be left out.
        blocks: split the rows into this many matrices, one for each gate or head.
        flatten: treat the parameter as one (first dimension, rest) matrix, and not as a batch.
            The default is true for convolutions.
        gain: hold the weight at this multiple of a point. "keep" takes the multiple that fits the
            weight best. The residual and the step are those of the point.

    Returns:
        `module` itself.
    """
    require_module(module, "constrain")
    params, wanted = stored_parameters(module), []
    for key in matching(name, params, f"{type(module).__name__} has no parameter", module):
        owner, flat = module.get_submodule(key.rpartition(".")[0]), flatten
        if flat is None and not nn.parameter.is_lazy(params[key]):
            is_kernel = isinstance(owner, Convolution) and params[key].ndim > 2
            flat = is_kernel and not isinstance(manifold, Euclidean | SparseSupport)
        constraint = Constraint(manifold, blocks, bool(flat))
        constraint = constraint._replace(gain=_chosen_gain(gain, params[key], key, constraint))
        wanted.append((key, params[key], constraint))
        groups = owner.groups if isinstance(owner, Convolution) and flat else 1
        if groups > 1:
            constraint.check(params[key], key)
        if groups > 1 and blocks % groups and isinstance(constraint.geometry, OrthonormalGeometry):
            warn_the_user(
                f"{key} belongs to a convolution of {groups} groups, each with its own inputs, so "
                f"one constraint over them leaves none orthogonal: pass blocks={groups}"
            )
    adapting = [params[key] for key, _, _ in wanted if _is_active_factor(key, params)]
    impose(module, wanted, _ADAPTED, only=set(adapting))
    if gain == "keep":
        note_fitted(module, (param for _, param, _ in wanted))
    return module


def unconstrain(module: _Module, name: str | Sequence[str] = "*") -> _Module:
    """Free the constrained parameters that match, as in `constrain`. Their values stay.

    Returns:
        `module` itself.
    """
    require_module(module, "unconstrain")
    own, stored = {param for _, param, _ in constrained(module)}, stored_parameters(module)
    # The guard watches a weight that has replaced a constrained one, until it is freed here.
    heirs = {p for p in stored.values() if (mark := mark_of(p)) and not mark.holder()}
    params = {key: p for key, p in stored.items() if p in own or p in heirs}
    if params or name != "*":
        lack = f"{type(module).__name__} has no constrained parameter"
        keys = matching(name, params, lack, module)
        write_record(module, {params[key]: None for key in keys})
        for param in heirs.intersection(params[key] for key in keys):
            unmark(param)
            note_change()
    return module


def project_(module: _Module) -> _Module:
    """Put every constrained parameter on its manifold: after initialising, loading or averaging."""
    require_module(module, "project_")
    impose(module, constrained(module))
    return module


def residuals(module: nn.Module) -> dict[str, float]:
    """How far each constrained parameter is off its manifold, by name."""
    require_module(module, "residuals")
    return {name: residual_of(p, c) for name, p, c in constrained(module)}


def located(module: nn.Module, wanted: dict[str, Constraint]) -> list[_Entry]:
    """Each constraint with the parameter that it names, whatever has wrapped that since."""
    params = stored_parameters(module)
    plain = {plain_name(name, module): param for name, param in params.items()}
    entries: list[_Entry] = []
    for name, constraint in wanted.items():
        param = params.get(name, plain.get(plain_name(name)))
        if param is None:
            raise ValueError(
                f"{type(module).__name__} has no parameter {name!r}: pass the module that these "
                "constraints came from"
            )
        entries.append((name, param, constraint))
    return entries


def impose(
    module: nn.Module,
    entries: Iterable[_Entry],
    notice: str | None = None,
    only: set[Tensor] | None = None,
    strict: bool = False,
) -> bool:
    """Record all of the constraints and project their weights, or raise and change nothing.

    Args:
        notice: the warning if any weight is moved further than rounding, with fields for the
            `name`, `manifold` and `residual` of the furthest.
        only: the weights that the notice is for, if not all.
        strict: give the notice for any projection, since small ones that are repeated add up.

    Returns:
        Whether the notice was given.
    """
    records: dict[Tensor, Constraint | None] = {}
    values, far = [], []
    for name, param, constraint in entries:
        if nn.parameter.is_lazy(param):
            raise ValueError(
                f"{name} has no shape yet: run the lazy module once, then constrain it"
            )
        if param.ndim > 1 and 0 in param.shape[-2:]:  # as AdaLoRA's factors are at rank 0
            records[param] = None
            continue
        constraint.check(param, name)
        records[param] = constraint
        residual = residual_of(param, constraint)
        if not has_values(param) or residual <= residual_limit(param, constraint, 1e-5, 1e-12):
            continue
        x = widen(constraint.load(param.detach()))
        values.append((param, constraint, _projection(x, name, constraint)))
        is_noticed = notice and (only is None or param in only)
        if is_noticed and (strict or not constraint.holds(x, param.dtype).all()):
            far.append((residual, plain_name(name, module), constraint.geometry.name))
    if notice and far:
        residual, name, manifold = max(far)
        name += f" (like {len(far) - 1} more)" if len(far) > 1 else ""
        warn_the_user(notice.format(name=name, manifold=manifold, residual=residual))
    with torch.no_grad():
        for param, constraint, value in values:
            constraint.store(param, value)
    write_record(module, records)
    note_projected(records)
    return bool(far)


def _projection(x: Tensor, name: str, constraint: Constraint) -> Tensor:
    """The nearest matrices to a weight's that meet the constraint."""
    if not x.isfinite().all():
        raise ValueError(f"{name} has NaN or infinite entries: initialise it first")
    if degeneracy := constraint.geometry.degeneracy(x):
        warn_the_user(
            f"{name} has {degeneracy}, so projecting it on {constraint.geometry.name} makes up "
            "new directions and changes the model. Initialise it first, or leave it free: a "
            "weight that must start at zero, as LoRA's B does, can't be constrained"
        )
    with full_precision():
        point = constraint.manifold.project(constraint.point(x))
    return point if constraint.gain == 1 else point * constraint.gain


def _chosen_gain(gain: Any, param: Tensor, name: str, constraint: Constraint) -> Any:
    """The gain as a plain number. For "keep", the g at which ‖W − g·project(W)‖ is least."""
    if not isinstance(gain, str) or gain != "keep":
        return float(gain) if hasattr(gain, "__float__") else gain
    if nn.parameter.is_lazy(param) or not has_values(param):
        raise ValueError(f'{name} has no values for gain="keep": load it first, or give a number')
    constraint._replace(gain=2.0).check(param, name)  # that it can have one
    x = double(constraint.load(param.detach()))
    if not (x.isfinite().all() and x.any()):
        raise ValueError(f'{name} is zero or not finite: initialise it before gain="keep"')
    with full_precision():
        point = constraint.manifold.project(x)
    return ((point.conj() * x).real.sum() / point.abs().square().sum()).item()


def _is_active_factor(name: str, params: dict[str, nn.Parameter]) -> bool:
    """Whether this is a factor of PEFT's product B·A, or B·E·A, in which none is zero."""
    if not _LORA_FACTOR.search(name):
        return False
    factors = [params.get(_LORA_FACTOR.sub(letter, name)) for letter in "ABE"]
    return all(has_values(p) and local(p).any() for p in factors if p is not None)
