"""Orthogonal Procrustes problems."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..manifolds import Stiefel
from ._inputs import (
    Device,
    Source,
    as_array,
    as_tensor,
    dense,
    matrix_from,
    paired,
    reads_files,
    require_between,
    require_rank,
    require_size,
    start,
)
from ._problem import Answer, Problem, precision


@reads_files
def procrustes(
    n: int = 100,
    rank: int | None = None,
    l1: float = 0.0,
    source: Source = None,
    target: Source = None,
    target_variable: str | None = None,
    *,
    dtype: torch.dtype = torch.float64,
    device: Device = None,
    **file: Any,
) -> Problem:
    """Fit an orthogonal matrix to a target: minimize ‖source·X − target‖² + l1·(Σ|Xᵢⱼ|)².

    No step changes the sign of det X, so the start has the sign of the best fit.

    Args:
        n: the number of rows of the random orthogonal target, if no target is given.
        rank: its number of columns. The default is n.
        l1: the weight of the penalty. With one, the objective has kinks: the run lowers its
            learning rate to zero over its steps, and has no test of convergence.
        source: a matrix with one row a point. Without one, the identity.
        target: a matrix with as many rows as source.
        target_variable: which array of a .mat or .npz file is the target.
    """
    require_between("l1", l1, 0)
    s, t = _matrices(n, rank, source, target, file, target_variable)
    m = t if s is None else s.conj().T @ t  # the objective is ‖SX‖² − 2 Re tr(XᴴM) + ‖T‖²
    rows, columns = m.shape
    dtype = dtype.to_complex() if np.iscomplexobj(m) else dtype
    u, sigma, vh = np.linalg.svd(m, full_matrices=False)
    x0 = start(Stiefel(), rows, columns, dtype=dtype, device=device)
    if rows == columns and not dtype.is_complex:
        x0[:, 0] *= np.linalg.slogdet(as_array(x0) @ (u @ vh))[0]
    a, b = None if s is None else as_tensor(s, dtype, device), as_tensor(t, dtype, device)

    def loss(x: Tensor) -> Tensor:
        error = (x if a is None else a @ x) - b
        fit = (error.conj() * error).real.sum()
        return fit + l1 * x.abs().sum() ** 2 if l1 else fit

    def fit(x: np.ndarray) -> float:
        return float(np.linalg.norm((x if s is None else s @ x) - t) ** 2)

    scale = float(sigma[0]) or 1.0
    problem = Problem(loss, x0, scale=scale, answer=lambda x: Answer(x, picture="matrix"))
    if l1:
        return replace(problem, smooth=False, curvature=2 * scale + 2 * l1 * m.size)
    if s is not None and rows > columns:  # ‖SX‖ depends on X, and there is no closed form
        powers = np.linalg.eigvalsh(s.conj().T @ s)
        scale += float(powers[-1])
        problem, softest = replace(problem, scale=scale), powers[0]
    else:
        # The Hessian's eigenvalues are the sums σᵢ + σⱼ, of which those near zero don't matter.
        problem, softest = replace(problem, optimum=fit(u @ vh)), sigma[sigma > 1e-14 * scale][-1:]
    return replace(
        problem,
        gtol=precision(dtype) * scale,
        curvature=2 * scale,
        condition=scale / max(float(np.sum(softest)), 1e-16 * scale),
    )


def _matrices(
    n: int,
    rank: int | None,
    source: Source,
    target: Source,
    file: dict[str, Any],
    target_variable: str | None,
) -> tuple[np.ndarray | None, np.ndarray]:
    if source is None and target is None:
        rank = n if rank is None else rank
        require_rank(rank, n, "n")
        target = start(Stiefel(), n, rank, dtype=torch.float64, device="cpu")
    if source is None:
        own = {"variable": target_variable} if target_variable else {}
        s, t = None, dense(matrix_from(target, "target", {**file, **own}), "target")
    else:
        s, t = paired(source, target, file, {"variable": target_variable})
        require_size("the solution", s.shape[1], max(s.shape[1], t.shape[1]))
    if rank not in (None, t.shape[1]):
        raise ValueError(f"rank is {rank}, but target has {t.shape[1]} columns: leave rank out")
    return s, t
