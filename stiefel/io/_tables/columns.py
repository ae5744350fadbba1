"""From a grid of cells to the columns of numbers that the user wants."""

import difflib
import re
import unicodedata
from collections.abc import Sequence
from numbers import Integral
from typing import TypeAlias

import numpy as np

from .._table import Table
from .._text import quoted
from .cells import INFINITE, TEXT, is_number
from .grid import Grid

Columns: TypeAlias = Sequence[str | int] | str | int


def select(grid: Grid, columns: Columns | None, drop_missing: bool) -> Table:
    """The table of the chosen columns. Raises for a cell in them that holds no number."""
    # Positions don't count an index, so that they hold for a table with or without one.
    shift = grid.index
    values, notices = grid.values[:, shift:], list(grid.notices)
    given = (grid.names or [""] * grid.values.shape[1])[shift:]
    names = [name or f"column {j}" for j, name in enumerate(given)]
    if values.size == 0:
        raise ValueError("has no data")
    if not np.isnan(grid.values[:, :shift]).all():
        notices.append("left out the index that labels the rows: index=false keeps it")
    if columns is None:
        chosen = _numeric(grid, names, given, notices)
    else:
        chosen = _positions(columns, names)
    values = values[:, chosen]

    def refuse(faulty: np.ndarray, reason: str) -> None:
        if faulty.any():
            i, j = divmod(int(faulty.argmax()), len(chosen))
            row, cell = grid.cell(i, chosen[j] + shift)
            name = given[chosen[j]]
            column = quoted(name) if name else f"{chosen[j]} (counting from 0)"
            raise ValueError(f"{row}, column {column}: {reason.format(quoted(cell))}")

    refuse(values == TEXT, "{} is not a number: correct it, or pick others with columns=")
    refuse(values == INFINITE, "{} is not finite: correct it, or pick others with columns=")
    missing = np.isnan(values)
    if missing.any(1).all() and (drop_missing or len(values) > 1):
        counts = missing.sum(0)
        worst = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        gaps = [f"{quoted(names[chosen[j]])} lacks {counts[j]:,}" for j in worst[:10]]
        raise ValueError(
            f"every row has a missing cell ({', '.join(gaps)}{', ...' * (len(worst) > 10)} of "
            f"{len(values):,}): pick fuller columns with columns=, and set drop_missing=true"
        )
    if not drop_missing:
        refuse(missing, "the cell is missing ({}): set drop_missing=true to drop such rows")
    if (incomplete := missing.any(1)).any():
        notices.append(f"dropped {incomplete.sum()} of {len(values)} rows for missing cells")
        values = values[~incomplete]
    return Table(np.ascontiguousarray(values), [names[j] for j in chosen], notices)


def _numeric(grid: Grid, names: list[str], given: list[str], notices: list[str]) -> list[int]:
    """The positions of the columns that hold mostly numbers. Adds notices of the others."""
    shift = grid.index
    values = grid.values[:, shift:]
    words = (values == TEXT).sum(0)
    numbers = len(values) - words - np.isnan(values).sum(0)
    text = np.flatnonzero(words > numbers).tolist()
    held = np.flatnonzero(words + numbers)
    # Delimiters at the ends of the lines leave empty columns that nobody meant.
    inside = range(held[0], held[-1]) if len(held) else range(0)
    empty = [j for j in np.flatnonzero(words + numbers == 0).tolist() if given[j] or j in inside]
    shown = []
    for j in text[:10]:
        row, cell = grid.cell(int((values[:, j] == TEXT).argmax()), j + shift)
        if is_number(cell):
            raise ValueError(
                f"{row}: {quoted(cell)} has another decimal mark than the rest of the file: "
                "use one mark, or set decimal= and columns="
            )
        if is_number(cell.strip(" []{};")):
            raise ValueError(
                f"{row}: {quoted(cell)} looks like part of a printed array: remove the brackets "
                "and semicolons, or pick other columns with columns="
            )
        shown.append(f"{quoted(names[j])} ({quoted(cell)})")
    if text:
        more = f" and {len(text) - len(shown)} more" if len(text) > len(shown) else ""
        notices.append(f"left out the text columns {', '.join(shown)}{more}")
    if empty:
        notices.append(f"left out the empty columns {_listed([names[j] for j in empty])}")
    chosen = np.flatnonzero((numbers > 0) & (words <= numbers)).tolist()
    if not chosen:
        raise ValueError(f"has no column of numbers, only {', '.join(shown) or 'empty ones'}")
    return chosen


def _positions(columns: Columns, names: list[str]) -> list[int]:
    every = range(len(names))
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for j, name in enumerate(names):
        exact.setdefault(name, []).append(j)
        loose.setdefault(_folded(name), []).append(j)
    chosen: list[int] = []
    for column in [columns] if isinstance(columns, str | int) else columns:
        if isinstance(column, Integral) and not isinstance(column, bool):
            if not -len(names) <= int(column) < len(names):
                hint = f', and a name needs quotes: ["{column}"]' * (str(column) in exact)
                raise ValueError(
                    f"has no column {column}: positions run from 0 to {every[-1]}{hint}"
                )
            chosen.append(every[int(column)])
        elif not isinstance(column, str):
            raise ValueError(f"columns= takes names and positions, not {column!r}")
        elif found := exact.get(column) or loose.get(_folded(column)):
            if len(found) > 1:
                raise ValueError(f"has {quoted(column)} at the positions {found}: pick by position")
            chosen += found
        elif bounds := re.fullmatch(r"(-?\d+)?:(-?\d+)?", column):
            start, stop = (int(bound) if bound else None for bound in bounds.groups())
            chosen += every[start:stop]
        else:
            near = difflib.get_close_matches(column, names, 1)
            hint = f"did you mean {quoted(near[0])}?" if near else f"it has {_listed(names)}"
            raise ValueError(f"has no column {quoted(column)}: {hint}")
    if not chosen:
        raise ValueError(f"columns={columns!r} picks nothing: leave it out to read all the numbers")
    return chosen


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip()


def _listed(names: list[str]) -> str:
    return ", ".join(map(quoted, names[:10])) + (", ..." if len(names) > 10 else "")
