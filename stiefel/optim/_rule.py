"""What an update rule tells the machinery that batches and guards it."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from .._kernel import Coefficients
from ..manifolds.base import Manifold, _Proposal

Group = dict[str, Any]


class Rule(ABC):
    """One step's formulas, for a group's settings.

    Gradients arrive with `maximize` and coupled weight decay applied.

    Attributes:
        step: the number of this step, from 1. It is a tensor in a capturable group.
        decay: the weight decay to add to the gradient.
        buffers: the state that has an entry for each of the parameter's. It starts at zero.
        moments: the state that has the shape of `Manifold._mean_square`. It starts at zero.
    """

    decay: float
    buffers: tuple[str, ...] = ()
    moments: tuple[str, ...] = ()

    def __init__(self, group: Group, step: int | Tensor, known: dict[str, Any], flat: bool) -> None:
        lr = group["lr"]
        self.lr: float | Tensor = lr if isinstance(lr, Tensor) and not lr.is_cpu else float(lr)
        self.group, self.step = group, step
        self.decay = group["weight_decay"]

    @abstractmethod
    def flat(self, xs: list[Tensor], gs: list[Tensor], state: dict[str, list[Tensor]]) -> None:
        """Step free numbers and their state in place, leaving the gradients as they are."""

    @abstractmethod
    def curved(
        self, manifold: Manifold, x: Tensor, g: Tensor, state: dict[str, Tensor], careful: bool
    ) -> tuple[_Proposal, dict[str, Tensor]]:
        """Propose a step on a manifold and the new state, changing nothing."""

    def coefficients(self) -> Coefficients | None:
        """`curved` in the kernel's terms, if it can be put in them."""
        return None


def add_scaled_(ys: list[Tensor], xs: list[Tensor], scale: float | Tensor) -> None:
    """y ← y + scale·x for each pair."""
    if isinstance(scale, Tensor):
        torch._foreach_add_(ys, torch._foreach_mul(xs, scale.reshape(())))
    else:
        torch._foreach_add_(ys, xs, alpha=scale)


def require_range(name: str, value: Any, below: float = math.inf) -> None:
    """Raise unless 0 ≤ value < below. A tensor on an accelerator is taken on trust."""
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_cpu:
        return
    try:
        valid = bool(0 <= value < below)
    except (TypeError, RuntimeError):
        raise TypeError(f"{name} must be a number, not {value!r}") from None
    if not valid:
        limit = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{name} must be at least 0 and {limit}, not {value}")
