"""The whole Cayley step in C++, for small and thin matrices."""

import math
from array import array
from itertools import chain

import torch
from torch import Tensor

from .._numerics.linalg import defect_limits
from . import library

# Past these, cache blocking wins. Float32 has a limit for each instruction set.
_MOST_COLUMNS, _MOST_SINGLE_COLUMNS = 128, (128, 224, 320)
_MOST_ROWS = 1 << 20  # past this, its sums lose accuracy
_FEW_ROWS = 1 << 14  # past this, memory counts: it takes no rows that need padding


class Step:
    """The step of the matrices `xs`, which must agree with `gs` and `state` in dtype and device.

    Attributes:
        results: the memory that holds the step from `propose` to `commit`. That of an earlier step
            is used again if it is given and is large enough.
        is_small: whether fresh pages for the results can cost more than the step.
    """

    @staticmethod
    def takes(x: Tensor, spectral: bool) -> bool:
        """Whether the kernel has a step for such matrices, and is the quickest way to take it."""
        p, n = sorted(x.shape[-2:])
        most = _MOST_SINGLE_COLUMNS[library.level] if x.dtype == torch.float32 else _MOST_COLUMNS
        fits = p <= most and n <= (_FEW_ROWS if p % 16 else _MOST_ROWS)
        return fits and not (spectral and x.is_complex())

    def __init__(
        self,
        xs: list[Tensor],
        gs: list[Tensor],
        state: list[list[Tensor]],
        spectral: bool,
        nesterov: bool,
        results: Tensor | None,
    ) -> None:
        (*batch, rows, columns), dtype = xs[0].shape, xs[0].dtype
        (p, n), each = sorted((rows, columns)), math.prod(batch)
        self._targets = list(chain(xs, *state))
        self._packed = self._targets + gs
        self._as_given = _is_packed(self._packed)
        if not self._as_given:
            self._packed = [library.packed(t, t.dtype, t.shape) for t in self._packed]
        pointers = list(map(Tensor.data_ptr, self._packed))
        if 0 in pointers or any(moments[0].numel() != each for moments in state[1:]):
            raise ValueError("a parameter or its state was freed or resized: build a new optimizer")
        layout = (
            *(library.level, dtype.to_real() == torch.float32, dtype.is_complex),
            *(torch.get_num_threads(), len(state), len(xs), each, rows, columns),
            *(spectral, nesterov),
        )
        self.results = library.at_least(results, library.module.results_bytes(layout))
        self.is_small = p <= _MOST_COLUMNS and n <= _FEW_ROWS
        room = library.room(library.module.room_bytes(layout))
        self._job = layout, array("Q", pointers).tobytes(), self.results.data_ptr(), room.data_ptr()
        self._limits = defect_limits(dtype, p)

    def propose(self, *numbers: float | Tensor) -> bool:
        """Compute the results, and say whether they can be trusted.

        The numbers are a plan's size, keep, add, beta2, root_bias and eps, the gain of the skew
        part, and whether to maximize.
        """
        return library.module.propose(*self._job, numbers + self._limits)

    def commit(self) -> None:
        """Write the results to `xs` and `state`."""
        library.module.commit(*self._job)
        if self._as_given:
            return
        for target, packed in zip(self._targets, self._packed, strict=False):
            if packed is not target:
                target.copy_(packed)


def _is_packed(tensors: list[Tensor]) -> bool:
    """Whether the tensors' memory holds their values, in row-major order."""
    return (
        all(map(Tensor.is_contiguous, tensors))
        and not any(map(Tensor.is_neg, tensors))
        and not (tensors[0].is_complex() and any(map(Tensor.is_conj, tensors)))
    )
