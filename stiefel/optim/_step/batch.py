"""Parameters that step together, as the operands of a step.

This is where shards, flattened kernels, sparse values and master copies are dealt with, so that
the back ends see plain tensors in the working precision.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.devices import is_accelerated
from ..._base.internals import copy_all_, foreach_add_, is_zero_tensor
from ..._base.precision import working
from ...constraints._layout import Constraint, is_sharded, shard_like
from ...manifolds.base import Geometry
from .._groups import Group, constraints_of, names_of
from . import Operands, Plan, Proposal

States = dict[Tensor, dict[str, Any]]
Rule = Callable[[Group, dict[str, Any], Operands], Plan]  # the dict is the state so far
Member = tuple[Tensor, str, Tensor, dict[str, Any]]  # a parameter, its name, gradient and state

_PLAIN = (Tensor, nn.Parameter)
_traits = attrgetter("shape", "dtype", "device", "layout")


def sort_into_batches(group: Group, grads: list[Tensor | None], states: States) -> list["Batch"]:
    """The group's parameters that have a gradient, sorted into those that can step together."""
    params, names, capturable = group["params"], names_of(group), group["capturable"]
    batches: dict[tuple[Any, ...], list[Member]] = {}
    kinds: list[Constraint] = []  # a list, because a user's manifold need not be hashable
    geometries: list[Geometry] = []
    last = None
    for p, name, g, constraint in zip(params, names, grads, constraints_of(group), strict=True):
        if g is None or (not p.requires_grad and isinstance(p, nn.Parameter)):
            continue
        if constraint is not last:
            if constraint not in kinds:
                kinds.append(constraint)
                geometries.append(constraint.geometry)
            last, kind = constraint, kinds.index(constraint)
            geometry = geometries[kind]
            stacks = constraint.manifold.supports_batches and not geometry.linear
        likeness: Any = p.shape
        if geometry.unconstrained:
            likeness = getattr(p, "device_mesh", None)
        elif not stacks or len(likeness) < 2:
            likeness = id(p)
        elif type(p) not in _PLAIN and is_sharded(p):
            likeness = likeness, p.device_mesh, p.placements
        state = states.get(p) or {}
        count = None if capturable else state.get("step")
        key = (kind, likeness, type(p), p.dtype, p.device, count, len(state))
        batches.setdefault(key, []).append((p, name, g, state))
    return [Batch(group, kinds[k], geometries[k], members) for (k, *_), members in batches.items()]


class Batch(Operands):
    """Parameters with one group, constraint, dtype, device and step count, and if curved one shape.

    Attributes:
        direct: whether the operands are the stored tensors, and not views or copies of them.
        touched: whether the user may have written to a parameter since its last step.
        idle: whether the step only makes the first state, and so has not looked at the parameters.
        tallies: in a capturable group, each parameter's numbers of skipped and shortened steps.
        entries: after `prepare_shards`, each parameter's stored state by name.
    """

    touched = True
    idle = False
    tallies: list[Tensor]
    _kinds: list[Any] | None = None

    def __init__(
        self, group: Group, constraint: Constraint, geometry: Geometry, members: list[Member]
    ) -> None:
        self.group, self.constraint, self.geometry = group, constraint, geometry
        self.capturable = group["capturable"]
        columns: Iterable[list[Any]] = map(list, zip(*members, strict=True))
        self.params, self.names, self.gs, self.states = columns

    @property
    def tolerance(self) -> float:
        return self.geometry.tolerance(self.params[0].dtype)

    def prepare(self, rule: Rule) -> None:
        """Load the operands, and ask the rule for its plan. Changes nothing."""
        first, geometry = self.params[0], self.geometry
        self.dtype = working(first.dtype)
        as_stored = self.dtype == first.dtype and self.constraint[1:] == (1, False)
        self.direct = as_stored and not is_sharded(first)
        if self.touched:
            self.constraint.check(first, self.names[0])
        self.xs = self._homes = self.params
        if any(map(is_zero_tensor, self.gs)):
            self.gs = [g.new_zeros(g.shape) if is_zero_tensor(g) else g for g in self.gs]
        if not (self.direct and first.layout == torch.strided and self._fit(self.gs, self.params)):
            self.gs = list(map(self._load_gradient, self.gs, self.params, self.names))
            if any(g.dtype != self.dtype for g in self.gs):
                self.gs = _entrywise(lambda g: g.to(self.dtype), self.gs)
        if not self.direct:
            self.xs = [self.constraint.load(p) for p in self.params]
        if geometry.linear and not geometry.unconstrained:
            self.wholes = self.xs
            self.xs, self.gs = map(list, zip(*map(geometry.coordinates, self.xs, self.gs)))  # noqa: B905
            if first.layout != torch.strided:
                self._homes = self.xs

        plan = self._ask(rule)
        self.state = [self._load_buffer(plan.momentum)] if plan.momentum else []
        self.state += map(self._load_buffer if geometry.linear else self._load_moment, plan.moments)
        if self.dtype != first.dtype:
            self.xs = _entrywise(_precise, self._load_buffer("master"), self.xs)

    def prepare_shards(self, rule: Rule) -> None:
        """Find the state and the gradients' shards, for owners that will load the operands."""
        first, geometry = self.params[0], self.geometry
        self.dtype, self.direct = working(first.dtype), True
        if self.touched:
            self.constraint.check(first, self.names[0])
        self.gs = list(map(_fitted, self.gs, self.params, self.names))
        self.gs = [_sharded_like(g, p) for g, p in zip(self.gs, self.params, strict=True)]
        self.xs = [self.constraint.matrices(torch.empty(first.shape, device="meta"))]
        plan = self._ask(rule)
        buffers = [plan.momentum, "master" if self.dtype != first.dtype else None]
        buffers += plan.moments if geometry.linear else ()
        self.entries = {n: self._find(n, self.params, self.dtype) for n in filter(None, buffers)}
        self.entries |= {n: self._load_moment(n) for n in plan.moments if not geometry.linear}
        if self.capturable:
            self.entries["step"] = self._counts

    @property
    def step(self) -> int | Tensor:
        if not self.capturable:
            return self._step
        return self.spread(torch.stack(self._counts).to(self.dtype.to_real()) + 1)

    def finish(self, states: States, proposal: Proposal | None) -> None:
        """After a commit: store the operands, count the step and keep new state."""
        if not self.direct:
            stepped = [self.xs, *self.state, self.xs]  # the last is for masters, if there are any
            lists = zip([self._homes, *self._stored], stepped, strict=False)
            pairs = [pair for both in lists for pair in zip(*both, strict=True)]
            pairs = [(target, value) for target, value in pairs if target is not value]
            if is_sharded(self.params[0]):
                for target, value in pairs:
                    self.constraint.store(target, value)
            else:
                copy_all_([t for t, _ in pairs], [value.reshape(t.shape) for t, value in pairs])
        if self.capturable and proposal is not None:
            moved, shortened = proposal.moved, proposal.shortened
            flags = [
                moved,
                moved.logical_not(),
                torch.zeros_like(moved) if shortened is None else shortened,
            ]
            counts, tallies = torch.stack(flags, 1).long().tensor_split([1], 1)
            foreach_add_(
                [*self._counts, *self.tallies], counts.squeeze(1).unbind() + tallies.unbind()
            )
        self.keep_state(states)

    def keep_state(self, states: States) -> None:
        for state, name, value in self._fresh:
            state[name] = value
        if self.touched:
            states.update(zip(self.params, self.states, strict=True))
        if not self.capturable:
            for state in self.states:
                state["step"] = self._step
        torch.autograd.graph.increment_version(self.params)

    def _ask(self, rule: Rule) -> Plan:
        self._fresh: list[tuple[dict[str, Any], str, Any]] = []
        self._stored: list[list[Tensor]] = []
        if self.capturable:
            self._counts = list(map(self._count, self.states))
        else:
            self._step = int(self.states[0].get("step", 0)) + 1
        self.plan = rule(self.group, self.states[0], self)
        return self.plan

    def _fit(self, tensors: list[Any], likes: list[Tensor]) -> bool:
        """Whether each tensor is of its like's kind. With many parameters, this is a hot loop."""
        if not self.geometry.unconstrained:
            return list(map(_traits, tensors)) == [_traits(likes[0])] * len(tensors)
        if self._kinds is None:  # the likes of free parameters are always themselves
            self._kinds = list(map(_traits, likes))
        return list(map(_traits, tensors)) == self._kinds

    def _count(self, state: dict[str, Any]) -> Tensor:
        count, device = state.get("step", 0), self.params[0].device
        if not isinstance(count, Tensor) or count.device != device:
            count = torch.full((), int(count), device=device)
            self._fresh.append((state, "step", count))
        return count

    def _load_gradient(self, g: Any, param: Any, name: str) -> Tensor:
        g = _fitted(g, param, name)
        if not self.geometry.linear:
            g = g.to_dense() if g.layout != torch.strided else g
        return self.constraint.load(g)

    def _load_buffer(self, name: str) -> list[Tensor]:
        stored = self._find(name, self._homes, self.dtype)
        self._stored.append(stored)
        return stored if self.direct else [self.constraint.load(t) for t in stored]

    def _load_moment(self, name: str) -> list[Tensor]:
        like, dtype, device = self.states[0].get(name), self.dtype.to_real(), self.params[0].device
        if like is None or self.touched or _traits(like)[1:3] != (dtype, device):
            shape = self.geometry.moment_shape(self.xs[0].shape)
            like = torch.empty(shape, dtype=dtype, device=device)
        self._stored.append(self._find(name, [like] * len(self.params), dtype))
        return self._stored[-1]

    def _find(self, name: str, likes: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """Each parameter's stored state. It starts at zero, and follows a model that was moved."""
        with suppress(KeyError):
            stored = [state[name] for state in self.states]
            if likes[0].dtype == dtype and not self.touched and self._fit(stored, likes):
                return stored
        device = self.params[0].device
        stored = []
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


def _fitted(g: Any, param: Any, name: str) -> Tensor:
    """The gradient, sharded as its parameter is if it is sharded."""
    if g.shape != param.shape or g.device != param.device or g.is_complex() > param.is_complex():
        raise ValueError(
            f"{name} is {_summary(param)}, and its gradient {_summary(g)}: pass the gradients "
            "in the optimizer's order, and move a model before computing them"
        )
    if is_sharded(g) and g.placements != param.placements:
        return g.redistribute(placements=param.placements)
    return g


def _sharded_like(g: Tensor, param: Any) -> Tensor:
    return g if is_sharded(g) else shard_like(g.to_dense(), param)


def _precise(master: Tensor, x: Tensor) -> Tensor:
    """An entry that no longer rounds from its master was overwritten by the user."""
    return torch.where(master.to(x.dtype) == x, master, x)


def _entrywise(function: Callable[..., Tensor], *lists: list[Tensor]) -> list[Tensor]:
    """`map`, which on an accelerator takes one call for all."""
    first = lists[0]
    if len(first) == 1 or not all(is_accelerated(t) and t.layout == torch.strided for t in first):
        return list(map(function, *lists))
    joined = function(*(torch.cat([t.reshape(-1) for t in tensors]) for tensors in lists))
    parts = joined.split([t.numel() for t in first])
    return [part.view(t.shape) for part, t in zip(parts, first, strict=True)]


def _summary(t: Tensor) -> str:
    return f"{t.dtype} of shape {tuple(t.shape)} on {t.device}"
