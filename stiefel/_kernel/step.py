"""The whole Cayley step in C++, for small and thin matrices."""

import math
from array import array
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .._numerics.linalg import defect_limits
from . import library

# Past these, cache blocking wins. Float32 has a limit for each instruction set.
_MOST_COLUMNS, _MOST_SINGLE_COLUMNS = 128, (128, 224, 320)
_MOST_ROWS = 1 << 20  # past this, its sums lose accuracy
_FEW_ROWS = 1 << 14  # past this, memory counts: it takes no rows that need padding

FREED = "a parameter or its state was freed or resized: build a new optimizer"


class Step:
    """The step of `count` matrices or stacks like `x`. It holds no tensor, and can be taken again.

    Attributes:
        results: the memory that holds the step from `propose` to `commit`. That of an earlier step
            is used again if it is given and is large enough.
        is_small: whether fresh pages for the results can cost more than the step.
        commit: after `propose`, writes the results. It runs no Python.
    """

    commit: Callable[[], object]

    @staticmethod
    def takes(x: Tensor, spectral: bool) -> bool:
        """Whether the kernel has a step for such matrices, and is the quickest way to take it."""
        p, n = sorted(x.shape[-2:])
        most = _MOST_SINGLE_COLUMNS[library.level] if x.dtype == torch.float32 else _MOST_COLUMNS
        fits = p <= most and n <= (_FEW_ROWS if p % 16 else _MOST_ROWS)
        return fits and not (spectral and x.is_complex())

    def __init__(
        self, x: Tensor, count: int, states: int, sign: int, nesterov: bool, results: Tensor | None
    ) -> None:
        """`sign` is 0, or for Muon 1 with the skew matrix's sign and 2 with the Gram matrix's."""
        (*batch, rows, columns), dtype = x.shape, x.dtype
        (p, n), self.each = sorted((rows, columns)), math.prod(batch)
        self._layout = (
            *(library.level, dtype.to_real() == torch.float32, dtype.is_complex),
            *(torch.get_num_threads(), states, count, self.each, rows, columns, sign, nesterov),
        )
        self.results = library.at_least(results, library.module.results_bytes(self._layout))
        self.is_small = p <= _MOST_COLUMNS and n <= _FEW_ROWS
        self._room_bytes = library.module.room_bytes(self._layout)
        self._limits = defect_limits(dtype, p)

    def propose(self, tensors: list[Tensor], numbers: tuple[float | Tensor, ...]) -> bool:
        """Compute the results, and say whether they can be trusted.

        Args:
            tensors: each x, then each state in turn, then each gradient, all `is_packed`.
            numbers: a plan's size, keep, add, beta2, root_bias and eps, the gain of the skew part,
                and whether to maximize.
        """
        pointers = list(map(Tensor.data_ptr, tensors))
        if 0 in pointers:
            raise ValueError(FREED)
        room = library.room(self._room_bytes).data_ptr()
        job = self._layout, array("Q", pointers).tobytes(), self.results.data_ptr(), room
        self.commit = partial(library.module.commit, *job)
        return library.module.propose(*job, numbers + self._limits)


def is_packed(tensors: list[Tensor]) -> bool:
    """Whether the tensors' memory holds their values, in row-major order."""
    return (
        all(map(Tensor.is_contiguous, tensors))
        and not any(map(Tensor.is_neg, tensors))
        and not (tensors[0].is_complex() and any(map(Tensor.is_conj, tensors)))
    )
