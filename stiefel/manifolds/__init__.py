"""The geometry: one file a manifold."""

from .base import Manifold
from .euclidean import Euclidean
from .generalized_stiefel import GeneralizedStiefel
from .grassmann import Grassmann
from .sparse_support import SparseSupport
from .special_orthogonal import SpecialOrthogonal
from .sphere import Sphere
from .stiefel import Stiefel

__all__ = [
    "Euclidean",
    "GeneralizedStiefel",
    "Grassmann",
    "Manifold",
    "SparseSupport",
    "SpecialOrthogonal",
    "Sphere",
    "Stiefel",
]
