"""The ways in which a sparse layer's matrix can be given, each as a pattern and its values."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.internals import coo_indices, coo_values
from ..sparse._pattern import Pattern

_MAX_DIMENSION = 2**31 - 2


def entries(matrix: Any) -> tuple[Pattern, Tensor]:
    """The stored entries of a torch, SciPy or dense matrix, in order and with duplicates summed."""
    if hasattr(matrix, "tocoo"):
        check_shape(matrix.shape)
        indices, values = _from_scipy(matrix)
    else:
        matrix = matrix.detach() if isinstance(matrix, Tensor) else _tensor(matrix)
        check_shape(matrix.shape)
        indices, values = _from_torch(matrix)
    pattern, places = Pattern.from_coo(indices, (matrix.shape[0], matrix.shape[1]))
    if not (values.is_floating_point() or values.is_complex()):
        values = values.to(torch.float32 if values.is_mps else torch.float64)
    if places is None:
        return pattern, values.resolve_conj().clone()
    return pattern, values.new_zeros(len(pattern.col)).index_add_(0, places, values)


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or not all(0 <= size <= _MAX_DIMENSION for size in shape):
        raise ValueError(
            f"the matrix has shape {tuple(shape)}: it must be (out_features, in_features), "
            f"each from 0 to {_MAX_DIMENSION:,}"
        )


def random_places(total: int, count: int, generator: torch.Generator | None) -> Tensor:
    """`count` distinct integers below `total`, uniform and sorted, in O(count) memory."""
    device = "cpu" if generator is None else generator.device
    seed = int(torch.randint(2**62, (), generator=generator, device=device))
    places = np.random.default_rng(seed).choice(total, count, replace=False, shuffle=False)
    places.sort()
    return torch.from_numpy(places)


def _from_torch(matrix: Tensor) -> tuple[Tensor, Tensor]:
    # torch's conversions follow compressed indices without checking them.
    if matrix.layout == torch.sparse_csc:
        indices, values = _from_torch(matrix.t())
        return indices.flip(0), values
    if matrix.layout == torch.sparse_csr:
        shape = matrix.shape[0], matrix.shape[1]
        pattern = Pattern.from_csr(matrix.crow_indices(), matrix.col_indices(), shape)
        return torch.stack([pattern.rows(), pattern.col]).long(), matrix.values()
    matrix = matrix.to_sparse_coo()
    if matrix.dense_dim():
        raise ValueError("the matrix has a dense dimension: convert it with .to_dense()")
    return coo_indices(matrix), coo_values(matrix)


def _from_scipy(matrix: Any) -> tuple[Tensor, Tensor]:
    if hasattr(matrix, "check_format"):
        if (matrix.indptr[1:] < matrix.indptr[:-1]).any():
            raise ValueError("the matrix's indptr decreases: it must rise from 0 to nnz")
        matrix.check_format(full_check=True)
    coo = matrix.tocoo()
    return _tensor(np.stack([coo.row, coo.col], dtype=np.int64)), _tensor(coo.data)


def _tensor(data: Any) -> Tensor:
    array = np.asarray(data)
    if array.dtype.kind not in "biufc" or array.ndim == 0:
        raise TypeError(
            f"the matrix must be a torch, SciPy or NumPy array, not {type(data).__name__}: "
            "for a file use SparseLinear.from_file, and for sizes SparseLinear.random"
        )
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
