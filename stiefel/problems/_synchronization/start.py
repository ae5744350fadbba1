"""The chordal start: the linear least-squares answer, projected on the rotations."""

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.linalg import cg

from ..._numerics.factoring import depths, factor
from .graph import Graph, nearest_rotations

# With noise, the linear answer shrinks with the distance from its fixed node, until it is lost in
# rounding. So a deeper graph is cut into slabs.
_DEEPEST = 200
_SWEEPS, _REWEIGHTINGS = 2, 12


def chordal(graph: Graph) -> np.ndarray:
    """A rotation for each node. A deep graph is solved in slabs, which are then joined likewise."""
    slabs = depths(graph.adjacency)[1] // _DEEPEST
    if not slabs.any():
        return _least_squares(graph)
    inside = slabs[graph.tails] == slabs[graph.heads]
    cut, links = graph.among(inside), graph.among(~inside)
    labels, roots = cut.pieces

    def joined(local: np.ndarray) -> np.ndarray:
        turns = local[links.tails] @ links.turns @ local[links.heads].swapaxes(1, 2)
        coarse = Graph(len(roots), labels[links.tails], labels[links.heads], turns, links.weights)
        return chordal(coarse)[labels] @ local

    # Along a deep graph Newton's step adds up to whole turns, which no straight step can follow.
    # So take it within each slab, and join them anew.
    x = joined(_least_squares(cut))
    for _ in range(_SWEEPS):
        frames = torch.from_numpy(x)
        spins = graph.spins(frames, graph.value_and_gradient(frames)[1]).numpy()
        better = joined(nearest_rotations(x - (spins - spins[roots][labels]) @ x))
        x = min(x, better, key=graph.value)
    return x


def reweighted(graph: Graph) -> np.ndarray:
    """A start for the unsquared loss: chordal ones, with ever less weight on large errors."""
    x = chordal(graph)
    for _ in range(_REWEIGHTINGS):
        x = chordal(graph.unsquared(x, 0.1))
    return x


def _least_squares(graph: Graph) -> np.ndarray:
    """Minimize tr(YᵀLY) over any matrices, with a spring that pulls each piece's first to I."""
    d, roots = graph.dimension, graph.pieces[1]
    degrees = graph.adjacency.sum(1)
    springs = np.zeros(graph.size)
    springs[roots] = 1e6 * np.where(degrees[roots] > 0, degrees[roots], 1.0)
    system = graph.laplacian + scipy.sparse.diags_array((springs + 1e-12 * degrees).repeat(d))
    pulls = (springs[:, None, None] * np.eye(d)).reshape(-1, d)
    if solve := factor(system) if graph.is_worth_factoring else None:
        y = solve(pulls)
    else:
        diagonal = system.diagonal()
        jacobi, starts = scipy.sparse.diags_array(1 / diagonal), pulls / diagonal[:, None]
        y = np.stack(
            [
                cg(system, b, x0, rtol=1e-13, maxiter=5000, M=jacobi)[0]
                for b, x0 in zip(pulls.T, starts.T, strict=True)
            ],
            1,
        )
    matrices = y.reshape(-1, d, d).swapaxes(1, 2)
    sizes = abs(matrices).max((1, 2), keepdims=True)
    return nearest_rotations(np.where(sizes > 0, matrices / np.maximum(sizes, 1e-300), np.eye(d)))
