"""The compiled Cayley step for small and thin matrices on the CPU.

It computes what `Stiefel._step` and the rules do, into scratch memory, and writes the result only
on `commit`. Without the compiled module nothing `suits` it, and every step runs in plain torch.
"""

import importlib
import math
import os
from array import array
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._linalg import defect_limits

_MOST_COLUMNS = 128  # past this, BLAS's cache blocking wins
_MOST_ROWS = 1 << 14  # past this, its padded copies leave the cache and its sums lose accuracy
_PLAIN = {Tensor, nn.Parameter}
_DTYPES = {torch.float32: 0, torch.float64: 1, torch.complex64: 2, torch.complex128: 3}


def _load() -> tuple[Any, int, str]:
    """The compiled module, the instruction set to use, and a description of the two."""
    choice = os.environ.get("STIEFEL_KERNEL", "auto").lower() or "auto"
    if choice in ("0", "off"):
        return None, 0, "torch (STIEFEL_KERNEL=off)"
    try:
        module = importlib.import_module(f"{__name__}._native")
    except ImportError:
        return None, 0, "torch (the C++ kernel is not built: reinstall with a C++17 compiler)"
    names = module.instruction_sets()
    if choice not in ("auto", "1", *names):
        raise ValueError(
            f"STIEFEL_KERNEL={choice} is unknown here: use auto, off or one of {names}"
        )
    level = names.index(choice) if choice in names else len(names) - 1
    threads = "torch's threads" if module.has_threads() else "one thread"
    return module, level, f"C++ kernel ({names[level]}, {threads}) for small and thin CPU matrices"


_native_module, _level, _description = _load()


def describe() -> str:
    """The path that steps take, for `stiefel info`."""
    return _description


class Coefficients(NamedTuple):
    """m ← keep·m + add·r and a step of `size` along m, or along r + keep·m for Nesterov.

    With second moments, v ← β₂v + (1 − β₂)·mean(r²), and `size` is divided by √v/root_bias + eps.
    """

    size: float
    keep: float
    add: float
    nesterov: bool
    beta2: float = 0.0
    root_bias: float = 1.0
    eps: float = 0.0


def suits(xs: list[Tensor], gs: list[Tensor]) -> bool:
    """Whether the kernel should step these parameters, which are all of one kind."""
    if _native_module is None or not xs[0].is_cpu:
        return False
    # Subclasses and dispatch modes, such as fake tensors, stand for memory that isn't there.
    if not {type(xs[0]), *map(type, gs)} <= _PLAIN or torch._C._len_torch_dispatch_stack():
        return False
    rows, columns = xs[0].shape[-2:]
    return min(rows, columns) <= _MOST_COLUMNS and max(rows, columns) <= _MOST_ROWS


class Step:
    """A computed step. The caller vouches that the tensors agree in shape, dtype and device.

    Args:
        state: nothing, or the momenta; then Adam's second moments; then their running maxima.
        scratch: an earlier step's, since faulting in fresh memory can take longer than the step.

    Attributes:
        trusted: whether every result is finite and orthonormal.
    """

    def __init__(
        self,
        xs: list[Tensor],
        gs: list[Tensor],
        state: list[list[Tensor]],
        coefficients: Coefficients,
        spin: float,
        maximize: bool,
        scratch: Tensor | None,
    ) -> None:
        *batch, rows, columns = xs[0].shape
        dtype = xs[0].dtype
        self._given = list(chain(xs, *state, gs))
        self._packed = self._given if _plain(self._given) else list(map(_pack, self._given))
        self._written = len(self._given) - len(gs)
        pointers = list(map(Tensor.data_ptr, self._packed))
        if 0 in pointers or any(moments[0].numel() != math.prod(batch) for moments in state[1:]):
            raise ValueError("a parameter or its state was freed or resized: build a new optimizer")
        self._pointers = array("Q", pointers).tobytes()
        self._layout = (
            *(_level, _DTYPES[dtype], torch.get_num_threads(), len(state)),
            *(len(xs), math.prod(batch), rows, columns),
        )
        size = _native_module.scratch_bytes(self._layout)
        if scratch is None or scratch.nbytes != size:
            scratch = torch.empty(size, dtype=torch.uint8, device="cpu")
        self.scratch = scratch
        numbers = (*coefficients, spin, maximize, *defect_limits(dtype, min(rows, columns)))
        self.trusted: bool = _native_module.propose(
            self._layout, self._pointers, self.scratch.data_ptr(), numbers
        )

    def commit(self) -> None:
        """Write the result to `xs` and `state`."""
        _native_module.commit(self._layout, self._pointers, self.scratch.data_ptr())
        if self._packed is self._given:
            return
        for given, packed in zip(self._given[: self._written], self._packed, strict=False):
            if packed is not given:
                given.copy_(packed)


def _plain(tensors: list[Tensor]) -> bool:
    """Whether the tensors' memory holds their values, in row-major order."""
    return (
        all(map(Tensor.is_contiguous, tensors))
        and not any(map(Tensor.is_neg, tensors))
        and not (tensors[0].is_complex() and any(map(Tensor.is_conj, tensors)))
    )


def _pack(t: Tensor) -> Tensor:
    return t if _plain([t]) else torch.empty(t.shape, dtype=t.dtype, device=t.device).copy_(t)
