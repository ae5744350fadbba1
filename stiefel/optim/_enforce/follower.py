"""For `enforce`: makes the stand-ins before another optimizer's step, and our own step after it."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._base.internals import foreach, version
from ..._base.precision import working
from ..._kernel import library
from ..._kernel.products import BlockedProducts
from ..._numerics.linalg import is_wide, sym
from ...constraints import _holders
from ...constraints._layout import Constraint, is_sharded, local, shard_like, shards_by_copy
from ...constraints._record import edit_count, parameters_of
from ...manifolds import Euclidean
from ...manifolds.base import Geometry
from ...sparse._entries import dense, stored_values
from .._groups import Group, params_of
from .._parameters import check_parameter, warn_if_geoopt
from .._sharded import ranks
from .._step import guard
from .._step.back_ends import is_fusible
from .._step.batch import Batch, States
from .._step.overlap import require_separate
from .._step.plan import Plan
from .._stepper import Stepper
from . import foreign


class Follower:
    """Follows the moves that another optimizer makes on its constrained parameters.

    Attributes:
        known: the constraint of each of the optimizer's parameters, or None outside the modules.
        like_free: the weights on subclasses of `Euclidean`, which keep their dtype and their decay.
        marks: each weight's marks after our last step, to notice the user's own changes.
        priming: whether this step only makes the other optimizer's state.
        starts: during a step, each stand-in's first value.
        masters: the state of our own steps, which has the master copy of a half-precision weight.
    """

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self.params: list[Tensor] = []
        self.known: dict[Tensor, Constraint | None] = {}
        self.edits = edit_count()
        self.constrained: dict[Tensor, Constraint] = {}
        self.marks: dict[Tensor, tuple[Any, ...]] = {}
        self.priming = False
        self.starts: dict[Tensor, Tensor] = {}
        self.masters: States = {}
        self.stepper = Stepper(_given)
        self.precision = "highest"
        self.last_group: tuple[tuple[Any, ...], Group] = (), {}

    def update(self, optimizer: Optimizer) -> None:
        """Search again if a record, the optimizer's parameters or their places may have changed."""
        same = list(map(id, params_of(optimizer.param_groups))) == list(map(id, self.params))
        # Attaching a layer, or giving it another weight, edits no record.
        shards = shards_by_copy()
        rows: Any = (
            (h.parameters.get(key), c) for h in _holders.alive() for key, c in h.record.items()
        )
        unseen = (self.known.get(shards.get(id(p), p), c) != c for p, c in rows)
        if not same or self.edits != edit_count() or any(unseen):
            self.search(optimizer)

    def search(self, optimizer: Optimizer, *added: nn.Module) -> None:
        """Find the optimizer's parameters in the modules, and check those with a new constraint."""
        modules = list(dict.fromkeys([*self.modules, *added]))
        found = [row for module in modules for row in parameters_of(module)]
        names, constraints = {p: name for name, p, _ in found}, {p: c for _, p, c in found}
        params = params_of(optimizer.param_groups)
        known = {p: constraints.get(p) for p in params}
        constrained = {p: c for p, c in known.items() if c and not c.geometry.unconstrained}
        for param, constraint in constrained.items():
            if self.constrained.get(param) != constraint:
                foreign.require_dense(optimizer, param, names[param])
                check_parameter(param, names[param], constraint, values=False)
                self.marks.pop(param, None)
        for param in params:
            if param not in constrained and param not in self.known:
                warn_if_geoopt(param, names.get(param, "a parameter"), optimizer)
        for param in self.constrained.keys() - constrained.keys():
            foreign.narrow_state(optimizer.state.get(param, {}), param)
            self.marks.pop(param, None)
            self.masters.pop(param, None)
        self.params, self.names, self.known, self.constrained = params, names, known, constrained
        self.like_free = {p for p, c in constrained.items() if isinstance(c.manifold, Euclidean)}
        self.modules, self.edits, self.last_group = modules, edit_count(), ((), {})

    def stand_ins(self, optimizer: Optimizer) -> dict[Tensor, Tensor]:
        """Check everything, and copy each constrained weight that has a gradient."""
        stepping = [p for p in self.constrained if p.grad is not None]
        # torch's distributed checkpoints step like this before they load, to make the state.
        at_rest = not self.marks and not any(g.get("lr", 1) for g in optimizer.param_groups)
        size = self._checked_size()
        self.priming = at_rest and self._on_every_rank(size == 0)
        touched = [p for p in stepping if self.marks.get(p) != _marks(p)]
        for param in touched:
            check_parameter(param, self.names[param], self.constrained[param], not self.priming)
        for param in stepping:
            if working(param.dtype) != param.dtype:
                state = {} if param in self.like_free else optimizer.state.get(param, {})
                master = foreign.widened_state(state, param)
                self.masters[param] = {} if master is None else {"step": 1, "master": master}
        if touched:
            require_separate(self._batches(stepping), in_place=False)
        self.starts = {}
        # Shards are gathered for one weight at a time.
        parts = [[p] for p in stepping] if any(map(is_sharded, stepping)) else [stepping]
        found: dict[Tensor, Tensor] = {}
        for params in parts:
            for batch in self._batches(params):
                found.update(self._copies(batch))
        return found

    def follow(self, stand_ins: dict[Tensor, Tensor], states: States) -> None:
        """Step each weight along the move of its stand-in."""
        starts, self.starts = [self.starts[p] for p in stand_ins], {}
        if not self.priming:
            with torch.no_grad():
                moves = foreach.sub(starts, list(stand_ins.values()))
                for param, move in zip(stand_ins, moves, strict=True):
                    # The step takes it for a weight's gradient, which it multiplies by the gain.
                    if (gain := self.constrained[param].gain) != 1:
                        move.div_(gain)
            try:
                self.stepper.step([self._group(stand_ins)], moves, self.masters)
            except FloatingPointError:
                pairs = zip(stand_ins, moves, strict=True)
                name = next((self.names[p] for p, m in pairs if not m.isfinite().all()), "a weight")
                raise FloatingPointError(
                    f"the optimizer's move of {name} has overflowed or is NaN: check its lr and "
                    "eps. The constrained weights are unchanged, but not the others or its state"
                ) from None
            self.marks.update((p, _marks(p)) for p in stand_ins)
        for param, start in zip(stand_ins, starts, strict=True):
            if stand_ins[param].dtype != param.dtype:
                master = self.masters[param].get("master")
                gain = self.constrained[param].gain
                states[param][foreign.MASTER] = start * gain if master is None else master

    def _checked_size(self) -> float:
        """The sum of the gradients' sizes. Raises on every rank if one is not finite."""
        params = [p for p in self.params if p.grad is not None]
        grads = [stored_values(local(p.grad)) for p in params]
        alike: dict[torch.device, list[Tensor]] = {}
        for g in grads:
            alike.setdefault(g.device, []).append(g)
        size = sum(guard.read([guard.size_of(gs) for gs in alike.values()]))
        faults: list[Exception] = []
        for param, g in () if math.isfinite(size) else zip(params, grads, strict=True):
            if not g.isfinite().all():
                name = self.names.get(param, "a parameter")
                faults.append(FloatingPointError(guard.BAD_GRADIENT.format(name)))
        if sharded := list(filter(is_sharded, params)):
            ranks.agree(faults, sharded)
        if faults:
            raise faults[0]
        return size

    def _on_every_rank(self, flag: bool) -> bool:
        """Whether `flag` holds in all processes, of which some may have only empty shards."""
        sharded: list[Any] = list(filter(is_sharded, self.params))
        for param in {p.device_mesh: p for p in sharded}.values():
            flag = bool(guard.on_every_rank(param, torch.tensor(flag, device=param.device)))
        return flag

    def _group(self, params: Collection[Tensor]) -> Group:
        """A group of these weights. It is the last one if it can be, whose step may be repeated."""
        key = self.precision, *map(id, params)
        if self.last_group[0] != key:
            self.last_group = key, self._new_group(params)
        return self.last_group[1]

    def _new_group(self, params: Collection[Tensor]) -> Group:
        return {
            "params": list(params),
            "param_names": [self.names[p] for p in params],
            "constraints": [self.constrained[p] for p in params],
            "manifold": None,
            "blocks": 1,
            "flatten": False,
            "capturable": False,
            "matmul_precision": self.precision,
        }

    def _batches(self, params: list[Tensor]) -> list[Batch]:
        grads = [p.grad for p in params]
        return self.stepper.batches([self._group(params)], grads, self.masters, touched=False)

    def _copies(self, batch: Batch) -> dict[Tensor, Tensor]:
        """The stand-ins of a batch. Their values are also kept in `starts`."""
        operands = batch.load()
        gradient = dense(operands.g)
        if not self.priming:
            gradient = _riemannian(batch.geometry, operands.x, gradient)
        params, alone = batch.params, len(batch.params) == 1
        gradients = [gradient] if alone else gradient.unbind()
        if batch.direct and _are_plain([*params, gradient]) and not batch.geometry.linear:
            # Nothing needs reshaping, and the stack is a copy already.
            copies = [operands.x.clone()] if alone else operands.x.unbind()
            for copy, r in zip(copies, gradients, strict=True):
                copy.grad = r
            self.starts.update(zip(params, params, strict=True))
            return dict(zip(params, copies, strict=True))
        found = {}
        for param, x, r in zip(params, operands.xs, gradients, strict=True):
            self.starts[param] = _shaped_like(x, param)
            dtype = param.dtype if param in self.like_free else x.dtype
            found[param] = self.starts[param].detach().to(dtype, copy=True)
            found[param].grad = _shaped_like(r, param).to(dtype)
        return found


def _riemannian(geometry: Geometry, x: Tensor, g: Tensor) -> Tensor:
    """The gradient, by the kernel's products where those are quicker than torch's."""
    if not is_fusible(geometry) or geometry.of_spans:
        return geometry.gradient(x, g)
    if not (library.serves(x, [g]) and BlockedProducts.takes(x)):
        return geometry.gradient(x, g)
    if is_wide(x):
        return _riemannian(geometry, x.mT, g.mT).mT
    product = BlockedProducts(x.dtype).product
    b = product(g.mT, x)
    return product(x, b if geometry.canonical else sym(b), -1, g)


def _are_plain(tensors: list[Tensor]) -> bool:
    return all(map(Tensor.is_contiguous, tensors)) and not any(map(Tensor.is_conj, tensors))


def _given(group: Group, batch: Batch) -> Plan:
    return Plan(1.0, direction="given", precision=group["matmul_precision"])


def _marks(param: Tensor) -> tuple[Any, ...]:
    """What changes when a weight is written to, resized or converted."""
    return version(param), param.shape, param.dtype


def _shaped_like(matrices: Tensor, param: Tensor) -> Tensor:
    """The matrices with the parameter's shape and shards or strides, as fused optimizers need."""
    whole = matrices.reshape(param.shape).resolve_conj()
    if is_sharded(param):
        return shard_like(whole, param).clone()  # which frees the whole
    if whole.stride() == param.stride():
        return whole
    return torch.empty_like(param, dtype=whole.dtype).copy_(whole)
