"""Taking over the constraints of torch's parametrization, GeoTorch and geoopt.

Their classes are known by name, so neither library is imported.
"""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._base.internals import has_values, own_parameters, rnn_weight_names
from .._base.precision import full_precision
from .._base.warn import warn_the_user
from ..manifolds import Grassmann, Manifold, SpecialOrthogonal, Sphere, Stiefel
from ._constrain import impose
from ._layout import Constraint, is_sharded
from ._record import FREE, require_module
from ._residuals import residual_of

_Module = TypeVar("_Module", bound=nn.Module)

_MANIFOLDS: dict[tuple[str, str], Manifold] = {
    ("torch", "_Orthogonal"): Stiefel(),
    ("geotorch", "Stiefel"): Stiefel(),
    ("geotorch", "SO"): SpecialOrthogonal(),
    ("geotorch", "Grassmannian"): Grassmann(),
    ("geotorch", "Sphere"): Sphere(),
    ("geotorch", "SphereEmbedded"): Sphere(),
    ("geoopt", "CanonicalStiefel"): Stiefel(),
    ("geoopt", "EuclideanStiefel"): Stiefel(metric="euclidean"),
    ("geoopt", "EuclideanStiefelExact"): Stiefel("exp", "euclidean"),
    ("geoopt", "Sphere"): Sphere(),
    ("geoopt", "SphereExact"): Sphere(),
    ("geoopt", "Euclidean"): FREE.manifold,
}


class _Weight(NamedTuple):
    """A peer's constrained weight, and the plain parameter that takes its place."""

    name: str
    owner: Any
    key: str
    new: nn.Parameter
    constraint: Constraint


class _Unconvertible(Exception):
    pass


def adopt(model: _Module) -> _Module:
    """Turn the constraints of torch's `orthogonal`, GeoTorch and geoopt into this library's.

    Call it after loading the checkpoint, and build the optimizer afterwards. The function is
    unchanged to rounding, and each weight is a plain parameter under its own key. Parametrizations
    that constrain nothing, such as `weight_norm`, stay.

    Returns:
        `model` itself.

    Raises:
        ValueError: names each weight that can't be converted. Nothing has changed.
    """
    require_module(model, "adopt")
    weights, faults, made = [], [], dict[Tensor, nn.Parameter]()
    for prefix, owner in model.named_modules():
        chains = owner.parametrizations if parametrize.is_parametrized(owner) else {}
        for key in [*own_parameters(owner), *chains]:  # type: ignore[misc]
            name = f"{prefix}.{key}".lstrip(".")
            try:
                if found := _convert(owner, key, made):
                    weights.append(_Weight(name, owner, key, *found))
            except _Unconvertible as fault:
                faults.append(f"{name} {fault}")
    if faults:
        raise ValueError(
            f"adopt can't convert every weight, and has changed nothing: {'; '.join(faults)}. "
            "Call it on the submodules that have none of these, or remove those constraints first"
        )
    if not weights:
        warn_the_user(
            f"this {type(model).__name__} has no constraint of torch, GeoTorch or geoopt, so "
            "adopt has done nothing: for a plain weight, call stiefel.constrain"
        )
    for weight in weights:
        _install(weight)
    impose(model, [(w.name, w.new, w.constraint) for w in weights if w.constraint != FREE])
    return model


def _convert(
    owner: Any, key: str, made: dict[Tensor, nn.Parameter]
) -> tuple[nn.Parameter, Constraint] | None:
    """The plain parameter and the constraint for a peer's weight, or None for any other."""
    parametrized = parametrize.is_parametrized(owner, key)
    if parametrized:
        chain = owner.parametrizations[key]
        if not any(map(_is_constraint, chain)):
            return None
        if len(chain) > 1:
            raise _Unconvertible(f"chains {' and '.join(type(link).__name__ for link in chain)}")
        peer, old = chain[0], getattr(chain, "original", None)
    else:
        old = own_parameters(owner)[key]
        peer = getattr(old, "manifold", None)
        if not _is_constraint(peer):
            return None
        if isinstance(owner, parametrize.ParametrizationList):
            raise _Unconvertible("is geoopt's, and parametrized too")
    manifold = _MANIFOLDS.get((_library(type(peer)), type(peer).__name__))
    if getattr(peer, "projector", None) is not None:
        raise _Unconvertible(
            "is on a sphere within a subspace, for which there is no manifold here"
        )
    if manifold is None:
        raise _Unconvertible(f"is on {type(peer).__name__}, for which there is no manifold here")
    if not isinstance(old, nn.Parameter) or is_sharded(old) or not has_values(old):
        raise _Unconvertible("is a buffer, is sharded or has no values")
    constraint = Constraint(manifold, gain=float(getattr(peer, "radius", 1)))
    with torch.no_grad(), full_precision():
        value = getattr(owner, key).detach().as_subclass(Tensor).resolve_conj()
        value = value.clone(memory_format=torch.contiguous_format)
        if constraint != FREE and not constraint.holds(value, value.dtype).all():
            residual = residual_of(value, constraint)
            raise _Unconvertible(f"is not on {constraint.geometry.name} (residual {residual:.1e})")
    new = made.setdefault(old, nn.Parameter(value, old.requires_grad))
    if not torch.equal(new, value):
        raise _Unconvertible("shares its parameter with a weight of another value")
    return new, constraint


def _library(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _is_constraint(peer: object) -> bool:
    """Whether this is a peer's manifold, or a subclass of one."""
    classes = type(peer).__mro__
    return any(
        _library(c) in ("geotorch", "geoopt") or c.__name__ == "_Orthogonal" for c in classes
    )


def _install(weight: _Weight) -> None:
    owner, key = weight.owner, weight.key
    if not parametrize.is_parametrized(owner, key):
        setattr(owner, key, weight.new)
        return
    # torch removes the weight's property from the module's class, which deep copies share.
    cls = type(owner)
    owner.__class__ = type(cls.__name__, cls.__bases__, dict(vars(cls)))
    parametrize.remove_parametrizations(owner, key, leave_parametrized=False)
    setattr(owner, key, weight.new)

    # Parametrizing has lost the weight's place among the parameters. In torch's layers it is first.
    parameters, order = own_parameters(owner), rnn_weight_names(owner)
    for name in order or sorted(parameters, key=lambda name: ("bias" in name, name != key)):
        if name in parameters:
            parameters[name] = parameters.pop(name)
