"""Orthogonal Procrustes problems."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from .._numerics.arrays import as_array
from ..manifolds import Stiefel
from ._inputs import (
    Device,
    Source,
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

    scale = float(sigma[0]) or 1.0
    problem = Problem(loss, x0, scale=scale, answer=lambda x: Answer(x, picture="matrix"))
    if l1:
        return replace(problem, smooth=False, curvature=2 * scale + 2 * l1 * m.size)
    if s is not None and rows > columns:  # ‖SX‖ depends on X, and there is no closed form
        powers = scipy.linalg.svdvals(s) ** 2
        scale += float(powers[0])
        rounding = 30 * torch.finfo(dtype).eps * scale * math.sqrt(columns)
        softest = float(np.min(powers[powers > rounding], initial=scale))
        return replace(
            problem,
            x0=as_tensor(_regressed(s, m), dtype, device),
            scale=scale,
            gtol=max(precision(dtype) * softest, rounding),
            curvature=2 * scale,
            condition=math.inf,
            notices=[
                "a source wider than its target can have false minima: restarts look for better"
            ],
        )

    cross = as_tensor(m, dtype, device)

    def misfit(x: Tensor) -> Tensor:
        # ‖SX‖ is constant here, and the rounding in its gradient would drown a small target's.
        linear = -2 * (x.conj() * cross).real.sum()
        return loss(x.detach()) + (linear - linear.detach())

    # The Hessian's eigenvalues are the sums σᵢ + σⱼ. Those that rounding hides are no obstacle.
    rounding = 30 * torch.finfo(dtype).eps * scale * math.sqrt(len(sigma))
    softest = float(np.min(sigma[sigma > rounding], initial=scale))
    best = u @ vh

    def check(x: Tensor) -> str | None:
        gap = 2 * np.vdot(best - scipy.linalg.polar(as_array(x))[0], m).real
        return None if gap <= 10 * rounding else f"the objective rests {gap:.1e} above the best fit"

    return replace(
        problem,
        objective=misfit,
        precondition=_preconditioner(u if rows < columns else vh.T.conj(), sigma + rounding, x0),
        gtol=max(precision(dtype) * softest, rounding),
        curvature=2 * scale,
        condition=scale / softest,
        optimum=float(np.linalg.norm((best if s is None else s @ best) - t) ** 2),
        check=check,
    )


def _regressed(s: np.ndarray, m: np.ndarray) -> np.ndarray:
    """The best-fitting polar factor of a ridge regression (SᴴS + λI)⁻¹M, over a range of λ.

    A random start often leads to a false minimum, even when an exact fit exists.
    """
    powers, axes = np.linalg.eigh(s.conj().T @ s)
    m, top = axes.conj().T @ m, powers[-1] or 1.0
    ridges = (m / (abs(powers) / top + 10.0**k)[:, None] for k in range(-14, 3, 2))
    fits = (scipy.linalg.polar(ridge)[0] for ridge in ridges)
    return axes @ min(fits, key=lambda x: np.vdot(x, powers[:, None] * x - 2 * m).real)


def _preconditioner(
    axes: np.ndarray, sigma: np.ndarray, like: Tensor
) -> Callable[[Tensor, Tensor], Tensor]:
    """The inverse of a bound on the Hessian, from M's singular values `sigma`.

    `axes` are the singular vectors of M's shorter side. On them, turning column i of X towards
    column j has a curvature of at most σᵢ + σⱼ.
    """
    w, weights = (torch.tensor(a).to(like) for a in (axes, sigma))

    def precondition(x: Tensor, v: Tensor) -> Tensor:
        wide = x.shape[0] < x.shape[1]
        x, v = (x.mH @ w, v.mH @ w) if wide else (x @ w, v @ w)
        inside = x.mH @ v
        step = x @ (inside / (weights + weights[:, None]))
        if x.shape[0] > x.shape[1]:
            step = step + (v - x @ inside) / (2 * weights)
        return w @ step.mH if wide else step @ w.mH

    return precondition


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
