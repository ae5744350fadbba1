"""Layers with orthogonal or sparse weights."""

from ._factored import Factored, factor
from ._isometric import IsometricConv2d
from ._merge import merge
from ._orthogonal import OrthogonalConv2d, OrthogonalLinear
from ._rnn import OrthogonalRNN
from ._rotated import Rotated, rotate, rotations
from ._sparse_linear import SparseLinear

__all__ = [
    "Factored",
    "IsometricConv2d",
    "OrthogonalConv2d",
    "OrthogonalLinear",
    "OrthogonalRNN",
    "Rotated",
    "SparseLinear",
    "factor",
    "merge",
    "rotate",
    "rotations",
]
