"""From a local minimum to a proof that it is global, or by way of higher ranks to a better one."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .._certificate import ROUNDING, Certificate, certify
from .graph import Graph, nearest_rotations, stacked

# Minimizes from these frames at their own rank, or gives None if the run must end.
Descend = Callable[[Graph, np.ndarray], np.ndarray | None]

TOLERANCE = 1e-6  # of the objective: the largest gap that counts as certified
_MOST_CLIMBS = 12


def allowed_gap(graph: Graph, value: float, tolerance: float = TOLERANCE) -> float:
    """The gap that counts as none. Rounding adds to it, but must not hide the lightest edges."""
    weight = min(graph.weights.sum(), 1e3 * graph.weights.min() * len(graph.weights))
    rounding = 40 * ROUNDING * graph.dimension**1.5 * weight + 1e-24 * graph.weights.sum()
    return tolerance * value + rounding


def certificate(graph: Graph, x: np.ndarray, value: float) -> Certificate:
    if value <= allowed_gap(graph, 0.0):  # a sum of squares is at least 0
        return Certificate(value, None)
    factoring = graph.is_worth_factoring
    found = certify(graph.laplacian, stacked(x), graph.dimension, 5e-9 * value, factoring)
    return found._replace(gap=min(found.gap, value))


def climb(graph: Graph, x: np.ndarray, descend: Descend) -> tuple[np.ndarray, float]:
    """The best rotations found from the local minimum `x`, and a bound that none are below."""
    value = graph.value(x)
    proof = certificate(graph, x, value)
    if proof.gap <= allowed_gap(graph, value):
        return x, value - proof.gap
    labels, roots = graph.pieces
    if len(roots) == 1:
        return _climb_piece(graph, x, proof, descend)
    x, bound = x.copy(), 0.0
    for piece in np.unique(labels[graph.tails]):
        nodes, part = np.flatnonzero(labels == piece), graph.among(labels[graph.tails] == piece)
        tails, heads = (np.searchsorted(nodes, end) for end in (part.tails, part.heads))
        x[nodes], own = climb(
            replace(part, size=len(nodes), tails=tails, heads=heads), x[nodes], descend
        )
        bound += own
    return x, bound


def _climb_piece(
    graph: Graph, x: np.ndarray, proof: Certificate, descend: Descend
) -> tuple[np.ndarray, float]:
    frames, bound = x, graph.value(x) - proof.gap
    for _ in range(_MOST_CLIMBS):
        higher = None if proof.descent is None else _lifted(graph, frames, proof.descent)
        if higher is None or (higher := descend(graph, higher)) is None:
            break
        frames, value = higher, graph.value(higher)
        proof = certificate(graph, frames, value)
        bound = max(bound, value - proof.gap)
        if proof.gap <= allowed_gap(graph, value):
            break
    rounded = None if frames is x else descend(graph, _rounded(frames))
    return (x if rounded is None else min(x, rounded, key=graph.value)), bound


def _lifted(graph: Graph, x: np.ndarray, descent: np.ndarray) -> np.ndarray | None:
    """Lower frames with one more row, along `descent`, or None if there are none."""
    row, value = descent.reshape(graph.size, 1, -1) / abs(descent).max(), graph.value(x)
    for step in 2.0 ** -np.arange(12):
        left, _, right = np.linalg.svd(np.concatenate([x, step * row], 1), full_matrices=False)
        if graph.value(frames := left @ right) < value:
            return frames
    return None


def _rounded(frames: np.ndarray) -> np.ndarray:
    """The rotations nearest to the frames, in the d dimensions that hold most of them."""
    y, d = stacked(frames), frames.shape[-1]
    matrices = np.linalg.eigh(y.T @ y)[1][:, -d:].T @ frames
    if np.linalg.det(matrices).sum() < 0:
        matrices[:, 0] *= -1
    return nearest_rotations(matrices)
