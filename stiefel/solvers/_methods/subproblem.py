"""The proximal method's step on one tensor: a proximal map restricted to the tangent space."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..._numerics.conjugates import Conjugates
from ..._numerics.vectors import Linear, dot, norm
from ...manifolds._geometry import Geometry, Linearization
from ...penalties import _Norm

_NEWTON_STEPS = 50


def tangent_prox(
    constraint: Linearization,
    penalty: _Norm,
    x: Tensor,
    g: Tensor,
    t: float,
    multiplier: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The Y that minimises ⟨G, V⟩ + ‖V‖²/2t + penalty(Y) over tangent V = Y − X, with Z and Λ.

    With A the constraint's derivative, Y = prox(Z) for Z = X − tG + tA*Λ, and A(Y − X) is the
    gradient of a convex function of Λ. A regularised semi-smooth Newton method finds its zero,
    from the last `multiplier` (Chen, Ma, So and Zhang, 2020).
    """
    base = torch.add(x, g, alpha=-t)

    def solve(scaled: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        z = base + constraint.normal(scaled)
        y = penalty.prox(z, t)
        return z, y, constraint.apply(y - x)

    scaled = (constraint.apply(g) / constraint.gain if multiplier is None else multiplier) * t
    z, y, error = solve(scaled)
    rounding = torch.finfo(x.dtype).eps * norm(constraint.squared(base.abs().square()).sqrt())
    # The retraction undoes a violation at the price of the penalty's slope, and the step gains
    # only ‖V‖²/2t.
    price = t * penalty._typical * math.sqrt(x.numel() / constraint.gain)
    damping = 1.0
    for _ in range(_NEWTON_STEPS):
        size, length = norm(error), norm(y - x)
        enough = max(
            4 * rounding, length**2 / max(price, 10 * length / constraint.gain**0.5, 1e-300)
        )
        if not size > enough:
            break
        derivative, diagonal = penalty._prox_derivative(z, t)
        shift = damping * min(0.1, size)
        direction = _least_change(
            constraint, derivative, diagonal, error, shift, max(enough / 2, size / 10)
        )
        slope, s = dot(error, direction), 1.0
        for _ in range(30):
            trial = solve(scaled + s * direction)
            ahead = dot(trial[2], direction)
            if not ahead > -0.1 * slope:
                break
            s *= max(0.1, slope / (slope - ahead))
        damping = damping / 10 if s == 1 else min(1.0, damping * 10)
        scaled, (z, y, error) = scaled + s * direction, trial
    return y, z, scaled / t


def without_dust(penalty: _Norm, y: Tensor) -> tuple[Tensor, Tensor]:
    """`y` with the groups at rounding level made zero, and its other entries.

    Where the constraint forces an entry to zero, Newton's method leaves it at that level.
    """
    lengths = penalty._lengths(y)
    y = torch.where(lengths <= 16 * torch.finfo(y.dtype).eps * lengths.max(), 0, y)
    return y, y != 0


def restore(
    geometry: Geometry, y: Tensor, hold: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> Tensor:
    """Gauss–Newton steps from `y` to the manifold, in the entries that `hold` leaves free."""
    eps, last = torch.finfo(y.dtype).eps, math.inf
    y, free = hold(y)
    for _ in range(_NEWTON_STEPS):
        constraint = geometry.linearize(y)
        assert constraint is not None
        error = geometry.equations(y)
        size = norm(error)
        if not eps < size < math.inf or last / 2 < size < 64 * eps:
            break
        support, last = free.to(y.dtype.to_real()), size
        multiplier = _least_change(
            constraint, support.mul, support, error, 1e-3 * size, 1e-3 * size
        )
        y, free = hold(y + support * constraint.normal(multiplier))
    return y


def _least_change(
    constraint: Linearization,
    weigh: Linear,
    diagonal: Tensor,
    error: Tensor,
    shift: float,
    enough: float,
) -> Tensor:
    """The Λ with (A·weigh·A* + shift)Λ = −error, by conjugate gradients with Jacobi's scaling."""
    shift = max(shift, torch.finfo(error.dtype).eps) * constraint.gain
    scales = constraint.squared(diagonal) + shift
    cg = Conjugates(
        lambda v: torch.add(constraint.apply(weigh(constraint.normal(v))), v, alpha=shift),
        error,
        lambda residual: residual / scales,
    )
    return cg.solution(lambda residual, _: norm(residual) <= enough, 100)
