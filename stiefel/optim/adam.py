"""Adam, with one second moment for each matrix on a curved manifold."""

import math
from typing import Any

import torch
from torch import Tensor

from .._kernel import Coefficients
from ..manifolds import Manifold, Stiefel
from ..manifolds.base import _Momentum, _Proposal
from ._rule import Group, Rule, add_scaled_, require_range
from .base import Params, _ManifoldOptimizer

__all__ = ["RiemannianAdam", "StiefelAdam"]


class _AdamRule(Rule):
    """m ← β₁m + (1 − β₁)r, v ← β₂v + (1 − β₂)r² and x ← retract(x, −lr·m̂/(√v̂ + ε)).

    On a curved manifold r² is the mean square of a matrix's gradient, so the direction stays
    tangent, and entries move by about `lr` in the root mean square, as free ones do.
    """

    def __init__(self, group: Group, step: int | Tensor, known: dict[str, Any], flat: bool) -> None:
        super().__init__(group, step, known, flat)
        self.beta1, self.beta2 = map(float, group["betas"])
        second = ("exp_avg_sq", "max_exp_avg_sq") if group["amsgrad"] else ("exp_avg_sq",)
        self.buffers, self.moments = (("exp_avg", *second), ()) if flat else (("exp_avg",), second)
        self.shrink = 0.0
        if flat and group["decoupled_weight_decay"]:
            self.shrink, self.decay = self.decay, 0.0
        self.size = self.lr / _bias(self.beta1, step)
        self.root_bias = _bias(self.beta2, step) ** 0.5

    def flat(self, xs: list[Tensor], gs: list[Tensor], state: dict[str, list[Tensor]]) -> None:
        xs, gs = _real(xs), _real(gs)
        ms, vs, *peaks = (_real(state[name]) for name in self.buffers)
        if self.shrink:
            torch._foreach_mul_(xs, _scalar(1 - self.lr * self.shrink))
        torch._foreach_lerp_(ms, gs, 1 - self.beta1)
        torch._foreach_mul_(vs, self.beta2)
        torch._foreach_addcmul_(vs, gs, gs, 1 - self.beta2)
        if peaks:
            torch._foreach_maximum_(peaks[0], vs)
        roots = list(torch._foreach_sqrt(peaks[0] if peaks else vs))
        torch._foreach_div_(roots, _scalar(self.root_bias))
        torch._foreach_add_(roots, self.group["eps"])
        if isinstance(self.size, Tensor):
            add_scaled_(xs, list(torch._foreach_div(ms, roots)), -self.size)
        else:
            torch._foreach_addcdiv_(xs, ms, roots, -self.size)

    def curved(
        self, manifold: Manifold, x: Tensor, g: Tensor, state: dict[str, Tensor], careful: bool
    ) -> tuple[_Proposal, dict[str, Tensor]]:
        v = torch.lerp(state["exp_avg_sq"], manifold._mean_square(x, g), 1 - self.beta2)
        new = {"exp_avg_sq": v}
        if "max_exp_avg_sq" in state:
            v = new["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], v)
        # An overflowing v would stop the parameter for good. 0·v makes that a NaN, which is caught.
        size = self.size / (v.sqrt() / self.root_bias + self._epsilon(v.dtype)) + 0 * v
        momentum = _Momentum(self.beta1, 1 - self.beta1)
        step = manifold._step(x, g, state["exp_avg"], momentum, size, careful)
        assert step.momentum is not None
        return step, {"exp_avg": step.momentum, **new}

    def coefficients(self) -> Coefficients:
        size, root_bias, eps = float(self.size), float(self.root_bias), self.group["eps"]
        return Coefficients(size, self.beta1, 1 - self.beta1, False, self.beta2, root_bias, eps)

    def _epsilon(self, dtype: torch.dtype) -> float:
        """ε, kept above zero so that a zero gradient makes a zero step even with eps=0."""
        return max(self.group["eps"], torch.finfo(dtype).tiny ** 0.5)


def _bias(beta: float, step: int | Tensor) -> float | Tensor:
    """1 − β^step."""
    if isinstance(step, Tensor):
        return -torch.expm1(step * math.log(beta)) if beta else 1.0
    return 1 - beta**step


def _scalar(value: float | Tensor) -> Any:
    return value.reshape(()) if isinstance(value, Tensor) else value


def _real(tensors: list[Tensor]) -> list[Tensor]:
    return [torch.view_as_real(t) for t in tensors] if tensors[0].is_complex() else tensors


def _check_adam(betas: Any, eps: float) -> None:
    if not hasattr(betas, "__len__") or len(betas) != 2:
        raise ValueError(f"betas must be a pair such as (0.9, 0.999), not {betas!r}")
    require_range("betas[0]", betas[0], below=1)
    require_range("betas[1]", betas[1], below=1)
    require_range("eps", eps)


class RiemannianAdam(_ManifoldOptimizer):
    """Adam on manifolds. On free parameters it is `torch.optim.Adam`, or AdamW.

    A constrained matrix has one second moment, and its entries move by about `lr` a step in the
    root mean square, so one learning rate suits both kinds. The other arguments are those of
    `torch.optim.Adam` and of `RiemannianSGD`.
    """

    _rule = _AdamRule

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
    ) -> None:
        settings = {
            "betas": betas,
            "eps": eps,
            "amsgrad": amsgrad,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, lr, weight_decay, manifold, maximize, capturable, settings)

    def _check_settings(self, group: Group) -> None:
        _check_adam(group["betas"], group["eps"])


class StiefelAdam(RiemannianAdam):
    """`RiemannianAdam` with `Stiefel()` as the manifold of bare tensors."""

    _default_manifold = Stiefel()
