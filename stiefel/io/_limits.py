"""What every matrix must satisfy, whichever file it came from."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse

Matrix: TypeAlias = np.ndarray | scipy.sparse.csr_array
# Coordinates cost nothing for an empty row, so a shape can be judged before it is paid for.
Stored: TypeAlias = Matrix | scipy.sparse.coo_array

MAX_BYTES = 4 << 30  # of a file, before and after unpacking
MAX_DIMENSION = 10**8
MAX_ENTRIES = 10**9
MAX_EMPTY = 10**7  # rows or columns without an entry, in the matrix of a problem


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"holds {size / 2**30:.1f} GiB, and the limit is {MAX_BYTES / 2**30:g} GiB: "
            "load it yourself and pass the array from Python"
        )


def check_size(shape: Sequence[int], entries: int | None = None) -> None:
    """Refuse a declared size before anything is allocated. `entries` defaults to all of them."""
    declared = f"declares the shape {' x '.join(map(str, shape))}"
    entries = math.prod(shape) if entries is None else entries
    if not all(0 <= size <= MAX_DIMENSION for size in shape):
        raise ValueError(f"{declared}, and the limit is {MAX_DIMENSION:,} rows or columns")
    if not 0 <= entries <= MAX_ENTRIES:
        raise ValueError(f"{declared} with {entries:,} entries, and the limit is {MAX_ENTRIES:,}")


def check_filled(matrix: Stored) -> None:
    """Refuse a sparse matrix whose shape alone would cost a problem gigabytes."""
    if max(matrix.shape) - matrix.size > MAX_EMPTY and scipy.sparse.issparse(matrix):
        raise ValueError(
            f"declares the shape {' x '.join(f'{size:,}' for size in matrix.shape)} with only "
            f"{matrix.size:,} entries, and the limit is {MAX_EMPTY:,} empty rows or columns: "
            "correct the sizes, or remove the empty ones"
        )


def dense_or_csr(matrix: Stored) -> Matrix:
    """`matrix` as an array or in CSR, with duplicates summed. Raises unless it is finite."""
    result = matrix if isinstance(matrix, np.ndarray) else scipy.sparse.csr_array(matrix)
    _check_finite(result)
    return result


def as_matrix(array: Any) -> Stored:
    """A dense or SciPy sparse array as a float64 or complex128 matrix. A vector is a column."""
    if array.dtype.kind not in "biufc":
        raise ValueError(f"holds {array.dtype} entries: save a plain array of numbers")
    if array.ndim not in (1, 2):
        raise ValueError(f"holds an array of shape {array.shape}, which is not a matrix")
    dtype = np.complex128 if array.dtype.kind == "c" else np.float64
    check_size(array.shape, array.size)
    if array.ndim == 1:
        array = array.reshape((array.shape[0], 1))
    if not scipy.sparse.issparse(array):
        return np.require(array, dtype, ["C_CONTIGUOUS", "WRITEABLE", "ALIGNED"])
    # Widen before duplicates are summed, which would overflow small integers.
    entries = array.tocoo()
    return scipy.sparse.coo_array((entries.data.astype(dtype), entries.coords), shape=array.shape)


def _check_finite(matrix: Matrix) -> None:
    values = matrix if isinstance(matrix, np.ndarray) else matrix.data
    finite = np.isfinite(values)
    if finite.all():
        return
    first = int(finite.argmin())
    if isinstance(matrix, np.ndarray):
        row, column = divmod(first, matrix.shape[1])
    else:
        row, column = (int(index[first]) for index in matrix.tocoo().coords)
    raise ValueError(
        f"entry [{row}, {column}] (counting from 0) is {values.flat[first]}: "
        "every entry must be finite"
    )
