"""The problem of rotation averaging, and what its answer reports."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._numerics.arrays import as_array
from ...manifolds import SpecialOrthogonal
from ...penalties import L21
from ...solvers import Result, Status
from ...solvers._driver import UNPRECONDITIONED
from .._inputs import Device
from .._problem import Answer, Problem
from . import course, staircase, start
from .graph import Graph, nearest_rotations
from .inputs import measurements


def synchronization(
    graph: Path | str | tuple | None = None,
    dimension: int | None = None,
    weighted: bool = False,
    robust: bool = False,
    *,
    dtype: torch.dtype = torch.float64,
    device: Device = None,
) -> Problem:
    """Average relative rotations, and certify the answer: minimize Σ w‖Rⱼ − RᵢRᵢⱼ‖².

    The rotations come in the order of their ids, and the first of each connected piece is I.
    `solve()` gives a `Result` that also has `rotations` by id, `certified` and `lower_bound`.

    Args:
        graph: a g2o file or, from Python, (edges, rotations) or (edges, rotations, weights). An
            edge is the ids (i, j), and its rotation measures RᵢᵀRⱼ. Without one, a loop of 200.
        dimension: the size of a rotation. It chooses among a file's edges if they are of two kinds.
        weighted: whether to take the weights from the file's information matrices, and not as 1.
        robust: whether to leave out the square, which resists outliers but has no certificate.
    """
    measured, ids, notices = measurements(graph, dimension, weighted)
    if (count := len(measured.pieces[1])) > 1:
        notices.append(
            f"the graph has {count:,} pieces that no edge joins: each is solved by itself, with "
            "its own first rotation at I"
        )
    x0 = start.reweighted(measured) if robust else start.chordal(measured)
    kind: Any = {"dtype": dtype, "device": device}
    first = torch.tensor(x0, **kind)
    tails, heads = (torch.tensor(end, device=device) for end in (measured.tails, measured.heads))
    turns, weights = torch.tensor(measured.turns, **kind), torch.tensor(measured.weights, **kind)

    def errors(x: Tensor) -> Tensor:
        return (x.index_select(0, heads) - x.index_select(0, tails) @ turns).flatten(1)

    solved, degrees = _Solved(measured, ids, robust), measured.adjacency.sum(1)
    return _Synchronization(
        None if robust else lambda x: weights @ errors(x).square().sum(1),
        first,
        SpecialOrthogonal(),
        penalty=L21(1, of=lambda x: weights[:, None] * errors(x)) if robust else None,
        precondition=_Reweighting(measured) if robust else measured.precondition,
        scale=float(degrees.mean()),
        gtol=None if robust else course.tolerance(measured, first),
        curvature=None if robust else 8 * float(degrees.max()),
        answer=solved.answer,
        notices=notices,
        solved=solved,
    )


@dataclass(frozen=True)
class Synchronized(Result):
    """The `Result` of `synchronization`, whose `x` has the rotations in the order of their ids.

    Attributes:
        rotations: the same by id.
        certified: whether `fun` is proven to be the global minimum, to a millionth or to rounding.
        lower_bound: no rotations have a lower value. It is None for the robust loss.
        pieces: how many connected pieces the graph has.
    """

    rotations: dict[Any, Tensor] = field(default_factory=dict, repr=False)
    certified: bool = False
    lower_bound: float | None = None
    pieces: int = 1


class _Reweighting:
    """The preconditioner of the unsquared loss, whose curvature follows the edges' errors."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.weighted, self.calls = graph, graph, 0

    def __call__(self, x: Tensor, v: Tensor) -> Tensor:
        if self.calls % 100 == 0:
            self.weighted = self.graph.unsquared(as_array(x), 0.01)
        self.calls += 1
        return self.weighted.precondition(x, v)


class _Solved:
    """What is known of a graph's minimum.

    Attributes:
        bound: the best lower bound that a solve has proven, or None before the first.
    """

    def __init__(self, graph: Graph, ids: list[Any], robust: bool) -> None:
        self.graph, self.ids, self.robust = graph, ids, robust
        self.bound: float | None = None

    def anchored(self, x: Tensor) -> np.ndarray:
        """The rotations in double precision, with the first of each piece turned to I."""
        labels, roots = self.graph.pieces
        rotations = nearest_rotations(as_array(x))
        rotations = rotations[roots].swapaxes(1, 2)[labels] @ rotations
        rotations[roots] = np.eye(self.graph.dimension)
        return rotations

    def verdict(self, x: np.ndarray, dtype: torch.dtype) -> dict[str, Any]:
        found = {"certified": False, "lower_bound": None, "pieces": len(self.graph.pieces[1])}
        if self.robust:
            return found
        value = self.graph.value(x)
        bound = self.bound
        if bound is None:
            bound = value - staircase.certificate(self.graph, x, value).gap
        tolerance = staircase.TOLERANCE if dtype == torch.float64 else 1e-4
        certified = value - bound <= staircase.allowed_gap(self.graph, value, tolerance)
        return found | {"certified": bool(certified), "lower_bound": min(bound, value)}

    def answer(self, x: Tensor) -> Answer:
        graph, ids, rotations = self.graph, self.ids, self.anchored(x)
        axes = range(1, graph.dimension + 1)
        entries = rotations.reshape(graph.size, -1).tolist()
        nodes = zip(ids, graph.pieces[0].tolist(), entries, strict=True)
        sines = np.minimum(graph.errors(rotations) / math.sqrt(8), 1)
        degrees = np.degrees(2 * np.arcsin(sines))
        edges = zip(graph.tails, graph.heads, degrees.tolist(), strict=True)
        tables: Any = {
            "rotations": (
                ["id", "piece", *(f"R{i}_{j}" for i in axes for j in axes)],
                [[name, piece + 1, *row] for name, piece, row in nodes],
            ),
            "errors": (["from", "to", "degrees"], [[ids[i], ids[j], e] for i, j, e in edges]),
        }
        values = self.verdict(rotations, x.dtype)
        values |= {
            "median_error_degrees": np.median(degrees),
            "largest_error_degrees": degrees.max(),
        }
        return Answer(torch.from_numpy(rotations).to(x.dtype), values, tables, "errors")


@dataclass(frozen=True, eq=False, kw_only=True)
class _Synchronization(Problem):
    """A problem whose solve goes on from a local minimum, until that is proven global."""

    solved: _Solved

    def solve(self, **options: Any) -> Result:
        result, solved = super().solve(**options), self.solved
        rotations = solved.anchored(result.x)
        x = torch.from_numpy(rotations).to(result.x)
        verdict = solved.verdict(rotations, x.dtype)
        if not solved.robust:  # `fun` has the rounding of single precision, if x has
            verdict["lower_bound"] = min(verdict["lower_bound"], result.fun)
        by_id = dict(zip(solved.ids, x.unbind(), strict=True))
        return Synchronized(**vars(replace(result, x=x)), rotations=by_id, **verdict)

    def _minimize(self, x: tuple[Tensor, ...], **options: Any) -> Result:
        solved, graph = self.solved, self.solved.graph
        if solved.robust:
            if options.get("method") not in UNPRECONDITIONED:
                options = {"precondition": self.precondition, **options}
            return super()._minimize(x, **options)
        first = course.descend(graph, x[0], **{"gtol": self.gtol, **options})
        if first.status not in course.AT_REST:
            return first
        rest, local = course.Course(first, options), nearest_rotations(as_array(first.x))
        if first.x.dtype != torch.float64 or "gtol" in options:  # a proof needs all the digits
            precise = rest.descend(graph, local)
            local = local if precise is None else precise
        best, bound = staircase.climb(graph, local, rest.descend)
        solved.bound, result = max(bound, solved.bound or 0.0), rest.result
        if graph.value(best) < (1 - staircase.TOLERANCE) * graph.value(local):
            end = course.descend(graph, torch.from_numpy(best).to(first.x), max_iter=0)
            result = replace(result, x=end.x, fun=end.fun, grad_norm=end.grad_norm)
        if result.status in course.AT_REST:
            if solved.verdict(solved.anchored(result.x), first.x.dtype)["certified"]:
                message = "converged to the global minimum, which is certified"
                result = replace(result, status=Status.CONVERGED, message=message)
            elif result.success:
                message = "converged to a local minimum: the global one is at least lower_bound"
                result = replace(result, message=message)
        return replace(result, seconds=rest.seconds())
