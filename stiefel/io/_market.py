"""Matrix Market files (Boisvert, Pozo and Remington, 1996)."""

from collections.abc import Callable

import numpy as np
import scipy.sparse

from ._entries import Entries, records, sizes
from ._limits import Matrix, as_matrix, check_size
from ._source import Text, quoted

_FIELDS = {
    "real": ("value",),
    "double": ("value",),
    "integer": ("value",),
    "unsigned-integer": ("value",),
    "complex": ("real part", "imaginary part"),
    "pattern": (),
}
# A[j, i] as a function of A[i, j].
_MIRRORS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "symmetric": np.positive,
    "skew-symmetric": np.negative,
    "hermitian": np.conjugate,
}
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


def read(text: Text, banner: str) -> Matrix:
    layout, field, symmetry = _kind(banner)
    expected = ("rows", "columns", "entries")[: 3 if layout == "coordinate" else 2]
    number, line = next(records(text), (0, ""))
    if not line:
        raise ValueError("ends before its size line: it is truncated")
    size = sizes(line.partition("%")[0])
    if len(size) != len(expected):
        raise ValueError(f"line {number} ({quoted(line)}) should be sizes: {', '.join(expected)}")
    shape = size[0], size[1]
    check_size(shape, *size[2:])
    if symmetry != "general" and shape[0] != shape[1]:
        raise ValueError(f"declares a {symmetry} matrix of {shape[0]} x {shape[1]}: not square")
    if layout == "array":
        return _array(Entries(text), shape, field, symmetry)
    return _coordinate(Entries(text), shape, size[2], field, symmetry)


def _kind(banner: str) -> list[str]:
    words = banner.lstrip("% ").lower().split()[1:5]
    choices = (["matrix"], ["coordinate", "array"], list(_FIELDS), ["general", *_MIRRORS])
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


def _array(entries: Entries, shape: tuple[int, int], field: str, symmetry: str) -> Matrix:
    """Column by column; with a symmetry, only the lower triangle."""
    if symmetry == "general":
        values = _values(entries.read(shape[0] * shape[1], _FIELDS[field]), field)
        return as_matrix(values.reshape(shape, order="F"))
    n, gap = shape[0], int(symmetry == "skew-symmetric")
    values = _values(entries.read(n * (n + 1) // 2 - gap * n, _FIELDS[field]), field)
    columns, rows = np.triu_indices(n, gap)
    matrix = np.zeros(shape, values.dtype)
    matrix[columns, rows] = _MIRRORS[symmetry](values)
    matrix[rows, columns] = values
    return matrix


def _coordinate(
    entries: Entries, shape: tuple[int, int], count: int, field: str, symmetry: str
) -> Matrix:
    table = entries.read(count, ("row", "column", *_FIELDS[field]))
    rows, columns = entries.indices(table, shape)
    values = _values(table[:, 2:], field)
    if symmetry != "general":
        upper, lower = rows < columns, rows > columns
        if upper.any() and lower.any():
            pairs = np.minimum(rows, columns) * np.int64(shape[0]) + np.maximum(rows, columns)
            entries.refuse(
                upper & np.isin(pairs, pairs[lower]),
                f"its mirror image is listed too, and a {symmetry} file holds one triangle: "
                "write 'general' in the banner",
            )
        off = upper | lower
        rows, columns = np.append(rows, columns[off]), np.append(columns, rows[off])
        values = np.append(values, _MIRRORS[symmetry](values[off]))
    return scipy.sparse.csr_array((values, (rows, columns)), shape=shape)
