"""From a file or from arrays to a checked graph, whose nodes count from 0."""

import os
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._numerics.arrays import as_array
from ...io import PoseGraph, read_pose_graph
from ...manifolds import SpecialOrthogonal
from .._inputs import require_between, require_size
from .graph import Graph, nearest_rotations


class Measurements(NamedTuple):
    """A graph, with the user's id of each node, in rising order."""

    graph: Graph
    ids: list[Any]
    notices: list[str]


def measurements(source: Any, dimension: int | None, weighted: bool) -> Measurements:
    if dimension is not None:
        require_between("dimension", dimension, 2)
    if isinstance(source, str | os.PathLike):
        source = read_pose_graph(source, dimension)
    notices = []
    if isinstance(source, PoseGraph):
        if weighted and (unusable := np.isnan(source.weights)).any():
            raise ValueError(
                f"the information matrix on line {source.lines[unusable][0]} is not positive "
                "definite for the rotation: correct it, or set weighted to false"
            )
        notices = list(source.notices)
        source = source.edges, source.rotations, source.weights if weighted else None
    elif weighted and (source is None or len(source) < 3):
        raise ValueError("weighted takes weights from a g2o file, and graph names none")
    source = _example(dimension or 3) if source is None else source
    if not isinstance(source, tuple | list) or len(source) not in (2, 3):
        raise TypeError(
            "graph must be a g2o file, (edges, rotations) or (edges, rotations, weights)"
        )
    ids, ends = _nodes(source[0])
    turns = _rotations(source[1], len(ends), dimension)
    weights = _weights(source[2] if source[2:] else None, len(ends))
    graph = Graph(len(ids), ends[:, 0].copy(), ends[:, 1].copy(), turns, weights)
    return Measurements(graph if weights.all() else graph.among(weights > 0), ids, notices)


def _nodes(edges: Any) -> tuple[list[Any], np.ndarray]:
    if isinstance(edges, Tensor):
        edges = edges.numpy(force=True)
    # NumPy would round a list's huge integers to floats.
    edges = edges if isinstance(edges, np.ndarray) else np.array(edges, object)
    if edges.ndim != 2 or edges.shape[1] != 2 or not len(edges):
        raise ValueError(f"edges has shape {edges.shape}: give one pair of ids for each edge")
    if edges.dtype.kind == "f":
        if not ((abs(edges) < 2**53) & (edges == edges.round())).all():
            raise ValueError("edges has ids that are fractions or may be rounded: pass integers")
        edges = edges.astype(np.int64)
    try:
        ids, places = np.unique(edges, return_inverse=True)
    except TypeError:
        raise TypeError("the ids in edges must be all integers or all text") from None
    return [i.item() if hasattr(i, "item") else i for i in ids.tolist()], places.reshape(-1, 2)


def _real(values: Any, name: str) -> np.ndarray:
    array = as_array(values) if isinstance(values, Tensor) else np.asarray(values)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise ValueError(f"{name} must be an array of finite real numbers")
    return array.astype(float)


def _rotations(rotations: Any, count: int, dimension: int | None) -> np.ndarray:
    turns = _real(rotations, "rotations")
    d = dimension or (turns.shape[-1] if turns.ndim == 3 else 3)
    if turns.shape != (count, d, d) or d < 2:
        raise ValueError(
            f"rotations has shape {turns.shape}: give a matrix for each edge, as ({count}, d, d) "
            f"with d {f'= {dimension}' if dimension else 'at least 2'}"
        )
    residuals = SpecialOrthogonal().residual(torch.from_numpy(turns)).numpy()
    if residuals.max() > 0.05:
        raise ValueError(
            f"rotations[{residuals.argmax()}] is a reflection or is not orthogonal: if that is "
            "noise, pass stiefel.SpecialOrthogonal().project(rotations)"
        )
    return turns if residuals.max() < 1e-14 else nearest_rotations(turns)


def _weights(given: Any, count: int) -> np.ndarray:
    weights = np.ones(count) if given is None else _real(given, "weights")
    if weights.shape != (count,) or weights.min() < 0 or not 1e-100 < weights.max() < 1e100:
        raise ValueError(
            f"weights must be {count} numbers, one for each edge: none negative, and the largest "
            "between 1e-100 and 1e100"
        )
    return weights


def _example(dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """200 poses in a loop, each measured against the next, and the tenth after it."""
    require_size("the example", 400 * dimension, dimension)
    random, poses = np.random.RandomState(0), np.arange(200)
    truth = nearest_rotations(random.randn(200, dimension, dimension))
    i, j = np.tile(poses, 2), np.concatenate([poses + 1, poses + 10]) % 200
    noise = 0.05 * random.randn(400, dimension, dimension)
    return np.stack([i, j], 1), nearest_rotations(truth[i].swapaxes(1, 2) @ truth[j] + noise)
