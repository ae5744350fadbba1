"""Tensors as the arrays of NumPy and SciPy."""

import numpy as np
import scipy.sparse
import torch
from torch import Tensor


def as_array(x: Tensor) -> np.ndarray:
    """`x` on the CPU in double precision."""
    return x.numpy(force=True).astype(np.complex128 if x.is_complex() else np.float64, copy=False)


def as_matrix(x: Tensor) -> np.ndarray | scipy.sparse.coo_array:
    """`as_array` for a tensor of any layout. A sparse one stays sparse."""
    if x.layout == torch.strided:
        return as_array(x)
    entries = x.detach().to_sparse_coo().coalesce()
    indices = entries.indices().numpy(force=True)
    return scipy.sparse.coo_array((as_array(entries.values()), indices), x.shape)
