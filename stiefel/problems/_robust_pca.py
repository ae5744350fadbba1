"""The subspace of least absolute distances (Ding, Zhou, He and Zha, 2006)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._numerics.arrays import as_array
from ..manifolds import Grassmann
from ..penalties import L21
from ._inputs import (
    Device,
    Source,
    as_tensor,
    label,
    reads_files,
    require_rank,
    table_from,
    with_fixed_signs,
)
from ._pca import loadings_table
from ._problem import Answer, Problem


@reads_files
def robust_pca(
    data: Source = None,
    rank: int = 2,
    center: bool = False,
    *,
    dtype: torch.dtype = torch.float64,
    device: Device = None,
    **file: Any,
) -> Problem:
    """Find the subspace that most samples lie in, despite outliers: minimize Σⱼ‖yⱼ − XXᵀyⱼ‖.

    The search starts from the principal components of the samples' directions.

    Args:
        data: a table with one row a sample. Without one, 300 samples in a plane of ℝ¹², and
            then 100 anywhere.
        rank: the subspace's dimension.
        center: whether to subtract each column's median first. The subspace passes through
            that point, and otherwise through the origin.
    """
    values, names, notices = table_from(_example() if data is None else data, file)
    require_rank(rank, len(names), f"the number of columns of {label(data, 'data')}")
    require_rank(rank, len(values), f"the number of rows of {label(data, 'data')}")
    middle = np.median(values, 0)
    if center:
        values = values - middle
    elif abs(middle).sum() > np.median(abs(values - middle).sum(1)):
        notices.append("the samples lie far from the origin: center = true would move it to them")
    samples = as_tensor(values, dtype, device)
    lengths = np.linalg.norm(values, axis=1, keepdims=True)
    axes = np.linalg.svd(values / np.where(lengths > 0, lengths, 1), full_matrices=False)[2]

    def answer(x: Tensor) -> Answer:
        basis = as_array(x)
        scores = values @ basis
        basis = with_fixed_signs(basis @ np.linalg.eigh(scores.T @ scores)[1][:, ::-1])
        distances = np.linalg.norm(values - values @ basis @ basis.T, axis=1)
        tables = {
            "loadings": loadings_table(basis, names),
            "distances": (["sample", "distance"], list(enumerate(distances.tolist(), 1))),
        }
        found = {"median_distance": np.median(distances), "largest_distance": distances.max()}
        return Answer(torch.from_numpy(basis).to(dtype), found, tables, "distances")

    return Problem(
        None,
        as_tensor(axes[:rank].T, dtype, device),
        Grassmann(),
        penalty=L21(1, of=lambda x: samples - (samples @ x) @ x.T),
        scale=float(lengths.sum()) or 1.0,
        answer=answer,
        notices=notices,
    )


def _example() -> np.ndarray:
    random = np.random.RandomState(0)
    plane = np.linalg.qr(random.randn(12, 2))[0]
    return np.vstack([random.randn(300, 2) @ plane.T, random.randn(100, 12)])
