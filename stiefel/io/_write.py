"""CSV files that a spreadsheet opens without reinterpreting their text."""

import csv
import io
import os
import re
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

_MONTHS = "jan|feb|mar|march|apr|april|may|jun|june|jul|july|aug|sep|sept|oct|nov|dec"
# What a spreadsheet would take for a formula, a number, a date or a truth value.
_NOT_TEXT = re.compile(
    rf"""[-=+@＝＋－＠'].* | true | false | [$€£(.]?\d[-+\d.,:/\ e%)]*
    | (\d+[-\ ])?({_MONTHS})[-\ ]?\d+ | \d+[-\ ]({_MONTHS})""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


def write_table(
    path: str | os.PathLike[str], names: Sequence[str], rows: Iterable[Iterable[Any]]
) -> None:
    """Write a CSV file, replacing any old one only when the new one is complete.

    Numbers keep every digit and None is an empty cell. A name or text cell that a spreadsheet
    would take for a formula, number or date gets an apostrophe in front.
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
        draft.write_bytes(text.encode("ascii" if text.isascii() else "utf-8-sig", "replace"))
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
    risky = text.startswith(("\t", "\r", "\n")) or _NOT_TEXT.fullmatch(text.strip())
    return f"'{text}" if risky else text
