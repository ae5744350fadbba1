"""A preconditioner that is given as a matrix, or as SciPy's `LinearOperator` for its inverse."""

from collections.abc import Callable
from operator import call
from typing import Any

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.linalg import LinearOperator
from torch import Tensor

from .._numerics.arrays import as_matrix
from .._numerics.factoring import Solve, cost_of, factor
from ._unknowns import Function, Unknowns

_MOST_ENTRIES = 1e9


def from_matrices(given: Any, unknowns: Unknowns) -> Function:
    """`precondition(x, v)` for a matrix, or for a tuple of them with None for the identity."""
    if unknowns.has_sparse:
        raise ValueError("a matrix can't precondition a sparse x0: pass a function of (x, v)")
    if len(unknowns.names) > 1 and not isinstance(given, tuple | list):
        raise ValueError("x0 has several parts: give precondition a matrix, or None, for each")
    rows = (
        unknowns.matching(given, "precondition"),
        unknowns.tensors(unknowns.start),
        unknowns.names,
    )
    inverses = [_inverse(m, x, name) for m, x, name in zip(*rows, strict=True)]

    def precondition(*x_and_v: Any) -> Any:
        parts = map(torch.as_tensor, x_and_v[len(inverses) :])
        return unknowns.pack(list(map(call, inverses, parts)))

    return precondition


def _inverse(matrix: Any, x: Tensor, name: str) -> Callable[[Tensor], Tensor]:
    """V ↦ M⁻¹V. By its size, M acts on each column of `x`, on all its entries, or on each row."""
    if matrix is None:
        return lambda v: v
    matrix = matrix if isinstance(matrix, LinearOperator) else _as_array(matrix)
    axes = {x.shape[-1]: -1, x.numel(): None} if x.ndim else {1: None}
    axes |= {x.shape[-2]: -2} if x.ndim > 1 else {}
    size = matrix.shape[0]
    if matrix.shape != (size, size) or size not in axes:
        raise ValueError(
            f"precondition has shape {matrix.shape} and {name} {tuple(x.shape)}: it must be "
            f"square, and of size {' or '.join(map(str, reversed(axes)))}"
        )
    is_complex, axis = np.dtype(matrix.dtype).kind == "c", axes[size]
    if is_complex and not x.is_complex():
        raise TypeError(f"precondition is complex and {name} real: take its .real")
    solve = _by_columns(matrix) if isinstance(matrix, LinearOperator) else _factored(matrix)

    def apply(v: Tensor) -> Tensor:
        array = v.numpy(force=True).astype(complex if v.is_complex() else float)
        moved = array.ravel() if axis is None else np.moveaxis(array, axis, 0)
        columns = moved.reshape(size, -1)
        if v.is_complex() and not is_complex:
            found = solve(columns.real) + 1j * solve(columns.imag)
        else:
            found = solve(columns)
        found = found.reshape(v.shape) if axis is None else found.reshape(moved.shape)
        return torch.from_numpy(found if axis is None else np.moveaxis(found, 0, axis))

    return apply


def _by_columns(operator: LinearOperator) -> Solve:
    """SciPy would pass n × 1 matrices, which a `matvec` that divides by a vector gets wrong."""
    return lambda v: np.stack([operator.matvec(np.ascontiguousarray(c)) for c in v.T], 1)


def _as_array(matrix: Any) -> Any:
    """A NumPy array or a CSR array, in double precision."""
    if isinstance(matrix, Tensor):
        matrix = as_matrix(matrix)
    if not (isinstance(matrix, np.ndarray) or scipy.sparse.issparse(matrix)) or matrix.ndim != 2:
        raise TypeError(
            "precondition must be a function of (x, v), a matrix or a LinearOperator, not "
            f"{matrix!r:.60}"
        )
    matrix = scipy.sparse.csr_array(matrix) if scipy.sparse.issparse(matrix) else np.asarray(matrix)
    return matrix.astype(np.promote_types(matrix.dtype, float))


def _factored(matrix: Any) -> Solve:
    size = abs(matrix).max()
    if not np.isfinite(size) or abs(matrix - matrix.conj().T).max() > 1e-5 * size:
        raise ValueError("precondition must be finite and symmetric or Hermitian: pass (M + Mᴴ)/2")
    matrix = matrix / 2 + matrix.conj().T / 2
    if scipy.sparse.issparse(matrix) and cost_of(matrix, 1e11).entries > _MOST_ENTRIES:
        raise ValueError(
            f"the factor of precondition may fill in past the limit of {_MOST_ENTRIES:,.0f} "
            "entries: pass its diagonal as a sparse matrix, or a LinearOperator for the inverse"
        )
    if (solve := factor(matrix)) is None:
        raise ValueError(
            "precondition is singular or indefinite, and must be positive definite: add a multiple "
            "of the identity, as a Laplacian needs. It stands for the Hessian, and not its inverse"
        )
    return solve
