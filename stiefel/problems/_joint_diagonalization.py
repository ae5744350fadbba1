"""Independent component analysis by JADE (Cardoso and Souloumiac, 1993)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._numerics.arrays import as_array
from ..manifolds import Stiefel
from ._inputs import (
    Device,
    Source,
    as_tensor,
    reads_files,
    require_between,
    require_rank,
    start,
    table_from,
    with_fixed_signs,
)
from ._problem import Answer, Problem

_MAX_SOURCES = 64  # the cumulants take rank⁴/2 numbers


@reads_files
def joint_diagonalization(
    data: Source = None,
    rank: int | None = None,
    *,
    dtype: torch.dtype = torch.float64,
    device: Device = None,
    **file: Any,
) -> Problem:
    """Separate mixed signals into independent ones: minimize Σₖ ‖off-diagonal of XᵀCₖX‖².

    The Cₖ are the fourth-order cumulant matrices of the whitened signals. The solution is the
    unmixing matrix W: the sources are (data − mean)·W, with unit variance.

    Args:
        data: a table with one column a signal. Without one, mixtures of four waveforms.
        rank: the number of sources. The default is the number of independent columns.
    """
    values, _, notices = table_from(_example() if data is None else data, file)
    centred = values - values.mean(0)
    whiten = _whitening(centred, rank)
    rank = whiten.shape[1]
    require_between("rank", rank, 1, _MAX_SOURCES, ", which sets the number of sources")
    white = centred @ whiten
    cumulants = as_tensor(_cumulants(white), dtype, device)
    total = cumulants.square().sum().item()

    def off_diagonal(x: Tensor) -> Tensor:
        return total - ((cumulants @ x) * x).sum(1).square().sum()  # rotations keep the total

    def answer(x: Tensor) -> Answer:
        rotation = as_array(x)
        kurtosis = ((white @ rotation) ** 4).mean(0) - 3
        order = np.argsort(-abs(kurtosis))
        unmixing = with_fixed_signs(whiten @ rotation[:, order])
        names = [f"source {k + 1}" for k in range(rank)]
        return Answer(
            torch.from_numpy(unmixing),
            {"kurtosis": kurtosis[order].tolist()},
            {"sources": (names, centred @ unmixing)},
            picture="sources",
        )

    return Problem(
        off_diagonal,
        start(Stiefel(), rank, rank, dtype=dtype, device=device),
        scale=total / rank or 1.0,
        answer=answer,
        notices=notices,
    )


def _whitening(centred: np.ndarray, rank: int | None) -> np.ndarray:
    """The W for which centred·W has `rank` uncorrelated columns of unit variance.

    Columns are scaled alike first, so that their units don't decide which directions are kept.
    """
    spread = np.where(np.ptp(centred, axis=0) > 0, abs(centred).max(0), np.inf)
    spread *= np.where(np.isfinite(spread), (centred / spread).std(0), 1)
    _, sigma, vt = np.linalg.svd(centred / spread, full_matrices=False)
    independent = int((sigma > 1e-7 * sigma[0]).sum())
    if not independent:
        raise ValueError("data has only constant columns: there are no signals to separate")
    rank = independent if rank is None else rank
    require_rank(rank, independent, "the number of independent columns")
    return vt[:rank].T / sigma[:rank] * len(centred) ** 0.5 / spread[:, None]


def _cumulants(z: np.ndarray) -> np.ndarray:
    """C(M) = E[(zᵀMz)zzᵀ] − tr(M)I − 2M, for an orthonormal basis of the symmetric matrices M."""
    rows, m = z.shape
    eye = np.eye(m)
    matrices = []
    for i, j in zip(*np.triu_indices(m), strict=True):
        moments = (z.T * (z[:, i] * z[:, j])) @ z / rows
        gaussian = eye[i, j] * eye + np.outer(eye[i], eye[j]) + np.outer(eye[j], eye[i])
        matrices.append((moments - gaussian) * (1 if i == j else 2**0.5))
    return np.stack(matrices)


def _example() -> np.ndarray:
    random, t = np.random.RandomState(0), np.arange(4000)
    waves = [np.sin(t / 9), np.sign(np.sin(t / 23)), t % 83 / 41 - 1, random.laplace(size=len(t))]
    return np.stack(waves, 1) @ random.randn(4, 4)
