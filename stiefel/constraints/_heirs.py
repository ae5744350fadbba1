"""Passes marks on to the free weights that take the places of constrained ones."""

from collections import OrderedDict
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._base.internals import has_values, own_modules, own_parameters
from ._complaints import tell
from ._layout import Constraint, local, stored
from ._marks import Mark, begins_with, mark_of, note_change

_FREE = "_stiefel_free"


def pass_marks_on(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """As `new` replaces a constrained layer, mark its weights that have no constraint of their own.

    Resizing a model's head does that, and the new weight would train free.
    """
    if new is None or torch.compiler.is_compiling():
        return
    if (old := own_modules(parent).get(name)) is None:
        return
    successors = dict(new.named_parameters())
    for key, param in old.named_parameters():
        if (mark := mark_of(param)) is None:
            continue
        for place, successor in successors.items():
            if mark_of(successor) or not has_values(successor):
                continue
            # A wrapper, such as PEFT's for `modules_to_save`, holds its copy under another name.
            in_place, is_alike = place == key and mark.holder(), successor.shape == param.shape
            if not (in_place or (is_alike and begins_with(successor, param))):
                continue
            heir = mark_free(new, place, mark.constraint, "orphaned")
            if not is_alike:  # a fresh head, unless it gets the old values
                heir.corner = local(param.detach()).to_dense()[:1].clone()
            if in_place and (is_alike or begins_with(successor, param)):
                mark.successor = heir


def mark_free(module: nn.Module, name: str, constraint: Constraint, fault: str) -> Mark:
    """Have the guard watch a weight that seems to have lost its constraint."""
    place, _, key = name.rpartition(".")
    owner = module.get_submodule(place)
    free = vars(owner)[_FREE] = _FreeWeights(own_parameters(owner))
    return free.mark(key, name, constraint, fault)


def follow_mark(module: nn.Module, name: str, param: Tensor | None) -> None:
    """As a module takes a marked weight, see that its copies have the mark too.

    Quantization and `torch.fx` hand a weight to a new module, and leave the record on the old one.
    """
    if param is not None and not torch.compiler.is_compiling() and mark_of(param):
        vars(module)[_FREE] = _FreeWeights(own_parameters(module))


@dataclass(eq=False)
class _FreeWeights:
    """Lives on a module with marked free weights, to hear when it is copied or pickled."""

    parameters: dict[str, Any]

    def mark(self, key: str, label: str, constraint: Constraint, fault: str) -> Mark:
        note_change()
        mark = Mark(None, key, constraint, label)
        mark.orphaned = fault
        mark.put_on(stored(self.parameters[key]))
        return mark

    def _marked(self) -> list[tuple[str, Tensor, Mark]]:
        rows = ((key, p) for key, p in self.parameters.items() if p is not None)
        return [(key, p, mark) for key, p in rows if (mark := mark_of(p))]

    def __deepcopy__(self, memo: dict[int, Any]) -> "_FreeWeights":
        twin = _FreeWeights(deepcopy(self.parameters, memo))
        for key, _, mark in self._marked():
            if not mark_of(twin.parameters[key]):  # a copied `Holder` marks its own
                heir = twin.mark(key, mark.label, mark.constraint, mark.orphaned)
                heir.corner = None if mark.trained else mark.corner
        return twin

    def __reduce__(self) -> tuple[type, tuple[()]]:
        heirs = (mark for _, p, mark in self._marked() if not mark.holder() and mark.applies_to(p))
        tell("pickled", [mark for mark in heirs if mark.orphaned == "orphaned"])
        return OrderedDict, ()  # a saved module that has no constraint loads anywhere
