"""The body of a Matrix Market file or an edge list: a known count of lines of numbers.

NumPy parses it. SciPy's `mmread` (1.17) reads "1,5" and "1.5D+02" as 1 and 1.5 without a word,
and a file that ends inside an exponent crashes the process.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from ._text import Text, quoted

_SPELLINGS = str.maketrans("−dD", "-ee")  # the typographic minus, and Fortran's exponents
_ERROR_CELL = re.compile(r"#(DIV/0!|N/A|NAME\?|NUM!|REF!|VALUE!)")  # a spreadsheet's, not a comment
_BLOCK = 1 << 15


def records(text: Text) -> Iterator[tuple[int, str]]:
    """The numbered lines that are neither blank nor comments."""
    for number, line in text.lines():
        if (line := line.strip()) and (line[0] not in "%#" or _ERROR_CELL.match(line)):
            yield number, line


def sizes(line: str) -> list[int]:
    """The whole numbers that make up a size line, or none if it holds anything else."""
    words = line.split()
    whole = all(re.fullmatch(r"[-+]?[0-9]{1,30}", word) for word in words)
    return [int(word) for word in words] if whole else []


@dataclass(frozen=True)
class Entries:
    """Numbered lines of numbers, which `body` yields anew at each call."""

    body: Callable[[], Iterator[tuple[int, str]]]

    def read(self, count: int | None, fields: tuple[str, ...]) -> np.ndarray:
        """All the records, one row each. There must be `count` of them, if it is given."""
        body = self.body()
        blocks = [np.empty((0, len(fields)))]
        while block := list(islice(body, _BLOCK)):
            values = _parse([line for _, line in block], len(fields))
            if values is None:
                values = np.concatenate([_parse_one(*record, fields) for record in block])
            blocks.append(values)
        values = np.concatenate(blocks)
        if count is not None:
            self.check_count(len(values), count)
        self.refuse(~np.isfinite(values).all(1), "every value must be finite")
        return values

    @staticmethod
    def check_count(found: int, declared: int) -> None:
        if found != declared:
            cause = "it is truncated" if found < declared else "correct its size line"
            raise ValueError(f"declares {declared:,} entries and holds {found:,}: {cause}")

    def indices(self, values: np.ndarray, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """The 0-based rows and columns from the 1-based ones that begin each record."""
        index = values[:, :2]
        self.refuse(
            ((index < 1) | (index > shape) | (index != index.round())).any(1),
            f"index out of range: whole numbers from 1 up to {shape[0]} and {shape[1]} are valid",
        )
        rows, columns = index.T.astype(np.int32) - 1
        return rows, columns

    def refuse(self, faulty: np.ndarray, reason: str) -> None:
        """Raise for the first record that `faulty` marks, if there is one."""
        if faulty.any():
            number, line = next(islice(self.body(), int(faulty.argmax()), None))
            raise ValueError(f"line {number} ({quoted(line)}): {reason}")


def entries_of(text: Text, skip: int, separator: str = " ") -> Entries:
    """The records of `text` after the first `skip`. `separator` counts as a space."""

    def body() -> Iterator[tuple[int, str]]:
        lines = islice(records(text), skip, None)
        if separator == " ":
            return lines
        spaced = ((number, line.replace(separator, " ")) for number, line in lines)
        return (record for record in spaced if record[1].strip())

    return Entries(body)


def _parse(lines: list[str], width: int) -> np.ndarray | None:
    respelled = (line.translate(_SPELLINGS) for line in lines)
    for attempt in (lines, respelled):
        try:
            # A first line of the right width makes NumPy hold the others to it.
            return np.loadtxt(chain(["0 " * width], attempt), comments="%", ndmin=2)[1:]
        except ValueError:
            continue
    return None


def _parse_one(number: int, line: str, fields: tuple[str, ...]) -> np.ndarray:
    values = _parse([line], len(fields))
    if values is not None:
        return values
    hint = ""
    if "," in line:
        hint = ", with spaces between numbers and a decimal point"
    elif len(line.split()) < len(fields) or line[-1] in "eE+-":
        hint = ": is the file truncated?"
    raise ValueError(f"line {number} ({quoted(line)}) should be numbers: {', '.join(fields)}{hint}")
