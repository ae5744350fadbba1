"""From edges, or from a matrix, to a graph's symmetric matrix of weights."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import scipy.sparse

from ._limits import Matrix

Refuse: TypeAlias = Callable[[np.ndarray, str], None]  # raises for the first edge that is marked

FIELDS = ("vertex", "vertex", "weight")


def undirected(
    i: np.ndarray, j: np.ndarray, weights: np.ndarray, n: int, refuse: Refuse
) -> scipy.sparse.coo_array:
    """The adjacency of a list that has each edge once, or every edge in both directions."""
    forward, backward = i * np.int64(n) + j, j * np.int64(n) + i
    there, back = forward.argsort(), backward.argsort()
    if (
        np.diff(forward[there]).all()
        and np.array_equal(forward[there], backward[back])
        and np.array_equal(weights[there], weights[back])
    ):
        return scipy.sparse.coo_array((weights, (i, j)), shape=(n, n))
    refuse(~_firsts(i, j, n), "this edge is listed twice: keep one line, with its whole weight")
    i, j, weights = (part[weights != 0] for part in (i, j, weights))
    off = i != j
    coords = np.append(i, j[off]), np.append(j, i[off])
    return scipy.sparse.coo_array((np.append(weights, weights[off]), coords), shape=(n, n))


def merged(
    i: np.ndarray, j: np.ndarray, table: np.ndarray, n: int, refuse: Refuse, notices: list[str]
) -> scipy.sparse.coo_array:
    """The graph of `table`'s edges. Repeated ones merge if they have no weights, and else raise."""
    if table.shape[1] == 3:
        return undirected(i, j, table[:, 2], n, refuse)
    first = _firsts(i, j, n)
    if not first.all():
        notices.append(
            f"merged {len(i):,} lines into {first.sum():,} undirected edges of weight 1, "
            "as some repeat or reverse others"
        )
    return undirected(i[first], j[first], np.ones(first.sum()), n, refuse)


def unsized(table: np.ndarray, refuse: Refuse, notices: list[str]) -> scipy.sparse.coo_array:
    """The graph of rows "i j" or "i j w", whose vertices are known only from the edges."""
    ends = table[:, :2]
    refuse(
        ((ends < 0) | (ends >= 2**53) | (ends % 1 != 0)).any(1),
        "the vertices of an edge list are whole numbers from 0 up to 2^53, "
        "and an adjacency matrix is square",
    )
    used, ranks = np.unique(ends.astype(np.int64), return_inverse=True)
    base = min(int(used[0]), 1)
    n = int(used[-1]) + 1 - base
    if n > 2 * len(used):  # identifiers rather than positions
        n, positions = len(used), ranks.reshape(ends.shape)
        numbering = f"renumbered in rising order, so that vertex {used[0]} is row 0"
    else:
        positions = ends - base
        numbering = f"counted from {base}"
        if n > len(used):
            numbering += f", {n - len(used):,} of them without an edge"
    weighted = ", with weights in the third column" if table.shape[1] == 3 else ""
    notices.append(f"read an edge list without a size line{weighted}: {n:,} vertices, {numbering}")
    i, j = positions.T.astype(np.int32)
    return merged(i, j, table, n, refuse, notices)


def _firsts(i: np.ndarray, j: np.ndarray, n: int) -> np.ndarray:
    """A mask of the first listing of each edge, in either direction."""
    first = np.zeros(len(i), bool)
    first[np.unique(np.minimum(i, j) * np.int64(n) + np.maximum(i, j), return_index=True)[1]] = True
    return first


def adjacency(matrix: Matrix) -> scipy.sparse.csr_array:
    """The adjacency that a symmetric matrix, or one triangle of it, stands for."""
    rows, columns = matrix.shape
    if rows != columns:
        raise ValueError(
            f"holds a {rows} x {columns} matrix, and an adjacency matrix is square. "
            "For an edge list, set columns= to its two columns of vertex numbers and its weights"
        )
    if matrix.dtype.kind == "c":
        raise ValueError("holds complex numbers, and a graph's weights are real")
    a = scipy.sparse.csr_array(matrix)
    upper, lower = scipy.sparse.triu(a, 1), scipy.sparse.tril(a, -1)
    if not (upper.count_nonzero() and lower.count_nonzero()):
        return scipy.sparse.csr_array(a + upper.T + lower.T)
    gap = abs(a - a.T).tocoo()
    if gap.nnz == 0:
        return a
    if gap.max() <= 1e-6 * abs(a).max():  # rounding, also that of single precision
        return a / 2 + a.T / 2
    i, j = (int(index[gap.data.argmax()]) for index in gap.coords)
    raise ValueError(
        f"is not symmetric: entry [{i}, {j}] (counting from 0) is {a[i, j]:g} and [{j}, {i}] is "
        f"{a[j, i]:g}. Save (A + A.T)/2, or one triangle, for an undirected graph"
    )
