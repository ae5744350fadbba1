"""The geometry's part in `enforce`: stand-ins before the other optimizer's step, and ours after."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._base.internals import foreach_sub, version
from ..._base.precision import working
from ...constraints import _record
from ...constraints._layout import is_sharded, shard_like
from ...sparse._entries import stored_values
from .._groups import Group, Settings
from .._sharded import ranks
from .._step import Operands, Plan, transaction
from .._step.batch import Batch, States, sort_into_batches
from .._step.overlap import require_separate
from ..base import _ManifoldOptimizer, check_parameter
from . import foreign


class _Given(_ManifoldOptimizer):
    """x ← retract(x, −the tangent part of g)."""

    def _plan(self, group: Group, known: dict[str, Any], on: Operands) -> Plan:
        return Plan(1.0, direction="given")


class Follower:
    """Follows the moves that another optimizer makes on its constrained parameters."""

    def __init__(self, optimizer: Optimizer, modules: list[nn.Module]) -> None:
        known = {p: (name, c) for m in modules for name, p, c in _record.parameters_of(m)}
        self.params = [p for group in optimizer.param_groups for p in group["params"]]
        self.names = {p: name for p, (name, _) in known.items()}
        self.constrained = {
            p: known[p][1]
            for p in self.params
            if p in known and not known[p][1].geometry.unconstrained
        }
        for param in self.constrained:
            foreign.require_dense(optimizer, param, self.names[param])
        self.versions: dict[Tensor, int] = {}
        self.priming = False
        group = {
            "params": list(self.constrained),
            "param_names": [self.names[p] for p in self.constrained],
            "constraints": list(self.constrained.values()),
        }
        self.own = _Given([group], 1.0, 0.0, None, False, False, {})

    def stand_ins(self, optimizer: Optimizer) -> dict[Tensor, Tensor]:
        """Check everything, and copy each constrained weight that has a gradient."""
        stepping = [p for p in self.constrained if p.grad is not None]
        # torch's distributed checkpoints step like this before they load, to make the state.
        at_rest = not self.versions and not any(
            group.get("lr", 1) for group in optimizer.param_groups
        )
        self.priming = self._checked_size() == 0 and at_rest
        touched = [p for p in stepping if self.versions.get(p) != version(p)]
        for param in touched:
            check_parameter(param, self.names[param], self.constrained[param], not self.priming)
        for param in stepping:
            if working(param.dtype) != param.dtype:
                master = foreign.widened_state(optimizer.state.get(param, {}), param)
                self.own.state[param] = {} if master is None else {"step": 1, "master": master}
        if touched:
            require_separate(self._batches(stepping))
        self.starts: dict[Tensor, Tensor] = {}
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
                moves = dict(
                    zip(stand_ins, foreach_sub(starts, list(stand_ins.values())), strict=True)
                )
            try:
                self.own.step(grads=[moves.get(p) for p in self.constrained])
            except FloatingPointError:
                name = next(
                    (self.names[p] for p in moves if not moves[p].isfinite().all()), "a weight"
                )
                raise FloatingPointError(
                    f"the optimizer's move of {name} has overflowed or is NaN: check its lr and "
                    "eps. The constrained weights are unchanged, but not the others or its state"
                ) from None
            self.versions.update((p, version(p)) for p in stand_ins)
        for param, start in zip(stand_ins, starts, strict=True):
            if working(param.dtype) != param.dtype:
                states[param][foreign.MASTER] = self.own.state[param].get("master", start)

    def _checked_size(self) -> float:
        """The sum of the gradients' sizes. Raises on every rank if one is not finite."""
        params = [p for p in self.params if p.grad is not None]
        grads: list[Any] = [p.grad for p in params]
        local = [stored_values(g.to_local() if is_sharded(g) else g) for g in grads]
        alike: dict[torch.device, list[Tensor]] = {}
        for g in local:
            alike.setdefault(g.device, []).append(g)
        size = sum(transaction.read([transaction.size_of(gs) for gs in alike.values()]))
        faults: list[Exception] = []
        for param, g in () if math.isfinite(size) else zip(params, local, strict=True):
            if not g.isfinite().all():
                faults.append(transaction.bad_gradient(self.names.get(param, "a parameter")))
        if sharded := list(filter(is_sharded, params)):
            ranks.agree(faults, sharded)
        if faults:
            raise faults[0]
        return size

    def _batches(self, params: list[Tensor]) -> list[Batch]:
        part = {
            "params": params,
            "param_names": [self.names[p] for p in params],
            "constraints": [self.constrained[p] for p in params],
        }
        group = Settings({**self.own.param_groups[0], **part})
        batches = sort_into_batches(group, [p.grad for p in params], self.own.state)
        for batch in batches:
            batch.direct = False
        return batches

    def _copies(self, batch: Batch) -> dict[Tensor, Tensor]:
        batch.touched = False
        batch.prepare(self.own._plan)
        unchanged = self.priming or batch.geometry.linear
        gradient = batch.g if unchanged else batch.geometry.gradient(batch.x, batch.g)
        gradients = [gradient] if len(batch.xs) == 1 else gradient.unbind()
        found = {}
        for param, x, r in zip(batch.params, batch.xs, gradients, strict=True):
            self.starts[param] = _shaped_like(x, param)
            found[param] = self.starts[param].detach().clone()
            found[param].grad = _shaped_like(r, param)
        return found


def _shaped_like(matrices: Tensor, param: Tensor) -> Tensor:
    """With the parameter's shards or strides too, on which fused optimizers rely."""
    whole = matrices.reshape(param.shape).resolve_conj()
    if is_sharded(param):
        return shard_like(whole, param).clone()  # which frees the whole
    if whole.stride() == param.stride():
        return whole
    return torch.empty_like(param, dtype=whole.dtype).copy_(whole)
