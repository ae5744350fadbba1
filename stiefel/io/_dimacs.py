"""DIMACS graphs: comments "c ...", a problem line "p edge n m", and edges "e i j" or "e i j w"."""

import re
from collections.abc import Iterator
from itertools import islice

import numpy as np
import scipy.sparse

from ._entries import Entries, records, sizes
from ._graphs import FIELDS, merged, undirected
from ._limits import check_size
from ._text import Text, quoted

_PROBLEM = re.compile(r"p\s+([a-z]+)((?:\s+[0-9]{1,30}){2,})", re.IGNORECASE)
# Comments, and the lines of the colouring format that say how a geometric graph was drawn.
_ASIDE = re.compile(r"c|[dvx]\s", re.IGNORECASE)
_LETTERS = {"edge": "e", "edges": "e", "col": "e", "clq": "e", "sp": "a"}  # that begin an edge


def is_dimacs(text: Text) -> bool:
    return bool(_PROBLEM.fullmatch(next(_statements(text), (0, ""))[1]))


def read(text: Text, notices: list[str]) -> scipy.sparse.coo_array:
    number, line = next(_statements(text))
    _, problem, numbers = line.lower().split(maxsplit=2)
    if problem not in _LETTERS or len(size := sizes(numbers)) != 2:
        raise ValueError(
            f"line {number} ({quoted(line)}) is a DIMACS problem other than a graph: "
            "'p edge n m', 'p col n m' and 'p sp n m' can be read"
        )
    (n, count), letter = size, _LETTERS[problem]
    check_size((n, n), count)
    entries = Entries(lambda: _edges(text, letter))
    width = len(next(entries.body(), (0, ""))[1].split())
    table = entries.read(None, FIELDS[: max(width, 2)])
    i, j = entries.indices(table, (n, n))
    if len(table) != count and count not in _counts_of_pairs(i, j):
        entries.check_count(len(table), count)
    if table.shape[1] == 3:
        graph = _weighted(i, j, table[:, 2], n, entries, notices)
    else:
        graph = merged(i, j, table, n, entries.refuse, notices)
    if letter == "a" and not _is_two_way(i, j):
        notices.append("took the directed arcs for undirected edges")
    if any(line[0] in "nN" for _, line in _statements(text)):
        notices.append("left out the weights of the vertices, on the lines that begin with 'n'")
    return graph


def _is_two_way(i: np.ndarray, j: np.ndarray) -> bool:
    """Whether each edge is listed as often in one direction as in the other."""
    return np.array_equal(
        np.sort(i + (j.astype(np.int64) << 32)), np.sort(j + (i.astype(np.int64) << 32))
    )


def _counts_of_pairs(i: np.ndarray, j: np.ndarray) -> set[float]:
    """The counts of a file that lists both directions as one edge, and a loop once or twice."""
    pairs, loops = int((i < j).sum()), int((i == j).sum())
    return {pairs + loops, pairs + loops / 2} if _is_two_way(i, j) else set()


def _weighted(
    i: np.ndarray, j: np.ndarray, weights: np.ndarray, n: int, entries: Entries, notices: list[str]
) -> scipy.sparse.coo_array:
    """Parallel arcs add up. An edge that has both directions must have one weight in them."""
    forward, backward = i * np.int64(n) + j, j * np.int64(n) + i
    arcs, firsts, places = np.unique(forward, return_index=True, return_inverse=True)
    if len(arcs) < len(weights):
        notices.append(f"added {len(weights) - len(arcs):,} parallel arcs to the weights of others")
    sums = np.bincount(places, weights)
    opposite = np.searchsorted(arcs, backward).clip(max=len(arcs) - 1)
    has_opposite = arcs[opposite] == backward
    entries.refuse(
        has_opposite & ~np.isclose(sums[places], sums[opposite], rtol=1e-12, atol=0),
        "this edge's weight, with any parallel arcs added, is not that in the opposite direction, "
        "and the graph is undirected: give both one weight, or keep one",
    )
    once = ((i <= j) | ~has_opposite)[firsts]
    return undirected(i[firsts][once], j[firsts][once], sums[once], n, entries.refuse)


def _statements(text: Text) -> Iterator[tuple[int, str]]:
    return (record for record in records(text) if not _ASIDE.match(record[1]))


def _edges(text: Text, letter: str) -> Iterator[tuple[int, str]]:
    for number, line in islice(_statements(text), 1, None):
        if line[0].lower() == letter and line[1:]:
            yield number, line[1:]
        elif line[0] not in "nN":
            raise ValueError(
                f"line {number} ({quoted(line)}) should be an edge such as '{letter} 1 2', "
                "or a comment that begins with 'c'"
            )
