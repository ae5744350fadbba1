"""Where a text table's title, header, index and data are, judged from its first rows."""

import math
import re
from dataclasses import dataclass, field
from itertools import pairwise, takewhile

from .._text import quoted
from .cells import is_number, is_text, is_whole, value
from .rows import Row, body

_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|\.\.\.1")  # what pandas and readr call an unnamed column
_ASK_HEADER = "may be column names or data: set header=true or header=false"


@dataclass
class Outline:
    width: int  # cells in a row
    filled: int  # the same, without the empty cells that trailing delimiters leave
    start: int = 0  # the line of the first data row
    names: list[str] | None = None
    index: int = 0  # how many leading columns the header marks as row labels
    title: Row | None = None  # the last row skipped above a table without names
    skipped: list[Row] = field(default_factory=list)  # the rows above and below the table
    notices: list[str] = field(default_factory=list)

    def note_skipped(self, line: int, text: str, why: str, others: int = 0) -> None:
        more = f" and {others} more" if others else ""
        self.notices.append(f"skipped line {line} ({quoted(text)}){more}{why}")


def find_outline(rows: list[Row], header: bool | None, index: bool | None) -> Outline:
    data = body(rows)
    if not data:
        raise ValueError(_no_numbers(rows))
    outline = Outline(len(data[0]), max(len(_trimmed(cells)) for cells in data))
    numeric = [
        j
        for j, column in enumerate(zip(*data, strict=True))
        if sum(map(is_number, column)) >= max(sum(map(is_text, column)), 1)
    ]
    labels, first = _labels(rows, numeric, outline)
    if header is False:  # rows of labels are then titles only if they can't be data
        first = next((i for i in labels if len(rows[i][1]) == outline.width), first)
        labels = []
    if not labels:
        while first < len(rows) - 1 and _is_title(rows[first][1], outline):
            first += 1
        if header or (header is None and _is_header(rows[first:], numeric, outline)):
            labels, first = [first], first + 1
    if first == len(rows):
        raise ValueError("has a header and no rows of data")
    outline.start = rows[first][0]
    # Of several rows of labels, the others are groups or units, which repeat.
    chosen = max(labels, key=lambda i: len(set(map(str.strip, rows[i][1])) - {""}), default=None)
    if chosen is not None and not _take_names(rows[chosen], rows[first:], outline, index):
        chosen = None
    if chosen is None and header is None and first:
        outline.title = rows[first - 1]
    if skipped := [row for i, row in enumerate(rows[:first]) if i != chosen]:
        outline.skipped += skipped
        line, cells = skipped[0]
        outline.note_skipped(line, " ".join(cells), " above the data", len(skipped) - 1)
    return outline


def counts_rows(cells: list[str]) -> bool:
    """Whether the cells are 0, 1, 2, ... or 1, 2, 3, ..."""
    return _step(cells) == 1 and int(cells[0]) in (0, 1)


def _labels(rows: list[Row], numeric: list[int], outline: Outline) -> tuple[list[int], int]:
    """The leading rows with words over the columns of numbers, and the first row below them."""
    labels: list[int] = []
    for i, (_, cells) in enumerate(rows):
        if _is_title(cells, outline) and abs(len(cells) - outline.width) > 1:
            continue
        shift = int(len(cells) == outline.width - 1 and outline.filled == outline.width)
        over = [cells[j - shift] for j in numeric if shift <= j < len(cells) + shift]
        words, numbers = sum(map(is_text, over)), sum(map(is_number, over))
        if numbers > len(numeric) / 2 and len(cells) >= outline.filled:
            break
        if words and not numbers and (not _is_title(cells, outline) or labels or len(numeric) == 1):
            labels.append(i)
    else:
        return [], 0
    first = labels[-1] + 1 if labels else 0
    return [i for i in labels if outline.filled - 1 <= len(rows[i][1])], first


def _is_title(cells: list[str], outline: Outline) -> bool:
    """Whether a row is a title or a detail such as "Exported: ...", perhaps padded with blanks."""
    filled = [cell for cell in cells if cell.strip()]
    if not is_text(filled[0]):
        return False
    if not outline.filled <= len(cells) <= outline.width:
        misfit = len(_trimmed(cells)) > outline.width or len(cells) < outline.filled
        words = sum(map(is_text, filled))
        header = words == len(filled) > 1 and len(cells) == outline.width - 1
        if misfit and not header and (len(filled) <= 2 or words >= len(filled) / 2):
            return True
    padded = len(_trimmed(cells)) == len(filled)
    return padded and (
        len(filled) == 1 < outline.filled or (len(filled) == 2 and outline.filled > 4)
    )


def _is_header(rows: list[Row], numeric: list[int], outline: Outline) -> bool:
    """Whether the first row names the columns, although it holds numbers. Raises if in doubt."""
    line, cells = rows[0]
    below = [other for _, other in rows[1:] if len(other) == outline.width]
    if not below:
        return False
    ambiguity = f"line {line} ({quoted(' '.join(cells))}) {_ASK_HEADER}"
    firsts = [other[0] for other in below]
    labelled = all(map(is_text, firsts)) or counts_rows(firsts)
    if len(cells) == outline.width - 1:
        return labelled and counts_rows(cells)  # a printed DataFrame; all else is a short row
    if len(cells) != outline.width:
        return False
    if not cells[0].strip() and all(cell.strip() for cell in cells[1 : outline.filled]):
        # Above fractions, the empty corner is a missing cell: they label no rows.
        labels = all(is_whole(cell) or is_text(cell) for cell in firsts)
        step = _step(cells[1:]) if labels else 0
        if counts_rows(firsts) or (step and (labelled or counts_rows(cells[1:]))):
            return True
        if labelled or step:
            raise ValueError(ambiguity)
    over = [cells[j] for j in numeric]
    if any(map(is_text, over)):
        if sum(map(is_text, over)) > len(over) / 2:
            return True
        word = quoted(next(filter(is_text, over)))
        raise ValueError(
            f"line {line} has {word} among numbers: correct it, or set header=true if the line "
            "names the columns"
        )
    if not all(map(is_whole, over)) or any(a >= b for a, b in pairwise(map(int, over))):
        if _is_axis(over, [[other[j] for j in numeric] for other in below]):
            raise ValueError(ambiguity)
        return False
    # Rising integers: pandas' default names, years, wavelengths, or just data.
    years = all(1800 <= int(cell) <= 2100 for cell in over)
    stands_out = len(below) >= 3 and any(
        not any(is_whole(other[j]) for other in below) for j in numeric
    )
    if stands_out and [cell.strip() for cell in cells] == list(map(str, range(len(cells)))):
        outline.notices.append(f"took line {line} for column names: set header=false if it is data")
        return True
    if stands_out and (len(over) >= 3 or years):
        raise ValueError(ambiguity)
    if stands_out or (len(over) >= 2 and years) or (len(over) >= 3 and _step(over)):
        outline.notices.append(
            f"took line {line} for data: set header=true if it names the columns"
        )
    return False


def _is_axis(cells: list[str], below: list[list[str]]) -> bool:
    """Whether `cells` rise or fall steadily, outside the range of rows `below` that don't."""

    def numbers(row: list[str]) -> list[float]:
        return [value(cell, "," if "," in cell and "." not in cell else ".") for cell in row]

    def runs(row: list[float]) -> bool:
        steps = [b - a for a, b in pairwise(row)]
        monotone = all(step > 0 for step in steps) or all(step < 0 for step in steps)
        return monotone and (len(row) >= 8 or all(math.isclose(s, steps[0]) for s in steps))

    if len(cells) < 3 or len(below) < 3 or not runs(axis := numbers(cells)):
        return False
    rows = list(map(numbers, below))
    data = [x for row in rows for x in row if math.isfinite(x)]
    return (min(axis) > max(data) or max(axis) < min(data)) and not any(map(runs, rows))


def _take_names(row: Row, below: list[Row], outline: Outline, index: bool | None) -> bool:
    """Set the outline's names and index from `row`. Returns False if it is a title instead."""
    line, cells = row
    firsts = [other[0] for _, other in below]
    if len(_trimmed(cells)) > outline.width:
        raise ValueError(f"line {line} has {len(cells)} names for rows of {outline.width} cells")
    if len(cells) < outline.filled:  # R's write.table gives the row labels no name
        if not (index or all(map(is_text, firsts)) or counts_rows(firsts)):
            if index is None and all(map(is_whole, firsts)) and len(set(firsts)) == len(firsts):
                raise ValueError(
                    f"line {line} has one name fewer than the rows have cells: set index=true if "
                    "the first column labels the rows, or header=false if the line is a title"
                )
            return False
        cells = ["", *cells]
    names = [_name(cell) for cell in cells[: outline.width]]
    outline.names = names + [""] * (outline.width - len(names))
    # Each round through read_csv and to_csv adds an index and names the last one.
    leading = [names[0] or "...1", *names[1:]][: outline.filled - 1]
    outline.index = len(list(takewhile(_INDEX.fullmatch, leading)))
    if names[0].lower() in ("index", "level_0", "rownames") and counts_rows(firsts):
        outline.index = int(outline.filled > 1)
    return True


def _name(cell: str) -> str:
    """A column's name, without the apostrophe that keeps it text in a spreadsheet."""
    return re.sub(r"^'(?!.*'$)", "", " ".join(cell.split()))


def _step(cells: list[str]) -> int:
    """The step of evenly rising integers, and 0 for any other cells."""
    if not all(map(is_whole, cells)):
        return 0
    steps = {b - a for a, b in pairwise(map(int, cells))}
    return max(steps.pop(), 0) if len(steps) == 1 else 0


def _trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def _no_numbers(rows: list[Row]) -> str:
    if not rows:
        return "is empty"
    line, cells = rows[-1]
    return (
        f"has no rows of numbers (line {line} is {quoted(' '.join(cells))}): "
        "check that it holds data, or set delimiter= or skip_rows="
    )
