"""Stochastic gradient descent with momentum."""

from typing import Any

import torch
from torch import Tensor

from .._kernel import Coefficients
from ..manifolds import Manifold, Stiefel
from ..manifolds.base import _Momentum, _Proposal
from ._rule import Group, Rule, add_scaled_, require_range
from .base import Params, _ManifoldOptimizer

__all__ = ["RiemannianSGD", "StiefelSGD"]


class _SGDRule(Rule):
    """m ← momentum·m + (1 − dampening)·r and x ← retract(x, −lr·m), for the gradient r."""

    def __init__(self, group: Group, step: int | Tensor, known: dict[str, Any], flat: bool) -> None:
        super().__init__(group, step, known, flat)
        if group["momentum"]:
            self.buffers = ("momentum_buffer",)
        # As in torch.optim, the first gradient is not dampened.
        add: float | Tensor = 1 - group["dampening"] if "momentum_buffer" in known else 1.0
        if isinstance(step, Tensor) and group["dampening"]:
            add = torch.full_like(step, 1 - group["dampening"]).masked_fill(step == 1, 1)
        self.momentum = _Momentum(group["momentum"], add, group["nesterov"])

    def flat(self, xs: list[Tensor], gs: list[Tensor], state: dict[str, list[Tensor]]) -> None:
        if self.buffers:
            ms = state["momentum_buffer"]
            torch._foreach_mul_(ms, self.momentum.keep)
            add_scaled_(ms, gs, self.momentum.add)
            nesterov = self.momentum.nesterov
            gs = list(torch._foreach_add(gs, ms, alpha=self.momentum.keep)) if nesterov else ms
        add_scaled_(xs, gs, -self.lr)

    def curved(
        self, manifold: Manifold, x: Tensor, g: Tensor, state: dict[str, Tensor], careful: bool
    ) -> tuple[_Proposal, dict[str, Tensor]]:
        step = manifold._step(x, g, state.get("momentum_buffer"), self.momentum, self.lr, careful)
        return step, {} if step.momentum is None else {"momentum_buffer": step.momentum}

    def coefficients(self) -> Coefficients:
        keep, add, nesterov, _ = self.momentum
        return Coefficients(float(self.lr), keep, float(add), nesterov)


class RiemannianSGD(_ManifoldOptimizer):
    """SGD on manifolds, with momentum carried along them. On `Euclidean` it is `torch.optim.SGD`.

    Args:
        params: a module, whose constraints are read; or tensors or groups, with a `manifold`.
        weight_decay: as in torch. It leaves orthogonal weights alone.
        manifold: the manifold of the tensors, and of each group that names none.
        capturable: never read from the device, so that a CUDA graph can capture the step. A
            parameter whose step would have raised an error is left untouched instead.
    """

    _rule = _SGDRule

    def __init__(
        self,
        params: Params,
        lr: float | Tensor,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        manifold: Manifold | None = None,
        maximize: bool = False,
        capturable: bool = False,
    ) -> None:
        settings = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, lr, weight_decay, manifold, maximize, capturable, settings)

    def _check_settings(self, group: Group) -> None:
        require_range("momentum", group["momentum"])
        require_range("dampening", group["dampening"])
        if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ValueError("nesterov=True needs a momentum above 0 and no dampening")


class StiefelSGD(RiemannianSGD):
    """`RiemannianSGD` with `Stiefel()` as the manifold of bare tensors.

    Without momentum a step is X ← (I + τW/2)⁻¹(I − τW/2)X, with W = GXᴴ − XGᴴ and τ = lr.
    """

    _default_manifold = Stiefel()
