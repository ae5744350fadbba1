"""Notices a parameter that was replaced, constrained or freed after its optimizer was built."""

from torch import Tensor

from .._base.internals import own_parameters
from ..constraints._groups import Members
from ..constraints._layout import is_sharded
from ..constraints._record import FREE, edit_count, parameters_of


class ModuleWatch:
    """Remembers where a group's parameters were in their module, and their constraints."""

    def __init__(self, members: Members) -> None:
        self.module, self.edits = members.module, members.edits
        kept = set(map(id, members))
        self.constraints = {name: c for name, p, c in members.found if id(p) in kept}
        self.places = [
            (name, own_parameters(owner), key, param)
            for name, owner, key, param in members.places
            # FSDP swaps shards for whole parameters and back as it works.
            if id(param) in kept and not is_sharded(param)
        ]
        self.patterned = {
            param: owner
            for _, owner, key, param in members.places
            if key == "values" and hasattr(owner, "_stiefel_pattern") and not is_sharded(param)
        }

    def check(self) -> None:
        """Raise if one of them has changed."""
        for name, parameters, key, param in self.places:
            # Pruning and parametrizations move a parameter to another key, and it still trains.
            if parameters.get(key, param) is not param:
                raise RuntimeError(
                    f"{name} was replaced after the optimizer was built, as assign=True, to_empty "
                    "and fully_shard do: build the optimizer, and its groups, afterwards"
                )
        if self.edits == edit_count():
            return
        for name, _, constraint in parameters_of(self.module):
            if self.constraints.get(name, constraint) != constraint:
                change = "freed" if constraint == FREE else "constrained"
                raise RuntimeError(
                    f"{name} was {change} after the optimizer was built: build it afterwards"
                )
        self.edits = edit_count()

    def pattern(self, param: Tensor) -> tuple[Tensor, ...] | None:
        """The indices of the sparse layer whose values `param` is, if it is."""
        return self.patterned[param]._stiefel_pattern() if param in self.patterned else None
