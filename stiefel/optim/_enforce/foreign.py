"""What `enforce` must know about other people's optimizers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._base.internals import inside_hooks, takes_hooks
from ..._base.precision import working
from ..._base.warn import warn_the_user
from ...constraints._layout import is_sharded, local
from ...constraints._unsuitable import refusal

MASTER = "stiefel_master"
_EXACT = "stiefel_exact_v1"

_WRAPPERS = {"AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"}


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate and Lightning."""
    while not _WRAPPERS.isdisjoint(cls.__name__ for cls in type(optimizer).__mro__):
        optimizer = optimizer.optimizer
    return optimizer


def require_suitable(optimizer: Any) -> None:
    name = type(optimizer).__name__
    if reason := refusal(optimizer):
        raise TypeError(reason)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"expected a torch optimizer, not a {name}: call stiefel.enforce(optimizer, model)"
        )
    if inside_hooks(type(optimizer).step) is None or not takes_hooks(optimizer):
        raise TypeError(
            f"{name} can't keep a constraint, since it doesn't run torch's step hooks. If it only "
            "passes the step on to another optimizer, enforce that one"
        )
    if optimizer.defaults.get("differentiable"):
        raise ValueError("a constrained step keeps no graph: leave out differentiable=True")


def require_dense(optimizer: Optimizer, param: Tensor, name: str) -> None:
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise TypeError(
            f"SparseAdam can't keep the constraint of {name}, whose Riemannian gradient is dense. "
            "Use Adam"
        )
    if param.layout != torch.strided:
        raise TypeError(
            f"{name} is a sparse tensor, whose support {type(optimizer).__name__} can't keep: use "
            "one of stiefel's optimizers, or stiefel.nn.SparseLinear, which suits any"
        )


def with_closure_done(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments of `step`, with its closure run and replaced by one that gives the result."""
    closure = args[0] if args else kwargs.get("closure")
    if closure is None:
        return args, kwargs
    with torch.enable_grad():
        results = [closure()]

    def once() -> Any:
        if not results:
            raise TypeError(
                f"{type(optimizer).__name__} can't keep a constraint, since it evaluates the loss "
                "more than once a step. Use another optimizer, or stiefel.minimize"
            )
        return results.pop()

    if args:
        return (once, *args[1:]), kwargs
    return args, {**kwargs, "closure": once}


def unscale_gradients(optimizer: Optimizer, params: Iterable[Tensor]) -> None:
    """Divide by GradScaler's factor, as a fused optimizer has done with the gradients it saw."""
    scale = getattr(optimizer, "grad_scale", None)
    if scale is not None:
        for grad in (local(param.grad).detach() for param in params):
            grad.div_(scale.to(grad.device))


def shield_precision(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Save the single-precision state of a half-precision weight so that loading won't round it.

    torch casts each tensor to its parameter's dtype, unless its key is "step". A hook could undo
    that, but a trainer may load the state before `enforce` is called.
    """
    saved["state"] = dict(saved["state"])
    for key, state in saved["state"].items():
        if MASTER in state and _EXACT not in state:
            exact = {k: {"step": t} for k, t in state.items() if k != "step" and torch.is_tensor(t)}
            saved["state"][key] = {**state, _EXACT: exact}


def widened_state(state: dict[str, Any], param: Tensor) -> Tensor | None:
    """Bring a half-precision weight's state to single precision, and give its master copy."""
    if state and MASTER not in state and is_sharded(param):
        warn_the_user(
            "the state of a sharded half-precision weight has no float32 master, so it goes on "
            "from rounded values. A distributed checkpoint loads only what the optimizer has: "
            "call stiefel.enforce before loading one"
        )
    for key, shielded in state.pop(_EXACT, {}).items():
        state[key] = shielded["step"].to(param.device, copy=True)
    # What is in half precision beside a wide master is so by the optimizer's own choice.
    is_rounded = state.get(MASTER, param).dtype == param.dtype
    for key, value in state.items():
        if is_rounded and isinstance(value, Tensor) and value.dtype == param.dtype:
            state[key] = value.to(working(param.dtype))
    master = state.get(MASTER)
    return master if master is not None and master.shape == param.shape else None


def narrow_state(state: dict[str, Any], param: Tensor) -> None:
    """Undo `widened_state`, for a weight that is no longer constrained."""
    if state.pop(MASTER, None) is not None:
        state.pop(_EXACT, None)
        for key, value in state.items():
            if key != "step" and isinstance(value, Tensor) and value.dtype == working(param.dtype):
                state[key] = value.to(param.dtype)
