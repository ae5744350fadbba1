"""One guarded step of all batches: propose, read the device once, fall back, then write."""

import math

import torch
from torch import Tensor

from ..._base.devices import has_double, is_recording
from ..._base.internals import foreach_norm, has_values
from ...constraints._layout import is_sharded
from ...sparse._entries import stored_values
from . import Bounded, Proposal, propose, stack
from .batch import Batch, States
from .overlap import require_separate
from .signals import Uninterrupted

REMEDY = (
    "call stiefel.project_(model) after initialising or loading it, and give the optimizer the "
    "model and not its parameters(), or a trainer's groups and module=model. For a bare tensor, "
    "use x.data.copy_(manifold.project(x.data))"
)
_BAD_GRADIENT = (
    "the gradient of {} has NaN or infinite entries: check the loss and the learning rate, or "
    "catch FloatingPointError to skip such batches"
)
_OVERFLOW = "the step of {} overflowed: scale the loss down, or check the learning rate"

Proposals = dict[Batch, Proposal | None]  # None for a batch that only gets its first state


def advance(batches: list[Batch], states: States) -> None:
    """Step every batch, or raise and change nothing."""
    proposals = checked(batches) | unread(batches)
    with Uninterrupted():
        commit(proposals, states)


def checked(batches: list[Batch]) -> Proposals:
    """The steps of the batches that may be read. Raises if one is at fault."""
    if any(batch.touched for batch in batches):
        require_separate(batches)
    idle: Proposals = {b: None for b in batches if b.touched and _only_asks_for_state(b)}
    guarded = [batch for batch in batches if not (batch.capturable or batch in idle)]
    # Otherwise only a refused proposal asks for a batch's health.
    health = {b: _health(b) if b.geometry.linear or b.touched else [] for b in guarded}
    proposals = {batch: propose(batch.plan, batch) for batch in guarded}
    readings = iter(read([t for b in guarded for t in (*proposals[b].probes, *health[b])]))
    for batch in guarded:
        accepted = _settle(proposals[batch], [next(readings) for _ in proposals[batch].probes])
        found = [next(readings) for _ in health[batch]]
        if found or not accepted:
            found = found or read(_health(batch))
            _require_health(batch, *found)
        if not accepted:
            del proposals[batch]  # make room
            proposals[batch] = _fall_back(batch, largest=found[0])
    return {**idle, **proposals}


def unread(batches: list[Batch]) -> Proposals:
    """The steps of the capturable batches."""
    proposals: Proposals = {}
    for batch in (batch for batch in batches if batch.capturable):
        plan = batch.plan._replace(unread=True)
        if not Bounded.takes(plan, batch):
            batch.allowed = _finite_gradients(batch)
            if not batch.geometry.unconstrained:
                batch.allowed &= _on_manifold(batch)
            elif is_sharded(batch.params[0]):
                batch.allowed = _on_every_rank(batch, batch.allowed)
        elif batch.touched and not is_recording(batch.xs[0]):
            batch.allowed = _on_manifold(batch)
        proposals[batch] = propose(plan, batch)
    return proposals


def commit(proposals: Proposals, states: States) -> None:
    for batch, proposal in proposals.items():
        if proposal is not None:
            proposal.commit()
        batch.finish(states, proposal)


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


def _only_asks_for_state(batch: Batch) -> bool:
    """Whether this is a first step with no rate and no gradient.

    torch's distributed checkpoints take one before they load, when the weights may be anything.
    """
    size, first = batch.plan.size, not (any(batch.states) or batch.capturable)
    if not first or batch.geometry.unconstrained or isinstance(size, Tensor) or size:
        return False
    batch.idle = all(has_values(g) and not g.any() for g in batch.gs)
    return batch.idle


def _settle(proposal: Proposal, readings: list[float]) -> bool:
    """Whether the proposal stands, perhaps at a second try."""
    while not proposal.accepts(readings):
        if not proposal.tries_again(readings):
            return False
        readings = read(list(proposal.probes))
    return True


def _health(batch: Batch) -> list[Tensor]:
    """The gradient's size, which is finite if the gradient is and not huge; and the residual."""
    if not batch.geometry.linear:
        return [stack(batch.gs).abs().max(), _residuals(batch).max()]
    size = size_of(list(map(stored_values, batch.gs)))
    return [size] if batch.geometry.unconstrained else [size, _residuals(batch).max()]


def size_of(gs: list[Tensor]) -> Tensor:
    """A number that is finite if the tensors, on one device, are finite and not huge."""
    # On the CPU a sum is several times as fast as a norm, but it takes a call for each tensor.
    long = gs[0].is_cpu and sum(map(Tensor.numel, gs)) > 4096 * len(gs)
    parts = [g.sum() for g in gs] if long else list(foreach_norm(gs))
    return torch.stack(parts).sum().abs()


def bad_gradient(name: str) -> FloatingPointError:
    return FloatingPointError(f"{_BAD_GRADIENT.format(name)}. Nothing was changed")


def _require_health(batch: Batch, size: float, residual: float = 0.0) -> None:
    if not math.isfinite(size):
        _require(batch, _finite_gradients(batch), _BAD_GRADIENT)
    if not residual <= batch.tolerance:
        for i, held in enumerate(_on_manifold(batch).tolist()):
            if not held:
                residual = _residuals(batch)[i].item()
                raise ValueError(batch.geometry.off_message(batch.names[i], residual, REMEDY))


def _fall_back(batch: Batch, largest: float) -> Proposal:
    """The careful step. CUDA is read again only if the gradient could overflow it."""
    proposal = propose(batch.plan._replace(careful=True), batch)
    if batch.x.is_cpu or not has_double(batch.x) or largest > 1e12:
        _require(batch, batch.finite(*proposal.results), _OVERFLOW)
    return proposal


def _residuals(batch: Batch) -> Tensor:
    """The largest residual of each parameter."""
    if batch.geometry.linear:
        return torch.stack([batch.geometry.residual(x).max() for x in batch.wholes])
    return batch.each(batch.geometry.residual(stack(batch.xs)), torch.amax)


def _on_manifold(batch: Batch) -> Tensor:
    if batch.geometry.linear:
        return _residuals(batch) <= batch.tolerance
    return batch.each(batch.geometry.holds(batch.x, batch.params[0].dtype), torch.all)


def _finite_gradients(batch: Batch) -> Tensor:
    if not batch.geometry.linear:
        return batch.finite(batch.g)
    gs = [stored_values(g).resolve_conj() for g in batch.gs]
    gs = [g if g.numel() else g.new_zeros(1) for g in gs]  # an empty tensor has no maximum
    return torch.stack(foreach_norm(gs, math.inf)) < math.inf


def _on_every_rank(batch: Batch, flags: Tensor) -> Tensor:
    """Whether each flag is set in all the processes that step a shard each."""
    unset = flags.logical_not().float()
    for group in batch.params[0].device_mesh.get_all_groups():  # type: ignore[attr-defined]
        torch.distributed.all_reduce(unset, group=group)
    return unset == 0


def _require(batch: Batch, finite: Tensor, problem: str) -> None:
    for name, flag in zip(batch.names, finite.tolist(), strict=True):
        if not flag:
            raise FloatingPointError(f"{problem.format(name)}. Nothing was changed")
