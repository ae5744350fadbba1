"""For `enforce`: makes the stand-ins before another optimizer's step, and our own step after it."""

import math
from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._base.internals import foreach, version
from ..._base.precision import working
from ...constraints._layout import is_sharded, local, shard_like
from ...constraints._record import parameters_of
from ...manifolds import Euclidean
from ...sparse._entries import dense, stored_values
from .._groups import Group, params_of
from .._parameters import check_parameter
from .._sharded import ranks
from .._step import guard
from .._step.batch import Batch, States
from .._step.overlap import require_separate
from .._step.plan import Plan
from .._stepper import Stepper
from . import foreign


class Follower:
    """Follows the moves that another optimizer makes on its constrained parameters.

    Attributes:
        like_free: the weights on subclasses of `Euclidean`, which keep their dtype and their decay.
        versions: each weight's count of writes after our last step, to notice the user's own.
        priming: whether this step only makes the other optimizer's state.
        starts: during a step, each stand-in's first value.
        masters: the state of our own steps, which has the master copy of a half-precision weight.
    """

    def __init__(self, optimizer: Optimizer, modules: list[nn.Module]) -> None:
        known = {p: (name, c) for m in modules for name, p, c in parameters_of(m)}
        self.params = params_of(optimizer.param_groups)
        self.names = {p: name for p, (name, _) in known.items()}
        self.constrained = {
            p: known[p][1]
            for p in self.params
            if p in known and not known[p][1].geometry.unconstrained
        }
        for param, constraint in self.constrained.items():
            foreign.require_dense(optimizer, param, self.names[param])
            check_parameter(param, self.names[param], constraint, values=False)
        self.like_free = {
            p for p, c in self.constrained.items() if isinstance(c.manifold, Euclidean)
        }
        self.versions: dict[Tensor, int] = {}
        self.priming = False
        self.starts: dict[Tensor, Tensor] = {}
        self.masters: States = {}
        self.stepper = Stepper(lambda group, batch: Plan(1.0, direction="given"))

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
            try:
                self.stepper.step([self._group(stand_ins)], moves, self.masters)
            except FloatingPointError:
                pairs = zip(stand_ins, moves, strict=True)
                name = next((self.names[p] for p, m in pairs if not m.isfinite().all()), "a weight")
                raise FloatingPointError(
                    f"the optimizer's move of {name} has overflowed or is NaN: check its lr and "
                    "eps. The constrained weights are unchanged, but not the others or its state"
                ) from None
            self.versions.update((p, version(p)) for p in stand_ins)
        for param, start in zip(stand_ins, starts, strict=True):
            if stand_ins[param].dtype != param.dtype:
                states[param][foreign.MASTER] = self.masters[param].get("master", start)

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

    def _group(self, params: Collection[Tensor]) -> Group:
        return {
            "params": list(params),
            "param_names": [self.names[p] for p in params],
            "constraints": [self.constrained[p] for p in params],
            "manifold": None,
            "capturable": False,
        }

    def _batches(self, params: list[Tensor]) -> list[Batch]:
        grads = [p.grad for p in params]
        return self.stepper.batches([self._group(params)], grads, self.masters, touched=False)

    def _copies(self, batch: Batch) -> dict[Tensor, Tensor]:
        """The stand-ins of a batch. Their values are also kept in `starts`."""
        operands = batch.load()
        gradient = dense(operands.g)
        if not self.priming:
            gradient = batch.geometry.gradient(operands.x, gradient)
        gradients = [gradient] if len(batch.params) == 1 else gradient.unbind()
        found = {}
        for param, x, r in zip(batch.params, operands.xs, gradients, strict=True):
            self.starts[param] = _shaped_like(x, param)
            dtype = param.dtype if param in self.like_free else x.dtype
            found[param] = self.starts[param].detach().to(dtype, copy=True)
            found[param].grad = _shaped_like(r, param).to(dtype)
        return found


def _shaped_like(matrices: Tensor, param: Tensor) -> Tensor:
    """The matrices with the parameter's shape and shards or strides, as fused optimizers need."""
    whole = matrices.reshape(param.shape).resolve_conj()
    if is_sharded(param):
        return shard_like(whole, param).clone()  # which frees the whole
    if whole.stride() == param.stride():
        return whole
    return torch.empty_like(param, dtype=whole.dtype).copy_(whole)
