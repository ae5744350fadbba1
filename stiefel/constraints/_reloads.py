"""Warns of constraints that get lost between saving a model and loading it.

A state holds no constraints, but its metadata lists the constrained names, in the entry of each
constrained module. So whichever of them is still constrained on loading learns of the others.
"""

from inspect import currentframe
from traceback import walk_stack
from typing import Any

import torch
from torch import nn

from .._base.internals import state_metadata
from .._base.names import plain_name
from .._base.warn import warn_the_user
from ._holders import holder_of
from ._layout import stored
from ._marks import Mark, mark_of, note_news
from ._places import Places

_NAMES = "stiefel_constrained_v1"

# For each load since the last step: a mark in the model, and the names that no module has claimed.
_loads: dict[int, tuple[Mark, set[str]]] = {}


def note_saved(module: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """The hook after a constrained module has given its state. Pickles name this."""
    names = [prefix + key for key in _marks_of(module)]
    if not names or torch.compiler.is_compiling():
        return
    entries = state_metadata(state)
    outermost = next(iter(entries.values())) if entries else {}
    is_first = _NAMES not in outermost  # and so the stack is walked once for a state
    metadata[_NAMES] = outermost.setdefault(_NAMES, [])
    metadata[_NAMES] += names
    if is_first and _is_saved_without_constraints():
        warn_the_user(
            "save_pretrained is dropping this model's constraints, so it will train free once it "
            "is loaded: call keep_constraints(model) of stiefel.integrations.transformers first, "
            "or give the Trainer its StiefelCallback"
        )


def note_loaded(module: nn.Module, state: Any, prefix: str, metadata: Any, *_: Any) -> None:
    """The hook before a constrained module takes its state. Pickles name this."""
    if (marks := _marks_of(module)) and (names := metadata.get(_NAMES)):
        first = next(iter(marks.values()))
        if id(names) not in _loads or not _loads[id(names)][0].holder():
            _loads[id(names)] = first, set(names)
        _loads[id(names)][1].difference_update(prefix + key for key in marks)
        note_news()


def warn_of_lost() -> None:
    """Warn of weights that were saved constrained, and are free as training begins."""
    while _loads:
        mark, names = _loads.popitem()[1]
        if not names or "reloaded" in mark.told or (model := Places().model(mark)) is None:
            continue
        mark.told.add("reloaded")  # the search is too slow for a loop that loads at each step
        params = {plain_name(name, model): stored(p) for name, p in model.named_parameters()}
        found = ((name, params.get(name)) for name in sorted(map(plain_name, names)))
        if lost := [n for n, p in found if p is not None and p.requires_grad and not mark_of(p)]:
            warn_the_user(
                f"{', '.join(lost[:3])} was constrained in the state that was loaded, and now "
                "trains free: call stiefel.constrain on it as before. After Lightning's "
                "load_from_checkpoint, call stiefel.set_constraints(model, "
                "checkpoint['stiefel_constraints'])"
            )


def _marks_of(module: nn.Module) -> dict[str, Mark]:
    holder = holder_of(module)
    return holder.marks if holder else {}


def _is_saved_without_constraints() -> bool:
    """Whether Hugging Face's `save_pretrained` wants the state, and ours has not called that."""
    callers = {
        (frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_name)
        for frame, _ in walk_stack(currentframe())
    }
    theirs = {("transformers", "save_pretrained"), ("peft", "save_pretrained")}
    return bool(callers & theirs) and ("stiefel", "_save") not in callers
