"""The Riemannian trust-region method."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._numerics.vectors import conjugate_gradients, dot, norm
from .._loop import Goal, Iterates
from .._model import Model, Point
from .._result import Status
from .line_search import BLUR


class _NewtonStep(NamedTuple):
    step: Tensor
    decrease: float  # of the model
    radius: float  # the step's length in the preconditioner's norm
    on_boundary: bool


def trust_region(model: Model, goal: Goal) -> Iterates:
    """Newton steps within a radius that follows the model's fit (Absil, Baker and Gallivan, 2007).

    An iteration ends with an accepted step. All its Hessian products use one gradient graph.
    """
    point = model.evaluate(model.x0, graph=True)
    yield point
    first = point.grad_norm
    model.balance(point)
    radius = first_radius(model, point)
    failure = Status.STALLED
    while True:
        forcing = min(0.1, math.sqrt(point.grad_norm / first))
        newton = newton_step(
            model, goal, point, radius, max(forcing, goal.gtol / point.grad_norm / 2)
        )
        length = norm(newton.step)
        if not math.isfinite(length + newton.decrease):
            return Status.NON_FINITE
        if length <= model.objective.eps**2 * model.size or newton.decrease <= 0:
            return failure
        trial = attempt(model, point, newton)
        decrease = point.fun - trial.fun
        if max(abs(decrease), newton.decrease) <= BLUR * model.noise and not trial.corrected:
            # Rounding hides the change of the value, which the trapezoid rule still gives.
            decrease = -dot(point.covector + trial.covector, newton.step) / 2
        fit = decrease / newton.decrease if trial.finite else -math.inf
        if fit < 0.25:
            radius = newton.radius / 4
        elif fit > 0.75 and newton.on_boundary and length < model.longest:
            radius *= 2
        if not trial.finite:
            failure = Status.NON_FINITE
        if fit > 0.1:
            point.product, point, failure = None, trial, Status.STALLED
            yield point


def first_radius(model: Model, point: Point) -> float:
    """An eighth of the point's size, in the preconditioner's norm."""
    if model.weights is not None:
        return (norm(model.space.flatten(point.x) / model.weights.sqrt()) or 1.0) / 8
    descent = model.precondition(point, point.covector)
    return model.size / 8 * math.sqrt(abs(dot(point.covector, descent))) / (norm(descent) or 1.0)


def attempt(model: Model, point: Point, newton: _NewtonStep) -> Point:
    """The point along the step. If that fits the model badly, with its linear parts solved again.

    A valley that follows a curved part, as a translation follows a rotation about a distant origin,
    bends away from every straight step.
    """
    trial, space = model.move(point, newton.step, graph=True), model.space
    linear = [factor.linear for factor in space.factors]
    fits = point.fun - trial.fun > 0.75 * newton.decrease
    if fits or all(linear) or not any(linear) or not trial.finite:
        return trial
    parts = zip(trial.covector.split(space.sizes), linear, strict=True)
    mask = torch.cat([torch.full_like(part, flag) for part, flag in parts])
    hessian, step, size = model.hessian(trial), torch.zeros_like(mask), norm(trial.covector * mask)
    for direction, square, curvature in conjugate_gradients(
        lambda v: hessian(v) * mask, trial.covector * mask / (size or 1.0), lambda _, s: s < 1e-8, 4
    ):
        if curvature > 0:
            step.add_(direction, alpha=size * square / curvature)
    if not 0 < norm(step) < model.longest:
        return trial
    corrected = model.move(trial, step, graph=True)
    corrected.corrected = True
    return corrected if corrected.finite and corrected.fun < trial.fun else trial


def newton_step(
    model: Model, goal: Goal, point: Point, radius: float, forcing: float, limit: int | None = None
) -> _NewtonStep:
    """Steihaug and Toint's solution of the model problem (Conn, Gould and Toint, 2000, 7.5.1)."""
    across = model.space.across_symmetry(point.x, point.egrad)
    clean = across or partial(model.space.cotangent, point.x)
    precondition = partial(model.balanced, point)
    first = dot(point.covector, precondition(point.covector))
    step = torch.zeros_like(point.covector)
    if not first > 0:  # too small for any floating-point number
        return _NewtonStep(step, 0.0, 0.0, False)
    # H·g goes with the objective's square and might overflow, so the system is solved for g/unit.
    unit, enough = math.sqrt(first), forcing**2
    directions = conjugate_gradients(
        model.hessian(point, clean),
        point.covector / unit,
        lambda residual, square: square <= enough or goal.out_of_time(),
        2 * len(step) if limit is None else min(2 * len(step), limit),
        precondition,
        clean,
    )
    # Inner products of the step and the direction, in the preconditioner's norm.
    ss = sd = dd = t = decrease = 0.0
    previous = math.inf
    for direction, square, curvature in directions:
        beta, previous = square / previous, square
        sd, dd = beta * (sd + t * dd), square + beta * beta * dd
        t = unit * square / curvature if curvature > 0 else math.inf
        if not ss + t * (2 * sd + t * dd) < radius * radius:
            t = (math.sqrt(sd * sd + dd * max(radius * radius - ss, 0.0)) - sd) / dd
            decrease += t * (unit * square - t * curvature / 2)
            return _NewtonStep(step + direction * t, decrease, radius, True)
        step = step.add(direction, alpha=t)
        ss += t * (2 * sd + t * dd)
        decrease += t * unit * square / 2
    return _NewtonStep(step, decrease, math.sqrt(ss), False)
