"""Matrices whose non-zero entries have fixed places."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .._pattern import stored_indices
from .base import Manifold, _matrix_dims


@dataclass(frozen=True, eq=False, repr=False)
class SparseSupport(Manifold):
    """The Euclidean space of tensors with a fixed support.

    The support of a COO or CSR tensor is its stored entries, zeros included, and optimizers keep
    state for those alone. The support of a dense tensor is `mask`. Vectors and gradients may be
    dense, uncoalesced or on another pattern: only their part on the support counts.

    Args:
        mask: for dense tensors, true (or 1) where an entry may be non-zero. It has the tensor's
            shape, or that of its last dimensions.
    """

    mask: Tensor | None = None

    _flat: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.mask is None:
            return
        mask = torch.as_tensor(self.mask).detach().to_dense()
        if mask.is_meta:
            raise ValueError('mask is on the meta device and has no values: make it on "cpu"')
        if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
            raise ValueError("mask has entries other than 0 and 1: pass mask != 0 for its support")
        object.__setattr__(self, "mask", mask.to(torch.bool, copy=True))
        object.__setattr__(self, "_copies", {})

    def __repr__(self) -> str:
        mask = "" if self.mask is None else f"mask of shape {tuple(self.mask.shape)}"
        return f"{type(self).__name__}({mask})"

    def __reduce__(self) -> tuple[type, tuple[Tensor | None]]:
        return type(self), (self.mask,)

    def random(
        self,
        *shape: int | Sequence[int],
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Normal numbers on the mask."""
        if not shape and self.mask is not None:
            shape = tuple(self.mask.shape)
        return super().random(*shape, dtype=dtype, device=device, generator=generator)

    def project(self, x: Tensor) -> Tensor:
        return self.tangent(x, x)

    def residual(self, x: Tensor) -> Tensor:
        """The largest entry outside the support, one value a matrix."""
        self._check(x, "x")
        if self.mask is None:
            return torch.zeros(x.shape[:-2], dtype=x.dtype.to_real(), device=x.device)
        return torch.where(self._mask_on(x.device), 0, x.abs()).amax(_matrix_dims(x))

    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        self._check(x, "x")
        if self.mask is not None:
            return torch.where(self._mask_on(x.device), v.to_dense(), 0)
        x = _canonical(x)
        return _with_values(x, _values_on(x, v).clone())

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        self._check(x, "x")
        if self.mask is not None:
            return self.project(x + v)
        x = _canonical(x)
        return _with_values(x, x.values() + _values_on(x, v))

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        if self.mask is not None:
            return super().inner(x, u, v)
        x = _canonical(x)
        return (_values_on(x, u).conj() * _values_on(x, v)).real.sum()

    def _mask_on(self, device: torch.device) -> Tensor:
        assert self.mask is not None
        copies: dict[torch.device, Tensor] = vars(self)["_copies"]
        if device not in copies:
            copies[device] = self.mask.to(device)
        return copies[device]

    def _check(self, x: Tensor, name: str) -> None:
        if self.mask is None and x.layout == torch.strided:
            raise ValueError(
                f"{name} is dense, so it has no support of its own: pass SparseSupport(mask=...), "
                "or convert it with .to_sparse() before requires_grad_()"
            )
        if self.mask is None:
            if x.layout != torch.sparse_coo and (x.layout != torch.sparse_csr or x.ndim != 2):
                raise ValueError(
                    f"{name} is a {x.ndim}-D {x.layout} tensor, and SparseSupport holds COO "
                    "tensors and CSR matrices: convert it with .to_sparse_coo()"
                )
            return
        if x.layout != torch.strided:
            raise ValueError(f"{name} is sparse and has its own support: leave out mask=")
        super()._check(x, name)
        if x.shape[x.ndim - self.mask.ndim :] != self.mask.shape:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)} and the mask {tuple(self.mask.shape)}: "
                "give the mask the tensor's shape"
            )

    def _confine_(self, coordinates: Tensor) -> None:
        if self.mask is not None:
            coordinates.masked_fill_(self._mask_on(coordinates.device).logical_not(), 0)

    def _tolerance(self, dtype: torch.dtype) -> float:
        return 0.0  # rounding never turns a zero into anything else

    def _coordinates(self, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        if self.mask is not None:
            return x, self.tangent(x, grad)
        if x.layout == torch.sparse_coo and not x.is_coalesced():
            x.copy_(x.coalesce())
        # Detached twice, since torch can't take a further view of a view of a CSR tensor.
        return x.detach().values().detach(), _values_on(x.detach(), grad).detach()


def _check_indices(x: Tensor, name: str) -> None:
    """Raise unless the pattern is valid. torch builds sparse tensors without looking."""
    x = x.detach()
    try:
        if x.layout == torch.sparse_coo:
            torch.sparse_coo_tensor(x._indices(), x._values(), x.shape, check_invariants=True)
        else:
            pattern = x.crow_indices(), x.col_indices()
            torch.sparse_csr_tensor(*pattern, x.values(), x.shape, check_invariants=True)
    except RuntimeError as error:
        raise ValueError(
            f"{name} has an index out of range, or CSR columns that are unsorted or repeated "
            f"({error}): rebuild it from valid COO entries"
        ) from None


def _canonical(x: Tensor) -> Tensor:
    return x.coalesce() if x.layout == torch.sparse_coo else x


def _with_values(x: Tensor, values: Tensor) -> Tensor:
    if x.layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(
            x.indices(), values, x.shape, is_coalesced=True, check_invariants=False
        )
    return torch.sparse_csr_tensor(
        x.crow_indices(), x.col_indices(), values, x.shape, check_invariants=False
    )


def _entries(x: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
    """The indices, one tensor a sparse dimension, and the values of a tensor's stored entries."""
    if x.layout != torch.sparse_csr:
        x = x.to_sparse_coo()
        return tuple(x._indices()), x._values()
    rows = torch.repeat_interleave(x.crow_indices().diff().long(), output_size=x._nnz())
    return (rows, x.col_indices().long()), x.values()


def _keys(indices: tuple[Tensor, ...], shape: torch.Size) -> Tensor:
    """Each entry's position in row-major order."""
    keys = indices[0]
    for index, size in zip(indices[1:], shape[1:], strict=False):
        keys = torch.add(index, keys, alpha=size)
    return keys


def _values_on(x: Tensor, v: Tensor) -> Tensor:
    """The entries of `v` at the places of `x`'s values, with duplicates summed."""
    if v.shape != x.shape:
        raise ValueError(f"got shapes {tuple(x.shape)} and {tuple(v.shape)}: they must be equal")
    if v.layout == torch.strided or v.sparse_dim() != x.sparse_dim():
        return v.to_dense()[_entries(x)[0]]
    if v.layout == x.layout and all(map(_same, stored_indices(x), stored_indices(v))):
        return v._values() if v.layout == torch.sparse_coo else v.values()
    (own, template), (given, values) = _entries(x), _entries(v)
    result = torch.zeros_like(template, dtype=v.dtype)
    if x._nnz() == 0:
        return result
    keys, wanted = _keys(own, x.shape), _keys(given, x.shape)
    places = torch.searchsorted(keys, wanted).clamp_max_(len(keys) - 1)
    found = (keys[places] == wanted).view(-1, *[1] * (values.ndim - 1))
    return result.index_add_(0, places, torch.where(found, values, 0))


def _same(a: Tensor, b: Tensor) -> bool:
    """Whether two index tensors are known to be equal without a read from an accelerator."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    shared = a.data_ptr() == b.data_ptr() and a.stride() == b.stride()
    return shared or (a.is_cpu and torch.equal(a, b))
