"""Several calls of `minimize` that share their limits, and look like one to the caller."""

import time
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._numerics.arrays import as_array
from ...manifolds import SpecialOrthogonal, Stiefel
from ...solvers import Result, State, Status, minimize
from ...solvers._driver import UNPRECONDITIONED
from .._problem import precision
from .graph import Graph

AT_REST = Status.CONVERGED, Status.STALLED
_ITERATIONS_A_RANK = 1000


def descend(graph: Graph, x: Tensor, **options: Any) -> Result:
    """`minimize` at the rank of `x`. It looks for no saddles, since the certificate does."""
    own: dict[str, Any] = {"jac": True, "escape_saddles": False, "gtol": tolerance(graph, x)}
    if options.get("method") not in UNPRECONDITIONED:
        own["precondition"] = graph.precondition
    # No step changes a determinant's sign, so only new starts need the dearer manifold.
    manifold = SpecialOrthogonal() if options.get("restarts") else Stiefel(metric="euclidean")
    return minimize(graph.value_and_gradient, x, manifold, **own | options)


def tolerance(graph: Graph, x: Tensor) -> float:
    """The gradient's norm that counts as zero: a share of its terms' size, or their rounding."""
    terms = (min(graph.value(as_array(x)), graph.weights.sum()) * np.median(graph.weights)) ** 0.5
    rounding = 10 * torch.finfo(x.dtype).eps * np.linalg.norm(graph.adjacency.sum(1))
    return float(max(precision(x.dtype) * terms, rounding * graph.dimension**0.5))


class Course:
    """The descents that follow a first one. The callback goes on seeing that one's answer.

    Attributes:
        result: the first one's, with the work of all, and the status of any that had to stop.
    """

    def __init__(self, first: Result, options: dict[str, Any]) -> None:
        self.result, self.options = first, options
        self.began = time.perf_counter() - first.seconds

    def descend(self, graph: Graph, x: np.ndarray) -> np.ndarray | None:
        """The frames at a minimum near `x`, or None once a limit or the callback ends the run."""
        before, (steps, seconds) = self.result, map(self.options.get, ("max_iter", "max_time"))
        if before.status not in AT_REST:
            return None
        left = np.inf if steps is None else steps - before.nit
        found = descend(
            graph,
            torch.from_numpy(x),
            max_iter=int(min(left, _ITERATIONS_A_RANK)),
            max_time=None if seconds is None else max(seconds - self.seconds(), 0.0),
            callback=self._watch if self.options.get("callback") else None,
        )
        self.result = replace(before, nit=before.nit + found.nit, nfev=before.nfev + found.nfev)
        if found.status in AT_REST or (found.status == Status.MAX_ITER and found.nit < left):
            return found.x.numpy()
        message = f"{found.status} ended the search for a global minimum, after a local one"
        self.result = replace(self.result, status=found.status, message=message)
        return None

    def seconds(self) -> float:
        return time.perf_counter() - self.began

    def _watch(self, seen: State) -> Any:
        known = State(*(getattr(self.result, field.name) for field in fields(State)))
        counts: Any = {"nit": known.nit + seen.nit, "nfev": known.nfev + seen.nfev}
        now = replace(known, x=known.x.clone(), seconds=self.seconds(), **counts)
        return self.options["callback"](now)
