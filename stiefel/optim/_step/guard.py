"""The guards that wrap any back end, against a gradient or a start that is bad.

`checked` reads the device once and raises. `unread`, for capturable groups, reads nothing and
leaves a parameter at fault as it is.
"""

import math
from itertools import islice

import torch
from torch import Tensor

from ..._base.devices import has_double, is_recording
from ..._base.internals import foreach, has_values, is_intercepted
from ...constraints._layout import is_sharded
from ...sparse._entries import stored_values
from .back_ends import is_fusible, propose
from .batch import Batch
from .operands import Operands, stack
from .plan import Proposal

REMEDY = (
    "call stiefel.project_(model) after initialising or loading it, and give the optimizer the "
    "model and not its parameters(), or a trainer's groups and module=model. For a bare tensor, "
    "use x.data.copy_(manifold.project(x.data))"
)
BAD_GRADIENT = (
    "the gradient of {} has NaN or infinite entries: check the loss and the learning rate, or "
    "catch FloatingPointError to skip such batches. Nothing was changed"
)
_OVERFLOW = (
    "the step of {} overflowed: scale the loss down, or check the learning rate. "
    "Nothing was changed"
)


def checked(loaded: dict[Batch, Operands]) -> dict[Batch, Proposal]:
    """A step that can be trusted for each batch. Raises if one is at fault."""
    proposals, health, probes = {}, {}, list[Tensor]()
    for batch, operands in loaded.items():
        # A curved step's own probes show any fault, so its health is needed only after a write.
        health[batch] = _health(operands) if batch.geometry.linear or batch.touched else []
        proposals[batch] = propose(batch.plan, operands)
        probes += *proposals[batch].probes, *health[batch]
    readings = iter(read(probes) if probes else ())
    for batch, operands in loaded.items():
        probed = list(islice(readings, len(proposals[batch].probes)))
        found = list(islice(readings, len(health[batch])))
        proposal = _accepted(proposals.pop(batch), probed)  # which frees one that is refused
        if found or proposal is None:
            found = found or read(_health(operands))
            _require_health(batch, operands, *found)
        proposals[batch] = proposal or _careful(batch, operands, largest=found[0])
    return proposals


def unread(batch: Batch, operands: Operands) -> Proposal:
    """The step of a capturable batch."""
    if is_fusible(batch.geometry):  # a fault shows in the result, except for a reflection
        looks = batch.touched and not is_recording(operands.xs[0])
        allowed = _on_manifold(batch, operands) if looks else None
    else:
        allowed = _finite_gradients(operands)
        if not batch.geometry.unconstrained:
            allowed &= _on_manifold(batch, operands)
        elif is_sharded(batch.params[0]):
            allowed = on_every_rank(batch.params[0], allowed)
    rounded = batch.touched or batch.dtype != batch.params[0].dtype
    return propose(batch.plan._replace(unread=True, allowed=allowed, rounded=rounded), operands)


def read(probes: list[Tensor]) -> list[float]:
    """The values of scalar tensors, in one transfer from each device."""
    if all(probe.is_cpu for probe in probes) and not is_intercepted():
        return list(map(Tensor.item, probes))
    values = [0.0] * len(probes)
    for device in dict.fromkeys(probe.device for probe in probes):
        places = [i for i, probe in enumerate(probes) if probe.device == device]
        together = torch.stack([probes[i] for i in places])
        if has_values(together):
            for i, value in zip(places, together.tolist(), strict=True):
                values[i] = value
    return values


def size_of(gs: list[Tensor]) -> Tensor:
    """A number that is finite if the tensors, on one device, are finite and not huge."""
    # On the CPU a sum is several times as fast as a norm, but it takes a call for each tensor.
    long = gs[0].is_cpu and sum(map(Tensor.numel, gs)) > 4096 * len(gs)
    parts = [g.sum() for g in gs] if long else list(foreach.norm(gs))
    total = parts[0] if len(parts) == 1 else torch.stack(parts).sum()
    return total.abs() if long else total


def _accepted(proposal: Proposal, readings: list[float]) -> Proposal | None:
    """The proposal or its second try, whichever can be trusted, or else None."""
    if proposal.accepts(readings):
        return proposal
    second = proposal.second_try(readings)
    return second and _accepted(second, read(list(second.probes)))


def _careful(batch: Batch, operands: Operands, largest: float) -> Proposal:
    """The careful step. CUDA is read again only if the gradient could overflow it."""
    proposal, x = propose(batch.plan._replace(careful=True), operands), operands.x
    if x.is_cpu or not has_double(x) or largest > 1e12 or batch.geometry.linear:
        _require(batch, operands.finite(*proposal.results), _OVERFLOW)
    return proposal


def _health(operands: Operands) -> list[Tensor]:
    """The gradient's size, which is finite if the gradient is and not huge; and the residual."""
    if not operands.geometry.linear:
        return [stack(operands.gs).abs().max(), _residuals(operands).max()]
    size = size_of(list(map(stored_values, operands.gs)))
    return [size] if operands.geometry.unconstrained else [size, _residuals(operands).max()]


def _require_health(batch: Batch, operands: Operands, size: float, residual: float = 0.0) -> None:
    if not math.isfinite(size):
        _require(batch, _finite_gradients(operands), BAD_GRADIENT)
    if not residual <= batch.geometry.tolerance(batch.params[0].dtype):
        for i, held in enumerate(_on_manifold(batch, operands).tolist()):
            if not held:
                residual = _residuals(operands)[i].item()
                raise ValueError(batch.constraint.off_message(batch.names[i], residual, REMEDY))


def _residuals(operands: Operands) -> Tensor:
    """The largest residual of each parameter."""
    x = stack(operands.xs) if operands.pattern is None else operands.pattern
    return operands.each(operands.geometry.residual(x), torch.amax)


def _on_manifold(batch: Batch, operands: Operands) -> Tensor:
    x = operands.x if operands.pattern is None else operands.pattern
    stored = x if operands.with_gain is None else stack(operands.with_gain)
    held = batch.geometry.holds(stored, batch.params[0].dtype, batch.geometry.residual(x))
    return operands.each(held, torch.all)


def _finite_gradients(operands: Operands) -> Tensor:
    if not operands.geometry.linear:
        return operands.finite(operands.g)
    gs = [stored_values(g).resolve_conj() for g in operands.gs]
    gs = [g if g.numel() else g.new_zeros(1) for g in gs]  # an empty tensor has no maximum
    return torch.stack(foreach.norm(gs, math.inf)) < math.inf


def on_every_rank(param: Tensor, flags: Tensor) -> Tensor:
    """Whether each flag is set in all the processes that hold a shard of `param`."""
    unset = flags.logical_not().float()
    for group in param.device_mesh.get_all_groups():  # type: ignore[attr-defined]
        torch.distributed.all_reduce(unset, group=group)
    return unset == 0


def _require(batch: Batch, finite: Tensor, message: str) -> None:
    for name, flag in zip(batch.names, finite.tolist(), strict=True):
        if not flag:
            raise FloatingPointError(message.format(name))
