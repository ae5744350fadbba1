"""How far a stored weight is off its manifold, and the warning when it is saved so."""

from typing import Any

import torch
from torch import Tensor

from .._base.internals import has_values, is_flattened
from .._base.precision import full_precision, working
from .._base.warn import warn_the_user
from ._layout import Constraint, is_sharded, refuse_flattened, stored

_SAVED_OFF = "_stiefel_saved_off"
_REMEDY = (
    "call stiefel.project_(model) after averaging or changing it, and train it with one of "
    "stiefel's optimizers or with stiefel.enforce, since torch.optim's ignore the constraint. To "
    "leave it free, as a teacher may be, call stiefel.unconstrain"
)


@torch.no_grad()
def residual_of(param: Tensor, constraint: Constraint) -> float:
    refuse_flattened(param, "a constrained weight")
    if not has_values(param):
        return float("nan")
    if param.numel() == 0:
        return 0.0
    with full_precision():
        return constraint.manifold.residual(constraint.point(constraint.load(param))).max().item()


def residual_limit(param: Tensor, constraint: Constraint, single: float, double: float) -> float:
    """`single` or `double` by the parameter's precision, but at most the manifold's tolerance."""
    tolerance = constraint.geometry.tolerance(param.dtype)
    if working(param.dtype) != param.dtype:
        return tolerance
    return min(tolerance, single if param.dtype.to_real() == torch.float32 else double)


def warn_if_saved_off(
    parameters: dict[str, Any], record: dict[str, Constraint], prefix: str, remedy: str = _REMEDY
) -> None:
    """Warn of each weight that is off its manifold.

    An average may take the state at every step. So a weight's message keeps its first residual
    while the weight stays off, and Python shows it once.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return
    for key, constraint in record.items():
        param = stored(parameters.get(key))
        # Gathering shards here would hang a program that saves on one rank alone.
        if param is None or not has_values(param) or is_sharded(param) or is_flattened(param):
            continue
        residual = residual_of(param, constraint)
        if residual <= residual_limit(param, constraint, 1e-4, 1e-5):
            vars(param).pop(_SAVED_OFF, None)
        else:
            residual = vars(param).setdefault(_SAVED_OFF, residual)
            warn_the_user(constraint.off_message(prefix + key, residual, remedy))
