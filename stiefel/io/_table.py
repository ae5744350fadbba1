"""What `read_table` returns. Pickles name this module."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Table:
    """Columns of numbers.

    Attributes:
        values: float64, rows × columns, all finite.
        names: one a column. An unnamed column at position 3 is "column 3".
        notices: what was skipped, left out or assumed, in sentences for the user.
    """

    values: np.ndarray
    names: list[str]
    notices: list[str]
