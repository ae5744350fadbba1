"""Layers with orthogonal or sparse weights."""

from ._orthogonal import OrthogonalConv2d, OrthogonalLinear
from ._rnn import OrthogonalRNN
from ._rotated import Rotated, merge, rotate, rotations
from ._sparse_linear import SparseLinear

__all__ = [
    "OrthogonalConv2d",
    "OrthogonalLinear",
    "OrthogonalRNN",
    "Rotated",
    "SparseLinear",
    "merge",
    "rotate",
    "rotations",
]
