"""Principal components, plain and sparse."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._numerics.arrays import as_array
from ..manifolds import Stiefel
from ..penalties import L1
from ..solvers import minimize
from ._eigenspace import eigenspace
from ._inputs import (
    Device,
    Source,
    as_tensor,
    hermitian,
    label,
    reads_files,
    require_between,
    require_rank,
    require_size,
    table_from,
    with_fixed_signs,
)
from ._problem import Answer, Problem, precision

_MOST_SMOOTHED = 2000  # entries, up to which `_smoothed` takes seconds


@reads_files
def pca(
    data: Source = None,
    rank: int = 2,
    standardize: bool = False,
    covariance: bool = False,
    *,
    dtype: torch.dtype = torch.float64,
    device: Device = None,
    **file: Any,
) -> Problem:
    """Find a table's principal components: maximize tr(XᵀCX) for its sample covariance C.

    Args:
        data: a table with one row a sample. Without one, 500 samples of 12 variables that
            share three factors.
        rank: the number of components.
        standardize: whether to give each column unit variance first.
        covariance: whether data is C itself, a covariance or correlation matrix.
    """
    c, names, notices = _covariance(data, rank, standardize, covariance, file)
    problem = eigenspace(c, rank, dtype=dtype, device=device)

    def answer(x: Tensor) -> Answer:
        assert problem.answer is not None
        vectors = problem.answer(x).solution
        assert isinstance(vectors, Tensor)
        return _loadings(vectors, c, names)

    return replace(problem, answer=answer, notices=[*notices, *problem.notices])


@reads_files
def sparse_pca(
    data: Source = None,
    rank: int = 2,
    mu: float = 0.5,
    standardize: bool = False,
    covariance: bool = False,
    *,
    dtype: torch.dtype = torch.float64,
    device: Device = None,
    **file: Any,
) -> Problem:
    """Find principal components with exact zeros: minimize −tr(XᵀCX) + μ Σ|Xᵢⱼ|.

    C is the sample covariance. The search starts from the plain principal components.

    Args:
        data: a table with one row a sample. Without one, 500 samples of 12 variables that
            share three factors.
        rank: the number of components.
        mu: the weight μ of the penalty, in the units of C. A larger one gives more zeros.
        standardize: whether to give each column unit variance first.
        covariance: whether data is C itself, a covariance or correlation matrix.
    """
    require_between("mu", mu, 0)
    c, names, notices = _covariance(data, rank, standardize, covariance, file)
    variances, axes = np.linalg.eigh(c)
    matrix = as_tensor(c, dtype, device)
    largest = float(variances[-1]) or 1.0
    x0 = axes[:, ::-1][:, :rank].copy()
    # A gradient of the size of μ decides which entries are zero, however large C is.
    gtol = min(precision(dtype) * (largest + mu), 1e-2 * mu or largest)
    if mu and largest > 1e3 * np.median(c.diagonal()) and not standardize:
        notices.append("the columns' scales differ widely: standardize = true would even them out")
        if x0.size <= _MOST_SMOOTHED:
            x0 = _smoothed(c, mu, x0, gtol)

    def answer(x: Tensor) -> Answer:
        v = as_array(x)
        v = with_fixed_signs(v[:, np.argsort(-(v * (c @ v)).sum(0))])
        found = _loadings(torch.from_numpy(v).to(x.dtype), c, names)
        support = [[names[k] for k in np.flatnonzero(column)] for column in v.T]
        return replace(found, values={**found.values, "zeros": (v == 0).mean(), "support": support})

    return Problem(
        lambda x: -(x * (matrix @ x)).sum(),
        as_tensor(x0, dtype, device),
        Stiefel(),
        penalty=L1(mu),
        scale=largest,
        gtol=gtol,
        curvature=2 * largest + mu,
        optimum=None if mu else -float(variances[-rank:].sum()),
        answer=answer,
        notices=notices,
    )


def _smoothed(c: np.ndarray, mu: float, x0: np.ndarray, gtol: float) -> np.ndarray:
    """A start near the solution, by Newton's method with |x| rounded to √(x² + δ²) and δ falling.

    On a badly scaled C, the proximal method's steps are too short to get there.
    """
    matrix, x = torch.from_numpy(c), torch.from_numpy(x0)

    def objective(x: Tensor, delta: float) -> Tensor:
        return (mu * (x * x + delta**2).sqrt() - x * (matrix @ x)).sum()

    for delta in (1e-2, 1e-4, 1e-6, 1e-8):
        rounded = partial(objective, delta=delta)
        x = minimize(rounded, x, method="trust-region", gtol=gtol / 10, max_iter=100).x
    return x.numpy()


def _covariance(
    data: Source, rank: int, standardize: bool, given: bool, options: dict[str, Any]
) -> tuple[np.ndarray, list[str], list[str]]:
    """C, the names of its variables, and notices."""
    name = label(data, "data")
    values, names, notices = table_from(_example() if data is None else data, options)
    require_rank(rank, len(names), f"the number of columns of {name}")
    require_size("the covariance", len(names), len(names))
    if given:
        if options.get("columns") is not None:  # the same choice of rows
            whole = table_from(data, {**options, "columns": None})[0]
            hermitian(whole, name)
            places = {column.tobytes(): j for j, column in enumerate(whole.T)}  # names may repeat
            values = values[[places[column.tobytes()] for column in values.T]]
        c = hermitian(values, name)
    else:
        if values.shape == values.shape[::-1] and np.array_equal(values, values.T):
            notices.append(f"{name} is symmetric: set covariance = true if its rows aren't samples")
        centred = (values - values.mean(0)) * (np.ptp(values, axis=0) > 0)
        with np.errstate(over="ignore"):
            c = centred.T @ centred / (len(values) - 1)
        if not np.isfinite(c).all():
            raise ValueError(f"the covariance of {name} overflows: rescale the data")
    if standardize:
        if (c.diagonal() <= 0).any():
            raise ValueError(
                f"{names[c.diagonal().argmin()]!r} in {name} is constant and can't be "
                "standardized: leave it out with columns"
            )
        spread = np.sqrt(c.diagonal())
        c = c / spread / spread[:, None]
    return c, names, notices


def _loadings(x: Tensor, c: np.ndarray, names: Sequence[str]) -> Answer:
    v = as_array(x)
    variances = (v * (c @ v)).sum(0)
    values = {
        "variances": variances.tolist(),
        "explained": variances.sum() / c.trace() if c.trace() else 0.0,
    }
    return Answer(x, values, {"loadings": loadings_table(v, names)}, picture="loadings")


def loadings_table(v: np.ndarray, names: Sequence[str]) -> tuple[list[str], list[list[Any]]]:
    """A row for each of the data's columns, as the picture "loadings" reads it."""
    header = ["column", *(f"component {k + 1}" for k in range(v.shape[1]))]
    return header, [[name, *row] for name, row in zip(names, v.tolist(), strict=True)]


def _example() -> np.ndarray:
    random = np.random.RandomState(0)
    factors = random.randn(500, 3) * [1.5, 1.0, 0.6]
    return factors.repeat(4, axis=1) + 0.5 * random.randn(500, 12)
