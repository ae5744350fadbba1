"""Finds the models and the optimizers that have a weight, by searching all of Python's objects."""

import gc

from torch import nn
from torch.optim import Optimizer

from .._base.internals import own_parameters
from .._base.names import plain_name
from ._marks import Mark, mark_of


def all_optimizers() -> list[Optimizer]:
    """Those in the process that have groups of their own."""
    found = (o for o in gc.get_objects() if issubclass(type(o), Optimizer))
    return [optimizer for optimizer in found if "param_groups" in vars(optimizer)]


class Places:
    """Where each marked weight is in its model.

    A module doesn't know its parent. The search is slow, and done only once a fault is suspected.
    """

    def __init__(self) -> None:
        modules = [m for m in gc.get_objects() if issubclass(type(m), nn.Module)]
        trees = [list(m.named_modules()) for m in modules if "_modules" in vars(m)]
        self.found: dict[int, tuple[str, nn.Module]] = {}
        for tree in sorted(trees, key=len):  # so that the largest model has the last word
            for prefix, module in tree:
                own = own_parameters(module)
                self.found[id(own)] = prefix, tree[0][1]
                self.found.update(
                    (id(mark_of(p)), (prefix, tree[0][1])) for p in module.parameters(False)
                )

    def name(self, mark: Mark) -> str:
        prefix, model = self._find(mark)
        name = plain_name(f"{prefix}.{mark.key}".lstrip("."), model)
        return mark.label if name == mark.key else name

    def model(self, mark: Mark) -> nn.Module | None:
        return self._find(mark)[1]

    def _find(self, mark: Mark) -> tuple[str, nn.Module | None]:
        holder = mark.holder()
        return self.found.get(id(holder.parameters if holder else mark), ("", None))
