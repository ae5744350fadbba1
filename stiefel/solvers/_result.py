"""What `minimize` hands to its caller."""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import torch


class Status(StrEnum):
    """Why a run ended."""

    CONVERGED = "converged"
    MAX_ITER = "max_iter"
    MAX_TIME = "max_time"
    STALLED = "stalled"
    NON_FINITE = "non_finite"
    CALLBACK = "callback"


@dataclass(frozen=True)
class State:
    """An iterate, as a callback sees it.

    Attributes:
        x: a copy of the point, in the form of `x0`.
        fun: the objective there, with the penalty.
        grad_norm: the Riemannian gradient's norm, or with a penalty the proximal gradient's.
        residual: the largest of the manifold's residuals.
        nit: the iterations so far, over all starts.
        nfev: the calls of the objective so far.
        seconds: the time since `minimize` was called.
        start: which start this is: 0 for `x0`, then 1 to `restarts`.
    """

    x: Any = field(repr=False)
    fun: float
    grad_norm: float
    residual: float
    nit: int
    nfev: int
    seconds: float
    start: int


@dataclass(frozen=True)
class Result(State):
    """The best point found, with the fields of `State` and these.

    Attributes:
        status: why the run ended.
        message: the same in words, with what to do about it.
        method: the method that ran.
        history: lists of equal length under "fun", "grad_norm", "residual", "seconds" and
            "start", with one entry for each starting point and one for each iteration.
        nhev: the Hessian's products.
        curvature: the lowest second derivative along a unit tangent vector that the look for
            saddles found at `x`, or NaN if there was no look.
        multipliers: the Lagrange multipliers of each of the `constraints`, and then for each term
            of the `penalty` the subgradient with which the point is stationary.

    With `batch_dims`, every field but `nfev`, `nhev`, `seconds` and `method` has the batch's shape,
    and `history` is empty.
    """

    status: Status
    message: str
    method: str
    history: dict[str, list[float]] = field(repr=False)
    nhev: int = 0
    curvature: float = math.nan
    multipliers: tuple[Any, ...] = field(default=(), repr=False)

    @property
    def success(self) -> Any:
        """Whether the run converged: a bool, or for a batch an array like `fun`."""
        found = self.status == Status.CONVERGED
        return (
            torch.as_tensor(found, device=self.fun.device) if torch.is_tensor(self.fun) else found
        )
