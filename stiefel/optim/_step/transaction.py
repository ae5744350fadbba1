"""One step of all batches, whole or not at all: each is computed on the side, and then written."""

from ..._base.internals import has_values
from ...sparse._entries import dense
from . import guard
from .batch import Batch, States
from .operands import Operands
from .overlap import require_separate
from .plan import Idle, Proposal
from .signals import Uninterrupted


def advance(batches: list[Batch], states: States) -> list[Batch]:
    """Step the batches, or raise and change nothing. Returns those that were not `Idle`."""
    proposals = propose_all(batches, batches)
    with Uninterrupted():
        return commit(proposals, states)


def propose_all(batches: list[Batch], among: list[Batch]) -> dict[Batch, Proposal]:
    """A guarded step for each batch. No two parameters `among` those stepping may share memory."""
    proposals, checked = {}, {}
    for batch in batches:  # this may wait for other ranks, so it comes before anything that raises
        operands = batch.load()
        if batch.capturable:
            proposals[batch] = guard.unread(batch, operands)
        elif batch.touched and _only_asks_for_state(batch, operands):
            proposals[batch] = Idle(batch.plan, operands)
        else:
            checked[batch] = operands
    if any(batch.touched for batch in among):
        require_separate(among)
    return proposals | guard.checked(checked)


def commit(proposals: dict[Batch, Proposal], states: States) -> list[Batch]:
    """Write the proposals. Returns the batches that were not `Idle`."""
    for batch, proposal in proposals.items():
        proposal.commit()
        batch.store(proposal, states)
    return [batch for batch, proposal in proposals.items() if type(proposal) is not Idle]


def _only_asks_for_state(batch: Batch, operands: Operands) -> bool:
    """Whether this is a constrained batch's first step, with no rate and no gradient.

    torch's distributed checkpoints take one before they load, when the weights may be anything.
    """
    size = batch.plan.size
    if any(batch.states) or batch.geometry.unconstrained or not isinstance(size, float) or size:
        return False
    return all(has_values(g) and not dense(g).any() for g in operands.gs)
