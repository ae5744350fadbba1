"""Adam, with one second moment for each matrix on a curved manifold."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..manifolds import Manifold, Stiefel
from ._groups import Group, Precision, Scale, added, learning_rate, require_range
from ._step.batch import Batch
from ._step.plan import Plan
from .base import Params, _ManifoldOptimizer

__all__ = ["RiemannianAdam", "StiefelAdam", "StiefelAdamW"]


def _adam(group: Group, batch: Batch) -> Plan:
    """m ← β₁m + (1 − β₁)r, v ← β₂v + (1 − β₂)r² and x ← retract(x, −lr·m̂/(√v̂ + ε)).

    On a curved manifold r² is the mean square of a matrix's gradient, so the direction stays
    tangent, and each entry, column or matrix moves by about `lr`, as `scale` says.
    """
    linear, decay, (beta1, beta2) = batch.geometry.linear, group["weight_decay"], group["betas"]
    lr, step = learning_rate(group, linear), batch.step
    if isinstance(lr, Tensor) and isinstance(step, Tensor) and lr.dtype != step.dtype:
        lr = lr.to(step.dtype)
    divisor = _bias(float(beta1), step)
    if not linear and (scale := added(group, "scale")) != "entry":
        divisor = divisor * batch.geometry.entries(batch.matrices, scale) ** 0.5
    decoupled = linear and group["decoupled_weight_decay"] and decay
    return Plan(
        torch.div(lr, divisor) if isinstance(divisor, Tensor) else lr / divisor,  # in one call
        momentum="exp_avg",
        keep=float(beta1),
        add=1 - float(beta1),
        moments=("exp_avg_sq", "max_exp_avg_sq") if group["amsgrad"] else ("exp_avg_sq",),
        beta2=float(beta2),
        root_bias=_bias(float(beta2), step) ** 0.5,
        eps=group["eps"],
        decay=0.0 if decoupled else decay,
        shrink=lr * decay if decoupled else None,
        maximize=group["maximize"],
        precision=added(group, "matmul_precision"),
    )


def _bias(beta: float, step: int | Tensor) -> float | Tensor:
    """1 − β^step."""
    if isinstance(step, Tensor):
        return -torch.expm1(step * math.log(beta)) if beta else 1.0
    return 1 - beta**step


def _check_adam(betas: Any, eps: float) -> None:
    if not hasattr(betas, "__len__") or len(betas) != 2:
        raise ValueError(f"betas must be a pair such as (0.9, 0.999), not {betas!r}")
    require_range("betas[0]", betas[0], below=1)
    require_range("betas[1]", betas[1], below=1)
    require_range("eps", eps)


class RiemannianAdam(_ManifoldOptimizer):
    """Adam on manifolds. On free parameters it is `torch.optim.Adam`, or AdamW.

    A constrained matrix has one second moment.

    Args:
        scale: what moves by about `lr` a step on a curved manifold, in the root mean square: each
            "entry", as free ones do; each "column"; or the whole "matrix", as in geoopt.

    The other arguments are those of `torch.optim.Adam` and of `RiemannianSGD`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        manifold: Manifold | None = None,
        maximize: bool = False,
        capturable: bool = False,
        decoupled_weight_decay: bool = False,
        scale: Scale = "entry",
        constrained_lr_scale: float = 1.0,
        matmul_precision: Precision = "highest",
        module: nn.Module | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        settings = {
            "betas": betas,
            "eps": eps,
            "amsgrad": amsgrad,
            "decoupled_weight_decay": decoupled_weight_decay,
            "scale": scale,
            "constrained_lr_scale": constrained_lr_scale,
            "matmul_precision": matmul_precision,
        }
        super().__init__(params, lr, weight_decay, manifold, maximize, capturable, settings, module)

    _plan = staticmethod(_adam)

    def _check_settings(self, group: Group) -> None:
        _check_adam(group["betas"], group["eps"])
        added(group, "scale")


class StiefelAdam(RiemannianAdam):
    """`RiemannianAdam`, which describes the arguments, with `Stiefel()` for bare tensors."""

    _default_manifold = Stiefel()


class StiefelAdamW(StiefelAdam):
    """`StiefelAdam` with decoupled weight decay, and the defaults that train networks quickest.

    On free parameters it is `torch.optim.AdamW` with the same settings. Each column of a
    constrained weight turns by about `lr` radians a step, and has no decay. `RiemannianAdam`
    describes `scale`, and `RiemannianSGD` the other arguments that torch lacks.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        manifold: Manifold | None = None,
        maximize: bool = False,
        capturable: bool = False,
        scale: Scale = "column",
        constrained_lr_scale: float = 1.0,
        matmul_precision: Precision = "highest",
        module: nn.Module | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            *(params, lr, betas, eps, weight_decay, amsgrad),
            manifold=manifold,
            maximize=maximize,
            capturable=capturable,
            decoupled_weight_decay=True,
            scale=scale,
            constrained_lr_scale=constrained_lr_scale,
            matmul_precision=matmul_precision,
            module=module,
        )
