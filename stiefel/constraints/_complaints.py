"""The guard's words for each fault, with the way out."""

from typing import NamedTuple

from torch.optim import Optimizer

from .._base.warn import warn_the_user
from ._marks import Mark
from ._places import Places
from ._unsuitable import refusal

_ENFORCE = (
    "call stiefel.enforce(optimizer, model) before training, or stiefel.project_(model) after "
    "each step. With a Trainer, add the StiefelCallback of stiefel.integrations. If another "
    "optimizer keeps the weight, leave it out of this one"
)
_ALSO_ENFORCE = (
    "call stiefel.enforce(optimizer, model) with the model that holds it, not a scripted copy. If "
    "you have, something else wrote to the weight: call stiefel.project_(model) after that"
)
_FROM_MODULE = (
    "give the optimizer the model itself and no scripted copy, or its groups and module=model"
)

_OFF = "{names} {is_off} {manifold} (residual {residual:.1e}), since "
_FREE = _OFF + "{optimizer} trains it without its constraint"
_MESSAGES = {
    "moved": _FREE + ": {remedy}",
    "copied": _FREE + ": give the optimizer the weight itself and not a copy, and {remedy}",
    "orphaned": _FREE + ", which was on a module that has been replaced, as torch.fx and resizing "
    "do: call stiefel.constrain on the new model, and {remedy}. To train it free, call "
    "stiefel.unconstrain on it",
    "unrestored": _OFF + "{optimizer} trains it free, though it seems to have been saved "
    "constrained: call keep_constraints on the model that you loaded, before wrapping it. For an "
    "older adapter, call keep_constraints(model, folder, adapter_name) with its adapter's folder",
    "late": "{names} is off {manifold} in each forward pass, since project_ comes between that and "
    "the step of this {optimizer}: call stiefel.project_(model) straight after the step",
    "updated": _OFF + "it is updated by hand, without its constraint: call stiefel.project_(model) "
    "after each update, or train it with one of stiefel's optimizers",
    "pickled": "{names} is being saved free, since its constraint was on a module that has been "
    "replaced: call stiefel.constrain on the new model. To leave it free, call "
    "stiefel.unconstrain on it",
    "frozen": "{names} is frozen and not on {manifold} (residual {residual:.1e}), as loading, "
    "initialising or merging an adapter can leave it: call stiefel.project_(model), or "
    "stiefel.unconstrain to leave it free",
    "missed": "{names} is not being trained, since neither this {optimizer} nor any other "
    "optimizer has stepped it: build the optimizer afterwards, call add_param_group, or step the "
    "optimizer that has it. If it should not train now, freeze it with requires_grad_(False)",
    "cleared": "{names} is not being trained, since its gradient is gone when this {optimizer} "
    "steps: call zero_grad after the last step that follows backward. If it should not train now, "
    "freeze it with requires_grad_(False)",
    "early": "{names} is not being trained, since it is frozen before this {optimizer} steps, "
    "and a constrained step leaves frozen weights alone: call requires_grad_(False) after the step",
    "replaced": "{names} is not being trained, since it was replaced after this {optimizer} was "
    "built, as resizing, assign=True, to_empty and fully_shard do: build the optimizer afterwards",
    "gone": "{names} is constrained and no longer a parameter, so {optimizer} can't train it under "
    "its constraint: leave out pruning, weight_norm or a parametrization of that weight, and use "
    "fully_shard in place of FullyShardedDataParallel",
    "reshaped": "{names} no longer fits {manifold}, so {optimizer} trains it without its "
    "constraint: call stiefel.constrain on it again, and use fully_shard in place of "
    "FullyShardedDataParallel",
}


class Culprit(NamedTuple):
    """What a message says of an optimizer: its name, and how to make it keep a constraint."""

    optimizer: str = ""
    remedy: str = ""

    @classmethod
    def of(cls, optimizer: Optimizer) -> "Culprit":
        name, is_enforced = type(optimizer).__name__, hasattr(optimizer, "_stiefel_enforcer")
        if hasattr(optimizer, "_guarded"):  # one of ours
            return cls(name, _FROM_MODULE)
        return cls(name, _ALSO_ENFORCE if is_enforced else refusal(optimizer) or _ENFORCE)


_NO_OPTIMIZER = Culprit()


def tell(
    fault: str, marks: list[Mark], by: Culprit = _NO_OPTIMIZER, places: Places | None = None
) -> None:
    """Warn once of these weights, if there are any. The figures are those of the first."""
    marks = [mark for mark in marks if not mark.is_lost and fault not in mark.told]
    if not marks:
        return
    places, first = places or Places(), marks[0]
    names = [places.name(mark.successor or mark) for mark in marks]
    for mark in marks:
        mark.told.add(fault)
        if mark.is_lost:
            mark.listener = None
            mark.forget_step()
    others = f" (like {len(names) - 1} more, such as {names[-1]})" if len(names) > 1 else ""
    message = _MESSAGES[fault].format(
        names=names[0] + others,
        is_off="is not on" if first.is_off else "is leaving",
        manifold=first.constraint.geometry.name,
        residual=first.residual,
        **by._asdict(),
    )
    warn_the_user(message)
