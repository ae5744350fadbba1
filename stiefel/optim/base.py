"""What all the optimizers share: parameter groups, the three forms of `step`, and saving."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._base.internals import has_values, hooked_on_demand, mark_static, never_compiled, version
from .._base.precision import full_precision, widen
from ..constraints import _record
from ..constraints._layout import Constraint, is_sharded
from ..manifolds import Manifold
from ..sparse._entries import check_indices
from . import _compiling, _gradients, _saving
from ._groups import ADDED, Group, Settings, constraints_of, names_of, require_range, without_idle
from ._sharded import ranks
from ._step import Operands, Plan, transaction
from ._step.batch import Batch, sort_into_batches
from ._step.overlap import require_separate
from ._watch import ModuleWatch

__all__: list[str] = []

Params = nn.Module | Tensor | Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]


class _ManifoldOptimizer(torch.optim.Optimizer):
    """An optimizer is this, a rule in `_plan`, and a constructor that names the rule's settings."""

    _default_manifold: ClassVar[Manifold | None] = None
    _module: nn.Module | None = None  # holds the constraints of groups that name no manifold
    _registered = False  # with the compiler, which a capturable group brings about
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
        ranks.refuse_zero_redundancy()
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
            params = [self._module_group(params)]
        super().__init__([params] if isinstance(params, Tensor) else params, defaults)

    def _start_afresh(self) -> None:
        """Set up what is no part of the saved state."""
        # For each batch of the last step, by its first parameter: its `_marks` and its scratch.
        self._seen: dict[int, tuple[Any, Tensor | None]] = {}
        self._watches: list[ModuleWatch] = []
        self._losses = _gradients.Losses()
        self._loaded_supports: dict[Tensor, tuple[str, str]] = {}  # which the next step checks
        self._tallies: dict[Tensor, Tensor] = {}

    def _module_group(self, module: nn.Module) -> Group:
        """One group in the order of `module.parameters()`, which `step(grads=...)` relies on."""
        params = _record.Members(module)
        if not params:
            raise ValueError(f"{type(module).__name__} has no parameters to optimize")
        names, _, each = map(list, zip(*params.found, strict=True))
        if self._default_manifold is not None and all(c.geometry.unconstrained for c in each):
            warnings.warn(
                f"no parameter of this {type(module).__name__} is constrained, so nothing will be "
                "kept orthogonal: call stiefel.constrain(layer) before building the optimizer",
                stacklevel=4,
            )
        return {"params": params, "param_names": names, "constraints": each}

    def _plan(self, group: Group, known: dict[str, Any], on: Operands) -> Plan:
        """The rule for the operands that it acts `on`, whose state so far is `known`."""
        raise NotImplementedError

    def _check_settings(self, group: Group) -> None:
        """Raise unless the rule's own settings are valid."""

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, which may carry its own `manifold`, `blocks` and `flatten`."""
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise TypeError('a parameter group is a dict with a "params" entry')
        group = Settings({**self.defaults, **param_group})
        group["params"], group["param_names"] = self._named(group)
        group["manifold"] = _record.revived(group["manifold"])
        members = param_group["params"]
        if self._module is not None and group["manifold"] is group["constraints"] is None:
            members = self._look_up(group, self._module)
        require_range("lr", group["lr"])
        require_range("constrained_lr_scale", group["constrained_lr_scale"])
        require_range("weight_decay", group["weight_decay"])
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
        if group["capturable"]:
            _compiling.register(self)
        if isinstance(members, _record.Members):
            self._watches.append(ModuleWatch(members))
        with torch.no_grad():
            for param in group["params"]:
                if param.is_sparse and not param.is_coalesced():
                    param.copy_(param.coalesce())

    def _look_up(self, group: Group, module: nn.Module) -> _record.Members:
        """Give a trainer's group the names and constraints that its parameters have in `module`."""
        everything = _record.Members(module)
        known = {param: (name, constraint) for name, param, constraint in everything.found}
        if (group["blocks"], group["flatten"]) != (1, False):
            raise ValueError("module= has each parameter's blocks and flatten: leave them out here")
        for param, name in zip(group["params"], group["param_names"], strict=True):
            if param not in known:
                raise ValueError(
                    f"{name} is no parameter of that {type(module).__name__}: pass the module that "
                    'is trained, or put it in a group with its own "manifold"'
                )
        group["param_names"] = [known[param][0] for param in group["params"]]
        group["constraints"] = [known[param][1] for param in group["params"]]
        members = everything.none()
        members.extend(group["params"])
        return members

    def _named(self, group: Group) -> tuple[list[Tensor], list[str]]:
        """A group's parameters, each once, and their names for error messages."""
        given = group["params"]
        if isinstance(given, set | nn.Module):
            raise TypeError(
                f'"params" must be a list of tensors, not a {type(given).__name__}: '
                "stiefel.param_groups(module) makes the groups of a module"
            )
        items = [given] if isinstance(given, Tensor) else list(given)
        names = group.get("param_names", ())
        if len(names) != len(items):
            start = sum(len(known["params"]) for known in self.param_groups)
            names = [f"parameter {start + i}" for i in range(len(items))]
        unique: dict[int, tuple[str, Tensor]] = {}
        for name, item in zip(names, items, strict=True):
            name, param = item if isinstance(item, tuple) else (name, item)
            if not isinstance(param, Tensor):
                raise TypeError(f"{name} must be a tensor, not {type(param).__name__}")
            unique.setdefault(id(param), (name, param))
        return [param for _, param in unique.values()], [name for name, _ in unique.values()]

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
        return sum(int(tally[column]) for tally in self._tallies.values())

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
            watch.check()
        for param, (name, support) in self._loaded_supports.items():
            _saving.require_support(name, support, self._support(param))
        params = [p for group in self.param_groups for p in group["params"]]
        if loss is not None:
            found = self._losses.differentiate(loss, params)
            result = loss.detach()
        elif grads is not None:
            found = _gradients.given(grads, params)
        else:
            found = [p.grad for p in params]

        with _no_inference(), torch.no_grad(), full_precision():
            batches = self._batches(found)
            if any(is_sharded(batch.params[0]) for batch in batches):
                ranks.advance(batches, self.state, self._plan)
            else:
                transaction.advance(batches, self.state)
        self._seen = {id(b.params[0]): (_marks(b.params), b.scratch) for b in batches if not b.idle}
        self._loaded_supports = {}
        if loss is not None:
            self._losses.stepped()
        return result

    def _batches(self, grads: list[Tensor | None]) -> list[Batch]:
        batches, start = [], 0
        for group in self.param_groups:
            end = start + len(group["params"])
            for batch in sort_into_batches(group, grads[start:end], self.state):
                marks, batch.scratch = self._seen.get(id(batch.params[0]), (None, None))
                batch.touched = marks != _marks(batch.params) or not all(batch.states)
                if batch.capturable:
                    batch.tallies = list(map(self._tally, batch.params))
                if batch.geometry.unconstrained or batch.params[0].numel():
                    (batch.prepare_shards if ranks.has_owners(batch) else batch.prepare)(self._plan)
                    batches.append(batch)
            start = end
        return batches

    def _tally(self, param: Tensor) -> Tensor:
        tally = self._tallies.get(param)
        if tally is None:
            tally = torch.zeros(2, dtype=torch.int64, device=param.device)
        self._tallies[param] = tally if tally.device == param.device else tally.to(param.device)
        return self._tallies[param]

    def _prepare_for_graph(self, stepping: tuple[bool, ...]) -> bool:
        """Whether the compiler can take the step. If so, make the state that it will write to."""
        params = [p for group in self.param_groups for p in group["params"]]
        if self._loaded_supports or any(is_sharded(p) or p.layout != torch.strided for p in params):
            return False
        with _no_inference(), torch.no_grad():
            pairs = zip(params, stepping, strict=True)
            batches = self._batches([p.detach() if steps else None for p, steps in pairs])
            if not all(map(_compiling.takes, batches)):
                return False
            require_separate(batches)
            for batch in batches:
                batch.keep_state(self.state)
                for t in (*batch.tallies, *(t for state in batch.states for t in state.values())):
                    mark_static(t)
        return True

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
        states: dict[Tensor, dict[str, Any]] = {}

        def before(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            if len(saved["param_groups"]) != len(self.param_groups):
                raise ValueError(
                    f"the state has {len(saved['param_groups'])} parameter groups and the "
                    f"optimizer {len(self.param_groups)}: build it as it was when saved"
                )
            settings = self.defaults.keys() - {"differentiable", *ADDED}
            for old, live in zip(saved["param_groups"], self.param_groups, strict=True):
                group = _saving.restore_group(old, live, settings)
                groups.append(group)
                each = old["params"], live["params"], names_of(live), constraints_of(live)
                for key, param, name, constraint, support in zip(
                    *each, _saving.supports_of(old), strict=True
                ):
                    if state := saved["state"].get(key):
                        linear = constraint.geometry.linear
                        states[param] = _saving.restore_state(state, param, name, linear)
                        if not group["capturable"]:
                            states[param]["step"] = int(state["step"])
                        if support and param.layout != torch.strided:
                            _saving.require_support(name, support, self._support(param))
                        elif support:  # a layer's pattern may yet be loaded
                            supports[param] = name, support
            return {**saved, "state": {}}

        def after(_: object) -> None:
            for live, group in zip(self.param_groups, groups, strict=True):
                live.update(
                    {k: group[k] for k in (*Constraint._fields, "constraints", "param_names")}
                )
            self.state.update(states)
            self._loaded_supports = supports

        # As hooks, these run inside the user's own: after theirs adapt, and before theirs look.
        groups: list[Group] = []
        supports: dict[Tensor, tuple[str, str]] = {}
        with (
            _no_inference(),
            self.register_load_state_dict_pre_hook(before),
            self.register_load_state_dict_post_hook(after, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_watches"):  # unpickled; torch also calls this when it loads a state
            self._start_afresh()
        self._seen = {}
        self.param_groups = list(map(Settings, self.param_groups))
        for group in (self.defaults, *self.param_groups):
            group["format"] = _saving.FORMAT
        if any(group["capturable"] for group in self.param_groups):
            _compiling.register(self)


def _no_inference() -> AbstractContextManager[Any]:
    """State made under `torch.inference_mode` could not be updated outside it."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


def _marks(params: list[Tensor]) -> list[Any]:
    """What changes when a parameter is written to, other than through `.data`."""
    return [*map(id, params), *map(version, params), params[0].shape]


def check_parameter(param: Tensor, name: str, constraint: Constraint, values: bool) -> None:
    if not param.is_leaf:
        raise ValueError(
            f"{name} is not a leaf tensor, so its .grad would stay empty. Ask for gradients last: "
            "x.to(device).requires_grad_(), not x.requires_grad_().to(device); or use "
            "x.detach().requires_grad_()"
        )
    if constraint == _record.FREE and not param.requires_grad:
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
            x = widen(constraint.load(param.detach()))
            held = param.numel() == 0 or constraint.geometry.holds(x, param.dtype).all()
        if not held:
            residual = _record.residual_of(param, constraint)
            raise ValueError(constraint.geometry.off_message(name, residual, transaction.REMEDY))
