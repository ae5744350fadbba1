"""The constrained modules that are alive in this process, and their places in their models."""

import gc
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .._base.internals import has_values, own_modules, own_parameters
from .._base.names import plain_name
from ._layout import Constraint, is_sharded, local, stored
from ._residuals import warn_if_saved_off

_alive: weakref.WeakValueDictionary[int, "Holder"] = weakref.WeakValueDictionary()
_count = 0
_MARK = "_stiefel_mark"
_FREE = "_stiefel_free"


def count() -> int:
    """How often a record was written, copied or loaded, or a weight has left its module."""
    return _count


def note_change() -> None:
    """Have each optimizer's guard search again."""
    global _count
    _count += 1


def alive() -> list["Holder"]:
    return [holder for reference in _alive.valuerefs() if (holder := reference())]


class Mark:
    """The guard's note of one constraint, which the weight itself carries too.

    So a weight is known after its module has let go of it. A weak reference would do the same, but
    makes `torch.utils.swap_tensors` refuse the weight.

    Attributes:
        label: words for the weight, where its name in a model can't be found.
        unheld: the key of the guard's message for this weight, once no module constrains it.
        born: the `count` when its record was written.
        told: whether the guard has warned of it.
        trained: whether any optimizer has taken a step with it.
        waiting: whether an optimizer has stopped asking about it, as it was in no model of its.
        successor: the mark of the free weight that has taken its place.
        corner: the first row of the weight that it has replaced, if that had another shape.
        residual: that of an optimizer's first look, until any optimizer has had a second.
    """

    def __init__(
        self, holder: "Holder | None", key: str, constraint: Constraint, label: str
    ) -> None:
        self.holder: Callable[[], Holder | None] = weakref.ref(holder) if holder else lambda: None
        self.key, self.constraint, self.label = key, constraint, label
        self.unheld = "orphaned"
        self.born = _count
        self.told = self.trained = self.waiting = False
        self.residual: float | None = None
        self.successor: Mark | None = None
        self.corner: Tensor | None = None

    def applies_to(self, param: Tensor) -> bool:
        """Whether `param` has, or at its first step had, the `corner` that it must begin with."""
        return self.corner is None or self.trained or _begins_with(param, self.corner)

    def weight(self) -> Any:
        """What its module has in the weight's place now, or None."""
        holder = self.holder()
        return holder.parameters.get(self.key) if holder else None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return OrderedDict, ()  # a saved weight loads anywhere, also with weights_only=True


def mark_of(param: Tensor) -> Mark | None:
    mark = vars(param).get(_MARK)
    return mark if isinstance(mark, Mark) else None


def note_mended(params: Iterable[Tensor]) -> None:
    """Say that an optimizer now keeps these weights, so that their next fault is told of too."""
    for mark in map(mark_of, params):
        if mark and mark.holder():
            mark.told = False


def pass_marks_on(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """As `new` replaces a constrained layer, mark its weights that have no constraint of their own.

    Resizing a model's head does that, and the new weight would train free.
    """
    if new is None or torch.compiler.is_compiling():
        return
    successors = dict(new.named_parameters())
    for waiting in (m for m in map(mark_of, successors.values()) if m and m.waiting):
        waiting.waiting = False  # it may be joining a model that is being trained
        note_change()
    if (old := own_modules(parent).get(name)) is None:
        return
    for key, param in old.named_parameters():
        if (mark := mark_of(param)) is None:
            continue
        for place, successor in successors.items():
            if mark_of(successor) or not has_values(successor):
                continue
            # A wrapper, such as PEFT's for `modules_to_save`, holds its copy under another name.
            in_place = place == key and mark.holder()
            if not (in_place or _is_copy(successor, param)):
                continue
            heir = mark_free(new, place, mark.constraint, "orphaned")
            if successor.shape != param.shape:  # a fresh head, unless it gets the old values
                heir.corner = local(param.detach()).to_dense()[:1].clone()
            if in_place and (successor.shape == param.shape or _begins_with(successor, param)):
                mark.successor = heir


def mark_free(module: nn.Module, name: str, constraint: Constraint, unheld: str) -> Mark:
    """Have the guard watch a weight that seems to have lost its constraint."""
    place, _, key = name.rpartition(".")
    owner = module.get_submodule(place)
    free = vars(owner)[_FREE] = _FreeWeights(own_parameters(owner))
    return free.mark(key, name, constraint, unheld)


def follow_mark(module: nn.Module, name: str, param: Tensor | None) -> None:
    """As a module takes a marked weight, see that its copies have the mark too.

    Quantization and `torch.fx` hand a weight to a new module, and leave the record on the old one.
    """
    if param is not None and not torch.compiler.is_compiling() and mark_of(param):
        vars(module)[_FREE] = _FreeWeights(own_parameters(module))


@dataclass(eq=False)
class _FreeWeights:
    """Lives on a module with marked free weights, to mark those of its deep copies as well."""

    parameters: dict[str, Any]

    def mark(self, key: str, label: str, constraint: Constraint, unheld: str) -> Mark:
        note_change()
        vars(stored(self.parameters[key]))[_MARK] = mark = Mark(None, key, constraint, label)
        mark.unheld = unheld
        return mark

    def __deepcopy__(self, memo: dict[int, Any]) -> "_FreeWeights":
        twin = _FreeWeights(deepcopy(self.parameters, memo))
        for key, param in self.parameters.items():
            mark = None if param is None else mark_of(param)
            if mark and not mark_of(twin.parameters[key]):  # a copied `Holder` marks its own
                heir = twin.mark(key, mark.label, mark.constraint, mark.unheld)
                heir.corner = None if mark.trained else mark.corner
        return twin

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return OrderedDict, ()  # a saved module that has no constraint loads anywhere


def _is_copy(new: Tensor, old: Tensor) -> bool:
    return new.shape == old.shape and _begins_with(new, old)


def _begins_with(new: Tensor, old: Tensor) -> bool:
    plain = all(
        t.layout == torch.strided and has_values(t) and not is_sharded(t) for t in (new, old)
    )
    both = tuple(slice(min(sizes)) for sizes in zip(new.shape, old.shape, strict=False))
    return plain and new.ndim == old.ndim and torch.equal(new[both], old[both].to(new))


def all_optimizers() -> list[torch.optim.Optimizer]:
    """Those in the process that have groups of their own. Finding them is as slow as `Places`."""
    found = (o for o in gc.get_objects() if issubclass(type(o), torch.optim.Optimizer))
    return [optimizer for optimizer in found if "param_groups" in vars(optimizer)]


class InOptimizers:
    """The parameters of `all_optimizers`, which are looked for only when they are asked about."""

    @cached_property
    def _ids(self) -> set[int]:
        groups = (group for optimizer in all_optimizers() for group in optimizer.param_groups)
        return {id(p) for group in groups for p in group["params"]}

    def __contains__(self, param: Tensor) -> bool:
        return id(param) in self._ids


@dataclass(eq=False)
class Holder:
    """A module's constrained weights. It lives on the module, and is copied and pickled with it.

    Attributes:
        parameters: the module's own live dict of parameters.
        prefix: words for the module, where its name is not known.
    """

    parameters: dict[str, Any]
    record: dict[str, Constraint]
    prefix: str

    def __post_init__(self) -> None:
        from ._guard import start_guarding  # which reads the holders

        note_change()
        _alive[_count] = self
        self.marks = {key: Mark(self, key, c, self.prefix + key) for key, c in self.record.items()}
        for param in filter(torch.is_tensor, self.parameters.values()):
            vars(param).pop(_MARK, None)
        self.mark_weights()
        start_guarding()

    def mark_weights(self) -> None:
        for key, mark in self.marks.items():
            if (weight := stored(self.parameters.get(key))) is not None and has_values(weight):
                vars(weight)[_MARK] = mark

    def __getstate__(self) -> dict[str, Any]:
        warn_if_saved_off(self.parameters, self.record, self.prefix)  # torch has no hook for this
        return {"parameters": self.parameters, "record": self.record, "prefix": self.prefix}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()


class Places:
    """Where each marked weight is in its model.

    A module doesn't know its parent, so this searches all of Python's objects. That is slow, and
    done only for a warning.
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

    def parameters_around(self, mark: Mark) -> Iterable[Tensor]:
        """Those of the model that the weight is in."""
        model = self._find(mark)[1]
        return () if model is None else model.parameters()

    def _find(self, mark: Mark) -> tuple[str, nn.Module | None]:
        holder = mark.holder()
        return self.found.get(id(holder.parameters if holder else mark), ("", None))
