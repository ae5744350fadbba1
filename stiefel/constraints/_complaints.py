"""The guard's words for each fault, with the way out."""

from torch.optim import Optimizer

from .._base.warn import warn_the_user

_ENFORCE = (
    "call stiefel.enforce(optimizer, model) before training, or stiefel.project_(model) after "
    "each step. With a Trainer, add the StiefelCallback of stiefel.integrations"
)
_ALSO_ENFORCE = (
    "call stiefel.enforce(optimizer, model) with the model that holds it, not a scripted copy. If "
    "you have, something else wrote to the weight: call stiefel.project_(model) after that"
)
_FROM_MODULE = (
    "give the optimizer the model itself and no scripted copy, or its groups and module=model"
)

_OFF = "{names} is not on {manifold} (residual {residual:.1e}), since {optimizer} trains it "
_MESSAGES = {
    "moved": _OFF + "without its constraint: {remedy}",
    "orphaned": _OFF + "without its constraint, which was on a module that has been replaced, as "
    "torch.fx and resizing do: call stiefel.constrain on the new model, and {remedy}. To train it "
    "free, call stiefel.unconstrain before replacing the module",
    "unrestored": _OFF + "free, though it seems to have been saved constrained: call "
    "keep_constraints(model, folder, adapter_name) with its adapter's folder",
    "frozen": "{names} is frozen and not on {manifold} (residual {residual:.1e}), as loading, "
    "initialising or merging an adapter can leave it: call stiefel.project_(model), or "
    "stiefel.unconstrain to leave it free",
    "missed": "{names} is not being trained, since neither this {optimizer} nor any other "
    "optimizer holds it: build the optimizer afterwards, call add_param_group, or if it "
    "should not train, freeze it with requires_grad_(False)",
    "replaced": "{names} is not being trained, since it was replaced after this {optimizer} was "
    "built, as resizing, assign=True, to_empty and fully_shard do: build the optimizer afterwards",
    "gone": "{names} is constrained and no longer a parameter, so {optimizer} can't train it under "
    "its constraint: leave out pruning, weight_norm or a parametrization of that weight, and use "
    "fully_shard in place of FullyShardedDataParallel",
    "reshaped": "{names} no longer fits {manifold}, so {optimizer} trains it without its "
    "constraint: call stiefel.constrain on it again, and use fully_shard in place of "
    "FullyShardedDataParallel",
}


def complain(
    fault: str,
    names: list[str],
    optimizer: Optimizer,
    manifold: str,
    residual: float | None,
    is_held: bool,
) -> None:
    """Warn of the weights `names`. The last three arguments describe the first of them."""
    remedy = _ALSO_ENFORCE if hasattr(optimizer, "_stiefel_enforcer") else _ENFORCE
    if hasattr(optimizer, "_guarded"):  # one of ours
        remedy = _FROM_MODULE
    if not is_held:
        remedy = "give the optimizer the weight itself and not a copy, and " + remedy
    others = f" (like {len(names) - 1} more, such as {names[-1]})" if len(names) > 1 else ""
    message = _MESSAGES[fault].format(
        names=names[0] + others,
        manifold=manifold,
        residual=residual,
        optimizer=type(optimizer).__name__,
        remedy=remedy,
    )
    warn_the_user(message)
