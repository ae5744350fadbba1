"""One step of a batch of parameters: a plan, and the back ends that can carry it out."""

from .accelerated import Accelerated
from .blocked import Blocked
from .compiled import Compiled
from .composed import Composed
from .fused import Fused
from .linear import InPlace
from .masked_linear import MaskedInPlace
from .plan import Operands, Plan, Proposal, stack
from .unread import Bounded, Masked

__all__ = ["Bounded", "Operands", "Plan", "Proposal", "propose", "stack"]

# The last of each takes any plan.
_BACK_ENDS = (InPlace, Compiled, Blocked, Accelerated, Fused, Composed)
_UNREAD = (MaskedInPlace, Bounded, Masked)


def propose(plan: Plan, operands: Operands) -> Proposal:
    """The step, from the first back end that takes it."""
    back_ends = _UNREAD if plan.unread else _BACK_ENDS
    back_end = next(each for each in back_ends if each.takes(plan, operands))
    proposal = back_end(plan, operands)
    proposal.propose()
    return proposal
