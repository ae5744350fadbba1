"""Gset edge lists, and matrices as graphs."""

from itertools import islice

import numpy as np
import scipy.sparse

from ._entries import Entries, records, sizes
from ._limits import Matrix, check_size
from ._source import Text


def read_edges(text: Text, *, surely_a_graph: bool) -> scipy.sparse.csr_array | None:
    """The adjacency of "n m" followed by m lines "i j w", or None if the text is not that.

    Lines "i j", or with commas or semicolons, could as well be a table. They are edges only
    for a caller that expects a graph.
    """
    head = [line for _, line in islice(records(text), 2)]
    if not head:
        return None
    separator = next((mark for mark in ",;" if mark in head[0] and surely_a_graph), " ")
    head = [line.replace(separator, " ") for line in head]
    size = sizes(head[0])
    width = len(head[-1].partition("%")[0].split())
    if len(size) != 2 or not (width == 3 or (width == 2 and surely_a_graph and size[0] > 2)):
        return None
    n, count = size
    check_size((n, n), count)
    entries = Entries(text, separator)
    table = entries.read(count, ("vertex", "vertex", "weight")[:width])
    i, j = entries.indices(table, (n, n))
    weights = table[:, 2] if width == 3 else np.ones(count)
    listed = scipy.sparse.csr_array((weights, (i, j)), shape=(n, n))
    if listed.nnz == count and (listed != listed.T).nnz == 0:  # every edge in both directions
        return listed
    repeated = np.ones(count, bool)
    repeated[np.unique(np.minimum(i, j) * np.int64(n) + np.maximum(i, j), return_index=True)[1]] = 0
    entries.refuse(repeated, "this edge is listed twice: keep one line, with its whole weight")
    return _mirrored(listed)


def adjacency(matrix: Matrix) -> scipy.sparse.csr_array:
    """A symmetric matrix, or one triangle of it, as a graph."""
    rows, columns = matrix.shape
    if rows != columns:
        raise ValueError(
            f"holds a {rows} x {columns} matrix, and an adjacency matrix is square. "
            "An edge list needs a first line with its numbers of vertices and edges"
        )
    if matrix.dtype.kind == "c":
        raise ValueError("holds complex numbers, and a graph's weights are real")
    a = scipy.sparse.csr_array(matrix)
    if not (scipy.sparse.triu(a, 1).count_nonzero() and scipy.sparse.tril(a, -1).count_nonzero()):
        return _mirrored(a)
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


def _mirrored(a: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    """A + Aᵀ, with loops counted once."""
    return scipy.sparse.csr_array(a + scipy.sparse.triu(a, 1).T + scipy.sparse.tril(a, -1).T)
