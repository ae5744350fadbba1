"""The public readers: each tells a file's format and hands it to that format's module."""

import logging
import os
from pathlib import Path
from typing import Any

import scipy.sparse

from . import _boeing, _dimacs, _edge_list, _graphs, _market, _matlab, _numpy
from ._limits import Matrix, Stored, as_matrix, check_filled, dense_or_csr
from ._source import opened
from ._table import Table
from ._tables.columns import Columns, select
from ._tables.grid import Dialect, Grid, grid_of, read_grid
from ._text import Text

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
        encoding: a Python codec, such as "cp1251" or "shift_jis". Unicode needs none, and all
            other text is taken for Western, with a notice.
        variable: which array of a .mat or .npz file.
    """
    with opened(path) as data:
        dialect = Dialect(header, index, delimiter, decimal, skip_rows)
        notices: list[str] = []
        try:
            source = _matrix_or_text(data, path, variable, encoding, notices)
            table = select(_grid(source, dialect), columns, drop_missing)
        except ValueError as error:  # a wrong guess at the encoding may be its cause
            raise ValueError("; ".join([str(error), *notices])) from None
        return Table(table.values, table.names, notices + table.notices)


def read_matrix(
    path: str | os.PathLike[str],
    *,
    variable: str | None = None,
    encoding: str | None = None,
    **settings: Any,
) -> Matrix:
    """A float64 or complex128 matrix: a `csr_array` if the file is sparse, else an `ndarray`.

    Reads Matrix Market, Harwell–Boeing, Rutherford–Boeing, .npy, .npz, MATLAB, Gset, DIMACS and
    text tables, also compressed.

    Args:
        variable: which array of a .mat or .npz file, if it holds several matrices.
        encoding: the codec of a text file, as for `read_table`.
        settings: for a text table, those of `read_table`. Its notices are logged as warnings.
    """
    with opened(path) as data:
        return dense_or_csr(_read(data, path, variable, encoding, graph=False, **settings))


def read_graph(
    path: str | os.PathLike[str],
    *,
    variable: str | None = None,
    encoding: str | None = None,
    **settings: Any,
) -> scipy.sparse.csr_array:
    """The symmetric weighted adjacency of an edge list, or of a matrix or its one triangle.

    An edge list is Gset's, DIMACS's, or one without a size line, as SNAP's: a logged warning then
    says how the vertices were numbered. Directions are dropped, a loop is kept on the diagonal,
    and DIMACS's parallel arcs add up. The arguments are those of `read_matrix`.
    """
    with opened(path) as data:
        stored = _read(data, path, variable, encoding, graph=True, **settings)
        return _graphs.adjacency(dense_or_csr(stored))


def read_for_problem(path: str | os.PathLike[str], graph: bool, /, **settings: Any) -> Matrix:
    """`read_graph` or `read_matrix`, but a huge and nearly empty matrix is refused at no cost."""
    with opened(path) as data:
        stored = _read(data, path, graph=graph, **settings)
        check_filled(stored)
        return _graphs.adjacency(dense_or_csr(stored)) if graph else dense_or_csr(stored)


def is_text_table(path: str | os.PathLike[str], encoding: str | None = None) -> bool:
    """Whether a file is text in no matrix format, so that a `Dialect` applies to it."""
    with opened(path) as data:
        from_numpy = data.startswith((_numpy.ZIP_MAGIC, _numpy.NPY_MAGIC))
        if from_numpy or _matlab.is_matlab(data, _suffix(path)):
            return False
        text = Text(data, encoding)
        return not (_market.banner(text) or _boeing.is_boeing(text))


def _suffix(path: str | os.PathLike[str]) -> str:
    """In lower case, and before that of any compression."""
    name = Path(Path(path).name.lower())
    return Path(name.stem).suffix if name.suffix in (".gz", ".bz2", ".xz") else name.suffix


def _read(
    data: bytes,
    path: str | os.PathLike[str],
    variable: str | None = None,
    encoding: str | None = None,
    *,
    graph: bool,
    columns: Columns | None = None,
    drop_missing: bool = False,
    **settings: Any,
) -> Stored:
    """The matrix in a file of any format. Logs notices, and takes more edge lists for a `graph`."""
    dialect = Dialect(**settings)
    as_table = columns is not None or drop_missing or dialect != Dialect()
    notices: list[str] = []
    try:
        source = _matrix_or_text(data, path, variable, encoding, notices)
        if not as_table:
            if not isinstance(source, Text):
                return source
            if _dimacs.is_dimacs(source):
                return _dimacs.read(source, notices)
            if (edges := _edge_list.read(source, notices, surely_a_graph=graph)) is not None:
                return edges
        grid = _grid(source, dialect)
        table = select(grid, columns, drop_missing)
        notices += table.notices
        rows, width = table.values.shape
        if graph and width in (2, 3) and rows != width:
            if columns is None:
                _edge_list.check_columns(grid, table)
            return _edge_list.from_table(table.values, dialect.header, notices)
        return table.values
    finally:
        for notice in notices:
            _LOG.warning("%s: %s", path, notice)


def _matrix_or_text(
    data: bytes,
    path: str | os.PathLike[str],
    variable: str | None,
    encoding: str | None,
    notices: list[str],
) -> Stored | Text:
    """The matrix in a file that declares its format, or else the file's text."""
    suffix = _suffix(path)
    if data.startswith(_numpy.ZIP_MAGIC):
        return _numpy.read_npz(data, variable)
    if _matlab.is_matlab(data, suffix):
        return _matlab.read(data, variable)
    if variable is not None:
        raise ValueError("is neither a .mat nor a .npz file: leave out variable=")
    if data.startswith(_numpy.NPY_MAGIC):
        return as_matrix(_numpy.read_npy(data))
    text = Text(data, encoding)
    notices += text.notices
    if banner := _market.banner(text):
        return _market.read(text, banner)
    if _boeing.is_boeing(text):
        return _boeing.read(text, notices)
    # Read as a table, a list of entries would pass for a matrix of three columns.
    if suffix in (".mtx", ".mm"):
        raise ValueError(f"lacks the first line of its format, such as {_market.EXAMPLE_BANNER!r}")
    if suffix == ".mat" and b"# type: sparse" in data:
        raise ValueError("is in Octave's text format: save it again with save('-v7', ...)")
    return text


def _grid(source: Stored | Text, dialect: Dialect) -> Grid:
    if isinstance(source, Text):
        return read_grid(source, dialect)
    if dialect != Dialect():
        raise ValueError("is not a text table: leave out header=, delimiter= and the like")
    return grid_of(source)
