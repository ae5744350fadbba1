"""Factoring a positive definite matrix by SciPy, and judging beforehand what that would cost."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import splu

Solve = Callable[[np.ndarray], np.ndarray]

_ALWAYS = 1e9  # so few flops take a fraction of a second
_MOST_ENTRIES = 3e8
# An iteration needs about as many products as the graph is deep, and a solve needs many iterations.
_FLOPS_A_PRODUCT = 3000
_ROUNDS = 24


def factor(m: Any) -> Solve | None:
    """The function V ↦ M⁻¹V, or None unless the Hermitian M, dense or sparse, is definite."""
    diagonal = m.diagonal().real
    if (diagonal <= 0).any():
        return None
    try:
        if isinstance(m, np.ndarray):
            cholesky = scipy.linalg.cho_factor(m)
            pivots = abs(cholesky[0].diagonal()) ** 2
            solve = partial(scipy.linalg.cho_solve, cholesky, check_finite=False)
        else:  # without row exchanges, LU is LDLᴴ, and D has the signs of the eigenvalues
            lu = splu(m.tocsc(), "MMD_AT_PLUS_A", 0, panel_size=4, options={"SymmetricMode": True})
            if (lu.perm_r != lu.perm_c).any():
                return None
            pivots, solve = lu.U.diagonal().real[lu.perm_c], lu.solve
    except (np.linalg.LinAlgError, RuntimeError):
        return None
    return solve if (pivots > 1e-14 * diagonal).all() else None


class Cost(NamedTuple):
    """Bounds on the size of a Cholesky factor, and on the work of finding it."""

    entries: float
    flops: float

    def plus(self, counts: np.ndarray) -> "Cost":
        """With more rows or columns, of so many entries each."""
        counts = counts.astype(float)
        return Cost(self.entries + counts.sum(), self.flops + counts @ counts)


def cost_of(m: Any, enough: float = _ALWAYS) -> Cost:
    """The cost of factoring `m` in a good order. The search for one ends at `enough` flops.

    A narrow band shows that a mesh is cheap. Trees and chains with few cross-links have none, so
    their nodes of low degree are eliminated first, in rounds, as the real ordering would.
    """
    if isinstance(m, np.ndarray):
        return Cost(len(m) ** 2 / 2, len(m) ** 3 / 3)
    graph = scipy.sparse.csr_array(m != 0) + scipy.sparse.eye_array(m.shape[0], dtype=bool)
    spent, random, most = Cost(0, 0), np.random.default_rng(0), 2 * graph.nnz
    best = spent.plus(_band(graph))
    for _ in range(_ROUNDS):
        if best.flops <= enough or graph.nnz > most:
            break
        degrees = np.diff(graph.indptr)
        ranks = degrees + random.random(len(degrees))
        lowest = ranks == np.minimum.reduceat(ranks[graph.indices], graph.indptr[:-1])
        chosen = lowest & (degrees <= 12)
        if not 0.01 < chosen.mean() < 1:
            break
        rest = graph[~chosen]
        graph = rest[:, ~chosen] + rest[:, chosen] @ rest[:, chosen].T
        spent = spent.plus(degrees[chosen])
        best = min(best, spent.plus(_band(graph)), key=lambda cost: cost.flops)
    return best


def is_worth_factoring(graph: Any, block: int = 1) -> bool:
    """Whether to factor a matrix with a dense block for each entry of `graph`, or to iterate."""
    graph, enough = scipy.sparse.csr_array(graph != 0), _ALWAYS / block**3
    cost = cost_of(graph, enough)
    if cost.flops <= enough:
        return True
    iterating = _FLOPS_A_PRODUCT * depths(graph)[1].max() * graph.nnz
    return cost.entries * block**2 <= _MOST_ENTRIES and cost.flops * block <= iterating


def pieces(graph: Any) -> tuple[np.ndarray, np.ndarray]:
    """The number of each node's connected piece, and the first node of each piece."""
    labels = csgraph.connected_components(graph, directed=False)[1]
    return labels, np.unique(labels, return_index=True)[1]


def depths(graph: Any) -> tuple[np.ndarray, np.ndarray]:
    """The first node of each piece, and each node's distance in edges from that of its own."""
    roots = pieces(graph)[1]
    found = csgraph.dijkstra(graph, indices=roots, unweighted=True, min_only=True)
    return roots, found.astype(int)


def _band(graph: scipy.sparse.csr_array) -> np.ndarray:
    """How far each row reaches left of the diagonal, in the order of Cuthill and McKee."""
    order = csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True)
    places = np.argsort(order)
    return places - np.minimum.reduceat(places[graph.indices], graph.indptr[:-1])
