"""Makes any torch optimizer keep a module's constraints.

For one step the optimizer gets a stand-in for each constrained weight: a copy in at least single
precision, with the Riemannian gradient and the weight's own state. What it does to the copy is the
direction of one of our steps. So a weight is never off its manifold, even if that step fails.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._base.internals import never_compiled
from ..._base.names import plain_name
from ..._base.precision import full_precision
from ...constraints._marks import note_mended
from ...constraints._record import constrained, require_module
from .._groups import Group, Precision, kept_by, require_choice
from .._step.signals import Uninterrupted
from ..base import _ManifoldOptimizer
from . import foreign
from .follower import Follower
from .intercept import Step, intercept

_Optimizer = TypeVar("_Optimizer", bound=Optimizer)


def enforce(
    optimizer: _Optimizer, module: nn.Module, *, matmul_precision: Precision | None = None
) -> _Optimizer:
    """Make `optimizer` keep the constraints of `module`, from its next step on.

    It sees each constrained weight's Riemannian gradient and no weight decay, and its move is made
    tangent and retracted. A NaN in any gradient, or a weight off its manifold, raises before
    anything changes. Step hooks see the weights and gradients themselves.

    Args:
        matmul_precision: that of the retraction, as for `StiefelSGD`. It is "highest" until given.

    Returns:
        `optimizer` itself. A copy or a pickle of it is not enforced, so enforce that again.
    """
    require_module(module, "enforce")
    if matmul_precision is not None:
        require_choice("matmul_precision", matmul_precision)
    inner = foreign.unwrapped(optimizer)
    if isinstance(inner, _ManifoldOptimizer):
        _require_agreement(inner, module)
        for group in (inner.defaults, *inner.param_groups) if matmul_precision else ():
            group["matmul_precision"] = matmul_precision
        return optimizer
    foreign.require_suitable(inner)
    enforcer = vars(inner).get("_stiefel_enforcer") or _Enforcer()
    enforcer.follower.search(inner, module)
    enforcer.follower.precision = matmul_precision or enforcer.follower.precision
    note_mended(p for p, known in enforcer.follower.known.items() if known)
    # Another optimizer may have the constrained weights, and this one the rest.
    has_any = any(not c.geometry.unconstrained for _, _, c in constrained(module))
    if not (has_any and any(enforcer.follower.known.values())):
        warnings.warn(
            f"this {type(inner).__name__} has no constrained parameter of that "
            f"{type(module).__name__}, so nothing will be kept orthogonal: call stiefel.constrain, "
            "and build the optimizer from the same module",
            stacklevel=2,
        )
    if "_stiefel_enforcer" not in vars(inner):
        inner.register_state_dict_post_hook(foreign.shield_precision)
        # A flattened distributed checkpoint has lost the shield that it was saved with.
        inner.register_load_state_dict_pre_hook(foreign.shield_precision)
        intercept(inner)
        vars(inner)["_stiefel_enforcer"] = enforcer
    return optimizer


class _Enforcer:
    """Takes the steps of one optimizer.

    Attributes:
        lending: whether the optimizer has the stand-ins now.
    """

    def __init__(self) -> None:
        self.follower, self.lending = Follower(), False

    def keeps(self, param: Tensor) -> bool:
        return param in self.follower.constrained

    @never_compiled
    def step(self, optimizer: Optimizer, plain: Step, args: Any, kwargs: dict[str, Any]) -> Any:
        """The optimizer's `plain` step on the stand-ins, and then ours on the weights."""
        intercept(optimizer)  # torch hooks a parent class only once it has an instance of its own
        args, kwargs = foreign.with_closure_done(optimizer, args, kwargs)
        self.follower.update(optimizer)
        # GradScaler leaves it to a fused optimizer to skip a step.
        if getattr(optimizer, "found_inf", False):
            with self._lent(optimizer, {}):
                return plain(optimizer, *args, **kwargs)
        with Uninterrupted():
            with torch.inference_mode(False), torch.no_grad(), full_precision():
                stand_ins = self.follower.stand_ins(optimizer)
            with self._lent(optimizer, stand_ins):
                result = plain(optimizer, *args, **kwargs)
            if stand_ins:
                self.follower.follow(stand_ins, optimizer.state)
            foreign.unscale_gradients(optimizer, stand_ins)
        return result

    @contextmanager
    def _lent(self, optimizer: Optimizer, stand_ins: dict[Tensor, Tensor]) -> Iterator[None]:
        """Give the optimizer the stand-ins, and hide the gradients of all constrained weights."""
        grads = {param: param.grad for param in self.follower.constrained}
        # Some optimizers pair a group's parameters, or count the groups. So a stand-in leaves its
        # weight's place only to escape the group's decay.
        places = [(g, g["params"]) for g in optimizer.param_groups if not g.get("weight_decay")]
        groups = self._groups(
            [g for g in optimizer.param_groups if g.get("weight_decay")], stand_ins
        )
        try:
            self.lending = True
            optimizer.param_groups.extend(groups)
            for group, params in places:
                group["params"] = [stand_ins.get(p, p) for p in params]
            for param in grads:
                param.grad = None
            for param, stand_in in stand_ins.items():
                optimizer.state[stand_in] = optimizer.state.get(param, {})
            yield
        finally:
            self.lending = False
            for group, params in places:
                group["params"] = params
            extra = set(map(id, groups))
            optimizer.param_groups[:] = [g for g in optimizer.param_groups if id(g) not in extra]
            for param, grad in grads.items():
                param.grad = grad
            for param, stand_in in stand_ins.items():
                if state := optimizer.state.pop(stand_in, None):
                    optimizer.state[param] = state

    def _groups(self, decaying: list[Group], stand_ins: dict[Tensor, Tensor]) -> list[Group]:
        """Groups for the stand-ins, with the settings of their weights."""
        groups = []
        for group, decays in product(decaying, (False, True)):
            params = (p for p in group["params"] if (p in self.follower.like_free) == decays)
            if own := [stand_ins[p] for p in params if p in stand_ins]:
                groups.append({**group, "params": own})
                if not decays:
                    groups[-1]["weight_decay"] = 0.0
        return groups


def _require_agreement(optimizer: _ManifoldOptimizer, module: nn.Module) -> None:
    """Raise unless one of our own optimizers, which need no help, has the module's constraints."""
    own = kept_by(optimizer.param_groups)
    for name, param, constraint in constrained(module):
        if own.get(param, constraint) != constraint:
            raise ValueError(
                f"this {type(optimizer).__name__} was built without the constraint of "
                f"{plain_name(name, module)}: "
                "give it the module itself, or its groups and module=..., after constraining"
            )
