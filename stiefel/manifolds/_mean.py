"""The weighted Karcher mean: the point m at which Σ wᵢ·log(m, xᵢ) vanishes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._numerics.derivatives import Function, require
from .._numerics.roots import root
from .._numerics.vectors import gaussian, norm

_ITERATIONS = 1000
_NUDGE = 0.01


def normalized(weights: Any, points: Tensor, rank: int) -> Tensor:
    """Weights that sum to one and broadcast against `points`, each of which has `rank` axes."""
    dtype, shape = points.dtype.to_real(), points.shape[: points.ndim - rank]
    if weights is None:
        weights = torch.ones(len(points), dtype=dtype, device=points.device)
    elif not isinstance(weights, Tensor):
        weights = torch.tensor(weights, dtype=torch.float64, device="cpu")
    if weights.is_complex() or not weights.ndim or weights.shape != shape[: weights.ndim]:
        raise ValueError(
            f"weights is {weights.dtype} of shape {tuple(weights.shape)}: it needs a real number "
            f"for each point, in shape {tuple(shape)} or its first dimensions"
        )
    weights = weights if weights.dtype == torch.float64 else weights.to(dtype)
    largest = weights.detach().amax(0)
    usable = (weights >= 0).all(0) & (largest > 0) & largest.isfinite()
    require(usable, lambda item: f"weights{item} must be finite, not negative and not all zero")
    weights = (weights / largest).to(dtype).to(points.device)
    return (weights / weights.sum(0)).reshape(*weights.shape, *[1] * (points.ndim - weights.ndim))


def nudge(m: Tensor) -> Tensor:
    """A short vector in no special direction, which is the same for every matrix of a batch.

    Among symmetric points the obvious start may be a saddle, and a descent from beside it leaves.
    """
    noise = gaussian(m.new_empty(m.shape[-2:]), torch.Generator().manual_seed(0))
    return (noise * (_NUDGE / norm(noise))).expand_as(m)


def batched_mean(
    points: Tensor,
    weights: Tensor,
    exp: Function,
    log: Function,
    project: Function,
    guess: Function,
    align: Function = lambda m, points: m,
) -> Tensor:
    """The mean of matrices over their first axis, from functions that broadcast.

    Args:
        project: takes a matrix beside the manifold to a point, smoothly.
        guess: the start, from points and weights that lie along the third axis from the end.
        align: picks the one among equivalent points that is the answer.
    """
    weights = weights.expand(*points.shape[:-2], 1, 1)

    def descent(m: Tensor, points: Tensor, weights: Tensor) -> Tensor:
        return weighted_sum(log(m.unsqueeze(-3), points), weights)

    def solve(points: Tensor, weights: Tensor) -> Tensor:
        start = guess(points, weights)
        m = karcher(lambda m: descent(m, points, weights), exp, exp(start, nudge(start)))
        return align(m, points)

    def equation(m: Tensor, points: Tensor, weights: Tensor) -> Tensor:
        point = align(project(m), points)
        return descent(point, points, weights) + point - m

    return root(solve, equation, points.movedim(0, -3), weights.movedim(0, -3))


def weighted_sum(stack: Tensor, weights: Tensor) -> Tensor:
    """Over the third axis from the end."""
    row = weights.squeeze(-1).mT.to(stack.dtype)
    return (row @ stack.flatten(-2)).reshape(*stack.shape[:-3], *stack.shape[-2:])


def karcher(
    descent: Callable[[Tensor], Tensor], exp: Callable[[Tensor, Tensor], Tensor], m: Tensor
) -> Tensor:
    """From `m` to where `descent`, the weighted sum of the logarithms, vanishes.

    With no negative curvature, a step of one to two times that sum is safe. Barzilai and Borwein's
    rule picks it.
    """
    dims = (-2, -1) if m.ndim > 1 else (-1,)

    def dot(u: Tensor, v: Tensor) -> Tensor:
        return (u.conj() * v).real.sum(dims, keepdim=True)

    rounding = (2 * torch.finfo(m.dtype).eps) ** 2 * dot(m, m)
    v, rate = descent(m), torch.ones_like(rounding)
    going = dot(v, v) > rounding
    for _ in range(_ITERATIONS):
        if not going.any():
            break
        m, old = exp(m, v * (rate * going)), v
        v = descent(m)
        square, before = dot(v, v), dot(old, old)
        rate = (rate * before / dot(old, old - v)).nan_to_num(1.0).clamp(1, 1.8)
        stuck = (square < 1e4 * rounding) & (square > before / 2)
        going = going & (square > rounding) & ~stuck
    require(
        ~going.reshape(m.shape[: m.ndim - len(dims)]),
        lambda item: (
            f"mean{item} has not converged in {_ITERATIONS} steps: the points are too "
            "far apart to have a clear one"
        ),
    )
    return m
