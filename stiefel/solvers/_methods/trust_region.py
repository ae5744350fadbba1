"""The Riemannian trust-region method, for one problem or a batch."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._numerics.conjugates import Conjugates
from ..._numerics.numbers import (
    Flags,
    Number,
    finite,
    larger,
    no,
    nonzero,
    over,
    plus,
    ratio,
    smaller,
    some,
    sqrt,
    times,
    where,
)
from ..._numerics.vectors import Linear
from .._goal import Goal, Iterate, Iterates
from .._model import Model, Point
from .._result import Status
from .._subset import Subset
from .line_search import BLUR


class _NewtonStep(NamedTuple):
    step: Tensor
    decrease: Number  # of the model
    radius: Number  # the step's length in the preconditioner's norm
    on_boundary: Flags


def trust_region(model: Model, goal: Goal) -> Iterates:
    """Newton steps within a radius that follows the model's fit (Absil, Baker and Gallivan, 2007).

    Only an accepted step counts as an iteration. A step's Hessian products use one gradient graph.
    """
    point = model.evaluate(model.x0, graph=True)
    yield Iterate(point)
    first = point.grad_norm
    model.balance(point)
    radius, met_nan = first_radius(model, point), False
    while True:
        point.product = point.product or model.objective.exact_product(point.x)
        forcing = smaller(0.1, sqrt(ratio(point.grad_norm, first)))
        forcing = larger(forcing, ratio(goal.gtol, point.grad_norm) / 2)
        newton = newton_step(model, goal, point, goal.going, radius, forcing)
        length = model.space.norm(newton.step)
        broken = no(finite(length + newton.decrease))
        stuck = broken | (length <= model.objective.eps**2 * model.size) | (newton.decrease <= 0)
        failure = where(broken | met_nan, Status.NON_FINITE, Status.STALLED)
        going = taken = goal.going & no(stuck)
        if some(going):
            trial = attempt(model, point, newton, going)
            fit = _fit(model, point, trial, newton)
            wider = (fit > 0.75) & newton.on_boundary & (length < model.longest)
            radius = where(fit < 0.25, newton.radius / 4, where(wider, 2 * radius, radius))
            taken = going & (fit > 0.1)
            met_nan = (met_nan | no(trial.finite)) & no(taken)
            if some(taken):  # the points of the problems that have ended no longer matter
                point.product, point = None, trial.where(taken | no(going), point)
        yield Iterate(point, taken, stuck, failure)


def _fit(model: Model, point: Point, trial: Point, newton: _NewtonStep) -> Number:
    """The objective's decrease over the one that the model expected."""
    decrease = point.fun - trial.fun
    hidden = (larger(abs(decrease), newton.decrease) <= BLUR * model.noise) & no(trial.corrected)
    if some(hidden):  # by rounding, but the trapezoid rule still gives it
        estimate = -model.space.dot(point.covector + trial.covector, newton.step) / 2
        decrease = where(hidden, estimate, decrease)
    return where(trial.finite, decrease / newton.decrease, -math.inf)


def first_radius(model: Model, point: Point) -> Number:
    """An eighth of the point's size, in the preconditioner's norm."""
    space = model.space
    if model.weights is not None:
        return nonzero(space.norm(space.flatten(point.x) / model.weights.sqrt())) / 8
    descent = model.precondition(point, point.covector)
    length = sqrt(abs(space.dot(point.covector, descent)))
    return model.size / 8 * length / nonzero(space.norm(descent))


def attempt(model: Model, point: Point, newton: _NewtonStep, among: Flags) -> Point:
    """The point along the step. If that fits the model badly, with its linear parts solved again.

    A valley that follows a curved part, as a translation follows a rotation about a distant origin,
    bends away from every straight step.
    """
    trial, space = model.move(point, newton.step, graph=True), model.space
    linear = [factor.linear for factor in space.factors]
    poor = among & trial.finite & no(point.fun - trial.fun > 0.75 * newton.decrease)
    if all(linear) or not any(linear) or not some(poor):
        return trial
    mask = torch.cat(list(map(torch.full_like, trial.covector.split(space.sizes, -1), linear)), -1)
    hessian, size = model.hessian(trial), space.norm(trial.covector * mask)
    residual = over(trial.covector * mask, nonzero(size))
    cg = Conjugates(lambda v: hessian(v) * mask, residual, batched=space.batched, going=poor)
    step = times(cg.solution(lambda _, square: square < 1e-8, 4), size)
    length = space.norm(step)
    if not some(usable := poor & (length > 0) & (length < model.longest)):
        return trial
    corrected = model.move(trial, step, graph=True)
    corrected.corrected = True
    return corrected.where(usable & corrected.finite & (corrected.fun < trial.fun), trial)


def newton_step(
    model: Model,
    goal: Goal,
    point: Point,
    among: Flags,
    radius: Number,
    forcing: Number,
    limit: float = math.inf,
) -> _NewtonStep:
    """Steihaug and Toint's solution of the model problem (Conn, Gould and Toint, 2000, 7.5.1)."""
    if model.space.batched and np.mean(among) < 0.8:
        few = Subset(model, point, among)
        among, radius, forcing = few.take([among, radius, forcing])
        newton = newton_step(few, goal, few.point, among, radius, forcing, limit)
        return _NewtonStep(*map(few.spread, newton))
    space = model.space
    clean, ambient = space.across_symmetry(point.x, point.egrad, among)
    plain = ambient and model.weights is None and model.objective.precondition is None
    precondition: Linear = (lambda v: v) if plain else partial(model.balanced, point)
    first = space.dot(point.covector, precondition(point.covector))
    among = among & (first > 0)  # or it is too small for any floating-point number
    # H·g goes with the objective's square and might overflow, so the system is solved for g/unit.
    unit, enough = sqrt(where(among, first, 1.0)), forcing * forcing
    hessian, step = model.hessian(point, clean), torch.zeros_like(point.covector)
    cg = Conjugates(hessian, over(point.covector, unit), precondition, clean, space.batched, among)
    # Inner products of the step and the direction, in the preconditioner's norm.
    ss = sd = dd = t = decrease = 0.0
    on_boundary: Flags = False
    most = int(min(2 * step.shape[-1], limit))
    for direction in cg.directions(lambda _, square: (square <= enough) | goal.out_of_time(), most):
        sd, dd = cg.beta * (sd + t * dd), cg.square + cg.beta * cg.beta * dd
        t = where(cg.curvature > 0, ratio(unit * cg.square, cg.curvature), math.inf)
        if some(leaves := cg.going & no(ss + t * (2 * sd + t * dd) < radius * radius)):
            to_boundary = (sqrt(sd * sd + dd * larger(radius * radius - ss, 0.0)) - sd) / dd
            t, on_boundary = where(leaves, to_boundary, t), on_boundary | leaves
        t = where(cg.going, t, 0.0)
        step = plus(step, direction, t)
        ss = where(cg.going, ss + t * (2 * sd + t * dd), ss)
        decrease = where(
            cg.going, decrease + t * (unit * cg.square - t * cg.curvature / 2), decrease
        )
        cg.going = cg.going & no(leaves)
    return _NewtonStep(step, decrease, where(on_boundary, radius, sqrt(abs(ss))), on_boundary)
