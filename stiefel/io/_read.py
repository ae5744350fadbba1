"""The public readers: each tells a file's format and hands it to that format's module."""

import logging
import os
from pathlib import Path
from typing import Any

import scipy.sparse

from . import _graph, _market, _matlab, _numpy
from ._limits import Matrix, as_matrix, check_finite
from ._source import Text, opened
from ._table import Columns, Table, grid_of, select
from ._text_table import Dialect, read_grid

_LOG = logging.getLogger(__package__)


def read_table(
    path: str | os.PathLike[str],
    *,
    columns: Columns | None = None,
    drop_missing: bool = False,
    header: bool | None = None,
    index: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    skip_rows: int = 0,
    encoding: str | None = None,
    variable: str | None = None,
) -> Table:
    """The columns of numbers in a text table, or in any file that `read_matrix` reads.

    Args:
        columns: names, positions from 0, or ranges such as "2:". By default, all the numbers.
        drop_missing: drop the rows with a missing cell in those columns, rather than raise.
        header: whether a row names the columns. This and the settings below are found from the
            file; an ambiguous one raises a ValueError that names the setting to give.
        index: whether the first column labels the rows. Positions don't count it.
        delimiter: one character; " " is any run of spaces and tabs.
        decimal: "." or ",".
        skip_rows: how many lines to ignore at the top.
        encoding: a Python codec, for names in neither Unicode nor Windows-1252.
        variable: which array of a .mat or .npz file.
    """
    with opened(path) as data:
        dialect = Dialect(header, index, delimiter, decimal, skip_rows)
        source = _source(data, path, variable, encoding)
        if isinstance(source, Text):
            return select(read_grid(source, dialect), columns, drop_missing)
        _refuse_settings(dialect != Dialect())
        return select(grid_of(source), columns, drop_missing)


def read_matrix(
    path: str | os.PathLike[str], *, variable: str | None = None, **settings: Any
) -> Matrix:
    """A float64 or complex128 matrix: a `csr_array` if the file is sparse, else an `ndarray`.

    Reads Matrix Market, .npy, .npz, MATLAB, Gset and text tables, also compressed.

    Args:
        variable: which array of a .mat or .npz file, if it holds several matrices.
        settings: for a text table, those of `read_table`. Its notices are logged as warnings.
    """
    with opened(path) as data:
        return _matrix(data, path, variable, graph=False, **settings)


def read_graph(
    path: str | os.PathLike[str], *, variable: str | None = None, **settings: Any
) -> scipy.sparse.csr_array:
    """The symmetric weighted adjacency of a Gset edge list, or of a matrix or its one triangle.

    The arguments are those of `read_matrix`.
    """
    with opened(path) as data:
        return _graph.adjacency(_matrix(data, path, variable, graph=True, **settings))


def is_text_table(path: str | os.PathLike[str], encoding: str | None = None) -> bool:
    """Whether the settings of a `Dialect` apply to a file."""
    with opened(path) as data:
        binary = data.startswith((_numpy.ZIP_MAGIC, _numpy.NPY_MAGIC))
        binary = binary or _matlab.is_matlab(data, Path(path).suffix.lower())
        return not binary and not _market.banner(Text(data, encoding))


def _matrix(
    data: bytes,
    path: str | os.PathLike[str],
    variable: str | None,
    *,
    graph: bool,
    encoding: str | None = None,
    columns: Columns | None = None,
    drop_missing: bool = False,
    **settings: Any,
) -> Matrix:
    dialect = Dialect(**settings)
    picks = columns is not None or drop_missing
    source = _source(data, path, variable, encoding)
    if isinstance(source, Text):
        as_table = picks or dialect != Dialect()
        if not as_table and (edges := _graph.read_edges(source, surely_a_graph=graph)) is not None:
            return edges
        grid = read_grid(source, dialect)
    else:
        _refuse_settings(dialect != Dialect())
        if not picks:
            check_finite(source)
            return source
        grid = grid_of(source)
    table = select(grid, columns, drop_missing)
    for notice in table.notices:
        _LOG.warning("%s: %s", path, notice)
    return table.values


def _source(
    data: bytes, path: str | os.PathLike[str], variable: str | None, encoding: str | None
) -> Matrix | Text:
    """The matrix in a file that declares its format, or else the file's text."""
    name = Path(Path(path).name.lower())
    suffix = Path(name.stem).suffix if name.suffix in (".gz", ".bz2", ".xz") else name.suffix
    if data.startswith(_numpy.ZIP_MAGIC):
        return _numpy.read_npz(data, variable)
    if _matlab.is_matlab(data, suffix):
        return _matlab.read(data, variable)
    if variable is not None:
        raise ValueError("is neither a .mat nor a .npz file: leave out variable=")
    if data.startswith(_numpy.NPY_MAGIC):
        return as_matrix(_numpy.read_npy(data))
    text = Text(data, encoding)
    if banner := _market.banner(text):
        return _market.read(text, banner)
    # Read as a table, a list of entries would pass for a matrix of three columns.
    if suffix in (".mtx", ".mm"):
        raise ValueError(f"lacks the first line of its format, such as {_market.EXAMPLE_BANNER!r}")
    if suffix == ".mat" and b"# type: sparse" in data:
        raise ValueError("is in Octave's text format: save it again with save('-v7', ...)")
    return text


def _refuse_settings(given: bool) -> None:
    if given:
        raise ValueError("is not a text table: leave out header=, delimiter= and the like")
