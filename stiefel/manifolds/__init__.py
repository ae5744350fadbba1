"""The geometry: one file a manifold."""

from .base import Manifold
from .euclidean import Euclidean
from .sparse_support import SparseSupport
from .stiefel import Stiefel

__all__ = ["Euclidean", "Manifold", "SparseSupport", "Stiefel"]
