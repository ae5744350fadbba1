"""Ready objectives. Each function builds a `Problem`, and has a bundled config of its name."""

from ._compressed_modes import compressed_modes
from ._copying import copying
from ._dictionary_learning import dictionary_learning
from ._eigenspace import eigenspace
from ._joint_diagonalization import joint_diagonalization
from ._maxcut import maxcut
from ._packing import packing
from ._pca import pca, sparse_pca
from ._problem import Answer, Problem
from ._procrustes import procrustes
from ._robust_pca import robust_pca
from ._sparse_regression import sparse_regression
from ._synchronization import synchronization
from ._thomson import thomson
from ._total_energy import total_energy
from ._unitary_synthesis import unitary_synthesis

__all__ = [
    "Answer",
    "Problem",
    "compressed_modes",
    "copying",
    "dictionary_learning",
    "eigenspace",
    "joint_diagonalization",
    "maxcut",
    "packing",
    "pca",
    "procrustes",
    "robust_pca",
    "sparse_pca",
    "sparse_regression",
    "synchronization",
    "thomson",
    "total_energy",
    "unitary_synthesis",
]
