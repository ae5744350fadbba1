"""Turns the settings of problems into checked arrays and tensors."""

import inspect
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, get_type_hints

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from .. import io, sparse
from .._numerics.arrays import as_matrix
from ..io._read import is_text_table, read_for_problem
from ..io._tables.grid import Dialect
from ..manifolds import Manifold
from ..sparse._pattern import Pattern

Device: TypeAlias = torch.device | str | None
Array: TypeAlias = np.ndarray | scipy.sparse.csr_array
Source: TypeAlias = (
    Path | str | np.ndarray | Tensor | scipy.sparse.sparray | scipy.sparse.spmatrix | None
)

MAX_NUMBERS = 2**28  # in one dense array: 2 GiB in double precision

_Builder = TypeVar("_Builder", bound=Callable[..., Any])


def require_between(
    name: str, value: float, low: float, high: float = math.inf, why: str = ""
) -> None:
    if not (low <= value <= high and value < math.inf):
        limits = f"at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
        raise ValueError(f"{name} is {value:,}: it must be {limits}{why}")


def require_rank(rank: int, dimension: int, what: str) -> None:
    """Raise unless a `dimension` × `rank` matrix is tall and of a size that fits in memory."""
    require_between(what, dimension, 1)
    require_between("rank", rank, 1, dimension, f", which is {what}")
    require_size("the solution", dimension, rank)


def require_size(name: str, rows: int, columns: int) -> None:
    if rows * columns > MAX_NUMBERS:
        raise ValueError(
            f"{name} would be a dense {rows:,} × {columns:,} matrix, and the limit is "
            f"{MAX_NUMBERS:,} numbers: make the problem smaller"
        )


def label(source: Source, name: str) -> str:
    """What an error calls a setting: with its file, if it has one."""
    return f"{name} {Path(source).name}" if isinstance(source, str | os.PathLike) else name


def matrix_from(source: Source, name: str, file: dict[str, Any]) -> Array:
    """A file, array or tensor as a finite matrix in double precision."""
    if isinstance(source, str | os.PathLike):
        return read_for_problem(source, False, **file)
    for key, value in file.items():
        if key not in _FILE_OPTIONS:
            raise TypeError(f"unknown setting {key!r}")
        if value != _FILE_OPTIONS[key].default:
            raise ValueError(f"{key} is a setting for reading a file, and {name} names none")
    if isinstance(source, Tensor):
        source = as_matrix(source)
    matrix = scipy.sparse.csr_array(source) if scipy.sparse.issparse(source) else np.asarray(source)
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"{name} has shape {matrix.shape}: it must have rows and columns")
    matrix = matrix.astype(np.complex128 if np.iscomplexobj(matrix) else np.float64, copy=False)
    if not np.isfinite(entries_of(matrix)).all():
        raise ValueError(f"{name} has NaN or infinite entries: remove or replace them")
    return matrix


def hermitian(matrix: Array, name: str) -> Array:
    """`matrix`, which must be symmetric or Hermitian up to rounding, made exactly so."""
    rows, columns = matrix.shape
    if rows != columns:
        raise ValueError(f"{name} is {rows:,} × {columns:,}: it must be square")
    difference = abs(matrix - matrix.conj().T)
    if difference.max() > 1e-6 * abs(matrix).max():
        i, j = divmod(int(difference.argmax()), rows)
        kind = "Hermitian" if np.iscomplexobj(matrix) else "symmetric"
        mirror = ", which is not real" if i == j else f" and its mirror image {matrix[j, i]:.6g}"
        raise ValueError(
            f"{name} is not {kind}: row {i + 1}, column {j + 1} holds {matrix[i, j]:.6g}{mirror}. "
            "Save (A + Aᴴ)/2 if that is what you mean"
        )
    return matrix / 2 + matrix.conj().T / 2


def shared(file: dict[str, Any], *sources: Source) -> list[dict[str, Any]]:
    """`file` for each source. If some are text tables, only they get the dialect's settings."""
    textual = {key for key, usual in vars(Dialect()).items() if file.get(key, usual) != usual}
    tables = [
        bool(textual)
        and isinstance(s, str | os.PathLike)
        and is_text_table(s, file.get("encoding"))
        for s in sources
    ]
    plain = {key: value for key, value in file.items() if key not in textual}
    return [file if table or not any(tables) else plain for table in tables]


def paired(
    source: Source, target: Source, file: dict[str, Any], target_file: dict[str, Any]
) -> tuple[np.ndarray, np.ndarray]:
    """Read two matrices with equally many rows. `target_file` overrides `file` for the target."""
    if source is None or target is None:
        raise ValueError(f"{'source' if source is None else 'target'} is missing: set both")
    if file.get("drop_missing"):
        raise ValueError("drop_missing would unpair source and target: delete those rows in both")
    for_source, for_target = shared(file, source, target)
    s = dense(matrix_from(source, "source", for_source), "source")
    t = dense(matrix_from(target, "target", {**for_target, **target_file}), "target")
    if len(s) != len(t):
        raise ValueError(
            f"{label(source, 'source')} has {len(s):,} rows and {label(target, 'target')} has "
            f"{len(t):,}: each sample needs a row in both"
        )
    return s, t


def graph_from(source: Source, file: dict[str, Any]) -> scipy.sparse.csr_array:
    """A file or matrix as the symmetric matrix of a graph's weights."""
    if isinstance(source, str | os.PathLike):
        return read_for_problem(source, True, **file)
    weights = real(matrix_from(source, "graph", file), "graph")
    return scipy.sparse.csr_array(hermitian(weights, "graph"))


def table_from(source: Source, options: dict[str, Any]) -> tuple[np.ndarray, list[str], list[str]]:
    """The values, column names and notices of a file or a matrix, with one row a sample."""
    if isinstance(source, str | os.PathLike):
        table = io.read_table(source, **options)
        values, names, notices = table.values, list(table.names), list(table.notices)
    else:
        values = dense(matrix_from(source, "data", options), "data")
        names, notices = [f"column {k}" for k in range(values.shape[1])], []
    if len(values) < 2:
        raise ValueError(f"{label(source, 'data')} has one row: it needs at least two")
    return real(values, "data"), names, notices


_FILE_OPTIONS = {
    name: parameter.replace(annotation=get_type_hints(io.read_table)[name])
    for name, parameter in inspect.signature(io.read_table).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
}


def reads_files(builder: _Builder) -> _Builder:
    """Spell out a builder's `**file` as the options of `read_table`, for `help` and configs."""
    signature = inspect.signature(builder)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    builder.__signature__ = signature.replace(parameters=[*own, *_FILE_OPTIONS.values()])  # type: ignore[attr-defined]
    builder.__annotations__.update({k: p.annotation for k, p in _FILE_OPTIONS.items()})
    return builder


def real(matrix: Array, name: str) -> Array:
    if np.iscomplexobj(matrix):
        raise ValueError(f"{name} is complex, and this problem takes real numbers")
    return matrix


def dense(matrix: Array, name: str) -> np.ndarray:
    if isinstance(matrix, np.ndarray):
        return matrix
    require_size(name, *matrix.shape)
    return matrix.toarray()


def entries_of(matrix: Array) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.data


def as_tensor(matrix: Array, dtype: torch.dtype, device: Device) -> Tensor:
    """A dense or CSR tensor, in the precision of `dtype`. A complex matrix stays complex."""
    dtype = dtype.to_complex() if np.iscomplexobj(matrix) else dtype
    largest, limits = abs(entries_of(matrix)).max(initial=0), torch.finfo(dtype)
    if largest and not limits.tiny / limits.eps < largest < limits.max * limits.eps:
        raise ValueError(
            f"numbers of size {largest:.0e} are out of range for {dtype}: rescale the data"
            + (", or use float64" if limits.eps > 1e-10 else "")
        )
    values = torch.tensor(np.ascontiguousarray(entries_of(matrix)), dtype=dtype, device=device)
    if isinstance(matrix, np.ndarray):
        return values
    if not matrix.has_canonical_format:
        return as_tensor(matrix.tocoo().tocsr(), dtype, device)
    rows, columns = (torch.tensor(i, device=device) for i in (matrix.indptr, matrix.indices))
    return Pattern(rows, columns, matrix.shape).matrix(values)


def product_with(matrix: Array, dtype: torch.dtype, device: Device) -> Callable[[Tensor], Tensor]:
    """The function X ↦ AX for a dense or sparse A."""
    a = as_tensor(matrix, dtype, device)
    return a.matmul if a.layout == torch.strided else lambda x: sparse.mm(a, x)


def start(manifold: Manifold, *shape: int, dtype: torch.dtype, device: Device) -> Tensor:
    """A random point from torch's CPU generator, so that a seed means one start on any device."""
    return manifold.random(*shape, dtype=dtype, device=device, generator=torch.default_generator)


def with_fixed_signs(columns: np.ndarray) -> np.ndarray:
    """`columns` with the largest entry of each made positive, as their signs are arbitrary."""
    peaks = columns[abs(columns).argmax(0), range(columns.shape[1])]
    return columns * (abs(peaks) / peaks) + 0.0
