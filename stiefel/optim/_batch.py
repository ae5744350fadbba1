"""Parameters that step together, as the tensors that the rules work on.

This is where shards, flattened kernels, sparse values and master copies are dealt with, so that
the rules see plain tensors in the working precision. Nothing changes before `store` or `finish`.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from .._layout import Constraint, is_sharded
from .._precision import working
from ._rule import Group, Rule
from ._saving import constraints_of, names_of

RuleFactory = Callable[[Group, int | Tensor, dict[str, Any], bool], Rule]
Member = tuple[Tensor, str, Tensor, dict[str, Any]]  # a parameter, its name, gradient and state

_traits = attrgetter("shape", "dtype", "device", "layout")


def sort_into_batches(
    group: Group, grads: list[Tensor | None], states: dict[Tensor, dict[str, Any]]
) -> Iterable[tuple[Constraint, list[Member]]]:
    """The group's parameters that have a gradient, sorted into those that can step together."""
    params, names, capturable = group["params"], names_of(group), group["capturable"]
    batches: dict[tuple[Any, ...], tuple[Constraint, list[Member]]] = {}
    kinds: list[Constraint] = []  # a list, because a user's manifold need not be hashable
    last = None
    for p, name, g, constraint in zip(params, names, grads, constraints_of(group), strict=True):
        if g is None or (not p.requires_grad and isinstance(p, nn.Parameter)):
            continue
        if constraint is not last:
            last, manifold = constraint, constraint.manifold
            if constraint not in kinds:
                kinds.append(constraint)
            kind = kinds.index(constraint)
        form: Any = p.shape
        if manifold._free and not capturable:
            form = getattr(p, "device_mesh", None)
        elif not manifold._stacks or len(form) < 2:
            form = id(p)
        state = states.get(p) or {}
        count = None if capturable else state.get("step")
        key = (kind, form, type(p), p.dtype, p.device, count, len(state))
        batches.setdefault(key, (constraint, []))[1].append((p, name, g, state))
    return batches.values()


class Batch:
    """Parameters with one group, constraint, dtype, device and step count, and if curved one shape.

    Attributes:
        xs, gs: each parameter's numbers and their gradient.
        state: for each name that the rule asks for, each parameter's tensor.
        direct: whether `xs` and `state` are the stored tensors, so that `store` is not needed.
        touched: whether the user may have written to a parameter since its last step.
        scratch: memory that the kernel keeps from one step to the next.
    """

    def __init__(self, group: Group, constraint: Constraint, members: list[Member]) -> None:
        self.group, self.constraint, self.manifold = group, constraint, constraint.manifold
        columns: Iterable[list[Any]] = map(list, zip(*members, strict=True))
        self.params, self.names, self.gs, self.states = columns
        self.touched = True
        self.scratch: Tensor | None = None

    def prepare(self, make_rule: RuleFactory) -> None:
        """Set up the rule and its tensors."""
        first = self.params[0]
        self.dtype = working(first.dtype)
        self.direct = (
            type(first) in (Tensor, nn.Parameter)
            and self.dtype == first.dtype
            and self.constraint[1:] == (1, False)
        )
        if self.touched:
            self.constraint.check(first, self.names[0])
        self.xs = self._homes = self.params
        if any(map(Tensor._is_zerotensor, self.gs)):  # autograd's zeros that have no memory
            self.gs = [g.new_zeros(g.shape) if g._is_zerotensor() else g for g in self.gs]
        if not (self.direct and first.layout == torch.strided and self._fit(self.gs, self.params)):
            self.gs = list(map(self._load_gradient, self.gs, self.params, self.names))
        if not self.direct:
            self.xs = [self.constraint.load(p) for p in self.params]
        if self.manifold._flat and not self.manifold._free:
            self.wholes = self.xs
            self.xs, self.gs = map(list, zip(*map(self.manifold._coordinates, self.xs, self.gs)))  # noqa: B905
            if first.layout != torch.strided:
                self._homes = self.xs

        self._fresh: list[tuple[dict[str, Any], str, Any]] = []
        self._stored: dict[str, list[Tensor]] = {}
        self.rule = make_rule(self.group, self._next_step(), self.states[0], self.manifold._flat)
        self.state = {name: self._load_buffer(name) for name in self.rule.buffers}
        self.state |= {name: self._load_moment(name) for name in self.rule.moments}
        if self.dtype != first.dtype:
            # An entry that no longer rounds from its master was overwritten by the user.
            masters = self._load_buffer("master")
            self.xs = [
                torch.where(master.to(x.dtype) == x, master, x)
                for master, x in zip(masters, self.xs, strict=True)
            ]

    def store(self, xs: list[Tensor], state: dict[str, list[Tensor]]) -> None:
        """Write new values to the parameters and their state."""
        updates = [(self._homes, xs), *((self._stored[name], state[name]) for name in state)]
        if "master" in self._stored:
            updates.append((self._stored["master"], xs))
        for targets, values in updates:
            if self.direct and not self.dtype.is_complex:  # foreach refuses lazy conjugates
                torch._foreach_copy_(targets, values)
            else:
                for target, value in zip(targets, values, strict=True):
                    self.constraint.store(target, value)

    def finish(self, moved: Tensor | None = None) -> None:
        """Count the step, for the `moved` parameters of a capturable group, and keep new state."""
        for state, name, value in self._fresh:
            state[name] = value
        if moved is None:
            for state in self.states:
                state["step"] = self.rule.step
        else:
            torch._foreach_add_(self._counts, moved.long().unbind())
        torch.autograd.graph.increment_version(self.params)

    def spread(self, values: Tensor) -> Tensor:
        """One value a parameter, shaped to broadcast against `stack(xs)`."""
        return values.reshape(() if len(values) == 1 else (-1, *[1] * self.xs[0].ndim))

    def _fit(self, tensors: list[Any], likes: list[Tensor]) -> bool:
        """Whether each tensor is of its like's kind. With many parameters, this is a hot loop."""
        if self.manifold._free:
            return list(map(_traits, tensors)) == list(map(_traits, likes))
        return list(map(_traits, tensors)) == [_traits(likes[0])] * len(tensors)

    def _next_step(self) -> int | Tensor:
        if not self.group["capturable"]:
            return int(self.states[0].get("step", 0)) + 1
        device = self.xs[0].device
        self._counts = []
        for state in self.states:
            count = state.get("step", 0)
            if not isinstance(count, Tensor) or count.device != device:
                count = torch.full((), int(count), device=device)
                self._fresh.append((state, "step", count))
            self._counts.append(count)
        return self.spread(torch.stack(self._counts) + 1).to(self.dtype.to_real())

    def _load_gradient(self, g: Any, param: Any, name: str) -> Tensor:
        if (
            g.shape != param.shape
            or g.device != param.device
            or g.is_complex() > param.is_complex()
        ):
            raise ValueError(
                f"{name} is {_summary(param)}, and its gradient {_summary(g)}: pass the gradients "
                "in the optimizer's order, and move a model before computing them"
            )
        if is_sharded(g) and g.placements != param.placements:
            g = g.redistribute(placements=param.placements)
        if not self.manifold._flat:
            g = g.to_dense() if g.layout != torch.strided else g
        return self.constraint.load(g).to(self.dtype)

    def _load_buffer(self, name: str) -> list[Tensor]:
        stored = self._find(name, self._homes, self.dtype)
        return stored if self.direct else [self.constraint.load(t) for t in stored]

    def _load_moment(self, name: str) -> list[Tensor]:
        like, x = self.states[0].get(name), self.xs[0]
        if like is None or self.touched or _traits(like)[1:3] != (self.dtype.to_real(), x.device):
            x = x.to(self.dtype)
            like = self.manifold._mean_square(x, torch.zeros_like(x))
        return self._find(name, [like] * len(self.params), self.dtype.to_real())

    def _find(self, name: str, likes: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """Each parameter's stored state. It starts at zero, and follows a model that was moved."""
        with suppress(KeyError):
            stored = self._stored[name] = [state[name] for state in self.states]
            if likes[0].dtype == dtype and not self.touched and self._fit(stored, likes):
                return stored
        device = self.params[0].device
        stored = self._stored[name] = []
        for state, like, param in zip(self.states, likes, self.names, strict=True):
            t = state.get(name)
            if t is None:
                t = torch.zeros_like(like, dtype=dtype, device=device)
                self._fresh.append((state, name, t))
            elif t.shape != like.shape:
                raise ValueError(
                    f"{param} needs a {name} of shape {tuple(like.shape)} and has one of shape "
                    f"{tuple(t.shape)}: build a new optimizer after changing a shape or a support"
                )
            elif t.dtype is not dtype or t.device != device:
                t = t.to(device, dtype)
                self._fresh.append((state, name, t))
            stored.append(t)
        return stored


def stack(tensors: list[Tensor]) -> Tensor:
    """The tensors as one batch. A single tensor is left as it is, which saves a copy."""
    return tensors[0] if len(tensors) == 1 else torch.stack(tensors)


def unstack(tensor: Tensor, count: int) -> list[Tensor]:
    """The inverse of `stack`."""
    return [tensor] if count == 1 else list(tensor.unbind())


def _summary(t: Tensor) -> str:
    return f"{t.dtype} of shape {tuple(t.shape)} on {t.device}"
