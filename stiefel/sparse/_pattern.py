"""The places of a sparse matrix's entries: checked once, and kept while their tensors live."""

import warnings
import weakref
from collections.abc import Callable
from functools import cache, cached_property
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from .._base.internals import version

_T = TypeVar("_T")


class Pattern:
    """Compressed rows that are known to be in range, so that no kernel needs to check them.

    It owns its indices: nothing that happens to a user's tensors can make them unsafe.
    """

    def __init__(self, crow: Tensor, col: Tensor, shape: tuple[int, int]) -> None:
        # int32 where it suffices: the kernels are faster with it, and MKL would convert to it.
        dtype = torch.int32 if max(*shape, len(col)) < 2**31 - 1 else torch.int64
        self.crow = crow.to(dtype, copy=True, memory_format=torch.contiguous_format)
        self.col = col.to(dtype, copy=True, memory_format=torch.contiguous_format)
        self.shape = shape
        _silence_beta_warning()

    @classmethod
    def from_csr(cls, crow: Tensor, col: Tensor, shape: tuple[int, int]) -> "Pattern":
        _check_range(col, shape[1], "column")
        if (
            crow.is_floating_point()
            or crow.shape != (shape[0] + 1,)
            or crow[0] != 0
            or crow[-1] != len(col)
            or (crow[1:] < crow[:-1]).any()
        ):
            raise ValueError(
                f"crow_indices must be {shape[0] + 1} integers that rise from 0 to {len(col)}, "
                "the number of entries"
            )
        return cls(crow, col, shape)

    @classmethod
    def from_coo(cls, indices: Tensor, shape: tuple[int, int]) -> tuple["Pattern", Tensor | None]:
        """The pattern, and each entry's place in it unless they are in order and distinct."""
        rows, columns = indices
        _check_range(rows, shape[0], "row")
        _check_range(columns, shape[1], "column")
        keys, places = torch.add(columns, rows, alpha=shape[1]), None
        if not (keys[1:] > keys[:-1]).all():
            keys, places = keys.unique(return_inverse=True)
            rows, columns = keys // shape[1], keys % shape[1]
        return cls(_pointers(rows, shape[0]), columns, shape), places

    @cached_property
    def transposed(self) -> tuple["Pattern", Tensor]:
        """The pattern of Aᵀ, and the order in which it takes A's values."""
        order = self.col.argsort(stable=True).to(self.col.dtype)
        crow = _pointers(self.col, self.shape[1])
        return Pattern(crow, self.rows().index_select(0, order), self.shape[::-1]), order

    def rows(self) -> Tensor:
        """The row of each entry."""
        return torch.repeat_interleave(self.crow.diff(), output_size=len(self.col))

    def matrix(self, values: Tensor) -> Tensor:
        return torch.sparse_csr_tensor(
            self.crow, self.col, values, self.shape, device=values.device, check_invariants=False
        )


def _pointers(rows: Tensor, count: int) -> Tensor:
    return torch.nn.functional.pad(torch.bincount(rows, minlength=count).cumsum(0), (1, 0))


def _check_range(index: Tensor, size: int, name: str) -> None:
    if index.is_floating_point() or index.ndim != 1:
        raise ValueError(f"{name} indices must be a vector of integers, not {index.dtype}")
    for bound in index.aminmax() if len(index) else ():
        if not 0 <= int(bound) < size:
            raise ValueError(
                f"{name} index {int(bound)} is out of range for {size} {name}s: "
                "indices count from 0"
            )


@cache
def _silence_beta_warning() -> None:
    """Trigger and hide torch's one-time warning about CSR tensors, which are our own choice."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.zeros(1, 1, device="cpu").to_sparse_csr()


class PatternCache(Generic[_T]):
    """Caches what was built from some index tensors, for as long as their memory lives.

    The key is that memory rather than a sparse tensor, so `a.detach()`, `a.t()` of a CSR matrix
    and new values on the same indices all find it. torch counts writes to a sparse tensor's
    values and indices together; after any, the indices are compared with a copy.
    """

    def __init__(self) -> None:
        self._slots: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[tuple, _Slot[_T]]] = (
            weakref.WeakKeyDictionary()
        )

    def get(
        self,
        owners: tuple[Tensor, ...],
        indices: tuple[Tensor, ...],
        shape: tuple[int, int],
        build: Callable[[], _T],
    ) -> _T:
        """`build()`, or its last result if `indices` are unchanged. `owners` count their writes."""
        slots = self._slots.setdefault(indices[-1].untyped_storage(), {})
        key = (shape, indices[-1].storage_offset(), indices[-1].shape)
        slot = slots.get(key)
        if slot is None or not (slot.untouched(owners) or slot.matches(indices)):
            if len(slots) >= 8:  # ever new slices of one long-lived tensor must not pile up
                slots.clear()
            slot = slots[key] = _Slot(build(), indices)
        slot.seen = [(weakref.ref(t), version(t)) for t in owners if not t.is_inference()]
        return slot.built


class _Slot(Generic[_T]):
    def __init__(self, built: _T, indices: tuple[Tensor, ...]) -> None:
        self.built = built
        self.copies = [index.clone() for index in indices]
        self.seen: list[tuple[weakref.ref[Tensor], int]] = []

    def untouched(self, owners: tuple[Tensor, ...]) -> bool:
        return len(self.seen) == len(owners) and all(
            last() is owner and seen == version(owner)
            for (last, seen), owner in zip(self.seen, owners, strict=True)
        )

    def matches(self, indices: tuple[Tensor, ...]) -> bool:
        if indices[0].is_cuda and torch.cuda.is_current_stream_capturing():
            return True  # a CUDA graph can't read the device, and holds its pattern fixed anyway
        return len(indices) == len(self.copies) and all(map(equal, indices, self.copies))


def equal(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are equal. On the CPU, NumPy takes half the time of `torch.equal`."""
    return np.array_equal(a.numpy(), b.numpy()) if a.is_cpu else torch.equal(a, b)
