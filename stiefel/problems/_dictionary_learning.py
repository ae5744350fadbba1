"""Orthogonal dictionary learning (Bai, Jiang and Sun, 2019)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._numerics.arrays import as_array
from ..manifolds import Stiefel
from ..penalties import L1
from ._inputs import (
    Device,
    Source,
    as_tensor,
    label,
    reads_files,
    require_size,
    start,
    table_from,
    with_fixed_signs,
)
from ._pca import loadings_table
from ._problem import Answer, Problem, precision


@reads_files
def dictionary_learning(
    data: Source = None, *, dtype: torch.dtype = torch.float64, device: Device = None, **file: Any
) -> Problem:
    """Find the orthonormal basis in which a table's samples are sparsest: minimize ‖XᵀY‖₁.

    Y has the samples as its columns. They are neither centred nor scaled.

    Args:
        data: a table with one row a sample. Without one, 1,500 samples that each mix about six
            of 20 orthonormal atoms.
    """
    values, names, notices = table_from(_example() if data is None else data, file)
    require_size("the dictionary", len(names), len(names))
    if len(values) <= len(names):
        notices.append(
            f"{label(data, 'data')} has {len(values):,} samples of {len(names):,} variables, "
            "too few to tell a dictionary: each row must be a sample"
        )
    samples = as_tensor(values, dtype, device)

    def answer(x: Tensor) -> Answer:
        atoms = as_array(x)
        atoms = with_fixed_signs(atoms[:, np.argsort(-abs(values @ atoms).sum(0))])
        codes = values @ atoms
        zeros = (abs(codes) <= 10 * precision(dtype) * abs(codes).max()).mean()
        tables = {
            "loadings": loadings_table(atoms, names),
            "codes": ([f"component {k + 1}" for k in range(len(names))], codes),
        }
        return Answer(torch.from_numpy(atoms).to(dtype), {"zeros": zeros}, tables, "loadings")

    return Problem(
        None,
        start(Stiefel(), len(names), len(names), dtype=dtype, device=device),
        penalty=L1(1, of=samples.matmul),
        scale=float(abs(values).sum()) or 1.0,
        answer=answer,
        notices=notices,
    )


def _example() -> np.ndarray:
    random = np.random.RandomState(0)
    atoms = np.linalg.qr(random.randn(20, 20))[0]
    return (random.randn(1500, 20) * (random.rand(1500, 20) < 0.3)) @ atoms.T
