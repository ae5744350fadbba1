"""The whole Cayley step in C++, for small and thin matrices. It computes what `Fused` does."""

import math
from array import array
from itertools import chain

import torch
from torch import Tensor

from ..._kernel import library
from ..._maps.retractions import Cayley
from ..._numerics.linalg import defect_limits
from .fused import Fused
from .plan import Operands, Plan, Proposal

# Past these, cache blocking wins. Float32 has a limit for each instruction set.
_MOST_COLUMNS, _MOST_SINGLE_COLUMNS = 128, (128, 224, 320)
_MOST_ROWS = 1 << 20  # past this, its sums lose accuracy
_FEW_ROWS = 1 << 14  # past this, memory counts: it takes no rows that need padding
_DTYPES = {torch.float32: 0, torch.float64: 1, torch.complex64: 2, torch.complex128: 3}


class Compiled(Proposal):
    """The batch vouches that its tensors agree in shape, dtype and device."""

    @staticmethod
    def takes(plan: Plan, operands: Operands) -> bool:
        x, geometry = operands.xs[0], operands.geometry
        if plan.careful or not library.serves(x, operands.gs) or not Fused.takes(plan, operands):
            return False
        if not isinstance(geometry.retraction, Cayley) or geometry.of_spans:  # type: ignore[attr-defined]
            return False
        if plan.direction == "spectral" and x.is_complex():
            return False
        p, n = sorted(x.shape[-2:])
        most = _MOST_SINGLE_COLUMNS[library.level] if x.dtype == torch.float32 else _MOST_COLUMNS
        return p <= most and n <= (_FEW_ROWS if p % 16 else _MOST_ROWS)

    def propose(self) -> None:
        plan, operands = self.plan, self.operands
        xs, state = operands.xs, operands.state
        *batch, rows, columns = xs[0].shape
        dtype = xs[0].dtype
        self._given = list(chain(xs, *state, operands.gs))
        self._packed = self._given
        if not _plain(self._given):
            self._packed = [library.packed(t, t.dtype, t.shape) for t in self._given]
        pointers = list(map(Tensor.data_ptr, self._packed))
        if 0 in pointers or any(moments[0].numel() != math.prod(batch) for moments in state[1:]):
            raise ValueError("a parameter or its state was freed or resized: build a new optimizer")
        sizes = (
            *(library.level, _DTYPES[dtype], torch.get_num_threads(), len(state)),
            *(len(xs), math.prod(batch), rows, columns, plan.direction == "spectral"),
            plan.nesterov,
        )
        self._scratch = library.at_least(operands.scratch, library.module.scratch_bytes(sizes))
        if min(rows, columns) <= _MOST_COLUMNS and max(rows, columns) <= _FEW_ROWS:
            operands.scratch = self._scratch  # fresh pages can cost more than so small a step
        room = library.room(library.module.room_bytes(sizes))
        self._job = sizes, array("Q", pointers).tobytes(), self._scratch.data_ptr(), room.data_ptr()
        gain = operands.geometry.skew_gain if plan.direction == "gradient" else 1.0  # type: ignore[attr-defined]
        numbers = (
            *(plan.size, plan.keep, plan.add, plan.beta2, plan.root_bias, plan.eps),
            *(gain, plan.maximize, *defect_limits(dtype, min(rows, columns))),
        )
        self._trusted: bool = library.module.propose(*self._job, numbers)

    def accepts(self, readings: list[float]) -> bool:
        return self._trusted

    def commit(self) -> None:
        library.module.commit(*self._job)
        if self._packed is self._given:
            return
        for given, packed in zip(self._given[: -len(self.operands.gs)], self._packed, strict=False):
            if packed is not given:
                given.copy_(packed)


def _plain(tensors: list[Tensor]) -> bool:
    """Whether the tensors' memory holds their values, in row-major order."""
    return (
        all(map(Tensor.is_contiguous, tensors))
        and not any(map(Tensor.is_neg, tensors))
        and not (tensors[0].is_complex() and any(map(Tensor.is_conj, tensors)))
    )
