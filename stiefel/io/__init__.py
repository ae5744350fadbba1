"""Readers for users' matrices, graphs and tables, and a writer of CSV files.

The format is told from a file's content. A bad file raises ValueError with one line that names
the file, the cause and the way out. Nothing is unpickled.
"""

from ._read import read_graph, read_matrix, read_table
from ._table import Table
from ._write import write_table

__all__ = ["Table", "read_graph", "read_matrix", "read_table", "write_table"]
