"""What all the optimizers share: torch's interface of groups, `step` and saved states."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._base.internals import hooked_on_demand, never_compiled
from .._base.precision import no_inference
from ..constraints._groups import Members, revived
from ..constraints._guard import OwnStep, after_step, before_step
from ..constraints._layout import Constraint
from ..constraints._marks import count_step, note_mended
from ..manifolds import Manifold
from . import _compiling, _gradients, _saving
from ._groups import (
    ADDED,
    Group,
    Settings,
    added,
    constraints_of,
    kept_by,
    params_of,
    require_range,
    without_idle,
)
from ._parameters import check_parameter, look_up, module_group, named
from ._sharded.ranks import refuse_zero_redundancy
from ._step.batch import Batch
from ._step.plan import Plan
from ._stepper import Stepper
from ._watch import ModuleWatch

__all__: list[str] = []

Params = nn.Module | Tensor | Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]


class _ManifoldOptimizer(torch.optim.Optimizer):
    """A subclass adds a rule in `_plan`, and a constructor that names the rule's settings."""

    _default_manifold: ClassVar[Manifold | None] = None
    _module: nn.Module | None = None  # holds the constraints of groups that name no manifold
    _registered = False  # with the compiler, which a capturable group brings about
    _guarded: int | None = None  # the count of news at which the guard last found nothing to do
    profile_hook_step = staticmethod(hooked_on_demand)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor,
        weight_decay: float,
        manifold: Manifold | None,
        maximize: bool,
        capturable: bool,
        settings: dict[str, Any],
        module: nn.Module | None = None,
    ) -> None:
        refuse_zero_redundancy()
        defaults = {
            "lr": lr,
            **without_idle(settings),
            "weight_decay": weight_decay,
            "maximize": maximize,
            "capturable": capturable,
            "manifold": self._default_manifold if manifold is None else manifold,
            "blocks": 1,
            "flatten": False,
            "constraints": None,
            "format": _saving.FORMAT,
        }
        self._start_afresh()
        if module is not None:
            if not isinstance(module, nn.Module):
                raise TypeError(f"module= takes the model, not a {type(module).__name__}")
            self._module = module
        if isinstance(params, nn.Module) or module is not None:
            if manifold is not None:
                raise ValueError(
                    "manifold= is for tensors, since a module holds its own constraints: "
                    "call stiefel.constrain(module, name, manifold)"
                )
            defaults["manifold"] = None  # a group that is added later must name its own
        if isinstance(params, nn.Module):
            params = [module_group(params, self._default_manifold is not None)]
        super().__init__([params] if isinstance(params, Tensor) else params, defaults)

    def _start_afresh(self) -> None:
        """Set up what is no part of the saved state."""
        self._stepper = Stepper(self._plan)
        self._watches: list[ModuleWatch] = []
        self._losses = _gradients.Losses()
        self._loaded_supports: dict[Tensor, tuple[str, str]] = {}  # which the next step checks

    @staticmethod
    def _plan(group: Group, batch: Batch) -> Plan:
        """The rule: a batch's step for the group's settings."""
        raise NotImplementedError

    def _check_settings(self, group: Group) -> None:
        """Raise unless the rule's own settings are valid."""

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, which may carry its own `manifold`, `blocks`, `flatten` and `gain`."""
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise TypeError('a parameter group is a dict with a "params" entry')
        group = Settings({**self.defaults, **param_group})
        group["params"], group["param_names"] = named(group, len(params_of(self.param_groups)))
        group["manifold"] = revived(group["manifold"])
        members = param_group["params"]
        if self._module is not None and group["manifold"] is group["constraints"] is None:
            members = look_up(group, self._module)
        require_range("lr", group["lr"])
        require_range("constrained_lr_scale", group["constrained_lr_scale"])
        require_range("weight_decay", group["weight_decay"])
        added(group, "matmul_precision")
        self._check_settings(group)
        if group["manifold"] is None and group["constraints"] is None:
            raise ValueError(
                f"{type(self).__name__} can't tell the manifold of bare tensors: pass the module "
                "itself and not its .parameters(), or a trainer's groups with module=model, or "
                "give manifold=, such as stiefel.Stiefel()"
            )
        rows = zip(group["params"], group["param_names"], constraints_of(group), strict=True)
        for param, name, constraint in rows:
            # A module's weights may still be loaded, so their values wait for the first step.
            now = group["capturable"] or not isinstance(param, nn.Parameter) or (
                group["constraints"] is None and "param_names" not in param_group
            )  # fmt: skip
            check_parameter(param, name, constraint, values=now)
        super().add_param_group(group)
        self._guarded = None
        if group["capturable"]:
            _compiling.register(self)
        if isinstance(members, Members):
            self._watches.append(ModuleWatch(members))
            note_mended(members)
        with torch.no_grad():
            for param in group["params"]:
                if param.is_sparse and not param.is_coalesced():
                    param.copy_(param.coalesce())

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any] | None = None,
        *,
        loss: Tensor | None = None,
        grads: Tensor | Iterable[Tensor | None] | None = None,
    ) -> Any:
        """Take one step, from `.grad` unless `loss` or `grads` is given. `.grad` is never written.

        Args:
            closure: computes the loss, calls `backward` and returns the loss, as in torch.
            loss: differentiated here, which frees its graph.
            grads: what `torch.autograd.grad` returned, in the order of the parameters.

        Returns:
            The detached `loss`, or what `closure` returned, or None.

        Raises:
            FloatingPointError: a gradient is NaN or infinite. Nothing has changed.
            ValueError: a parameter is off its manifold. Nothing has changed.
        """
        in_graph = self._registered and torch.compiler.is_compiling()
        if in_graph and closure is None and loss is None and _compiling.step(self, grads):
            return None
        return self._step(closure, loss, grads)

    @property
    def skipped_steps(self) -> int:
        """How often a capturable parameter has stayed as it was because of a fault.

        This and `shortened_steps` read the device, and count from when the optimizer was built.
        """
        return self._total(0)

    @property
    def shortened_steps(self) -> int:
        """How often a capturable matrix has had a step of over a radian shortened."""
        return self._total(1)

    def _total(self, column: int) -> int:
        return sum(int(tally[column]) for tally in self._stepper.tallies.values())

    @never_compiled  # under torch.compile this runs as it is, with its guards
    def _step(self, closure: Callable[[], Any] | None, loss: Tensor | None, grads: Any) -> Any:
        if (closure is not None) + (loss is not None) + (grads is not None) > 1:
            raise ValueError("step takes one of closure, loss and grads, not several")
        result = None
        if closure is not None:
            if not callable(closure):
                raise TypeError("step's first argument is a closure: use loss= or grads= by name")
            with torch.enable_grad():
                result = closure()
        for watch in self._watches:
            watch.check(self.param_groups)
        for param, (name, support) in self._loaded_supports.items():
            _saving.require_support(name, support, self._support(param))
        params = params_of(self.param_groups)
        if loss is not None:
            found = self._losses.differentiate(loss, params)
            result = loss.detach()
        elif grads is not None:
            found = _gradients.given(grads, params)
        else:
            found = [p.grad for p in params]
        if self._guarded != (news := count_step()):
            modules = [watch.module for watch in self._watches]
            is_given = loss is not None or grads is not None
            step = OwnStep(kept_by(self.param_groups), found, modules, is_given, loss)
            self._guarded = None if before_step(self, step) else news

        self._stepper.step(self.param_groups, found, self.state)
        if self._guarded is None:
            after_step(self)
        self._loaded_supports = {}
        if loss is not None:
            self._losses.stepped()
        return result

    def state_dict(self) -> dict[str, Any]:
        """The state as tensors and plain data, which `torch.load(weights_only=True)` reads."""
        saved = super().state_dict()
        supports = [list(map(self._support, group["params"])) for group in self.param_groups]
        groups = map(_saving.describe, saved["param_groups"], supports)
        return {**saved, "param_groups": list(groups)}

    def _support(self, param: Tensor) -> str | None:
        """A fingerprint of the places of a sparse tensor's values, or of a sparse layer's."""
        patterns = [watch.pattern(param) for watch in self._watches]
        return _saving.fingerprint(param, next(filter(None, patterns), None))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from `state_dict`. A state that doesn't fit raises and changes nothing."""
        restored: list[_saving.Restored] = []

        def before(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            settings = self.defaults.keys() - {"differentiable", *ADDED}
            restored.append(_saving.restore(saved, self.param_groups, settings, self._support))
            return {**saved, "state": {}}

        def after(_: object) -> None:
            groups, states, self._loaded_supports = restored.pop()
            for live, group in zip(self.param_groups, groups, strict=True):
                own = (*Constraint._fields, "constraints", "param_names")
                live.update({key: group[key] for key in own if key in group})
            self.state.update(states)

        # As hooks, these run inside the user's own: after theirs adapt, and before theirs look.
        with (
            no_inference(),
            self.register_load_state_dict_pre_hook(before),
            self.register_load_state_dict_post_hook(after, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_watches"):  # unpickled; torch also calls this when it loads a state
            self._start_afresh()
        self._stepper.memos, self._stepper.routine = {}, None
        self.param_groups = list(map(Settings, self.param_groups))
        for group in (self.defaults, *self.param_groups):
            group["format"] = _saving.FORMAT
        if any(group["capturable"] for group in self.param_groups):
            _compiling.register(self)
