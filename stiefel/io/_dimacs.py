"""DIMACS graphs: comments "c ...", a problem line "p edge n m", and edges "e i j" or "e i j w"."""

import re
from collections.abc import Iterator
from itertools import islice

import scipy.sparse

from ._entries import Entries, records, sizes
from ._graphs import FIELDS, merged
from ._limits import check_size
from ._text import Text, quoted

_PROBLEM = re.compile(r"p\s+([a-z]+)((?:\s+[0-9]{1,30}){2,})", re.IGNORECASE)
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
    # Some files list both directions, and count them as one edge.
    if len(table) != 2 * count or not (i < j).sum() == (i > j).sum() == count:
        entries.check_count(len(table), count)
    graph = merged(i, j, table, n, entries.refuse, notices)
    if len(table) != count:
        entries.check_count(graph.nnz // 2, count)
    if letter == "a" and graph.nnz > len(table):
        notices.append("took the directed arcs for undirected edges")
    if any(line[0] in "nN" for _, line in _statements(text)):
        notices.append("left out the weights of the vertices, on the lines that begin with 'n'")
    return graph


def _statements(text: Text) -> Iterator[tuple[int, str]]:
    return (record for record in records(text) if record[1][0] not in "cC")


def _edges(text: Text, letter: str) -> Iterator[tuple[int, str]]:
    for number, line in islice(_statements(text), 1, None):
        if line[0].lower() == letter and line[1:]:
            yield number, line[1:]
        elif line[0] not in "nN":
            raise ValueError(
                f"line {number} ({quoted(line)}) should be an edge such as '{letter} 1 2', "
                "or a comment that begins with 'c'"
            )
