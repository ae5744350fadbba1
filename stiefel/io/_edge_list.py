"""Edge lists in plain text: with a size line, as Gset's, or without one, as SNAP's."""

import re
from itertools import islice

import numpy as np
import scipy.sparse

from ._entries import Entries, entries_of, records, sizes
from ._graphs import FIELDS, undirected, unsized
from ._limits import check_size
from ._table import Table
from ._tables.cells import is_number
from ._tables.columns import select
from ._tables.grid import Dialect, Grid, read_grid
from ._text import Text, quoted

_IF_AN_EDGE = "set header=false if the first line is an edge"
_WEIGHT = re.compile(r"w|weights?|cost|value|count|length|distance", re.IGNORECASE)
_VERTEX = re.compile(r"to|target|dst|dest(ination)?|[jv]|(to_?)?(node|vertex).*", re.IGNORECASE)
_SHORT = 20  # lines, more than a table of two or three rows has with its names and notes


def read(text: Text, notices: list[str], *, surely_a_graph: bool) -> scipy.sparse.coo_array | None:
    """The adjacency of an edge list, or None if the text is not one.

    Only "n m" above lines "i j w" can't be a table. All other forms are edges only for a caller
    that expects a graph.
    """
    head = [line for _, line in islice(records(text), _SHORT)]
    if not head:
        return None
    separator = next((mark for mark in ",;" if mark in head[0] and surely_a_graph), " ")
    words = [line.replace(separator, " ").partition("%")[0].split() for line in head]
    words = [row for row in words if row] or [[]]
    size, width = sizes(" ".join(words[0])), len(words[:2][-1])
    if len(size) == 2 and width == 3:
        return _sized(entries_of(text, 1, separator), size, width)
    if not surely_a_graph or width not in (2, 3) or len(words[0]) != width:
        return None
    if len(sizes(" ".join(words[0][:2]))) != 2 or not all(map(is_number, words[0])):
        return None
    may_be_sizes = len(size) == 2 and size[0] > 2
    if not may_be_sizes and len(head) < _SHORT and (square := _square_table(text)) is not None:
        if square.diagonal().any():  # loops are rare, so this may have been meant as edges
            notices.append(
                f"took the {width} lines for a {width} x {width} adjacency matrix: if they are "
                "edges, put the numbers of vertices and edges on a line above, and count from 1"
            )
        return None
    if any("," in word for row in words for word in row):  # decimal commas need the table reader
        return None
    entries = entries_of(text, 0, separator)
    table = entries.read(None, FIELDS[:width])
    largest, below = table[1:, :2].max(initial=0), len(table) - 1
    # A truncated or miscounted list must not pass for one whose first edge is its size line.
    if may_be_sizes and (largest <= size[0] or below == size[1]):
        try:
            graph = _sized(entries_of(text, 1, separator), size, width)
        except ValueError as error:
            raise ValueError(f"{error}; or {_IF_AN_EDGE}") from None
        notices.append(
            f"took {quoted(head[0])} for the numbers of vertices and edges, and counted the "
            f"vertices from 1: {_IF_AN_EDGE}"
        )
        return graph
    if len(size) == 3 and below and largest <= size[0] == size[1] and size[2] >= below:
        raise ValueError(
            f"begins with {quoted(head[0])}, like a Matrix Market file without its banner: "
            f"add the banner, or {_IF_AN_EDGE}"
        )
    return unsized(table, entries.refuse, notices)


def check_columns(grid: Grid, table: Table) -> None:
    """Raise unless a table's first columns can be taken for the vertices without asking."""
    names = table.names
    first = grid.values[:, grid.index : grid.index + len(names)]
    misplaced = any(map(_WEIGHT.fullmatch, names[:2])) or any(map(_VERTEX.fullmatch, names[2:]))
    if misplaced or not np.array_equal(first, table.values):
        raise ValueError(
            "is neither a square matrix nor a table that begins with two columns of vertex "
            "numbers: set columns= to those two, followed by the weights if there are any"
        )


def from_table(
    values: np.ndarray, header: bool | None, notices: list[str]
) -> scipy.sparse.coo_array:
    """The graph of a table whose rows are edges."""
    first, rest = values[0], values[1:, :2]
    if header is not False and first[-1] >= len(rest) and first[0] >= rest.max(initial=3):
        raise ValueError(
            "its first row may be the numbers of vertices and edges: begin the lines above it with "
            "'#' and give no settings, or set header=false if it is an edge"
        )

    def refuse(faulty: np.ndarray, reason: str) -> None:
        if faulty.any():
            raise ValueError(f"row {faulty.argmax() + 1}: {reason}")

    return unsized(values, refuse, notices)


def _square_table(text: Text) -> np.ndarray | None:
    try:
        values = select(read_grid(text, Dialect()), None, False).values
    except ValueError:
        return None
    return values if values.shape[0] == values.shape[1] else None


def _sized(entries: Entries, size: list[int], width: int) -> scipy.sparse.coo_array:
    n, count = size
    check_size((n, n), count)
    table = entries.read(count, FIELDS[:width])
    i, j = entries.indices(table, (n, n))
    return undirected(i, j, table[:, 2] if width == 3 else np.ones(count), n, entries.refuse)
