"""Gradients through a minimum, by the implicit function theorem.

At a minimum the Riemannian gradient r(x, θ) vanishes, so dx = −H⁻¹·∂r/∂θ·dθ. A covector c on x
therefore becomes −H⁻¹c on the Euclidean gradient, from where autograd carries it to every θ.
"""

from typing import Any

import torch
from torch import Tensor

from .._base.precision import full_precision
from .._numerics.conjugates import Conjugates, dot
from ._many import Scales
from ._objective import Objective
from ._space import Parts
from ._stack import Local, Stack, norm


def attached(objective: Objective, x: Parts) -> Parts:
    """The minimum `x`, with a graph that holds one evaluation of the objective."""
    stack, leaves = Stack(objective.unknowns, len(objective.batch)), [a.detach() for a in x]
    everyone = stack.stacked(leaves)
    rows = torch.arange(len(everyone[0]), device=x[0].device)
    grads, product = objective.gradient_with_graph(leaves)
    with torch.no_grad():
        local = Local(objective, stack, everyone, rows)
        local.fixed = product
        scales = Scales(local)
        _require_second_derivative(scales)
    return _Minimum.apply(scales, *grads)


def _require_second_derivative(scales: Scales) -> None:
    """Autograd takes a gradient that it can't follow for a constant, so compare a difference."""
    local = scales.local
    probe = local.stack.map("tangent", local.x, local.random(0))
    found, wanted = local.clean(scales.hessian(probe)), local.difference(probe) / scales.unit
    allowed = 0.2 * norm(wanted) + 10 * local.objective.eps**0.5 * norm(probe)
    if (local.finite & scales.movable & ~(norm(found - wanted) <= allowed)).any():
        raise ValueError(
            "differentiable=True needs autograd's second derivative of fun, or its derivative of "
            "jac, and that is missing or wrong here: write them in twice differentiable operations"
        )


class _Minimum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scales: Scales, *grads: Tensor) -> tuple[Tensor, ...]:
        ctx.scales = scales
        return tuple(x.clone() for x in scales.local.stack.unstacked(scales.local.x))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        local, stack = ctx.scales.local, ctx.scales.local.stack
        with full_precision():
            v = _solve(ctx.scales, stack.flatten(stack.stacked(outer)))
            return None, *stack.unstacked(stack.apply("tangent", local.x, -v))


def _solve(scales: Scales, outer: Tensor) -> Tensor:
    """The v with Hv = c, by conjugate gradients, which never enter H's null space if c doesn't."""
    local = scales.local
    eps, size = local.objective.eps, outer.abs().amax(1, keepdim=True)
    outer = outer / torch.where(size > 0, size, 1)
    residual = local.clean(local.clean(outer))
    # No less than this is curvature: along a symmetry there is about as much as there is gradient.
    flat = 4 * local.grad_norm / scales.size.clamp_max(1) / scales.unit + 4 * eps
    cg = Conjugates(scales.hessian, -residual, scales.precondition, local.clean)
    rounding = (8 * eps) ** 2 * dot(outer, scales.precondition(outer)).abs()
    first, best, least = cg.square, cg.solution.clone(), cg.square
    going = (cg.square > rounding) & local.finite
    for _ in range(20 * residual.shape[1] + 100):
        if not going.any():
            break
        curvature = cg.curvature()
        metric = cg.direction if scales.weights is None else cg.direction / scales.weights
        going = going & (curvature > flat * dot(cg.direction, metric))
        cg.advance(torch.where(going, cg.square / curvature, 0))
        best = torch.where(cg.square < least, cg.solution, best)
        least = torch.minimum(cg.square, least)
        going = going & (cg.square > eps**1.5 * first + rounding)
        cg.turn(going)
    unsolved = (least > max(1e-8, 1e3 * eps) * first + 100 * rounding).nonzero()[:, 0].tolist()
    if unsolved:
        where = (
            "" if local.stack.single else f" of problem {unsolved[0]}, and {len(unsolved)} in all,"
        )
        raise RuntimeError(
            f"the minimum{where} has no derivative for this loss: it can move at no cost, or is a "
            "saddle, in a direction that the loss depends on. Make the loss blind to that, as "
            "x @ x.mH is for a subspace, or use double precision if the curvature is only small. "
            "A run that has not converged causes this too"
        )
    return torch.where(size == 0, 0, best * (size / scales.unit))  # also for a problem that failed
