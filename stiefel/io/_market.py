"""Matrix Market files (Boisvert, Pozo and Remington, 1996)."""

from itertools import islice

import numpy as np
import scipy.sparse

from ._entries import Entries, entries_of, records, sizes
from ._limits import Stored, as_matrix, check_size
from ._symmetry import MIRRORS, check_square, completed
from ._text import Text, quoted

_FIELDS = {
    "real": ("value",),
    "double": ("value",),
    "integer": ("value",),
    "unsigned-integer": ("value",),
    "complex": ("real part", "imaginary part"),
    "pattern": (),
}
_IF_GENERAL = "write 'general' in the banner"
EXAMPLE_BANNER = "%%MatrixMarket matrix coordinate real general"


def banner(text: Text) -> str | None:
    """The line that marks a Matrix Market file, if it comes before any data."""
    for _, line in text.lines():
        line = line.strip()
        if line.startswith("%") and line.lstrip("% ").lower().startswith("matrixmarket"):
            return line
        if line and line[0] not in "%#":
            break
    return None


def read(text: Text, banner: str) -> Stored:
    layout, field, symmetry = _kind(banner)
    try:
        return _matrix(text, layout, field, symmetry)
    except ValueError:
        _check_commented_sizes(text, layout)
        raise


def _check_commented_sizes(text: Text, layout: str) -> None:
    """Raise if the size line is commented out, which makes the first entry pass for it."""
    first, _ = next(records(text), (0, ""))
    count = sum(1 for _ in records(text))
    for number, line in islice(text.lines(), max(first - 1, 0)):
        size = sizes(line.strip().lstrip("%#"))
        if layout == "coordinate":
            fits = size[2:] == [count]
        else:
            n = size[0] if size else 0
            fits = len(size) == 2 and count in (n * size[1], n * (n + 1) // 2, n * (n - 1) // 2)
            fits = fits and len(sizes(next(records(text))[1])) != 2
        if fits:
            raise ValueError(
                f"line {number} ({quoted(line)}) has the sizes in a comment: "
                f"remove the {line.strip()[0]!r}"
            ) from None


def _matrix(text: Text, layout: str, field: str, symmetry: str) -> Stored:
    expected = ("rows", "columns", "entries")[: 3 if layout == "coordinate" else 2]
    number, line = next(records(text), (0, ""))
    if not line:
        raise ValueError("ends before its size line: it is truncated")
    size = sizes(line.partition("%")[0])
    if len(size) != len(expected):
        raise ValueError(f"line {number} ({quoted(line)}) should be sizes: {', '.join(expected)}")
    shape = size[0], size[1]
    check_size(shape, *size[2:])
    check_square(shape, symmetry)
    entries = entries_of(text, 1)
    if layout == "array":
        return _array(entries, shape, field, symmetry)
    table = entries.read(size[2], ("row", "column", *_FIELDS[field]))
    stored = scipy.sparse.coo_array(
        (_values(table[:, 2:], field), entries.indices(table, shape)), shape=shape
    )
    return completed(stored, symmetry, _IF_GENERAL)


def _kind(banner: str) -> list[str]:
    words = banner.lstrip("% ").lower().split()[1:5]
    choices = (["matrix"], ["coordinate", "array"], list(_FIELDS), ["general", *MIRRORS])
    if len(words) < len(choices):
        raise ValueError(f"its banner is incomplete: it should read like {EXAMPLE_BANNER!r}")
    for word, valid in zip(words, choices, strict=True):
        if word not in valid:
            raise ValueError(f"its banner has {quoted(word)} in the place of {' or '.join(valid)}")
    if words[1:3] == ["array", "pattern"]:
        raise ValueError("its banner has 'array pattern': a pattern needs the coordinate format")
    return words[1:]


def _values(columns: np.ndarray, field: str) -> np.ndarray:
    if field == "pattern":
        return np.ones(len(columns))
    return columns[:, 0] + 1j * columns[:, 1] if field == "complex" else columns[:, 0]


def _array(entries: Entries, shape: tuple[int, int], field: str, symmetry: str) -> Stored:
    """The matrix of an array file, which lists its columns, or those of its lower triangle."""
    if symmetry == "general":
        values = _values(entries.read(shape[0] * shape[1], _FIELDS[field]), field)
        return as_matrix(values.reshape(shape, order="F"))
    n, values = shape[0], _values(entries.read(None, _FIELDS[field]), field)
    triangle = n * (n + 1) // 2
    if len(values) == n * n > triangle:
        raise ValueError(
            f"lists all {n * n:,} entries, but a {symmetry} file holds one triangle: {_IF_GENERAL}"
        )
    # A skew-symmetric file should leave out its diagonal, but some programs write it.
    gap = int(symmetry == "skew-symmetric" and len(values) != triangle)
    entries.check_count(len(values), triangle - gap * n)
    columns, rows = np.triu_indices(n, gap)
    stored = scipy.sparse.coo_array((values, (rows, columns)), shape=shape)
    return completed(stored, symmetry, f"list every entry and {_IF_GENERAL}").toarray()
