"""What the guard reads of a weight: whether it has changed, and whether it is off its manifold."""

from contextlib import suppress

import torch
from torch import Tensor, nn

from .._base.devices import is_recording
from .._base.internals import has_values, is_intercepted, is_transformed
from .._base.precision import double
from ..sparse._entries import stored_values
from ._layout import is_sharded
from ._marks import Mark
from ._residuals import residual_limit, residual_of

UNFIT = TypeError, ValueError, LookupError, RuntimeError  # from a weight that no longer fits


def can_read(weight: Tensor) -> bool:
    """False for a tensor with no values, and while operations are being recorded or watched.

    All ranks must agree on a sharded weight, though one alone may be counting its operations.
    """
    is_watched = is_intercepted() or is_transformed() or torch.jit.is_tracing()
    is_hidden = is_recording(weight) or (is_watched and not is_sharded(weight))
    if is_hidden or not has_values(weight) or weight.itemsize == 1:  # float8 has no arithmetic
        return False
    return not _is_freed(weight)


def _is_freed(t: Tensor) -> bool:
    """Whether FSDP has taken its memory away, so that reading it would crash the process."""
    is_plain = type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided
    return is_plain and t.untyped_storage().nbytes() == 0


@torch.no_grad()
def checksum(weight: Tensor) -> Tensor:
    """Two numbers that change with the entries. They stay on the device until they are compared."""
    values = double(stored_values(weight))
    return torch.stack([values.sum(), torch.linalg.vector_norm(values)])


def are_same(first: Tensor, second: Tensor) -> bool:
    return first.tolist() == second.tolist()


def is_far(mark: Mark, weight: Tensor) -> bool:
    """Whether the weight is off by more than rounding, to half precision too."""
    constraint = mark.constraint
    with suppress(*UNFIT), torch.no_grad():
        is_near = constraint.holds(constraint.load(weight), weight.dtype).all()
        return not is_near and is_off(mark, weight)
    return False


def is_off(mark: Mark, weight: Tensor) -> bool:
    """Whether the residual, which is kept for the message, is more than training leaves."""
    mark.residual = residual_of(weight, mark.constraint)
    mark.is_off = not mark.residual <= residual_limit(weight, mark.constraint, 2e-5, 1e-10)
    return mark.is_off
