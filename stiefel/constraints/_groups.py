"""A module's parameters as an optimizer's groups."""

import copy
from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from .._base.internals import own_parameters
from ..manifolds import Euclidean
from ._layout import Constraint
from ._record import FREE, edit_count, parameters_of, require_module


def param_groups(module: nn.Module) -> list[dict[str, Any]]:
    """The module's parameters as optimizer groups to edit, one for each kind of constraint."""
    require_module(module, "param_groups")
    groups: list[tuple[Constraint, dict[str, Any]]] = []
    everything = Members(module)
    for name, param, constraint in everything.found:
        group = next((group for known, group in groups if known == constraint), None)
        if group is None:
            group = {"params": everything.only([]), "param_names": [], **constraint._asdict()}
            if constraint.gain == 1:  # as in the groups that older checkpoints have
                del group["gain"]
            if constraint == FREE:
                group["manifold"] = _PlainEuclidean()
            groups.append((constraint, group))
        group["params"].append(param)
        group["param_names"].append(name)
    return [group for _, group in groups]


class Members(list[Tensor]):
    """A module's parameters, and where they were found, so that an optimizer can watch them."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.edits, self.found = module, edit_count(), list(parameters_of(module))
        self.places = [
            (f"{prefix}.{key}".lstrip("."), owner, key, param)
            for prefix, owner in module.named_modules()
            for key, param in own_parameters(owner).items()
        ]
        super().__init__(param for _, param, _ in self.found)

    def only(self, params: list[Tensor]) -> "Members":
        """A list of just these parameters, which still knows where they were found."""
        part = copy.copy(self)
        part[:] = params
        return part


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
