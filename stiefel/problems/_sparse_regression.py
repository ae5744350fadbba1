"""Least squares with coefficients on a fixed sparse support."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..manifolds import SparseSupport
from . import _setup
from ._inputs import (
    Device,
    Source,
    as_tensor,
    dense,
    label,
    matrix_from,
    paired,
    reads_files,
    real,
    require_size,
)
from ._problem import Answer, Problem

_MAX_FLOPS = 1e10  # for the closed form
_QUICK_FLOPS = 1e8  # too few to mention, or to skip


@reads_files
def sparse_regression(
    source: Source = None,
    target: Source = None,
    support: Source = None,
    target_columns: Sequence[str | int] | None = None,
    target_variable: str | None = None,
    *,
    support_encoding: str | None = None,
    dtype: torch.dtype = torch.float64,
    device: Device = None,
    **file: Any,
) -> Problem:
    """Fit a linear map with a fixed sparse support: minimize ‖source·W − target‖²/rows.

    Args:
        source: a table with one row a sample and one column an input. Without one, 400 samples
            of a noisy sparse map from 60 inputs to 40 outputs.
        target: a table with the same rows and one column an output. It may be source's file.
        support: an inputs × outputs matrix that is non-zero where W may be. Without one, W is full.
        target_columns: the columns of target to use, as `columns` picks those of source.
        target_variable: which array of a .mat or .npz file is the target.
        support_encoding: the codec of support's file, as `encoding` is that of the other two.
    """
    if source is None and target is None and support is None:
        source, target, support = _example()
    own = {"columns": target_columns, "variable": target_variable}
    s, t = (real(m, "the data") for m in paired(source, target, file, own))
    shape = s.shape[1], t.shape[1]
    require_size("the solution", *shape)
    mask = np.ones(shape, bool)
    if support is not None:
        pattern = matrix_from(support, "support", {"encoding": support_encoding})
        mask = dense(pattern, "support") != 0
    if mask.shape != shape:
        raise ValueError(
            f"{label(support, 'support')} is {mask.shape[0]:,} × {mask.shape[1]:,}: it needs a row "
            f"for each of the {shape[0]:,} inputs and a column for each of the {shape[1]:,} outputs"
        )
    a, b = as_tensor(s, dtype, device), as_tensor(t, dtype, device)
    powers = (s**2).mean(0)
    powers[powers == 0] = 1
    inverse_powers = as_tensor(1 / powers[:, None], dtype, device)
    variance = float((t**2).sum()) / len(t)
    optimum, notices = _least_squares(s / np.sqrt(powers), t, mask)

    def loss(w: Tensor) -> Tensor:
        return (a @ w - b).square().sum() / len(b)

    def check(w: Tensor) -> str | None:
        gap = loss(w).item() - (optimum or 0.0)
        close = gap <= 100 * torch.finfo(dtype).eps ** 0.75 * variance
        return None if close else f"the objective is {gap:.1e} above the least-squares optimum"

    return Problem(
        loss,
        torch.zeros(shape, dtype=dtype, device=device),
        SparseSupport(torch.from_numpy(mask)),
        precondition=lambda w, v: v * inverse_powers,
        scale=float(powers.max()),
        optimum=optimum,
        check=None if optimum is None else check,
        answer=lambda w: Answer(w, {"coefficients": int(mask.sum())}, picture="matrix"),
        notices=notices,
    )


def _least_squares(
    s: np.ndarray, t: np.ndarray, mask: np.ndarray
) -> tuple[float | None, list[str]]:
    """The optimum, by least squares for each output, or None and a notice if that is too slow."""
    flops = len(s) * (mask.sum(0).astype(float) ** 2).sum()
    if flops > _MAX_FLOPS:
        return None, [_setup.unchecked(for_lack_of_time=False)]
    deadline = _setup.Deadline()
    if flops > _QUICK_FLOPS:
        _setup.current().announce("finding the least-squares optimum")
        deadline = _setup.current().deadline.halved()
    total = 0.0
    for output, inputs in zip(t.T, mask.T, strict=True):
        if deadline.left() <= 0:
            return None, [_setup.unchecked(for_lack_of_time=True)]
        fit = s[:, inputs] @ np.linalg.lstsq(s[:, inputs], output, rcond=None)[0]
        total += float(((fit - output) ** 2).sum())
    return total / len(s), []


def _example() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    random = np.random.RandomState(0)
    source, weights = random.randn(400, 60), random.randn(60, 40) * (random.rand(60, 40) < 0.1)
    return source, source @ weights + 0.1 * random.randn(400, 40), weights
