"""Readers for users' matrices, graphs, pose graphs and tables, and a writer of CSV files.

The format is told from a file's content. A bad file raises ValueError with one line that names
the file, the cause and the way out. Nothing is unpickled.
"""

from ._poses import PoseGraph, read_pose_graph
from ._read import read_graph, read_matrix, read_table
from ._table import Table
from ._write import write_table

__all__ = [
    "PoseGraph",
    "Table",
    "read_graph",
    "read_matrix",
    "read_pose_graph",
    "read_table",
    "write_table",
]
