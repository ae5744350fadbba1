"""Gradients through a minimum, by the implicit function theorem.

At a minimum the Riemannian gradient r(x, θ) vanishes, so dx = −H⁻¹·∂r/∂θ·dθ. A covector c on x
therefore becomes −H⁻¹c on the Euclidean gradient, from where autograd carries it to every θ.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.internals import is_forward_mode, no_forward_mode
from .._base.precision import full_precision
from .._numerics.conjugates import Conjugates
from .._numerics.numbers import choose, finite, no, nonzero, over, plus, smaller, some, times
from ..manifolds import GeneralizedStiefel, Manifold
from ._model import Model, Point
from ._space import Parts

_FIRST_ONLY = (
    "minimize's answer has first derivatives only, and this differentiates its backward pass: "
    "take differences of gradients, or for a jvp use torch.autograd.forward_ad"
)


def require_constant(manifolds: Sequence[Manifold]) -> None:
    """Raise if a manifold was built from a tensor that wants gradients, since it holds a copy."""
    if any(isinstance(m, GeneralizedStiefel) and vars(m).get("_was_tracked") for m in manifolds):
        raise ValueError(
            "differentiable=True gives no gradient to the B of GeneralizedStiefel: pass "
            "B.detach() if it needs none, or solve on Stiefel() for Y = LᴴX, where B = LLᴴ"
        )


def attached(model: Model) -> Parts:
    """The minimum `model.x0`, with a graph that holds one evaluation of the objective."""
    grads, product = model.objective.gradient_with_graph(model.x0)
    with torch.no_grad(), no_forward_mode():
        point = model.evaluate(model.x0)
        point.product = product
        model.calibrate(point)
        model.balance(point)
        _require_second_derivative(model, point, product)
    return _Minimum.apply(model, point, *grads)


def _require_second_derivative(
    model: Model, point: Point, product: Callable[[Parts], Parts]
) -> None:
    """Autograd takes a gradient that it can't follow for a constant, so compare a difference."""
    space, norm = model.space, model.space.norm
    probe = space.tangent(point.x, space.jitter(point.covector))
    found, wanted = model.hessian(point)(probe), model.difference(point, probe)
    allowed = 0.2 * norm(wanted) + 10 * model.objective.eps**0.5 * model.stiffness * norm(probe)
    exact = space.flatten(product(space.split(probe)))  # whose NaN a batch's Hessian replaces
    agrees = finite(norm(exact)) & (norm(found - wanted) <= allowed)
    if some(point.finite & model.movable & no(agrees)):
        raise ValueError(
            "differentiable=True needs autograd's second derivative of fun, or its derivative of "
            "jac, and that is missing or wrong here: write them in twice differentiable operations"
        )


class _Minimum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, model: Model, point: Point, *grads: Tensor) -> tuple[Tensor, ...]:
        ctx.model, ctx.point, ctx.grads = model, point, grads
        return tuple(x.clone() for x in point.x)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        if is_forward_mode():
            raise RuntimeError(_FIRST_ONLY)
        found = _response(ctx.model, ctx.point, outer)
        if torch.is_grad_enabled():
            found = [_FirstOnly.apply(v, *outer, *ctx.grads) for v in found]
        return None, None, *found

    @staticmethod
    def jvp(ctx: Any, _model: None, _point: None, *changes: Tensor) -> tuple[Tensor, ...]:
        return tuple(_response(ctx.model, ctx.point, changes))


class _FirstOnly(torch.autograd.Function):
    """Its first argument, which depends on the others in a way that autograd can't follow.

    `once_differentiable` looks only at the outer gradient, and so lets a Hessian come out as zero.
    """

    @staticmethod
    def forward(ctx: Any, v: Tensor, *_: Tensor) -> Tensor:
        return v.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise RuntimeError(_FIRST_ONLY)


def _response(model: Model, point: Point, change: Parts) -> Parts:
    """−H⁻¹c. H is symmetric, so this serves both the forward and the backward mode."""
    space = model.space
    with torch.no_grad(), no_forward_mode(), full_precision(), np.errstate(all="ignore"):
        v = _solve(model, point, space.flatten(change).contiguous())
        return space.split(space.tangent(point.x, -v))


def _solve(model: Model, point: Point, outer: Tensor) -> Tensor:
    """The v with Hv = c, by conjugate gradients, which never enter H's null space if c doesn't."""
    space, eps, hessian = model.space, model.objective.eps, model.hessian(point)
    clean, precondition = partial(space.cotangent, point.x), partial(model.balanced, point)
    size = space.peak(outer.abs())
    outer = over(outer, nonzero(size))
    rounding = (8 * eps) ** 2 * abs(space.dot(outer, precondition(outer)))
    residual = -clean(clean(outer))
    cg = Conjugates(
        lambda v: over(hessian(v), model.stiffness), residual, precondition, clean, space.batched
    )
    cg.going = (cg.square > rounding) & point.finite
    first = least = cg.square
    best = v = torch.zeros_like(outer)
    flat, enough = model.flatness(point) + 4 * eps, eps**1.5 * first + rounding
    for direction in cg.directions(lambda _, square: square <= enough, 20 * v.shape[-1] + 100):
        best, least = choose(cg.square < least, v, best), smaller(least, cg.square)
        lowered = direction if model.weights is None else direction / model.weights
        cg.going = cg.going & (cg.curvature > flat * space.dot(direction, lowered))
        v = plus(v, direction, cg.length * cg.going)
    best, least = choose(cg.square < least, v, best), smaller(least, cg.square)
    allowed = max(1e-8, 1e3 * eps) * first + 100 * rounding
    if some(unsolved := point.finite & (least > allowed)):
        numbers = np.flatnonzero(unsolved)
        which = f" of problem {numbers[0]}, and {len(numbers)} in all," * space.batched
        raise RuntimeError(
            f"the minimum{which} has no derivative for this loss: it can move at no cost, or is a "
            "saddle, in a direction that the loss depends on. Make the loss blind to that, as "
            "x @ x.mH is for a subspace, or use double precision if the curvature is only small. "
            "A run that has not converged causes this too"
        )
    # A problem that failed has no gradient, unless the loss leaves it out.
    return choose(
        size != 0, times(choose(point.finite, best, torch.nan), size / model.stiffness), 0.0
    )
