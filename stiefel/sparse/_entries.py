"""The stored entries of torch's sparse tensors, in any layout."""

import torch
from torch import Tensor

from .._base.internals import coo_indices, coo_values


def stored_indices(a: Tensor) -> tuple[Tensor, ...]:
    """The index tensors of a COO, CSR or CSC tensor, as it holds them."""
    if a.layout == torch.sparse_coo:
        return (coo_indices(a),)
    if a.layout == torch.sparse_csr:
        return a.crow_indices(), a.col_indices()
    return a.ccol_indices(), a.row_indices()


def stored_values(a: Tensor) -> Tensor:
    """A view of the numbers that `a` holds, duplicates included. A dense `a` is returned."""
    if a.layout == torch.strided:
        return a
    return coo_values(a) if a.layout == torch.sparse_coo else a.detach().values()


def check_indices(x: Tensor, name: str) -> None:
    """Raise unless the pattern is valid. torch builds sparse tensors without looking."""
    x = x.detach()
    try:
        if x.layout == torch.sparse_coo:
            torch.sparse_coo_tensor(coo_indices(x), coo_values(x), x.shape, check_invariants=True)
        else:
            pattern = x.crow_indices(), x.col_indices()
            torch.sparse_csr_tensor(*pattern, x.values(), x.shape, check_invariants=True)
    except RuntimeError as error:
        raise ValueError(
            f"{name} has an index out of range, or CSR columns that are unsorted or repeated "
            f"({error}): rebuild it from valid COO entries"
        ) from None


def canonical(x: Tensor) -> Tensor:
    return x.coalesce() if x.layout == torch.sparse_coo else x


def with_values(x: Tensor, values: Tensor) -> Tensor:
    """A tensor with these values on the indices of `x`, which is CSR, CSC or coalesced COO."""
    if x.layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(
            x.indices(), values, x.shape, is_coalesced=True, check_invariants=False
        )
    starts, others = stored_indices(x)
    return torch.sparse_compressed_tensor(
        starts, others, values, x.shape, layout=x.layout, device=x.device, check_invariants=False
    )


def _entries(x: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
    """The indices, one tensor a sparse dimension, and the values of a tensor's stored entries."""
    if x.layout != torch.sparse_csr:
        x = x.to_sparse_coo()
        if x.requires_grad:  # autograd follows the values only of a coalesced tensor
            x = x.coalesce()
            return tuple(x.indices()), x.values()
        return tuple(coo_indices(x)), coo_values(x)
    rows = torch.repeat_interleave(x.crow_indices().diff().long(), output_size=len(x.values()))
    return (rows, x.col_indices().long()), x.values()


def _keys(indices: tuple[Tensor, ...], shape: torch.Size) -> Tensor:
    """Each entry's position in row-major order."""
    keys = indices[0]
    for index, size in zip(indices[1:], shape[1:], strict=False):
        keys = torch.add(index, keys, alpha=size)
    return keys


def values_on(x: Tensor, v: Tensor) -> Tensor:
    """The entries of `v` at the places of `x`'s values, with duplicates summed."""
    if v.shape != x.shape:
        raise ValueError(f"got shapes {tuple(x.shape)} and {tuple(v.shape)}: they must be equal")
    if v.layout == torch.strided or v.sparse_dim() != x.sparse_dim():
        return v.to_dense()[_entries(x)[0]]
    if v.layout == x.layout and all(map(_same, stored_indices(x), stored_indices(v))):
        return _entries(v)[1] if v.layout == torch.sparse_coo else v.values()
    (own, template), (given, values) = _entries(x), _entries(v)
    result = torch.zeros_like(template, dtype=v.dtype)
    if len(template) == 0:
        return result
    keys, wanted = _keys(own, x.shape), _keys(given, x.shape)
    places = torch.searchsorted(keys, wanted).clamp_max_(len(keys) - 1)
    found = (keys[places] == wanted).view(-1, *[1] * (values.ndim - 1))
    return result.index_add_(0, places, torch.where(found, values, 0))


def same_pattern(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one layout store the same entries."""
    pairs = zip(stored_indices(a), stored_indices(b), strict=True)
    return all(i.shape == j.shape and (_same(i, j) or bool((i == j).all())) for i, j in pairs)


def _same(a: Tensor, b: Tensor) -> bool:
    """Whether two index tensors are known to be equal without a read from an accelerator."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    shared = a.data_ptr() == b.data_ptr() and a.stride() == b.stride()
    return shared or (a.is_cpu and torch.equal(a, b))


def dense(t: Tensor) -> Tensor:
    """`t` as a dense tensor. `torch.vmap` would loop over `to_dense` even if it is one already."""
    return t if t.layout == torch.strided else t.to_dense()
