"""What one cell of a text table means."""

import math
import re
from collections.abc import Iterable
from functools import lru_cache

from .._text import quoted

# Tables are parsed into floats, with three values that no valid cell has.
MISSING = math.nan
TEXT = math.inf
INFINITE = -math.inf

_NOT_AVAILABLE = re.compile(
    r"|[-?.]|--|\.\.|n/?a|n\.a\.|<na>|-?nan|null|none|nil|missing|\\n|#[a-z/0]+[!?]|#n/a|#nv|###+",
    re.IGNORECASE,
)
_VARIANTS = str.maketrans("−–—－＋．’", "----+.'")
_OTHER = {".": ",", ",": "."}
_THOUSANDS = {".": ",'\xa0\u202f\u2009", ",": ".'\xa0\u202f\u2009 "}
_SPELLED = {
    mark: re.compile(
        rf"(?P<sign>[-+]?)(?P<whole>\d*|[1-9]\d{{0,2}}(?:[{_THOUSANDS[mark]}]\d{{3}})+)"
        rf"(?:[{mark}](?P<fraction>\d+))?(?:(?:[eE]|[dD](?=[-+]))(?P<exponent>[-+]?\d+))?"
    )
    for mark in _OTHER
}


def value(cell: str, decimal: str) -> float:
    """The number in a cell, or MISSING, TEXT or INFINITE."""
    if _OTHER[decimal] in cell or "_" in cell:  # Python would read 2024_01 as a number
        return _spelled(cell, decimal)
    try:
        number = float(cell if decimal == "." else cell.replace(",", "."))
    except ValueError:
        return _spelled(cell, decimal)
    return INFINITE if number == TEXT else number


@lru_cache(maxsize=1024)  # labels repeat
def _spelled(cell: str, decimal: str) -> float:
    cell = cell.strip().strip("\0\u200b").translate(_VARIANTS)
    if _NOT_AVAILABLE.fullmatch(cell):
        return MISSING
    match = _SPELLED[decimal].fullmatch(cell)
    if not match or not (match["whole"] or match["fraction"]):
        return TEXT
    whole = re.sub(r"\D", "", match["whole"])
    number = float(f"0{whole}.{match['fraction'] or 0}e{match['exponent'] or 0}")
    if number == TEXT:
        return INFINITE
    return -number if match["sign"] == "-" else number


def is_number(cell: str) -> bool:
    """Whether a cell is a number with either decimal mark."""
    return math.isfinite(value(cell, ".")) or math.isfinite(value(cell, ","))


def is_text(cell: str) -> bool:
    return value(cell, ".") == value(cell, ",") == TEXT


def is_whole(cell: str) -> bool:
    """Whether a cell is written as an integer."""
    return re.fullmatch(r"\s*-?[0-9]{1,18}\s*", cell) is not None


def decimal_mark(rows: Iterable[tuple[int, list[str]]], delimiter: str) -> str:
    """The decimal mark of most cells. Raises if all are like 1,234, which may be read both ways."""
    votes = dict.fromkeys(_OTHER, 0)
    doubt = None
    for line, cells in rows:
        for cell in cells:
            if "." not in cell and "," not in cell:
                continue
            marks = [mark for mark in _OTHER if math.isfinite(value(cell, mark))]
            if len(marks) == 1:
                votes[marks[0]] += 1
            elif marks and doubt is None and ("," in cell or delimiter == ";"):
                doubt = line, cell
        if sum(votes.values()) >= 1000:
            break
    if doubt and not any(votes.values()):
        line, cell = doubt
        raise ValueError(
            f"line {line}: {quoted(cell)} may be {value(cell, '.'):g} or {value(cell, ','):g}: "
            'set decimal="." or decimal=","'
        )
    return max(votes, key=votes.__getitem__)
