"""One guarded step of all batches: compute, read the device once, judge, and only then write."""

import math
from typing import Protocol

import torch
from torch import Tensor

from .. import _kernel
from .._layout import has_values, is_sharded
from .._pattern import stored_values
from ..manifolds.base import _Proposal
from ._batch import Batch, stack, unstack


class Update(Protocol):
    probes: list[Tensor]  # the scalars that `judge` needs from the device

    def judge(self, readings: list[float]) -> None:
        """Raise if the step can't be taken. Changes nothing."""

    def apply(self) -> None:
        """Take the step."""


def advance(batches: list[Batch]) -> None:
    """Step every batch, or raise and change nothing."""
    updates = [_choose(batch) for batch in batches]
    probes = [probe for update in updates for probe in update.probes]
    readings = iter(read(probes) if probes else ())
    for update in updates:
        update.judge([next(readings) for _ in update.probes])
    for update in updates:
        update.apply()


def _choose(batch: Batch) -> Update:
    """The one place that picks between the kernel and plain torch."""
    if batch.manifold._flat:
        return _Flat(batch)
    if batch.group["capturable"]:
        return _Unread(batch)
    spin = batch.manifold._cayley_spin()
    if spin is not None and _kernel.suits(batch.xs, batch.gs):
        coefficients = batch.rule.coefficients()
        if coefficients is not None:
            return _Compiled(batch, coefficients, spin)
    return _Curved(batch)


def read(probes: list[Tensor]) -> list[float]:
    """The values of scalar tensors, in one transfer from each device."""
    values = [0.0] * len(probes)
    for device in dict.fromkeys(probe.device for probe in probes):
        places = [i for i, probe in enumerate(probes) if probe.device == device]
        together = torch.stack([probes[i] for i in places])
        if has_values(together):
            for i, value in zip(places, together.tolist(), strict=True):
                values[i] = value
    return values


class _Flat:
    """Free numbers, which step in place."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.probes = []
        if not batch.group["capturable"]:
            self.probes.append(_across_shards(batch, _total([stored_values(g) for g in batch.gs])))
            if not batch.manifold._free:
                self.probes.append(self._residuals().max())

    def _residuals(self) -> Tensor:
        return torch.stack([self.batch.manifold.residual(x).max() for x in self.batch.wholes])

    def _broken(self) -> Tensor:
        flags = torch.stack(
            [stored_values(g).isfinite().all().logical_not() for g in self.batch.gs]
        )
        return _across_shards(self.batch, flags.float()) > 0

    def judge(self, readings: list[float]) -> None:
        total, residual, *_ = *readings, 0.0, 0.0
        if not math.isfinite(total):  # which a sum of finite numbers may also be
            _require_finite(self.batch, self._broken())
        if residual != 0:
            _require_on_manifold(self.batch, self._residuals())

    def apply(self) -> None:
        batch, rule = self.batch, self.batch.rule
        xs, state, gs = batch.xs, batch.state, batch.gs
        capturable = batch.group["capturable"]
        if capturable:
            xs = [x.clone() for x in xs]
            state = {name: [t.clone() for t in tensors] for name, tensors in state.items()}
        # Plain SGD alone can add a sparse gradient as it is, at the cost of its entries.
        dense = bool(state or rule.decay or capturable or isinstance(rule.lr, Tensor))
        gs = [g.resolve_conj() if g.is_sparse and not dense else _dense(g) for g in gs]
        if batch.group["maximize"]:
            gs = [-g for g in gs]
        if rule.decay:
            gs = list(torch._foreach_add(gs, xs, alpha=rule.decay))
        rule.flat(xs, gs, state)
        if not batch.manifold._free:
            batch.manifold._confine_(xs[0])

        moved = None
        if capturable:  # such a batch has one parameter
            moved = self._broken().logical_not()
            if not batch.manifold._free:
                moved &= self._residuals() == 0
            mask = batch.spread(moved)
            xs = [torch.where(mask, xs[0], batch.xs[0])]
            state = {k: [torch.where(mask, t[0], batch.state[k][0])] for k, t in state.items()}
        if capturable or not batch.direct:
            batch.store(xs, state)
        batch.finish(moved)


class _Stacked:
    """A batch on a curved manifold as one tensor, and what its rule makes of that."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.count = batch, len(batch.xs)
        self.x, self.g = stack(batch.xs), stack(batch.gs)
        self.state = {name: stack(tensors) for name, tensors in batch.state.items()}
        if self.x.is_cpu and self.x.nbytes >= 1 << 17:
            # glibc returns a step's temporaries to the system, and faulting them in again takes a
            # third of the next step. It keeps up to twice the largest block it has seen freed
            # (of at most 32 MiB), so show it one. The block is never touched.
            torch.empty(min(8 * self.x.nbytes, 31 << 20), dtype=torch.uint8, device="cpu")

    def propose(self, g: Tensor, careful: bool) -> tuple[_Proposal, dict[str, Tensor]]:
        batch = self.batch
        if batch.group["maximize"]:
            g = -g
        if batch.rule.decay and not batch.manifold._fixed_norm:
            g = g.add(self.x, alpha=batch.rule.decay)
        return batch.rule.curved(batch.manifold, self.x, g, self.state, careful)

    def broken(self, *tensors: Tensor) -> Tensor:
        """For each parameter, whether its part of any of the tensors is NaN or infinite."""
        parts = [t.isfinite().reshape(self.count, -1).all(1) for t in tensors]
        return torch.stack(parts).all(0).logical_not()

    def store(self, point: Tensor, state: dict[str, Tensor]) -> None:
        parts = {name: unstack(t, self.count) for name, t in state.items()}
        self.batch.store(unstack(point, self.count), parts)


class _Curved(_Stacked):
    """The quick step, whose result shows whether it can be trusted; else the careful one."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self.proposal: _Proposal | None
        self.proposal, self.new_state = self.propose(self.g, careful=False)
        assert self.proposal.doubt is not None
        self.probes = [self.proposal.doubt]
        if batch.touched or not self.x.is_cpu:  # an accelerator can't be asked a second time
            self.probes += self._health()

    def _health(self) -> list[Tensor]:
        return [self.g.abs().max(), _residuals(self.batch, self.x).max()]

    def judge(self, readings: list[float]) -> None:
        doubt, *health = readings
        assert self.proposal is not None
        point = self.batch.manifold._accept(self.proposal, doubt)
        if point is None or health:
            self._check(*(health or read(self._health())))
        if point is None:
            self.proposal, self.new_state = None, {}  # make room
            point = self._careful()
        self.point = point

    def _check(self, largest: float, residual: float) -> None:
        batch = self.batch
        if not math.isfinite(largest):
            _require_finite(batch, self.broken(self.g))
        if not residual <= batch.manifold._tolerance(batch.params[0].dtype):
            _require_on_manifold(batch, _residuals(self.batch, self.x))
        self.extreme = largest > 1e12

    def _careful(self) -> Tensor:
        step, self.new_state = self.propose(self.g, careful=True)
        if self.x.is_cpu or self.extreme:
            problem = "step of {} overflowed: scale the loss down, or check the learning rate"
            _require_finite(self.batch, self.broken(step.point, *self.new_state.values()), problem)
        return step.point

    def apply(self) -> None:
        self.store(self.point, self.new_state)
        self.batch.finish()


class _Unread(_Stacked):
    """The careful step with no read: a parameter that can't take it stays as it is."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self.probes: list[Tensor] = []

    def judge(self, readings: list[float]) -> None:
        batch = self.batch
        moved = _residuals(self.batch, self.x) <= batch.manifold._tolerance(batch.params[0].dtype)
        moved &= self.broken(self.g).logical_not()
        step, state = self.propose(torch.where(batch.spread(moved), self.g, 0), careful=True)
        self.moved = moved & self.broken(step.point, *state.values()).logical_not()
        mask = batch.spread(self.moved)
        self.point = torch.where(mask, step.point, self.x)
        self.new_state = {name: torch.where(mask, t, self.state[name]) for name, t in state.items()}

    def apply(self) -> None:
        self.store(self.point, self.new_state)
        self.batch.finish(self.moved)


class _Compiled:
    """The quick step in the C++ kernel. `_Curved` takes over whenever that can't be trusted."""

    def __init__(self, batch: Batch, coefficients: _kernel.Coefficients, spin: float) -> None:
        self.batch = batch
        self.probes: list[Tensor] = []
        state = list(batch.state.values())
        self.step = _kernel.Step(
            batch.xs, batch.gs, state, coefficients, spin, batch.group["maximize"], batch.scratch
        )
        batch.scratch = self.step.scratch
        self.fallback: _Curved | None = None

    def judge(self, readings: list[float]) -> None:
        batch = self.batch
        if not self.step.trusted:
            del self.step
            self.fallback = _Curved(batch)
            self.fallback.judge(read(self.fallback.probes))
        elif batch.touched:
            _require_on_manifold(batch, _residuals(batch, stack(batch.xs)))

    def apply(self) -> None:
        if self.fallback is not None:
            return self.fallback.apply()
        self.step.commit()
        if not self.batch.direct:
            self.batch.store(self.batch.xs, self.batch.state)
        return self.batch.finish()


def _dense(g: Tensor) -> Tensor:
    return (g if g.layout == torch.strided else g.to_dense()).resolve_conj()


def _residuals(batch: Batch, stacked: Tensor) -> Tensor:
    """The largest residual of each parameter in `stack(batch.xs)`."""
    return batch.manifold.residual(stacked).reshape(len(batch.xs), -1).amax(1)


def _total(tensors: list[Tensor]) -> Tensor:
    """A number that is finite unless an entry isn't or the entries are huge."""
    if tensors[0].is_cpu:  # where a sum is several times as fast as a norm
        return torch.stack([t.sum() for t in tensors]).sum().abs()
    return torch.stack(torch._foreach_norm(tensors)).sum()


def _across_shards(batch: Batch, value: Tensor) -> Tensor:
    """The sum over the processes that step a shard each, so that all of them raise or none."""
    if batch.manifold._free and is_sharded(batch.params[0]):
        for group in batch.params[0].device_mesh.get_all_groups():  # type: ignore[attr-defined]
            torch.distributed.all_reduce(value, group=group)
    return value


def _require_finite(
    batch: Batch,
    broken: Tensor,
    problem: str = "gradient of {} has NaN or infinite entries: check the loss and the learning "
    "rate, or catch FloatingPointError to skip such batches",
) -> None:
    for name, flag in zip(batch.names, broken.tolist(), strict=True):
        if flag:
            raise FloatingPointError(f"the {problem.format(name)}. Nothing was changed")


def _require_on_manifold(batch: Batch, residuals: Tensor) -> None:
    tolerance = batch.manifold._tolerance(batch.params[0].dtype)
    for name, residual in zip(batch.names, residuals.tolist(), strict=True):
        if not residual <= tolerance:
            raise ValueError(batch.manifold._off_message(name, residual, REMEDY))


REMEDY = (
    "call stiefel.project_(model) after initialising or loading it, and give the optimizer the "
    "model and not its parameters(). For a bare tensor, use x.data.copy_(manifold.project(x.data))"
)
