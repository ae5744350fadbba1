"""Stochastic gradient descent with momentum."""

import torch
from torch import Tensor, nn

from ..manifolds import Manifold, Stiefel
from ._groups import Group, Precision, added, learning_rate, require_range
from ._step.batch import Batch
from ._step.plan import Plan
from .base import Params, _ManifoldOptimizer

__all__ = ["RiemannianSGD", "StiefelSGD"]


def _sgd(group: Group, batch: Batch) -> Plan:
    """m ← momentum·m + (1 − dampening)·r and x ← retract(x, −lr·m), for the gradient r."""
    # As in torch.optim, the first gradient is not dampened.
    add: float | Tensor = 1 - group["dampening"] if "momentum_buffer" in batch.states[0] else 1.0
    if group["dampening"] and isinstance(step := batch.step, Tensor):
        add = torch.full_like(step, 1 - group["dampening"]).masked_fill(step == 1, 1)
    return Plan(
        learning_rate(group, batch.geometry.linear),
        momentum="momentum_buffer" if group["momentum"] else None,
        keep=group["momentum"],
        add=add,
        nesterov=group["nesterov"],
        decay=group["weight_decay"],
        maximize=group["maximize"],
        precision=added(group, "matmul_precision"),
    )


class RiemannianSGD(_ManifoldOptimizer):
    """SGD on manifolds, with momentum carried along them. On `Euclidean` it is `torch.optim.SGD`.

    Args:
        params: a module, whose constraints are read; or tensors or groups, with a `manifold`.
        lr: the length of a step, as a multiple of the Riemannian gradient.
        momentum, dampening, nesterov, maximize: as in torch.
        weight_decay: as in torch. It leaves alone the manifolds whose points all have one norm.
        manifold: the manifold of the tensors, and of each group that names none.
        capturable: never wait for the device, so that a CUDA graph can capture the step. A
            parameter whose step would have raised an error is left untouched instead.
        constrained_lr_scale: multiplies `lr` on curved manifolds, whatever a scheduler sets.
        matmul_precision: "high" or "medium" lets a step use TF32 or bfloat16 products, where the
            hardware has quicker ones. The bound on the residual holds, and the move is within 1%.
        module: the model that holds the constraints, if `params` is a trainer's own groups.
        foreach, fused: accepted as in torch, and ignored: the quickest form is always used.
    """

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
        constrained_lr_scale: float = 1.0,
        matmul_precision: Precision = "highest",
        module: nn.Module | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        settings = {
            "momentum": momentum,
            "dampening": dampening,
            "nesterov": nesterov,
            "constrained_lr_scale": constrained_lr_scale,
            "matmul_precision": matmul_precision,
        }
        super().__init__(params, lr, weight_decay, manifold, maximize, capturable, settings, module)

    _plan = staticmethod(_sgd)

    def _check_settings(self, group: Group) -> None:
        require_range("momentum", group["momentum"])
        require_range("dampening", group["dampening"])
        if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ValueError("nesterov=True needs a momentum above 0 and no dampening")


class StiefelSGD(RiemannianSGD):
    """`RiemannianSGD` with `Stiefel()` as the manifold of bare tensors.

    Without momentum a step is X ← (I + τW/2)⁻¹(I − τW/2)X, with W = GXᴴ − XGᴴ and τ = lr.
    `help(stiefel.RiemannianSGD)` describes the arguments.
    """

    _default_manifold = Stiefel()
