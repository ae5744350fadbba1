"""How a descent has ended, and the words for it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._numerics.numbers import Flags, Number, some, where
from ._model import Point
from ._result import Status

IMPRECISE = (
    "precision has run out: the objective is all but constant here, and rounding hides where its "
    "minimum is. Remove its constant part, or use double precision"
)
KINK = (
    "fun has a kink here, as abs, max and norms have, where a smooth method can neither go on nor "
    "tell a minimum. Write that part as a term, as in penalty=stiefel.L1(1, of=...), L21 or Max, "
    'or pass method="subgradient"'
)
KINK_BESIDE_TERMS = (
    "fun, a constraint or a term's of has a kink here, as abs, max and norms have, and each must "
    "be smooth. Write that part as a term, such as stiefel.L1(1, of=...) or Max, the largest |r| "
    "as the Max of torch.cat([r, -r]), and a bound on a norm as a stiefel.Term whose prox "
    "projects on that ball"
)
UNCERTIFIED = (
    "the subgradients around this point don't cancel, so it may be no minimum. They are slow to "
    "do so where it is not sharp: write the kinks as terms, as in penalty=stiefel.L1(1, of=...)"
)
DETERMINANT_HINT = (
    ". No step changes the sign of det x: to search the other sign too, pass restarts=1"
)


class Outcome(NamedTuple):
    """The end of a descent. For a batch, the fields up to `start` may differ between problems.

    Attributes:
        note: why it is no success, if the status alone doesn't say.
        start: the number of the start that it came from.
        feasible: whether the further constraints are nearly met, so that its value counts.
        at_floor: as for `Monitor`.
    """

    point: Point
    status: Any
    gtol: Number
    nit: Any
    curvature: Number
    note: Any
    start: Any
    method: str
    multipliers: Sequence[Tensor] = ()
    violation: float = 0.0
    feasible: bool = True
    at_floor: Flags = False

    @property
    def is_stuck(self) -> bool:
        """Whether a lone problem has ended as it may on a kink. A short limit is no sign of one."""
        crept = self.status == Status.MAX_ITER and self.nit >= 100
        return self.at_floor or crept or self.status == Status.STALLED

    @property
    def standing(self) -> tuple[Number, Any]:
        """The value, or NaN if anything is not finite, and the status."""
        return where(self.point.finite, self.point.fun, math.nan), self.status

    def where(self, flags: Flags, otherwise: "Outcome") -> "Outcome":
        """This end for some problems, and another for the rest."""
        if not some(flags):
            return otherwise
        names = ("status", "gtol", "nit", "curvature", "note", "start")
        mixed = {n: where(flags, getattr(self, n), getattr(otherwise, n)) for n in names}
        return self._replace(point=self.point.where(flags, otherwise.point), **mixed)


def explain(status: Status, grad_norm: float, gtol: float, note: str) -> str:
    """The message for one problem's end."""
    if not math.isfinite(grad_norm):
        return "the objective or its gradient is NaN or infinite at the start: start elsewhere"
    if note and status is Status.STALLED:
        return note
    gap = f"the gradient's norm is {grad_norm:.1e} and the tolerance {gtol:.1e}"
    reason = f". But {note}" if note and status is Status.MAX_ITER else ""
    return _MESSAGES[status].format(gap) + reason


_MESSAGES = {
    Status.CONVERGED: "converged: {}",
    Status.MAX_ITER: "reached max_iter: {}. Raise it, or go on from result.x",
    Status.MAX_TIME: "reached max_time: {}. Raise it, or go on from result.x",
    Status.CALLBACK: "stopped by the callback: {}",
    Status.NON_FINITE: "the way down leads to NaN or infinite values: {}. The objective may have "
    "no minimum, or have it at the edge of its domain",
    Status.STALLED: "no step makes progress: {}. The tolerance may be below rounding, or the "
    "objective noisy or not smooth, or its gradient wrong (see testing.check_gradient)",
}
