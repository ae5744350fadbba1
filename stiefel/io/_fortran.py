"""Numbers in the fixed fields of a Fortran format, such as (1X,8I9) or (1P,4(E16.8,1X))."""

import math
import re
from array import array
from collections.abc import Iterator
from itertools import chain, cycle
from typing import NamedTuple

import numpy as np

from ._text import quoted

_ITEM = re.compile(
    r"""(?P<scale>[-+]?\d{1,2})P | (?P<skip>\d{0,3})X | T(?P<way>[LR]?)(?P<column>\d{1,3})
    | (?P<count>[1-9]\d{0,3})? (?: (?P<mark>[(/]) | (?P<letter>ES|EN|[IEDFG])
        (?P<width>[1-9]\d{0,2})? (?:\.(?P<decimals>\d{1,2}) (?:E\d(?![\d.]))? )? )
    | (?P<end>\)) | BN | S[PS]? | [,:]""",
    re.VERBOSE,
)
# An exponent of three digits loses its letter, and old compilers print a blank for its plus sign.
_NUMBER = re.compile(
    r"(?P<digits>[-+]?(?:\d+\.?\d*|\.\d+))(?:(?:[EDQ] ?|(?=[-+]))(?P<exponent>[-+]?\d{1,4}))?",
    re.IGNORECASE,
)
_CARD = 72  # the columns beyond it may hold a card's serial number
_MOST_ITEMS = 10_000


class _Field(NamedTuple):
    start: int
    end: int
    decimals: int  # implied where the field has no point
    scale: int  # a field without an exponent is 10^scale times its value


class Format:
    """The fields of each line.

    Attributes:
        first: those of the lines of one pass through the format.
        later: and of every further pass, which begins at the last group that no other encloses.
        blanks: how many blank fields have been read, as zeros.
        by_words: whether the lines have not kept to the widths.
    """

    def __init__(self, text: str) -> None:
        self.text, self.blanks, self.by_words = text, 0, False
        items, restart = self._written_out()
        self.first, scale = _lines_of(items, 0)
        self.later = _lines_of(items[restart:], scale)[0]
        if not (self.later and all(self.first + self.later)):
            raise self._unreadable()
        self.has_widths = all(field.end > field.start for field in chain(*self.first))

    def read(self, lines: Iterator[tuple[int, str]], total: int, what: str) -> np.ndarray:
        """The next `total` numbers, which begin on a new line.

        Many writers, SciPy among them, keep the blanks between fields but not their widths. If
        any of these lines is like that, they are all read as words, with no implied scale.
        """
        by_place, by_word, keeps_widths = array("d"), array("d"), self.has_widths
        for fields in chain(self.first, cycle(self.later)):
            if (missing := total - len(by_word)) <= 0:
                break
            number, line = next(lines, (0, ""))
            if not line:
                raise ValueError(
                    f"declares {total:,} {what} and holds {len(by_word):,}: it is truncated"
                )
            count, words = min(len(fields), missing), line.split()
            placed = self._placed(line, fields, count) if self.has_widths else None
            as_words = len(words) == count if self.has_widths else 0 < len(words) <= missing
            found = [_value(word, 0, 0) for word in words] if as_words else None
            if found is None or not all(map(math.isfinite, found)):
                found = placed
            elif placed and [line[f.start : f.end].strip() for f in fields[:count]] != words:
                found = placed  # fields that touch, and blank or surplus ones
            if found is None:
                raise ValueError(
                    f"line {number} ({quoted(line)}) should be {what} in the format {self.text}: "
                    "it is truncated or damaged, or the sizes in its header are wrong"
                )
            by_word.extend(found)
            by_place.extend(placed or ())
            keeps_widths = keeps_widths and placed is not None
        self.by_words = self.has_widths and not keeps_widths
        return np.array(by_place if keeps_widths else by_word)

    def _placed(self, line: str, fields: list[_Field], count: int) -> list[float] | None:
        """The numbers in the first `count` fields, or None unless the line keeps to its fields."""
        text, end = line.rstrip(), fields[-1].end
        if end <= _CARD < len(text) and not text[end:_CARD].strip():
            text = text[:end].rstrip()
        cells = [text[field.start : field.end].ljust(field.end - field.start) for field in fields]
        words = [cell.strip() for cell in cells if not cell.isspace()]
        to_the_right = all(cell.isspace() or cell[-1] != " " for cell in cells)
        if "".join(words).replace(" ", "") != "".join(text.split()):  # some lie outside all fields
            return None
        is_cut = not line.endswith("\n") and len(line) <= fields[count - 1].start
        if is_cut or not (to_the_right or words == text.split()):
            return None
        pairs = zip(cells[:count], fields, strict=False)
        values = [_value(cell.strip() or "0", f.decimals, f.scale) for cell, f in pairs]
        if not all(map(math.isfinite, values)):
            return None
        self.blanks += sum(map(str.isspace, cells[:count]))
        return values

    def _written_out(self) -> tuple[list[re.Match[str]], int]:
        """The format's items with their repeats written out, and where a further pass begins."""
        plain, place, restart = "".join(self.text.upper().split()), 0, 0
        items: list[re.Match[str]] = []
        groups: list[tuple[int, int]] = []  # where each open one begins, and its count
        while place < len(plain):
            if not (item := _ITEM.match(plain, place)) or (place and not groups):
                raise self._unreadable()
            place, count = item.end(), int(item["count"] or 1)
            if item["mark"] == "(":
                restart = len(items) if len(groups) == 1 else restart
                groups.append((len(items), count))
                continue
            start, count = groups.pop() if item["end"] else (len(items), count)
            repeated = items[start:] if item["end"] else [item]
            if start + count * len(repeated) > _MOST_ITEMS:
                raise self._unreadable()
            items[start:] = repeated * count
        return items, restart

    def _unreadable(self) -> ValueError:
        return ValueError(
            f"has the Fortran format {quoted(self.text)}, and only fields of numbers (I, E, D, F "
            "and G) with skips, scales and groups can be read: save it as Matrix Market"
        )


def _lines_of(items: list[re.Match[str]], scale: int) -> tuple[list[list[_Field]], int]:
    """The fields that these items give on each line, and the scale that holds after them."""
    lines, column = [list[_Field]()], 0
    for item in items:
        if item["scale"]:
            scale = int(item["scale"])
        elif item["skip"] is not None:
            column += int(item["skip"] or 1)
        elif item["column"]:
            move = int(item["column"])
            column = max({"": move - 1, "L": column - move, "R": column + move}[item["way"]], 0)
        elif item["mark"]:
            lines, column = [*lines, []], 0
        elif item["letter"]:
            end, real = column + int(item["width"] or 0), item["letter"] != "I"
            lines[-1].append(_Field(column, end, real * int(item["decimals"] or 0), real * scale))
            column = end
    return lines, scale


def _value(field: str, decimals: int, scale: int) -> float:
    """What Fortran reads from a field, or NaN if it is no number."""
    match = _NUMBER.fullmatch(field)
    if not match:
        return math.nan
    exponent = int(match["exponent"] or -scale) - (0 if "." in field else decimals)
    return float(f"{match['digits']}e{exponent}")
