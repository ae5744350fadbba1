"""The Riemannian subgradient method, for a non-smooth objective as it stands."""

import math
import statistics
from collections.abc import Generator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..._numerics.vectors import norm
from .._goal import Goal, Iterate, Iterates
from .._model import Model, Point

_STAGE = 10  # steps of one length, at first
_MOST_KEPT, _MOST_NUMBERS = 1500, 1 << 24  # subgradients for the certificate, and their entries


def subgradient(model: Model, goal: Goal) -> Iterates:
    """Steps that shrink when they no longer pay, and so converge linearly to a sharp minimum.

    A subgradient needn't be small there. So the last steps gather those around the best point, and
    its `grad_norm` is that of their shortest convex combination (Goldstein, 1977). If that is not
    small, the next pass shrinks the steps more slowly.
    """
    best = model.evaluate(model.x0)
    model.objective.twice = False  # autograd's Hessian shows no kink to the second look
    # No gradient is small in itself: the start's may be far steeper than those near the minimum.
    goal.relative |= goal.automatic
    goal.gtol, goal.automatic = 0.0 if goal.relative else goal.gtol, False
    yield Iterate(best)
    length, stage = 0.3 * model.size, _STAGE
    while True:
        before = best.fun
        best = yield from _shrink(model, best, length, stage)
        least, enough = yield from _certify(model, best, None if goal.relative else goal.gtol)
        goal.gtol = enough if least <= enough else goal.gtol
        yield Iterate(replace(best, grad_norm=least))
        if not best.fun < before - model.noise:
            yield Iterate(best, moved=False, stuck=True)
        length, stage = 0.1 * _size(model, best), 3 * stage


def _shrink(
    model: Model, best: Point, length: float, stage: int
) -> Generator[Iterate, None, Point]:
    """Stages of steps, whose length halves whenever a stage's mean value has not fallen."""
    point, level = best, math.inf
    while length > _radius(model, best) / 10:
        points = yield from _steps(model, point, length, stage)
        mean = statistics.fmean(p.fun for p in points) if points else math.inf
        straight = length * point.grad_norm  # the fall of one step that goes straight down
        if mean < best.fun - model.noise - stage / 4 * straight:
            length = min(2 * length, model.longest)
        elif not mean < level - model.noise - straight / 20:
            length /= 2
        best, level = min([best, *points], key=lambda p: p.fun), mean
        # Long steps may have strayed far above the best point.
        point = points[-1] if mean < best.fun + 10 * length * point.grad_norm else best
    return best


def _radius(model: Model, point: Point) -> float:
    """That of the certificate. A far translation must not widen it for a rotation beside it."""
    eps, size = model.objective.eps, _size(model, point)
    bounded = [norm(x) for f, x in zip(model.space.factors, point.x, strict=True) if f.fixed_norm]
    return max(math.sqrt(eps) * min([size, *bounded]), 30 * eps * size)


def _size(model: Model, point: Point) -> float:
    return max(norm(model.space.flatten(point.x)), 1e-6 * model.size)


def _step(model: Model, point: Point, length: float) -> Point:
    space = model.space
    if point.grad_norm == 0:
        direction = space.tangent(point.x, space.jitter(point.covector))
    else:
        direction = model.precondition(point, point.covector)
    return model.move(point, direction * (-length / (norm(direction) or 1.0)))


def _steps(
    model: Model, point: Point, length: float, count: int
) -> Generator[Iterate, None, list[Point]]:
    """Steps of one length, up to the edge of the domain."""
    points: list[Point] = []
    while len(points) < count and (point := _step(model, point, length)).finite:
        points.append(point)
        yield Iterate(point)
    return points


def _certify(
    model: Model, center: Point, gtol: float | None
) -> Generator[Iterate, None, tuple[float, float]]:
    """The least norm in the convex hull of the subgradients around `center`, and its tolerance.

    Around a minimum that hull holds zero, so without a `gtol` they must cancel to rounding.
    """
    space, radius = model.space, _radius(model, center)
    flat, share = space.flatten(center.x), max(30 * model.objective.eps, 1e-11)
    most = min(8 * len(flat) + 40, _MOST_KEPT, max(_MOST_NUMBERS // len(flat), 8))
    kept, point, least = [center.covector], center, center.grad_norm
    floor = 4 * model.objective.eps * norm(center.egrad)  # what projecting a gradient leaves
    enough = floor if gtol is None else gtol
    while len(kept) < most and least > enough:
        count = min(max(len(kept), 8), most - len(kept))
        points = yield from _steps(model, point, radius / 10, count)
        if not points or norm(space.flatten(points[-1].x) - flat) > 10 * radius:
            break  # it is on its way elsewhere
        kept, point = kept + [space.cotangent(center.x, p.covector) for p in points], points[-1]
        least = _shortest(kept)
        enough = max(floor, share * max(map(norm, kept))) if gtol is None else gtol
    return least, enough


def _shortest(vectors: Sequence[Tensor]) -> float:
    """The norm of the shortest convex combination, by non-negative least squares."""
    from scipy.optimize import nnls  # slow to import

    columns = torch.stack(list(vectors), 1).cpu().double()
    unit = columns.norm(dim=0).max().item()
    reduced = torch.linalg.qr(columns / unit, mode="r").R.numpy()
    system = np.vstack([reduced, np.ones(len(vectors))])
    weights = nnls(system, np.eye(len(system))[-1], maxiter=100 * len(vectors))[0]
    return unit * float(np.linalg.norm(reduced @ weights) / weights.sum())
