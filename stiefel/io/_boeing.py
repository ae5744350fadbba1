"""Harwell–Boeing and Rutherford–Boeing files: compressed columns in Fortran formats.

The header is a title, the counts of lines, the type with the sizes, and the formats. SciPy's
`hb_read` takes only real unsymmetric matrices without right-hand sides.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise

import numpy as np
import scipy.sparse

from ._entries import sizes
from ._fortran import Format
from ._limits import check_size
from ._symmetry import check_square, completed
from ._text import Text, quoted

_TYPE_LINE = re.compile(r"\s*([rcipq][urshz][ae])((?:\s+[0-9]{1,30}){3,4})\s*", re.IGNORECASE)
_SYMMETRIES = {"s": "symmetric", "h": "hermitian", "z": "skew-symmetric"}


def is_boeing(text: Text) -> bool:
    return _header(_lines(text)) is not None


def read(text: Text, notices: list[str]) -> scipy.sparse.coo_array:
    lines = _lines(text)
    header = _header(lines)
    assert header is not None
    kind, (rows, columns, count, *_), counts = header
    has_sides = any(counts[4:])
    if kind[2] == "e":
        raise ValueError(
            f"is an elemental (unassembled) matrix, of type {kind.upper()}: "
            "assemble it, or use its Matrix Market version"
        )
    if kind[0] == "q":
        raise ValueError(
            f"has the type {kind.upper()}, whose values are in another file: "
            "use its Matrix Market version, or the type P for the pattern alone"
        )
    shape, symmetry = (rows, columns), _SYMMETRIES.get(kind[1], "general")
    check_size(shape, count)
    check_square(shape, symmetry)
    number, line = next(lines, (0, ""))
    formats = _formats(number, line, 2 if kind[0] == "p" else 3)
    if has_sides:
        number = next(lines, (number, ""))[0]  # the line that describes the right-hand sides
    lines = _body(text, number, counts[0])
    pointers = formats[0].read(lines, columns + 1, "column pointers")
    indices = formats[1].read(lines, count, "row indices")
    _check_structure(pointers, indices, rows)
    if kind[0] == "p":
        values = np.ones(count)
    elif kind[0] == "c":
        values = formats[2].read(lines, 2 * count, "real and imaginary parts").view(complex)
    else:
        values = formats[2].read(lines, count, "values")
    if not has_sides and (extra := next(lines, None)):
        raise ValueError(
            f"line {extra[0]} ({quoted(extra[1])}) follows the end of the matrix: "
            "keep one matrix in a file, or correct its header"
        )
    if formats[-1].by_words:
        notices.append(f"split its lines at blanks, since they don't keep to {formats[-1].text}")
    elif blanks := formats[-1].blanks:
        notices.append(f"read {blanks:,} blank fields as 0, as Fortran does")
    parts = values, indices.astype(np.int32) - 1, pointers.astype(np.int32) - 1
    stored = scipy.sparse.csc_array(parts, shape=shape).tocoo()
    return completed(stored, symmetry, f"make its type {kind[0].upper()}UA")


def _lines(text: Text) -> Iterator[tuple[int, str]]:
    return (row for row in text.lines() if row[1].strip())


def _header(lines: Iterator[tuple[int, str]]) -> tuple[str, list[int], list[int]] | None:
    """The type, the sizes, and the counts of lines: first their total, and fifth the sides'."""
    for (_, above), (_, line) in pairwise(islice(lines, 3)):  # the title may be blank
        if (match := _TYPE_LINE.fullmatch(line)) and len(counts := sizes(above)) in (4, 5):
            return match[1].lower(), sizes(match[2]), counts
    return None


def _formats(number: int, line: str, count: int) -> list[Format]:
    if not line:
        raise ValueError("ends inside its header: it is truncated")
    groups, depth = [], 0
    for character in line:
        if character == "(" and not depth:
            groups.append("")
        if depth or character == "(":
            groups[-1] += character
            depth += (character == "(") - (character == ")")
    if len(groups) - bool(depth) < count:
        raise ValueError(
            f"line {number} ({quoted(line)}) should be {count} Fortran formats, such as (16I5)"
        )
    return list(map(Format, groups[:count]))


def _body(text: Text, after: int, declared: int) -> Iterator[tuple[int, str]]:
    """The lines below the header. Blank ones are fields of zeros only if its count needs them."""
    blank = Counter(not line.strip() for _, line in islice(text.lines(), after, None))
    rows = islice(text.lines(), after, None)
    if blank[False] < declared == blank.total():
        return rows
    return (row for row in rows if row[1].strip())


def _check_structure(pointers: np.ndarray, indices: np.ndarray, rows: int) -> None:
    end = len(indices) + 1
    if (
        (pointers[0], pointers[-1]) != (1, end)
        or (np.diff(pointers) < 0).any()
        or any(pointers % 1)
    ):
        raise ValueError(
            f"its column pointers must rise from 1 to {end:,}, one more than its entries: "
            "it is damaged, or counts from 0"
        )
    if (faulty := (indices < 1) | (indices > rows) | (indices % 1 != 0)).any():
        raise ValueError(
            f"has the row index {indices[faulty][0]:g}: whole numbers from 1 up to {rows} are valid"
        )
