"""Harwell–Boeing and Rutherford–Boeing files: compressed columns in Fortran formats.

The header is a title, the counts of lines, the type with the sizes, and the formats. SciPy's
`hb_read` takes only real unsymmetric matrices without right-hand sides.
"""

import math
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np
import scipy.sparse

from ._entries import sizes
from ._limits import check_size
from ._symmetry import check_square, completed
from ._text import Text, quoted

_TYPE_LINE = re.compile(r"\s*([rcipq][urshz][ae])((?:\s+[0-9]{1,30}){3,4})\s*", re.IGNORECASE)
_GROUP = re.compile(r"\((?:[^()]|\([^()]*\))*\)")
_SYMMETRIES = {"s": "symmetric", "h": "hermitian", "z": "skew-symmetric"}
_SCALE = re.compile(r"([-+]?\d{1,2})P,?")
_FORMAT = re.compile(
    r"\((?P<count>[1-9]\d{0,3})?(?:\((?:(?P<gap>\d{1,2})X,)?)?(?P<letter>ES|EN|[IEDFG])"
    r"(?P<width>[1-9]\d{0,2})?(?:\.(?P<decimals>\d{1,2})(?:E\d)?)?\)\)?"
)
# An exponent of three digits loses its letter, and old compilers print a blank for its plus sign.
_NUMBER = re.compile(
    r"(?P<digits>[-+]?(?:\d+\.?\d*|\.\d+))(?:(?:[EDQ] ?|(?=[-+]))(?P<exponent>[-+]?\d{1,4}))?",
    re.IGNORECASE,
)
_CARD = 72  # the columns beyond it may hold a card's serial number


def is_boeing(text: Text) -> bool:
    return _header(_lines(text)) is not None


def read(text: Text) -> scipy.sparse.coo_array:
    lines = _lines(text)
    header = _header(lines)
    assert header is not None
    kind, (rows, columns, count, *_), has_sides = header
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
    formats = _formats(lines, 2 if kind[0] == "p" else 3)
    if has_sides:
        next(lines, None)  # the line that describes the right-hand sides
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
    parts = values, indices.astype(np.int32) - 1, pointers.astype(np.int32) - 1
    stored = scipy.sparse.csc_array(parts, shape=shape).tocoo()
    return completed(stored, symmetry, f"make its type {kind[0].upper()}UA")


def _lines(text: Text) -> Iterator[tuple[int, str]]:
    return (row for row in text.lines() if row[1].strip())


def _header(lines: Iterator[tuple[int, str]]) -> tuple[str, list[int], bool] | None:
    """The type, the sizes, and whether right-hand sides follow the matrix."""
    for (_, above), (_, line) in pairwise(islice(lines, 3)):  # the title may be blank
        if (match := _TYPE_LINE.fullmatch(line)) and len(counts := sizes(above)) in (4, 5):
            return match[1].lower(), sizes(match[2]), any(counts[4:])
    return None


def _formats(lines: Iterator[tuple[int, str]], count: int) -> list["_Format"]:
    number, line = next(lines, (0, ""))
    if not line:
        raise ValueError("ends inside its header: it is truncated")
    groups = _GROUP.findall(line)
    if len(groups) < count:
        raise ValueError(
            f"line {number} ({quoted(line)}) should be {count} Fortran formats, such as (16I5)"
        )
    return [_parse_format(group) for group in groups[:count]]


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


@dataclass(frozen=True)
class _Format:
    """A Fortran format: `count` fields a line, `width` characters each. Width 0 frees both."""

    text: str
    count: int
    width: int
    decimals: int  # implied where a field has no point
    scale: int  # a field without an exponent is 10^scale times its value

    def read(self, lines: Iterator[tuple[int, str]], total: int, what: str) -> np.ndarray:
        """The next `total` numbers, which begin on a new line."""
        values = array("d")
        while (missing := total - len(values)) > 0:
            number, line = next(lines, (0, ""))
            if not line:
                raise ValueError(
                    f"declares {total:,} {what} and holds {len(values):,}: it is truncated"
                )
            found = self._numbers(line.rstrip(), min(self.count, missing))
            if not 0 < len(found) <= missing or not all(map(math.isfinite, found)):
                raise ValueError(
                    f"line {number} ({quoted(line)}) should be {what} in the format {self.text}: "
                    "it is truncated or damaged, or the sizes in its header are wrong"
                )
            values.extend(found)
        return np.array(values)

    def _numbers(self, line: str, count: int) -> list[float]:
        """The `count` numbers on a line, or none if it doesn't hold them."""
        words, end = line.split(), count * self.width
        serial = 0 < end < len(line) and len(line) > _CARD and not line[end:_CARD].strip()
        # Many writers, SciPy among them, keep to the blanks between fields but not to the width.
        if not self.width or (len(words) == count and len(line) != end):
            return [_value(word, 0, 0) for word in words]
        if len(line) != end and not (serial and count == self.count and end <= _CARD):
            return []
        fields = (line[start : start + self.width] for start in range(0, end, self.width))
        return [_value(field.strip(), self.decimals, self.scale) for field in fields]


def _parse_format(text: str) -> _Format:
    plain = "".join(text.upper().split())
    scale = _SCALE.search(plain)
    match = _FORMAT.fullmatch(_SCALE.sub("", plain, count=1))
    if not match:
        raise ValueError(
            f"has the Fortran format {quoted(text)}, and only one repeated field such as (16I5) "
            "or (1P,5D16.9) can be read: save it as Matrix Market"
        )
    width = int(match["width"]) + int(match["gap"] or 0) if match["width"] else 0
    real = match["letter"] != "I"
    decimals = int(match["decimals"] or 0) if real else 0
    power = int(scale[1]) if scale and real else 0
    return _Format(text, int(match["count"] or 1), width, decimals, power)


def _value(field: str, decimals: int, scale: int) -> float:
    """What Fortran reads from a field, or NaN if it is no number."""
    match = _NUMBER.fullmatch(field)
    if not match:
        return math.nan
    exponent = int(match["exponent"] or -scale) - (0 if "." in field else decimals)
    return float(f"{match['digits']}e{exponent}")
