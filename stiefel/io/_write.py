"""CSV files that a spreadsheet opens without reinterpreting their text."""

import csv
import io
import os
import re
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

_MONTHS = "january february march april may june july august september october november december"
_DAYS = "monday tuesday wednesday thursday friday saturday sunday"
_NAMES = "|".join(f"{name}|{name[:3]}" for name in f"{_MONTHS} sept {_DAYS}".split())
# The words that a date or a time may hold beside its digits.
_DATE_WORDS = re.compile(
    rf"""(?<![a-z]) ({_NAMES}) (?![a-z]) [.,/-]?
    | (?<=\d) (\ ?[ap]\.?m\.? | \ [ap]) (?![a-z]) | (?<=-\d\d) T (?=\d\d:) | (?<=\d) Z$""",
    re.IGNORECASE | re.VERBOSE,
)
# What a spreadsheet would take for a formula, a truth value or an error.
_NOT_TEXT = re.compile(
    r"[-=+@＝＋－＠'].* | true | false | \#(n/a | name\? | (div/0|null|num|ref|value)!)",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_FIGURES = re.compile(r"[$€£¥%(.,\s]*\d[-+\d.,:/\se%)$€£¥]*", re.IGNORECASE)


def write_table(
    path: str | os.PathLike[str], names: Sequence[str], rows: Iterable[Iterable[Any]]
) -> None:
    """Write a CSV file, replacing any old one only when the new one is complete.

    `names` are the header, and each of the `rows` has a cell for each of them.
    Numbers keep every digit and None is an empty cell. A name or text cell that a spreadsheet
    would take for a formula, number, date or time gets an apostrophe in front.
    """
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow([_cell(str(name)) for name in names])
    for number, row in enumerate(rows, 1):
        cells = [_cell(cell) for cell in row]
        if len(cells) != len(names):
            raise ValueError(f"{path}: row {number} has {len(cells)} cells for {len(names)} names")
        writer.writerow(cells)
    text = buffer.getvalue()
    target = Path(path).expanduser().resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        # Excel needs the byte-order mark to see that a file is UTF-8.
        encoding = "ascii" if text.isascii() else "utf-8-sig"
        draft.write_bytes(text.encode(encoding, "backslashreplace"))
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def _cell(cell: Any) -> Any:
    if hasattr(cell, "item"):  # a NumPy or torch scalar
        cell = cell.item()
    if cell is None or isinstance(cell, int | float):
        return cell
    text = str(cell)
    risky = (
        text.startswith(("\t", "\r", "\n"))
        or _NOT_TEXT.fullmatch(text.strip())
        or _FIGURES.fullmatch(_DATE_WORDS.sub(" ", " ".join(text.split())))
    )
    return f"'{text}" if risky else text
