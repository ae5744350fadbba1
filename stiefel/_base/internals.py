"""Every private torch name that the library uses, so that a new torch has one file to break."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import wraps
from operator import attrgetter
from types import CellType
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    register_optimizer_step_pre_hook,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.hooks import RemovableHandle

DispatchMode = TorchDispatchMode
Convolution = nn.modules.conv._ConvNd

autocast_disabled = torch._C._DisableAutocast
untransformed = torch._C._DisableFuncTorch  # for making tensors that outlive a torch.func call
never_compiled = torch._disable_dynamo  # unlike torch.compiler.disable, it imports no compiler

coo_indices = Tensor._indices  # these two work on uncoalesced tensors too
coo_values = Tensor._values
is_zero_tensor = Tensor._is_zerotensor  # autograd's zeros that have no memory
version = attrgetter("_version")  # counts the writes to a tensor, other than through `.data`
own_modules = attrgetter("_modules")
own_parameters = attrgetter("_parameters")  # the live dict of a module's own parameters

fused_adamw_: Any = torch._fused_adamw_
increment_versions = torch._C._increment_version  # tells autograd of a write to each of a list
next_node_number = torch.autograd._get_sequence_nr


class foreach:
    """Operations on each tensor of a list, in one call."""

    add = torch._foreach_add
    add_ = torch._foreach_add_
    addcdiv_ = torch._foreach_addcdiv_
    addcmul_ = torch._foreach_addcmul_
    div = torch._foreach_div
    div_ = torch._foreach_div_
    lerp_ = torch._foreach_lerp_
    maximum_ = torch._foreach_maximum_
    mul = torch._foreach_mul
    mul_ = torch._foreach_mul_
    norm = torch._foreach_norm
    pow = torch._foreach_pow
    sqrt = torch._foreach_sqrt
    sub = torch._foreach_sub


def copy_all_(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Copy each value to its target, in one call for each dtype."""
    calls: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
    for target, value in zip(targets, values, strict=True):
        if target.is_conj() or value.is_conj() or target.is_neg():  # foreach refuses lazy ones
            torch.ops.aten.copy_(target, value)  # `target.copy_` fails on fake CUDA tensors
        else:
            calls.setdefault(target.dtype, []).append((target, value))
    for pairs in calls.values():
        torch._foreach_copy_([target for target, _ in pairs], [value for _, value in pairs])


def traits_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test of whether its arguments are like these tensors in all but memory and values.

    It is the compiler's own. It sees each one's class, dtype, device, layout, shape, strides,
    `requires_grad` and lazy negation or conjugation, and also autocast, inference and other modes.
    """
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_autocast_enabled() -> bool:
    """Whether autocast is on for any device. torch's own function for that leaves out MPS."""
    return torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")


def has_amx() -> bool:
    """Whether the CPU has Intel's units for products of matrices."""
    return torch.cpu._is_amx_tile_supported()


def mark_static(t: Tensor) -> None:
    """Tell the compiler that `t` stays where it is, which its CUDA graphs need to write to it."""
    torch._dynamo.mark_static_address(t, guard=True)


def node_number(node: Any) -> int:
    """The place of an autograd node among those that its thread has made."""
    return node._sequence_nr()


def will_execute(node: Any) -> bool:
    """Whether the backward pass that is running will reach `node`."""
    return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]


def is_watched(a: Tensor) -> bool:
    """Whether a hook, or `retain_grad`, waits for the gradient of `a`."""
    return a.retains_grad or bool(a._backward_hooks)


class _RebindingHooks(OrderedDict[int, Any]):
    """A tensor's gradient hooks. `owner` finds the tensor, to which no reference may be held."""

    owner: Callable[[], Tensor | None]

    def __setitem__(self, key: int, hook: Any) -> None:
        super().__setitem__(key, hook)
        if (t := self.owner()) is not None and t._backward_hooks is self:
            rebind_hooks(t)

    def __reduce__(self) -> tuple[type, tuple[()]]:  # a user's handle pickles its dict
        return OrderedDict, ()


def add_lasting_hook(owner: Callable[[], Any], hook: Callable[[Tensor], None]) -> RemovableHandle:
    """Hook the gradient of the tensor that `owner` finds, with no harm to the user's own hooks.

    After `swap_tensors` autograd no longer calls a tensor's dict of hooks, though `register_hook`
    still adds to it. So a dict that only we have caused binds itself again when it is added to.
    """
    t = owner()
    if t._backward_hooks is None:
        t._backward_hooks = _RebindingHooks()
    if isinstance(t._backward_hooks, _RebindingHooks):
        t._backward_hooks.owner = owner
    return t.register_hook(hook)


def rebind_hooks(t: Tensor) -> None:
    """Have autograd call the dict from `add_lasting_hook` again, or drop it if it is empty."""
    if isinstance(hooks := t._backward_hooks, _RebindingHooks):
        t._backward_hooks = hooks or None


def state_metadata(state: Any) -> dict[str, dict[str, Any]] | None:
    """What torch saves beside a `state_dict` for each module, the outermost first."""
    return getattr(state, "_metadata", None)


def has_hooks(module: nn.Module) -> bool:
    """Whether any hook of the module's own runs when it is called, or in that call's backward."""
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def convolve(layer: Any, x: Tensor, weight: Tensor) -> Tensor:
    """The convolution that `layer` would do, with its padding, but with no bias."""
    return layer._conv_forward(x, weight, None)


def rnn_weight_names(module: nn.Module) -> list[str]:
    """The names of the parameters of one of torch's recurrent layers, in their first order."""
    return getattr(module, "_flat_weights_names", [])


def source_values(a: Tensor) -> Tensor | None:
    """The values that a CSR or CSC tensor was built from, unless its own gradient is watched."""
    node: Any = a.grad_fn
    if node and node.name() == "SparseCompressedTensorBackward0":
        with suppress(AttributeError, RuntimeError):  # a backward pass may have freed them
            if not is_watched(a):
                return node._saved_values.view(-1)
    return None


def has_values(t: Tensor) -> bool:
    """False for the meta and fake tensors that stand in for real ones."""
    return not t.is_meta and (type(t) in (Tensor, nn.Parameter) or not is_fake(t))


def fsdp_copies() -> Iterator[tuple[Tensor, Tensor, Callable[[], None]]]:
    """Each copy that `fully_shard` has put in a module just now, in the whole process.

    With it come the sharded parameter, and a function that puts that back.
    """
    registry = sys.modules.get("torch.distributed._composable_state")
    for reference in list(registry._module_state_mapping.values()) if registry else ():
        state = reference()
        groups = getattr(state, "_fsdp_param_groups", None)  # older releases of torch have one
        for group in groups or [getattr(state, "_fsdp_param_group", None)]:
            for entry in group.fsdp_params if group and not group.is_sharded else ():
                place = entry._module_info
                yield getattr(place.module, place.param_name), entry.sharded_param, group.reshard


def is_flattened(t: Tensor) -> bool:
    """Whether `t` is a flat parameter of FullyShardedDataParallel, a piece of one or a view."""
    return (hasattr(t, "_fsdp_flattened") and t.ndim == 1) or hasattr(t._base, "_fsdp_flattened")


def is_intercepted() -> bool:
    """Whether the compiler or a mode, such as that of fake tensors, takes torch's operations."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def is_autograd_compiled() -> bool:
    """Whether the backward pass is itself one compiled graph. Ask only while compiling."""
    return torch._dynamo.compiled_autograd.in_compiled_autograd_region


def is_transformed() -> bool:
    """Whether `torch.vmap` or another transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()


def is_forward_mode() -> bool:
    """Whether tensors may be dual numbers."""
    return torch.autograd.forward_ad._current_level >= 0


def no_forward_mode() -> AbstractContextManager[None]:
    """Has operations ignore the tangents of dual numbers."""
    return torch.autograd.forward_ad._set_fwd_grad_enabled(False)


def is_forward_mode_nested() -> bool:
    """Whether one `torch.func.jvp` is running inside another."""
    return torch._functorch.eager_transforms.JVP_NESTING > 1


_own_hooks: set[Callable[..., Any]] = set()


def watch_all_optimizers(hook: Callable[..., Any]) -> None:
    """Call `hook` before every step in the process, though `hooked_on_demand` may skip it."""
    if hook not in _own_hooks:
        _own_hooks.add(hook)
        register_optimizer_step_pre_hook(hook)


def watch_end_of_step(optimizer: Any, hook: Callable[..., Any]) -> None:
    """Call `hook` after each of the optimizer's steps, before the hooks that it has already."""
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)


_HOOKS_WRAPPER = torch.optim.Optimizer.profile_hook_step(print).__code__


def takes_hooks(optimizer: Any) -> bool:
    """False for a wrapper that has skipped `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_state_dict_post_hooks")


def inside_hooks(step: Any) -> CellType | None:
    """The cell with the function that `step` calls between its hooks, or None if it runs none."""
    while step is not None and getattr(step, "__code__", None) != _HOOKS_WRAPPER:
        step = getattr(step, "__wrapped__", None)
    return step and step.__closure__[_HOOKS_WRAPPER.co_freevars.index("func")]


def hooked_on_demand(func: Callable[..., Any]) -> Callable[..., Any]:
    """torch's wrapper of an optimizer's step, skipped while no hook or profiler is watching.

    It takes a quarter of a small step's time.
    """
    hooked = torch.optim.Optimizer.profile_hook_step(func)

    @wraps(func)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        others = len(_global_optimizer_pre_hooks) > len(_own_hooks)
        watched = hooks or others or _global_optimizer_post_hooks
        if watched or torch.compiler.is_compiling() or torch.autograd._profiler_enabled():
            return hooked(self, *args, **kwargs)
        return func(self, *args, **kwargs)

    return wrapper
