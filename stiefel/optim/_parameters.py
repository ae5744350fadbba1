"""From what a user gives an optimizer to the checked parameters of a group."""

import warnings

import torch
from torch import Tensor, nn

from .._base.internals import has_values
from .._base.precision import full_precision
from ..constraints._groups import Members
from ..constraints._layout import Constraint
from ..constraints._record import FREE
from ..constraints._residuals import residual_of
from ..sparse._entries import check_indices
from ._groups import Group
from ._step.guard import REMEDY


def module_group(module: nn.Module, expects_constraints: bool) -> Group:
    """One group in the order of `module.parameters()`, which `step(grads=...)` relies on."""
    params = Members(module)
    if not params:
        raise ValueError(f"{type(module).__name__} has no parameters to optimize")
    names, _, each = map(list, zip(*params.found, strict=True))
    if expects_constraints and all(c.geometry.unconstrained for c in each):
        warnings.warn(
            f"no parameter of this {type(module).__name__} is constrained, so nothing will be "
            "kept orthogonal: call stiefel.constrain(layer) before building the optimizer",
            stacklevel=4,
        )
    return {"params": params, "param_names": names, "constraints": each}


def look_up(group: Group, module: nn.Module) -> Members:
    """Give a trainer's group the names and constraints that its parameters have in `module`."""
    everything = Members(module)
    known = {param: (name, constraint) for name, param, constraint in everything.found}
    if (group["blocks"], group["flatten"], group["gain"]) != (1, False, 1):
        raise ValueError("module= has each parameter's gain, blocks and flatten: leave them out")
    for param, name in zip(group["params"], group["param_names"], strict=True):
        if param not in known:
            raise ValueError(
                f"{name} is no parameter of that {type(module).__name__}: pass the module that "
                'is trained, or put it in a group with its own "manifold"'
            )
    group["param_names"] = [known[param][0] for param in group["params"]]
    group["constraints"] = [known[param][1] for param in group["params"]]
    return everything.only(group["params"])


def named(group: Group, start: int) -> tuple[list[Tensor], list[str]]:
    """A group's parameters, each once, and their names. Those with none count from `start`."""
    given = group["params"]
    if isinstance(given, set | nn.Module):
        raise TypeError(
            f'"params" must be a list of tensors, not a {type(given).__name__}: '
            "stiefel.param_groups(module) makes the groups of a module"
        )
    items = [given] if isinstance(given, Tensor) else list(given)
    names = group.get("param_names", ())
    if len(names) != len(items):
        names = [f"parameter {start + i}" for i in range(len(items))]
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, item in zip(names, items, strict=True):
        name, param = item if isinstance(item, tuple) else (name, item)
        if not isinstance(param, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(param).__name__}")
        unique.setdefault(id(param), (name, param))
    return [param for _, param in unique.values()], [name for name, _ in unique.values()]


def warn_if_geoopt(param: Tensor, name: str, optimizer: object = None) -> None:
    """Warn if `param`, which we leave free, has a geoopt manifold that `optimizer` won't keep."""
    manifold = getattr(param, "manifold", None)
    kind = type(manifold).__name__
    if _is_geoopts(manifold) and kind != "Euclidean" and not _is_geoopts(optimizer):
        warnings.warn(
            f"{name} is on geoopt's {kind}, which only geoopt's optimizers keep, so this one "
            "trains it free: call stiefel.constrain(model, name, manifold) before building the "
            "optimizer, or give that parameter to one of geoopt's alone",
            stacklevel=2,
        )


def _is_geoopts(value: object) -> bool:
    return any(cls.__module__.startswith("geoopt.") for cls in type(value).__mro__)


def check_parameter(param: Tensor, name: str, constraint: Constraint, values: bool) -> None:
    """Raise unless `param` can be stepped, and with `values` unless it is on its manifold."""
    if not param.is_leaf:
        raise ValueError(
            f"{name} is not a leaf tensor, so its .grad would stay empty. Ask for gradients last: "
            "x.to(device).requires_grad_(), not x.requires_grad_().to(device); or use "
            "x.detach().requires_grad_()"
        )
    if constraint == FREE:
        warn_if_geoopt(param, name)
    if constraint == FREE and not param.requires_grad:
        return  # frozen, and perhaps quantized to integers
    constraint.check(param, name)
    expanded = param.layout == torch.strided and any(
        stride == 0 and size > 1 for stride, size in zip(param.stride(), param.shape, strict=True)
    )
    lazy = param.is_conj() and constraint.geometry.linear
    if (expanded and param.numel()) or lazy or param.is_inference():
        raise ValueError(
            f"{name} is expanded, lazily conjugated or made in inference mode, so it can't be "
            "updated in place: use x.detach().clone().requires_grad_()"
        )
    if param.layout != torch.strided and has_values(param):
        check_indices(param, name)
    if values and has_values(param) and not constraint.geometry.unconstrained:
        with full_precision():
            x = constraint.load(param.detach())
            held = param.numel() == 0 or constraint.holds(x, param.dtype).all()
        if not held:
            residual = residual_of(param, constraint)
            raise ValueError(constraint.off_message(name, residual, REMEDY))
