"""Notices a parameter that was replaced, constrained or freed after its optimizer was built."""

from torch import Tensor

from .._base.internals import own_parameters
from ..constraints._groups import Members
from ..constraints._layout import Constraint, is_sharded, shards_by_copy
from ..constraints._marks import note_change
from ..constraints._record import FREE, edit_count, parameters_of
from ._groups import Group, params_of


class ModuleWatch:
    """Remembers where a group's parameters were in their module, and their constraints.

    It holds only their ids, so that they are freed when Accelerate swaps them for their shards.
    """

    def __init__(self, members: Members) -> None:
        self.module, self.edits = members.module, members.edits
        kept, shards = set(map(id, members)), shards_by_copy()
        self.constraints = {name: c for name, p, c in members.found if id(p) in kept}
        self.places = [
            (name, own_parameters(owner), key, id(shards.get(id(param), param)))
            for name, owner, key, param in members.places
            if id(shards.get(id(param), param)) in kept
        ]
        self.patterned = [
            owner
            for _, owner, key, _ in members.places
            if key == "values" and hasattr(owner, "_stiefel_pattern")
        ]

    def check(self, groups: list[Group]) -> None:
        """Raise if one of them has changed, unless the optimizer's groups have changed with it."""
        for _, parameters, key, known in self.places:  # a scripted module's have no `get`
            if id(parameters[key] if key in parameters else None) != known:  # noqa: SIM401
                self._follow(groups)
                break
        if self.edits == edit_count():
            return
        for name, _, constraint in parameters_of(self.module):
            if self.constraints.get(name, constraint) != constraint:
                change = "freed" if constraint == FREE else "constrained"
                raise RuntimeError(
                    f"{name} was {change} after the optimizer was built: build it afterwards"
                )
        self.edits = edit_count()

    def accept(self, changes: dict[Tensor, Constraint]) -> None:
        """Expect these constraints from now on."""
        for name, param, _ in parameters_of(self.module):
            if param in changes:
                self.constraints[name] = changes[param]

    def _follow(self, groups: list[Group]) -> None:
        """Watch the parameters that are now in these places, or raise if the groups lack one."""
        held, shards = set(map(id, params_of(groups))), shards_by_copy()
        for i, (name, parameters, key, known) in enumerate(self.places):
            param = shards.get(id(parameters[key]), parameters[key]) if key in parameters else None
            if id(param) == known:
                continue
            if key not in parameters:
                # Pruning and parametrizations move it to another key. A free one still trains.
                note_change()
            elif id(param) not in held:
                raise RuntimeError(
                    f"{name} was replaced after the optimizer was built, as assign=True, to_empty "
                    "and fully_shard do: build the optimizer, and its groups, afterwards"
                )
            self.places[i] = name, parameters, key, id(param)

    def pattern(self, param: Tensor) -> tuple[Tensor, ...] | None:
        """The indices of the sparse layer whose values `param` is, if it is."""
        for owner in self.patterned:
            if own_parameters(owner).get("values") is param and not is_sharded(param):
                return owner._stiefel_pattern()  # type: ignore[operator]
        return None
