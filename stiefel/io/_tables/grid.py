"""Every cell of a CSV, TSV or space-separated table, as people and programs save them."""

import re
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import dropwhile, islice, repeat

import numpy as np

from .._limits import MAX_ENTRIES, Stored
from .._text import Text, quoted
from .cells import INFINITE, TEXT, decimal_mark, is_number, is_text, is_whole, value
from .outline import Outline, find_outline
from .rows import Row, body, comment_above, comments_below, find_delimiter, rows, sample

_TOTAL = re.compile(r"\s*(grand )?(totals?|sum|mean|average):?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    """What the user has said about a text table. None means that the file must show it."""

    header: bool | None = None
    index: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    skip_rows: int = 0

    def __post_init__(self) -> None:
        for name in ("header", "index"):
            if not isinstance(getattr(self, name), bool | None):
                raise ValueError(f"{name}={getattr(self, name)!r} must be true or false")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'decimal={self.decimal!r} must be "." or ","')
        if not isinstance(self.skip_rows, int) or not 0 <= self.skip_rows < 2**31:
            raise ValueError(f"skip_rows={self.skip_rows!r} must be a count of lines")


@dataclass(frozen=True)
class Grid:
    """Every cell of a table, with MISSING, TEXT or INFINITE where there is no number."""

    values: np.ndarray
    names: list[str] | None
    cell: Callable[[int, int], tuple[str, str]]  # where a cell's row is, and what the cell says
    index: int = 0  # how many leading columns label the rows
    notices: list[str] = field(default_factory=list)


def grid_of(matrix: Stored) -> Grid:
    if matrix.dtype.kind == "c":
        raise ValueError("holds complex numbers, and a table is real")
    if matrix.shape[0] * matrix.shape[1] > MAX_ENTRIES:
        raise ValueError(f"is {matrix.shape} as a table, and the limit is {MAX_ENTRIES:,} cells")
    dense = matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
    values = np.where(np.isinf(dense), INFINITE, dense)
    return Grid(values, None, lambda i, j: (f"row {i + 1}", str(dense[i, j])))


def read_grid(text: Text, dialect: Dialect) -> Grid:
    delimiter = find_delimiter(text, dialect.delimiter, dialect.decimal, dialect.skip_rows)
    head = list(sample(rows(text, delimiter, dialect.skip_rows)))
    outline = find_outline(head, dialect.header, dialect.index)
    if outline.names is None and dialect.header is None:
        names = comment_above(text, delimiter, outline.start)
        if len(names) == outline.width and all(map(is_text, names)):
            outline.names = [name.strip() for name in names]
    if delimiter == "," and dialect.delimiter is None and dialect.decimal is None:
        _check_split_decimals(head, outline)
    if delimiter != " " and outline.title:
        _check_title(outline.title, outline)

    def data() -> Iterator[Row]:
        every = rows(text, delimiter, dialect.skip_rows)
        return dropwhile(lambda row: row[0] < outline.start, every)

    def cell(row: int, column: int) -> tuple[str, str]:
        line, cells = next(islice(data(), row, None))
        return f"line {line} (row {row + 1})", cells[column] if column < len(cells) else ""

    decimal = dialect.decimal or decimal_mark(data(), delimiter)
    values = _values(data(), outline, decimal)
    if count := _padded_notes(values):
        values = values[:-count]
        line, cells = next(islice(data(), len(values), None))
        outline.note_skipped(line, cells[0], " below the data")
    _check_skipped(outline, values, count)
    _note_comments(text, head, outline, delimiter)
    index = outline.index if dialect.index is None else int(dialect.index)
    if dialect.index is None and not index and _counts_rows(values):
        outline.notices.append("kept the first column, which counts the rows: index=true drops it")
    return Grid(values, outline.names, cell, index, outline.notices)


def _values(data: Iterator[Row], outline: Outline, decimal: str) -> np.ndarray:
    values, width = array("d"), outline.width
    last: Row = (0, [])
    note: Row | None = None  # the first line of what may be a footnote
    for row in data:
        cells = row[1]
        if len(cells) != width:
            if len(cells) < outline.filled or any(map(str.strip, cells[width:])):
                if not _is_note(cells):
                    raise _ragged(row, width)
                note = note or row
                outline.skipped.append(row)
                continue
            cells = [*cells, *[""] * width][:width]
        if note:
            raise _ragged(note, width)
        values.extend(map(value, cells, repeat(decimal)))
        last = row
    if note:
        outline.note_skipped(note[0], " ".join(note[1]), " below the data")
    if len(values) > width and _is_total(last[1], outline):
        outline.note_skipped(last[0], last[1][0], ", a summary row")
        del values[-width:]
    return np.array(values).reshape(-1, width)


def _check_skipped(outline: Outline, values: np.ndarray, padded_notes: int) -> None:
    """Raise if the lines skipped as titles and footnotes outweigh the table."""
    words = [re.split(r"[\s,;|]+", " ".join(cells).strip()) for _, cells in outline.skipped]
    counts = [count for row in words if (count := sum(map(is_number, row))) > len(row) / 2]
    kept, skipped = len(values), len(words) + padded_notes
    like_data = sum(counts) > np.isfinite(values).sum() or len(counts) > kept
    # A row of names shows where a table begins, however long an instrument's preamble is.
    if outline.names is None:
        wordy = skipped > max(kept, 3)
    else:
        below = sum(line > outline.start for line, _ in outline.skipped) + padded_notes
        wordy = below > max(kept, 5)
    if like_data or wordy:
        first = f", from line {outline.skipped[0][0]} on" if outline.skipped else ""
        raise ValueError(
            f"is not a table: {kept:,} rows from line {outline.start} fit one, and {skipped:,} "
            f"other lines don't{first}. Set delimiter= or skip_rows=, remove the footnotes, or "
            "save it as CSV or Matrix Market"
        )


def _is_note(cells: list[str]) -> bool:
    return is_text(cells[0]) and sum(map(is_number, cells)) < len(cells) / 2


def _padded_notes(values: np.ndarray) -> int:
    """The number of footnotes: last rows with only a text, under a first column of numbers."""
    if values.shape[1] < 2 or values[-1, 0] != TEXT:
        return 0
    lone = (values[:, 0] == TEXT) & np.isnan(values[:, 1:]).all(1)
    count = int(lone[::-1].argmin())
    return 0 if (values[: len(values) - count, 0] == TEXT).any() else count


def _note_comments(text: Text, head: list[Row], outline: Outline, delimiter: str) -> None:
    """Add a notice of comments that look like data, as a row's label may begin with "# "."""
    header = max((line for line, _ in head if line < outline.start), default=0)
    lines = (
        (number, line)
        for number, line in comments_below(text, header + 1)
        if len(cells := line.split(delimiter.strip(" ") or None)) >= outline.filled
        and any(map(is_number, cells[1:]))
    )
    if first := next(lines, None):
        outline.note_skipped(*first, " as a comment", sum(1 for _ in lines))


def _is_total(cells: list[str], outline: Outline) -> bool:
    # In a matrix of correlations, "total" is a variable like any other.
    return bool(_TOTAL.fullmatch(cells[0])) and cells[0].strip() not in (outline.names or [])


def _ragged(row: Row, width: int) -> ValueError:
    line, cells = row
    return ValueError(
        f"line {line} has {len(cells)} cells where the other rows have {width}: complete or "
        "remove it, or set delimiter= or skip_rows="
    )


def _counts_rows(values: np.ndarray) -> bool:
    count, width = values.shape
    if count < 5 or width < 2 or values[0, 0] not in (0, 1):
        return False
    return np.array_equal(values[:, 0], values[0, 0] + np.arange(count))


def _check_title(title: Row, outline: Outline) -> None:
    """Raise for too few names right above the data: the delimiter may have cut numbers in two."""
    line, cells = title
    if line == outline.start - 1 and len(cells) > 1 and all(map(is_text, cells)):
        raise ValueError(
            f"line {line} has {len(cells)} names for rows of {outline.width} cells: quote the "
            "numbers that contain a delimiter, or set header=false if the line is a title"
        )


def _check_split_decimals(head: list[Row], outline: Outline) -> None:
    """Raise or add a notice if all lines are like 3,14, which may be one number or two."""
    if outline.width != 2 or outline.names is not None:
        return
    data = body(head)
    if not all(is_whole(whole) and fraction.isdigit() for whole, fraction in data):
        return
    advice = 'set delimiter="," for two columns, or decimal="," for one'
    padded = any(len(fraction) > 1 and fraction[0] == "0" for _, fraction in data)
    if padded or len(data) < len(head):
        raise ValueError(f"{quoted(','.join(data[0]))} may be one number or two: {advice}")
    outline.notices.append(f"read {quoted(','.join(data[0]))} as two numbers: {advice}")
