"""A module's constraints as JSON data.

Format 1 is {"format": 1, "constraints": {parameter: {"manifold", "options", "blocks", "flatten"}}}.
The manifold is a class's name, and the options are its constructor's arguments. Format 2 lets
an entry have "gain" and "fitted" too, and is written only if one does.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .. import manifolds
from .._base.names import plain_name
from .._base.warn import warn_the_user
from ..manifolds import GeneralizedStiefel, Manifold, SparseSupport
from ._constrain import PROJECTED, impose, located
from ._layout import Constraint
from ._record import constrained, is_fitted, note_fitted, require_module

_Module = TypeVar("_Module", bound=nn.Module)

FORMAT = 2
_TENSOR_OPTIONS = {GeneralizedStiefel: "B", SparseSupport: "mask"}


def get_constraints(module: nn.Module) -> dict[str, Any]:
    """What `constrain` has recorded on the module, as plain JSON data for `set_constraints`.

    The names lack the parts that `torch.compile`, checkpointing and DDP add.
    """
    require_module(module, "get_constraints")
    entries = {}
    for name, _, constraint in constrained(module):
        entries[plain_name(name, module)] = entry = describe(constraint)
        if is_fitted(module, name, constraint):
            entry["fitted"] = True
    return json.loads(json.dumps(spec_of(entries)))


def set_constraints(module: _Module, spec: dict[str, Any]) -> _Module:
    """Constrain the parameters that `spec`, from `get_constraints`, names. Others stay as they are.

    A weight that is off its manifold by more than rounding is projected, with a warning. Nothing
    is imported: the class of a manifold of your own must be defined already.

    Returns:
        `module` itself.
    """
    require_module(module, "set_constraints")
    entries = entries_of(spec)
    found = located(module, {name: build(name, entry) for name, entry in entries.items()})
    impose(module, found, PROJECTED)
    note_fitted(module, (param for name, param, _ in found if entries[name].get("fitted")))
    return module


def warn_of_dropped(module: nn.Module, saved: Iterable[str], remedy: str) -> None:
    """Warn of the weights that a checkpoint constrains, by name, and `module` leaves free."""
    own = {plain_name(name, module) for name, _, _ in constrained(module)}
    if lost := [name for name in saved if plain_name(name) not in own]:
        warn_the_user(
            f"the checkpoint constrains {', '.join(lost[:3])}, which this model leaves free: "
            f"to keep that, call {remedy} first"
        )


def spec_of(entries: dict[str, Any]) -> dict[str, Any]:
    """The entries in the oldest format that holds them, which older releases can then read."""
    is_plain = all(entry.keys().isdisjoint({"gain", "fitted"}) for entry in entries.values())
    return {"format": 1 if is_plain else FORMAT, "constraints": entries}


def entries_of(spec: Any) -> dict[str, Any]:
    version = spec.get("format") if isinstance(spec, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(
            f"these constraints have format {version}, newer than {FORMAT}: upgrade stiefel"
        )
    if version not in range(1, FORMAT + 1) or not isinstance(spec.get("constraints"), dict):
        raise ValueError(
            'constraints are a dict with "format" and "constraints", as get_constraints gives, '
            f"not {spec!r:.80}"
        )
    return spec["constraints"]


def describe(constraint: Constraint) -> dict[str, Any]:
    manifold = constraint.manifold
    options = dict(manifold.saved_options())
    for cls, key in _TENSOR_OPTIONS.items():
        if isinstance(manifold, cls) and (tensor := getattr(manifold, key)) is not None:
            options[key] = _tensor_data(tensor)
    layout: dict[str, Any] = {"blocks": constraint.blocks, "flatten": constraint.flatten}
    if constraint.gain != 1:
        layout["gain"] = constraint.gain
    return {"manifold": type(manifold).__name__, "options": options, **layout}


def build(name: str, entry: Any) -> Constraint:
    try:
        cls, options = _class_named(entry["manifold"]), dict(entry["options"])
        for base, key in _TENSOR_OPTIONS.items():
            if issubclass(cls, base) and key in options:
                options[key] = _tensor(options[key])
        if not isinstance(entry["flatten"], bool):
            raise ValueError(f"flatten is true or false, not {entry['flatten']!r}")
        return Constraint(cls(**options), entry["blocks"], entry["flatten"], entry.get("gain", 1.0))
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"the constraint of {name} can't be built: {reason}. Use what get_constraints gave, "
            "or call stiefel.constrain for this parameter"
        ) from error


def _class_named(name: str) -> Any:
    if name in manifolds.__all__:
        return getattr(manifolds, name)
    found = {cls for cls in _descendants(Manifold) if cls.__name__ == name}
    if len(found) != 1:
        problem = "several manifolds are" if found else "no manifold that has been imported is"
        raise ValueError(f"{problem} named {name!r}")
    return found.pop()


def _descendants(cls: Any) -> Iterator[type]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)


def _tensor_data(t: Tensor) -> dict[str, Any]:
    """The entries that aren't zero. A complex number is a pair."""
    entries = t.to_sparse_coo().coalesce()
    values = entries.values().resolve_conj()
    return {
        "shape": list(t.shape),
        "dtype": str(t.dtype).removeprefix("torch."),
        "sparse": t.is_sparse,
        "indices": entries.indices().tolist(),
        "values": (torch.view_as_real(values) if values.is_complex() else values).tolist(),
    }


def _tensor(data: dict[str, Any]) -> Tensor:
    dtype = getattr(torch, data["dtype"], None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"unknown dtype {data['dtype']!r}")
    values = torch.tensor(data["values"], dtype=dtype.to_real(), device="cpu")
    values = torch.view_as_complex(values) if dtype.is_complex else values
    indices = torch.tensor(data["indices"], dtype=torch.int64, device="cpu")
    t = torch.sparse_coo_tensor(indices, values, data["shape"], check_invariants=True)
    return t.coalesce() if data["sparse"] else t.to_dense()
