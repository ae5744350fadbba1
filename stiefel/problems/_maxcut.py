"""The semidefinite relaxation of the maximum cut, in Burer and Monteiro's low-rank form."""

import math
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from .._numerics.arrays import as_array
from .._numerics.factoring import is_worth_factoring
from ..manifolds import Sphere
from ._certificate import certify
from ._inputs import (
    Device,
    Source,
    graph_from,
    product_with,
    reads_files,
    require_rank,
    start,
)
from ._problem import Answer, Problem, precision

_HYPERPLANES = 1000


@reads_files
def maxcut(
    graph: Source = None,
    rank: int | None = None,
    *,
    dtype: torch.dtype = torch.float64,
    device: Device = None,
    **file: Any,
) -> Problem:
    """Bound a graph's maximum cut: maximize ¼ tr(VᵀLV) over V with unit rows.

    L is the weighted Laplacian. The answer is also rounded to a cut, by the best of 1,000 random
    hyperplanes (Goemans and Williamson, 1995).

    Args:
        graph: an edge list or a symmetric matrix of weights. Without one, a random graph of
            200 nodes.
        rank: the number of columns of V. The default, just over √(2n) and at most 64, leaves no
            false minima in almost all graphs of up to 2,000 nodes.
    """
    weights = graph_from(_example() if graph is None else graph, file)
    n = weights.shape[0]
    rank = min(math.isqrt(2 * n) + 1, 64, n) if rank is None else rank
    require_rank(rank, n, "the number of nodes")
    weights = weights - scipy.sparse.diags_array(weights.diagonal())  # no cut crosses a loop
    laplacian = scipy.sparse.csr_array(scipy.sparse.diags_array(weights.sum(1)) - weights) / 4
    times = product_with(laplacian, dtype, device)
    degrees = abs(weights).sum(1)

    def answer(x: Tensor) -> Answer:
        v = as_array(x)
        cut, sides = _best_cut(laplacian, v)
        values = {"cut": cut, "upper_bound": _upper_bound(laplacian, v)}
        rows = [[node, int(side > 0)] for node, side in enumerate(sides, 1)]
        return Answer(x, values, {"cut": (["node", "side"], rows)})

    return Problem(
        lambda v: (v * times(v)).sum(),
        start(Sphere(), n, rank, dtype=dtype, device=device),
        Sphere(),
        maximize=True,
        scale=float(degrees.mean()) or 1.0,
        gtol=precision(dtype) * float(np.linalg.norm(degrees)),
        curvature=float(degrees.max()) or 1.0,
        answer=answer,
    )


def _best_cut(laplacian: scipy.sparse.csr_array, v: np.ndarray) -> tuple[float, np.ndarray]:
    """The heaviest cut by a random hyperplane: its weight, and each node's side as ±1."""
    random = np.random.default_rng(0)
    best = (-math.inf, np.ones(len(v)))
    for _ in range(_HYPERPLANES // 50):
        sides = np.where(v @ random.standard_normal((v.shape[1], 50)) > 0, 1.0, -1.0)
        cuts = (sides * (laplacian @ sides)).sum(0)
        if cuts.max() > best[0]:
            best = float(cuts.max()), sides[:, cuts.argmax()]
    return best[0], best[1] * best[1][0]


def _upper_bound(laplacian: scipy.sparse.csr_array, v: np.ndarray) -> float:
    """A weight that no cut exceeds, from any `v`. At the relaxation's optimum it is that."""
    v = v / np.linalg.norm(v, axis=1, keepdims=True)
    value = float((v * (laplacian @ v)).sum())
    enough = 1e-9 * abs(value)
    return value + certify(-laplacian, v, 1, enough, is_worth_factoring(laplacian)).gap


def _example() -> scipy.sparse.csr_array:
    edges = np.triu(np.random.RandomState(0).rand(200, 200) < 0.05, 1)
    return scipy.sparse.csr_array(edges | edges.T, dtype=np.float64)
