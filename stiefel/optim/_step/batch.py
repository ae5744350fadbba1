"""Parameters that step together, with their state and their plan.

This is where shards, flattened kernels, gains, sparse values and master copies are dealt with, so
that the back ends see plain tensors in the working precision.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.devices import is_accelerated
from ..._base.internals import copy_all_, foreach, increment_versions, is_zero_tensor, version
from ..._base.precision import working
from ...constraints._layout import Constraint, is_sharded
from ...manifolds.base import Geometry
from ...sparse._entries import canonical, dense, stored_values
from .._groups import Group, constraints_of, names_of
from .operands import Memo, Operands, spread
from .plan import Plan, Proposal

States = dict[Tensor, dict[str, Any]]
Rule = Callable[[Group, "Batch"], Plan]
Rows = list[tuple[Tensor, str, Tensor, dict[str, Any]]]  # parameter, name, gradient and state

_PLAIN = (Tensor, nn.Parameter)
_traits = attrgetter("shape", "dtype", "device", "layout")
_form = attrgetter("momentum", "moments", "nesterov", "direction", "by_gram", "precision")


def sort_alike(
    group: Group, grads: Iterator[Tensor | None], states: States
) -> list[tuple[Constraint, Geometry, Rows]]:
    """The group's parameters that have a gradient, sorted into those that can step together."""
    params, names, capturable = group["params"], names_of(group), group["capturable"]
    alike: dict[tuple[Any, ...], Rows] = {}
    kinds: list[Constraint] = []  # a list, because a user's manifold need not be hashable
    geometries: list[Geometry] = []
    last = None
    for p, name, constraint, g in zip(params, names, constraints_of(group), grads, strict=False):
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
        alike.setdefault(key, []).append((p, name, g, state))
    return [(kinds[key[0]], geometries[key[0]], rows) for key, rows in alike.items()]


class Batch:
    """Parameters with one group, constraint, dtype, device and step count, and if curved one shape.

    Building one changes nothing: state that is new joins the optimizer's only in `keep_state`.

    Attributes:
        touched: whether the user may have written to a parameter since its last step. Unless
            that is given, the memo's marks tell.
        tallies: in a capturable group, each parameter's numbers of skipped and shortened steps.
        counts: and each one's number of steps so far.
        matrices: a tensor with the shape that the manifold sees, but perhaps with no values.
        direct: whether the operands are the stored tensors, and not views or copies of them.
        _ready: whether the gradients are also operands as they are.
        _fresh: the state's entries that this step makes or converts.
        stored: by name, each parameter's state: that of the plan in its order, then the master.
    """

    def __init__(
        self,
        group: Group,
        constraint: Constraint,
        geometry: Geometry,
        rows: Rows,
        rule: Rule,
        memo: Memo,
        tallies: list[Tensor],
        touched: bool | None = None,
    ) -> None:
        self.group, self.constraint, self.geometry, self.rule = group, constraint, geometry, rule
        columns: Iterator[list[Any]] = map(list, zip(*rows, strict=True))
        self.params, self.names, self.grads, self.states = columns
        if touched is None:
            touched = memo.marks != self.marks() or not all(self.states)
        self.memo, self.tallies, self.touched, first = memo, tallies, touched, self.params[0]
        memo.kernel_step = None
        if touched:
            constraint.check(first, self.names[0])
        self.capturable, self.dtype = group["capturable"], working(first.dtype)
        uncut, is_dense = constraint[1:3] == (1, False), first.layout == torch.strided
        self.matrices = first if uncut else constraint.meta_matrices(first)
        unscaled = constraint.gain == 1
        self.direct = uncut and unscaled and self.dtype == first.dtype and not is_sharded(first)

        # What holds the parameters' numbers, and so gives the state its shape.
        homes = self.params if is_dense else [stored_values(canonical(first.detach()))]
        differ = geometry.unconstrained  # in shape, which the members of other batches don't
        traits = list(map(_traits, homes)) if differ else [_traits(homes[0])] * len(homes)
        if any(map(is_zero_tensor, self.grads)):
            self.grads = [g.new_zeros(g.shape) if is_zero_tensor(g) else g for g in self.grads]
        self._ready = self.direct and is_dense and list(map(_traits, self.grads)) == traits
        if not self._ready:
            self.grads = list(map(_fitted, self.grads, self.params, self.names))

        self._fresh: list[tuple[dict[str, Any], str, Tensor]] = []
        self.counts = list(map(self._count, self.states)) if self.capturable else []
        self.plan = plan = rule(group, self)
        find = partial(self._find, homes, self.dtype, traits)
        self.stored = {plan.momentum: find(plan.momentum)} if plan.momentum else {}
        for name in plan.moments:
            self.stored[name] = find(name) if geometry.linear else self._moment(name)
        if self.dtype != first.dtype:
            self.stored["master"] = find("master")

    @property
    def step(self) -> int | Tensor:
        """The number of this step, from 1. In a capturable group, one for each parameter."""
        if not self.capturable:
            return int(self.states[0].get("step", 0)) + 1
        return spread(torch.stack(self.counts).to(self.dtype.to_real()) + 1, self.matrices.ndim)

    def marks(self) -> list[Any]:
        """What changes when a parameter is written to, other than through `.data`."""
        return [*map(id, self.params), *map(version, self.params), self.params[0].shape]

    def renew(self, grads: list[Any], states: list[dict[str, Any]]) -> list[Any] | None:
        """Plan the next step. Gives each x, then each state in turn, then each gradient, unchecked.

        It gives None if the members' step counts, or what the rule keeps, have changed.
        """
        self.grads, self.states, self.touched, self._fresh = grads, states, False, []
        counts = [state.get("step") for state in states]
        if type(counts[0]) is not int or counts.count(counts[0]) != len(counts):
            return None
        old, self.plan = self.plan, self.rule(self.group, self)
        if _form(self.plan) != _form(old):
            return None
        tensors = self.params.copy()
        for name in self.stored:
            stored: list[Any] = [state.get(name) for state in states]
            self.stored[name] = stored
            tensors += stored
        return tensors + grads

    def release(self) -> None:
        """Let go of the gradients and the state, which the user may want freed."""
        self.grads, self.states, self._fresh = [], [], []
        self.stored = dict.fromkeys(self.stored, self.grads)

    def load(self) -> Operands:
        """The parameters, gradients and state as plain tensors. Shards may be gathered."""
        geometry, load = self.geometry, self.constraint.load
        xs, gs, state, pattern = self.params, self.grads, self.stored, None
        if not self._ready:
            gs = [load(g if geometry.linear else dense(g)) for g in gs]
            if any(g.dtype != self.dtype for g in gs):
                gs = _entrywise(lambda g: g.to(self.dtype), gs)
        if not self.direct:
            xs = list(map(load, xs))
            as_is = () if geometry.linear else self.plan.moments  # which are never cut or sharded
            state = {n: ts if n in as_is else list(map(load, ts)) for n, ts in state.items()}
        if geometry.linear and not geometry.unconstrained:  # which step one by one
            x, g = geometry.coordinates(xs[0], gs[0])
            xs, gs, pattern = [x], [g], None if xs[0].layout == torch.strided else xs[0].detach()
        if not self.direct and "master" in state:
            xs = _entrywise(_precise, state.pop("master"), xs)
        with_gain = None
        if (gain := self.constraint.gain) != 1:  # the step is that of Q in W = gain·Q
            with_gain, xs, gs = xs, list(foreach.div(xs, gain)), list(foreach.mul(gs, gain))
        return Operands(geometry, xs, gs, list(state.values()), self.memo, pattern, with_gain)

    def store(self, proposal: Proposal, states: States) -> None:
        """After a commit: write back the operands that are copies, and count the step."""
        operands = proposal.operands
        if not self.direct:
            homes = self.params if operands.pattern is None else [stored_values(operands.pattern)]
            gain = self.constraint.gain
            xs = operands.xs if gain == 1 else foreach.mul(operands.xs, gain)
            stepped = [xs, *operands.state, xs]  # the last is for any masters
            lists = zip([homes, *self.stored.values()], stepped, strict=False)
            pairs = [pair for both in lists for pair in zip(*both, strict=True)]
            pairs = [(target, value) for target, value in pairs if target is not value]
            if is_sharded(self.params[0]):
                for target, value in pairs:
                    self.constraint.store(target, value)
            else:
                copy_all_([t for t, _ in pairs], [value.reshape(t.shape) for t, value in pairs])
        if self.capturable:
            moved, shortened = proposal.moved, proposal.shortened
            shortened = torch.zeros_like(moved) if shortened is None else shortened
            flags = torch.stack([moved, moved.logical_not(), shortened], 1).long()
            counts, tallies = flags.tensor_split([1], 1)
            foreach.add_(self.counts + self.tallies, counts.squeeze(1).unbind() + tallies.unbind())
        self.keep_state(states)

    def keep_state(self, states: States) -> None:
        """Put new state and the step's number in `states`, and tell autograd of the write."""
        for state, name, value in self._fresh:
            state[name] = value
        if self.touched:
            states.update(zip(self.params, self.states, strict=True))
        if not self.capturable:
            step = self.step
            for state in self.states:
                state["step"] = step
        increment_versions(self.params)

    def _count(self, state: dict[str, Any]) -> Tensor:
        count, device = state.get("step", 0), self.params[0].device
        if not isinstance(count, Tensor) or count.device != device:
            count = torch.full((), int(count), device=device)
            self._fresh.append((state, "step", count))
        return count

    def _moment(self, name: str) -> list[Tensor]:
        """Each parameter's second moment on a curved manifold, which has one number a matrix."""
        like, dtype, device = self.states[0].get(name), self.dtype.to_real(), self.params[0].device
        if like is None or self.touched or _traits(like)[1:3] != (dtype, device):
            shape = self.geometry.moment_shape(self.matrices.shape)
            like = torch.empty(shape, dtype=dtype, device=device)
        count = len(self.params)
        return self._find([like] * count, dtype, [_traits(like)] * count, name)

    def _find(
        self, likes: list[Tensor], dtype: torch.dtype, traits: list[Any], name: str
    ) -> list[Tensor]:
        """Each parameter's stored state. It starts at zero, and follows a model that was moved."""
        with suppress(KeyError):  # the usual case, with no loop in Python
            stored = [state[name] for state in self.states]
            if (
                likes[0].dtype == dtype
                and not self.touched
                and list(map(_traits, stored)) == traits
            ):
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
    """The gradient, sharded as its parameter is if it is sharded. Raises if it doesn't fit."""
    if g.shape != param.shape or g.device != param.device or g.is_complex() > param.is_complex():
        raise ValueError(
            f"{name} is {_summary(param)}, and its gradient {_summary(g)}: pass the gradients "
            "in the optimizer's order, and move a model before computing them"
        )
    if is_sharded(g) and g.placements != param.placements:
        return g.redistribute(placements=param.placements)
    return g


def _precise(master: Tensor, x: Tensor) -> Tensor:
    """The master copy of `x`, but with the entries of `x` that the user has overwritten."""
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
