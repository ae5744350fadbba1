"""The choice of the code that carries out a plan."""

from typing import TypeGuard

from ..._base.devices import is_accelerated
from ..._base.precision import usable_precision
from ..._kernel import library
from ..._kernel.products import BlockedProducts
from ..._kernel.step import Step
from ..._maps.retractions import Cayley
from ...manifolds.base import Geometry
from ...manifolds.stiefel import StiefelGeometry
from .accelerated import Accelerated
from .bounded import Bounded
from .compiled import Compiled
from .composed import Composed, Masked
from .fused import Fused
from .linear import InPlace
from .lowered import Lowered
from .masked_linear import MaskedInPlace
from .operands import Operands
from .plan import Plan, Proposal
from .retracted import Retracted

_FUSED = frozenset({"tangent", "gradient", "retract", "transport"})  # what `Fused` never calls


def propose(plan: Plan, operands: Operands) -> Proposal:
    """The step, from the quickest back end that is right for it."""
    geometry, x = operands.geometry, operands.xs[0]
    if geometry.linear:
        if geometry.overridden and not geometry.unconstrained:  # a user's methods must be called
            return Retracted(plan, operands)
        return MaskedInPlace(plan, operands) if plan.unread else InPlace(plan, operands)
    if not is_fusible(geometry):
        return Masked(plan, operands) if plan.unread else Composed(plan, operands)
    if plan.unread:  # nothing can be refused, so a long step must be shortened
        return Bounded(plan, operands)
    if plan.careful:  # the back ends below are quick forms, and one of them was just refused
        return Fused(plan, operands)
    cayley = isinstance(geometry.retraction, Cayley)
    if cayley and (precision := usable_precision(x, plan.precision, len(operands.xs))) != "highest":
        return Lowered(plan, operands, precision)
    if library.serves(x, operands.gs):
        if cayley and not geometry.of_spans and Step.takes(x, plan.direction == "spectral"):
            return Compiled(plan, operands)  # torch's calls would dominate
        if BlockedProducts.takes(x):  # symmetric products cost half
            return Fused(plan, operands, BlockedProducts(x.dtype))
    if is_accelerated(x):  # where factorizations are slow, and calls cost more than arithmetic
        return Accelerated(plan, operands)
    return Fused(plan, operands)


def is_fusible(geometry: Geometry) -> TypeGuard[StiefelGeometry]:
    """Whether these are Stiefel matrices, with none of a user's methods in their step."""
    return isinstance(geometry, StiefelGeometry) and geometry.overridden.isdisjoint(_FUSED)
