"""Pose graphs in g2o's text format, of which the edges' rotations are read."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._entries import Entries, records
from ._source import opened
from ._text import Text, quoted

_DIMENSIONS = {"EDGE_SE2": 2, "EDGE_SE3:QUAT": 3}
# What follows an edge's two ids. The information matrix is its upper triangle, by rows.
_FIELDS = {
    2: ("x", "y", "angle", *(f"I{i}{j}" for i in range(1, 4) for j in range(i, 4))),
    3: (
        "x",
        "y",
        "z",
        "qx",
        "qy",
        "qz",
        "qw",
        *(f"I{i}{j}" for i in range(1, 7) for j in range(i, 7)),
    ),
}
_TAG = re.compile(r"[^\W\d][\w:.-]*")
_ID = re.compile(r"[-+]?[0-9]{1,40}")


@dataclass(frozen=True, eq=False)
class PoseGraph:
    """The edges of a pose graph, in the file's order.

    Attributes:
        edges: (m, 2): the ids i and j, as int64, or as Python's integers if one is too large.
        rotations: (m, d, d): each measurement of RᵢᵀRⱼ.
        weights: the precision of each rotation, from its information matrix. It is NaN where that
            is not positive definite.
        lines: each edge's line in the file.
        skipped: how many lines of each other kind the file has, such as "FIX".
        notices: sentences for the user on what was skipped or guessed.
    """

    edges: np.ndarray
    rotations: np.ndarray
    weights: np.ndarray
    lines: np.ndarray
    skipped: dict[str, int]
    notices: list[str]


def read_pose_graph(path: str | os.PathLike[str], dimension: int | None = None) -> PoseGraph:
    """The `EDGE_SE2` or `EDGE_SE3:QUAT` lines of a g2o file, which may be compressed.

    Args:
        dimension: 2 or 3, to choose between those if the file has both.
    """
    with opened(path) as data:
        found: dict[str, list[tuple[int, str]]] = {}
        for number, line in records(Text(data)):
            tag, *rest = line.partition("#")[0].split(maxsplit=1) or ["#"]
            if not _TAG.fullmatch(tag):
                raise ValueError(
                    f"line {number} ({quoted(line)}) should begin with a word such as EDGE_SE2, "
                    "and then have numbers with spaces between them"
                )
            found.setdefault(tag.upper(), []).append((number, "".join(rest)))
        tag = _chosen_tag([tag for tag in _DIMENSIONS if tag in found], dimension)
        lines = found.pop(tag)
        skipped = Counter({kind: len(others) for kind, others in found.items()})
        counts = ", ".join(f"{count:,} {kind[:30]}" for kind, count in skipped.most_common(10))
        notices = [f"read {len(lines):,} {tag} lines, and skipped {counts}"] if skipped else []
        return PoseGraph(*_edges(lines, _DIMENSIONS[tag]), dict(skipped), notices)


def _chosen_tag(present: list[str], dimension: int | None) -> str:
    if not present:
        raise ValueError("has no EDGE_SE2 or EDGE_SE3:QUAT line: save it in g2o's format")
    fitting = [tag for tag in present if dimension in (None, _DIMENSIONS[tag])]
    if len(fitting) != 1:
        choices = " or ".join(str(_DIMENSIONS[tag]) for tag in present)
        raise ValueError(f"has {' and '.join(present)} lines: set dimension to {choices}")
    return fitting[0]


def _edges(lines: list[tuple[int, str]], dimension: int) -> tuple[Any, Any, Any, Any]:
    ids, numbers = [], []
    for number, line in lines:  # ids stay integers, since those of GTSAM are past 2⁵³
        words = line.split(maxsplit=2)
        if len(words) < 3 or not (_ID.fullmatch(words[0]) and _ID.fullmatch(words[1])):
            raise ValueError(
                f"line {number} ({quoted(line)}) should have two whole numbers as ids, and then "
                "the measurement"
            )
        ids.append((int(words[0]), int(words[1])))
        numbers.append((number, words[2]))
    entries = Entries(lambda: iter(numbers))
    values = entries.read(None, _FIELDS[dimension])
    rotations, weights = _planar(values) if dimension == 2 else _spatial(values, entries)
    fits = max(abs(each) for pair in ids for each in pair) < 2**63
    edges = np.array(ids, np.int64 if fits else object)
    return edges, rotations, weights, np.array([number for number, _ in lines])


def _planar(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    cos, sin, precision = np.cos(values[:, 2]), np.sin(values[:, 2]), values[:, -1]
    rotations = np.stack([cos, -sin, sin, cos], 1).reshape(-1, 2, 2)
    return rotations, np.where(precision > 0, precision, np.nan)


def _spatial(values: np.ndarray, entries: Entries) -> tuple[np.ndarray, np.ndarray]:
    """The weight is 3/(2 tr Ω⁻¹) for the rotation's block Ω, as in Rosen et al. (2019)."""
    lengths = np.linalg.norm(values[:, 3:7], axis=1)
    entries.refuse(abs(lengths - 1) > 0.1, "qx, qy, qz and qw should have a length of about 1")
    x, y, z, w = values[:, 3:7].T / lengths
    cross = np.stack([0 * x, -z, y, z, 0 * x, -x, -y, x, 0 * x], 1).reshape(-1, 3, 3)
    rotations = np.eye(3) + 2 * (w[:, None, None] * cross + cross @ cross)
    precisions = np.linalg.eigvalsh(
        values[:, [-6, -5, -4, -5, -3, -2, -4, -2, -1]].reshape(-1, 3, 3)
    )
    return rotations, 1.5 / (1 / np.where(precisions > 0, precisions, np.nan)).sum(1)
