"""Makes any torch optimizer keep a module's constraints, through its step hooks.

For one step the optimizer gets a stand-in for each constrained weight: a copy in at least single
precision, with the Riemannian gradient and the weight's own state. What it does to the copy is the
direction of one of our steps. So a weight is never off its manifold, even if that step fails.
"""

import warnings
from inspect import currentframe
from itertools import product
from traceback import walk_stack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._base.internals import never_compiled
from ..._base.precision import full_precision
from ...constraints._record import constrained, edit_count, require_module
from .._groups import kept_by, params_of
from ..base import _ManifoldOptimizer
from . import foreign
from .follower import Follower

_Optimizer = TypeVar("_Optimizer", bound=Optimizer)


def enforce(optimizer: _Optimizer, module: nn.Module) -> _Optimizer:
    """Make `optimizer` keep the constraints of `module`, from its next step on.

    It sees each constrained weight's Riemannian gradient and no weight decay, and its move is made
    tangent and retracted. A NaN in any gradient, or a weight off its manifold, raises before
    anything changes.

    Returns:
        `optimizer` itself. A copy or a pickle of it has no hooks, so enforce that again.
    """
    require_module(module, "enforce")
    inner = foreign.unwrapped(optimizer)
    if isinstance(inner, _ManifoldOptimizer):
        _require_agreement(inner, module)
        return optimizer
    foreign.require_suitable(inner)
    enforcer = vars(inner).get("_stiefel_enforcer")
    modules = [module] if enforcer is None else [*enforcer.modules, module]
    if not Follower(inner, modules).constrained:
        warnings.warn(
            f"this {type(inner).__name__} has no constrained parameter of that "
            f"{type(module).__name__}, so nothing will be kept orthogonal: call stiefel.constrain, "
            "and build the optimizer from the same module",
            stacklevel=2,
        )
    if enforcer is None:
        enforcer = vars(inner)["_stiefel_enforcer"] = _Enforcer(inner)
    enforcer.modules, enforcer.marks = list(dict.fromkeys(modules)), None
    return optimizer


class _Enforcer:
    """The hooks of one optimizer.

    Attributes:
        lent: during a step, each constrained weight's stand-in and gradient.
        groups: and the groups that hold the stand-ins.
    """

    modules: list[nn.Module]
    follower: Follower

    def __init__(self, optimizer: Optimizer) -> None:
        self.marks: Any = None
        self.lent: dict[Tensor, tuple[Tensor, Tensor | None]] = {}
        self.groups: list[dict[str, Any]] = []
        self.nested = 0
        optimizer.register_step_pre_hook(self.before)
        optimizer.register_step_post_hook(self.after)
        optimizer.register_state_dict_pre_hook(self.take_back)
        optimizer.register_load_state_dict_pre_hook(lambda optimizer, _: self.take_back(optimizer))
        optimizer.register_state_dict_post_hook(foreign.shield_precision)
        # A flattened distributed checkpoint has lost the shield that it was saved with.
        optimizer.register_load_state_dict_pre_hook(foreign.shield_precision)

    @never_compiled
    def before(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.lent and _is_nested(optimizer):
            self.nested += 1  # a subclass's step has called its parent's
            return None
        self.take_back(optimizer)  # from a step that raised
        args, kwargs = foreign.with_closure_done(args, kwargs)
        # GradScaler leaves it to a fused optimizer to skip a step.
        if (found_inf := getattr(optimizer, "found_inf", None)) is None or not found_inf:
            self._lend(optimizer)
        return args, kwargs

    @never_compiled
    def after(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        if self.nested:
            self.nested -= 1
        elif self.lent:
            stand_ins = {param: stand_in for param, (stand_in, _) in self.lent.items()}
            for param, (_, grad) in self.lent.items():
                param.grad = grad
            self.take_back(optimizer)
            self.follower.follow(stand_ins, optimizer.state)

    def take_back(self, optimizer: Optimizer) -> None:
        """Take the stand-ins out of the optimizer's groups and state."""
        extra = set(map(id, self.groups))
        optimizer.param_groups[:] = [g for g in optimizer.param_groups if id(g) not in extra]
        for param, (stand_in, _) in self.lent.items():
            if state := optimizer.state.pop(stand_in, None):
                optimizer.state[param] = state
        self.lent, self.groups, self.nested = {}, [], 0

    def _lend(self, optimizer: Optimizer) -> None:
        """Give the optimizer the stand-ins, in groups of their own."""
        if self.marks != (marks := [edit_count(), *map(id, params_of(optimizer.param_groups))]):
            self.follower, self.marks = Follower(optimizer, self.modules), marks
        with torch.inference_mode(False), torch.no_grad(), full_precision():
            stand_ins = self.follower.stand_ins(optimizer)
        for group, decays in product(optimizer.param_groups, (False, True)):
            params = (p for p in group["params"] if (p in self.follower.like_free) == decays)
            if own := [stand_ins[p] for p in params if p in stand_ins]:
                self.groups.append({**group, "params": own})
                if "weight_decay" in group and not decays:
                    self.groups[-1]["weight_decay"] = 0.0
        for param, stand_in in stand_ins.items():
            self.lent[param], param.grad = (stand_in, param.grad), None
            optimizer.state[stand_in] = optimizer.state.get(param, {})
        optimizer.param_groups.extend(self.groups)


def _is_nested(optimizer: Optimizer) -> bool:
    """Whether this step was called from another step of the same optimizer.

    torch runs no hook when a step raises. So stand-ins that are still lent may mean either that or
    a subclass that calls its parent's step, and only the stack can tell which.
    """
    frames = (frame for frame, _ in walk_stack(currentframe()))
    steps = (f for f in frames if f.f_code.co_qualname.startswith("Optimizer.profile_hook_step"))
    return sum(frame.f_locals.get("self") is optimizer for frame in steps) > 1


def _require_agreement(optimizer: _ManifoldOptimizer, module: nn.Module) -> None:
    """Raise unless one of our own optimizers, which need no hooks, has the module's constraints."""
    own = kept_by(optimizer.param_groups)
    for name, param, constraint in constrained(module):
        if own.get(param, constraint) != constraint:
            raise ValueError(
                f"this {type(optimizer).__name__} was built without the constraint of {name}: "
                "give it the module itself, or its groups and module=..., after constraining"
            )
