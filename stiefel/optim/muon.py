"""Muon: steepest descent in the spectral norm."""

from torch import Tensor, nn

from ..manifolds import Manifold, Stiefel
from ._groups import Direction, Group, Precision, Settings, added, learning_rate, require_range
from ._step.batch import Batch
from ._step.plan import Plan
from .adam import _adam, _check_adam
from .base import Params, _ManifoldOptimizer

__all__ = ["StiefelMuon"]


class StiefelMuon(_ManifoldOptimizer):
    """Muon for orthogonal matrices, and AdamW for the free parameters beside them.

    With M the momentum, a step follows −msign(skew(MXᴴ))·X, the steepest tangent direction in the
    spectral norm. It turns X by about `lr` radians, whatever the gradient's scale, so decay `lr`
    to converge. Other curved manifolds follow the tangent part of msign(M).

    Args:
        direction: "gram" follows the tangent part of a rougher msign(M), found from its p × p Gram
            matrix. That takes about as many steps, at half the cost on a tall matrix.
        adam_lr_scale: AdamW's learning rate as a multiple of `lr`, so that one schedule serves.
        adam_betas, adam_eps: AdamW's `betas` and `eps`.

    The other arguments are those of `RiemannianSGD`.
    """

    _default_manifold = Stiefel()

    def __init__(
        self,
        params: Params,
        lr: float | Tensor,
        momentum: float = 0.95,
        weight_decay: float = 0,
        nesterov: bool = True,
        *,
        manifold: Manifold | None = None,
        maximize: bool = False,
        capturable: bool = False,
        direction: Direction = "steepest",
        adam_lr_scale: float = 0.1,
        adam_betas: tuple[float, float] = (0.9, 0.999),
        adam_eps: float = 1e-8,
        constrained_lr_scale: float = 1.0,
        matmul_precision: Precision = "highest",
        module: nn.Module | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        settings = {
            "momentum": momentum,
            "nesterov": nesterov,
            "direction": direction,
            "adam_lr_scale": adam_lr_scale,
            "adam_betas": adam_betas,
            "adam_eps": adam_eps,
            "constrained_lr_scale": constrained_lr_scale,
            "matmul_precision": matmul_precision,
        }
        super().__init__(params, lr, weight_decay, manifold, maximize, capturable, settings, module)

    @staticmethod
    def _plan(group: Group, batch: Batch) -> Plan:
        if not batch.geometry.linear:
            return Plan(
                learning_rate(group, linear=False),
                momentum="momentum_buffer" if group["momentum"] else None,
                keep=group["momentum"],
                nesterov=group["nesterov"],
                decay=group["weight_decay"],
                maximize=group["maximize"],
                direction="spectral",
                by_gram=added(group, "direction") == "gram",
                precision=added(group, "matmul_precision"),
            )
        adamw = {
            "lr": group["lr"] * group["adam_lr_scale"],
            "betas": group["adam_betas"],
            "eps": group["adam_eps"],
            "amsgrad": False,
            "decoupled_weight_decay": True,
        }
        return _adam(Settings(group, **adamw), batch)

    def _check_settings(self, group: Group) -> None:
        require_range("momentum", group["momentum"])
        added(group, "direction")
        require_range("adam_lr_scale", group["adam_lr_scale"])
        _check_adam(group["adam_betas"], group["adam_eps"])
