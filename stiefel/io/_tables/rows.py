"""From lines of text to rows of cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import TypeAlias

from .._text import Text, quoted
from .cells import is_number

Row: TypeAlias = tuple[int, list[str]]  # the line it starts on, and its cells

_COMMENT = re.compile(r"#+( |$)")
_SEP_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # how a file tells Excel its delimiter
_NAMED = {"tab": "\t", "\\t": "\t", "space": " ", "whitespace": " "}


def rows(text: Text, delimiter: str, skip: int) -> Iterator[Row]:
    """The rows that hold anything, after `skip` lines. The delimiter " " is any run of blanks."""
    lines = (
        "\n" if _COMMENT.match(line) or (number == 1 and _SEP_LINE.fullmatch(line)) else line
        for number, line in islice(text.lines(), skip, None)
    )
    return _split(lines, delimiter, skip + 1)


def comment_above(text: Text, delimiter: str, line: int) -> list[str]:
    """The cells of a comment just above `line`, which is where `numpy.savetxt` puts a header."""
    _, above = next(islice(text.lines(), line - 2, None)) if line > 1 else (0, "")
    if _COMMENT.match(above):
        with suppress(ValueError, StopIteration):
            return next(_split([above.lstrip("# ")], delimiter, line - 1))[1]
    return []


def comments_below(text: Text, line: int) -> Iterator[tuple[int, str]]:
    """The numbered comments from `line` on."""
    return (row for row in islice(text.lines(), line - 1, None) if _COMMENT.match(row[1]))


def _split(lines: Iterable[str], delimiter: str, first: int) -> Iterator[Row]:
    if delimiter == " ":
        lines = (" ".join(line.split()) for line in lines)
    else:  # the strict reader takes no blanks after a closing quote, as in aligned columns
        padded = re.compile(rf'(?<=[^"\s{re.escape(delimiter)}])" +(?={re.escape(delimiter)}|$)')
        lines = (padded.sub('"', line) if '" ' in line else line for line in lines)
    # Without `strict`, a quote that never closes would swallow the rest of the file.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = first
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield start, cells
            start = first + reader.line_num
    except csv.Error:
        raise ValueError(
            f"line {start} has an unmatched quote or an overlong cell: correct it, "
            "or set skip_rows= if it is above the table"
        ) from None


def sample(rows: Iterable[Row]) -> Iterator[Row]:
    """Enough of the first rows to tell a table's layout."""
    cells = 0
    for count, row in enumerate(islice(rows, 500)):
        yield row
        cells += len(row[1])
        if cells > 20_000 and count >= 8:
            return


def body(rows: Iterable[Row]) -> list[list[str]]:
    """The rows with numbers that have the commonest length, or on a tie the most numbers."""
    numeric = [cells for _, cells in rows if any(map(is_number, cells))]
    counts = Counter(map(len, numeric))
    most = max(counts.values(), default=0)
    tied = {len(cells): cells for cells in numeric if counts[len(cells)] == most}
    width = max(tied, key=lambda length: sum(map(is_number, tied[length])), default=0)
    return [cells for cells in numeric if len(cells) == width]


def find_delimiter(text: Text, given: str | None, decimal: str | None, skip: int) -> str:
    """The delimiter under which most of the text falls into columns of numbers."""
    if given is not None:
        given = _NAMED.get(given, given)
        if len(given) != 1 or given in '"\r\n':
            raise ValueError(f"delimiter={quoted(given)} must be one character, 'tab' or 'space'")
        return given
    if told := _SEP_LINE.fullmatch(next(text.lines(), (1, ""))[1]):
        return told[1]
    start = "".join(line for _, line in islice(text.lines(), skip, skip + 500))
    scores = {mark: _score(text, mark, skip) for mark in "\t;|," if mark in start}
    if decimal == "," and '"' not in start:
        scores.pop(",", None)
    best = max(scores, key=scores.__getitem__, default=",")
    digits, count = scores.get(best, (0, 0))
    spaced_digits, spaced_count = _score(text, " ", skip)
    # Spaces also stand inside labels such as "Sample 12", so more digits alone don't outbid a tab.
    mixed = best == "\t" and spaced_count > count
    if spaced_digits > digits and (best == "," or not digits or mixed):
        return " "
    return best if digits else "\t"  # one column


def _score(text: Text, delimiter: str, skip: int) -> tuple[int, int]:
    """How many digits fall into columns of numbers, and in how many rows."""
    found: list[Row] = []
    with suppress(ValueError):  # under the right delimiter, it is raised again later
        for row in sample(rows(text, delimiter, skip)):
            found.append(row)
    data = [cells for cells in body(found) if len(cells) > 1]
    numbers = "".join(cell for cells in data for cell in cells if is_number(cell))
    return sum(map(str.isdigit, numbers)), len(data)
