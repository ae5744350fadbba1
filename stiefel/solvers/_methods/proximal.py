"""The manifold proximal gradient method."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..._numerics.vectors import dot, norm
from ...manifolds._orthonormal import OrthonormalGeometry
from ...penalties import L1, _Norm
from .._goal import Goal, Iterate, Iterates
from .._model import Model, Point
from .._objective import Objective
from .._result import Status
from .._space import Parts, Space
from .line_search import BLUR
from .subproblem import restore, tangent_prox, without_dust

_WINDOW = 10  # a step must fall below the highest of so many past values
_MANY = 12  # columns


@dataclass(slots=True)
class _AimedPoint(Point):
    """A point whose `grad_norm` is ‖V‖/t for the proximal gradient step V of size t."""

    t: float = 0.0


class PenalizedModel(Model):
    """An objective with a penalty, or None, on each part. Values include the penalties.

    Attributes:
        pull: a bound on the norm of the penalties' subgradients.
        subgradients: those of the last step, part by part.
    """

    smooth = False

    def __init__(
        self,
        objective: Objective,
        space: Space,
        x0: Parts,
        penalties: Sequence[_Norm | None],
    ) -> None:
        super().__init__(objective, space, x0)
        self.penalties = penalties
        self.subgradients: Parts = list(map(torch.zeros_like, x0))
        self.multipliers: list[Tensor | None] = [None] * len(penalties)
        pairs = zip(penalties, self.x0, strict=True)
        self.pull = math.hypot(*(h._pull(x) for h, x in pairs if h))

    def evaluate(self, x: Parts, graph: bool = False) -> Point:
        point = super().evaluate(x)
        point.fun += sum(float(h(a)) for h, a in zip(self.penalties, x, strict=True) if h)
        return point

    def calibrate(self, point: Point, among: bool = True) -> None:
        super().calibrate(point)
        # A huge weight only holds its entry at zero, and must not make the tolerance huge.
        pull = min(self.pull, 10 * norm(self.space.flatten(self.subgradients)))
        self.scale += pull
        self.curved += pull
        self.steepness += pull

    def grad_norm(self, x: Parts, covector: Tensor) -> float:
        return norm(covector)  # the proximal map knows no other metric

    def aim(self, point: Point, t: float) -> tuple[Parts, Parts]:
        """The end Y of the proximal gradient step of size `t`, and a subgradient at Y."""
        ends, subgradients = [], []
        for i, (factor, x, g) in enumerate(self.space.each(point.x, point.egrad)):
            penalty = self.penalties[i]
            constraint = None if penalty is None else factor.linearize(x)
            if penalty is None or constraint is None:
                z = x - t * factor.tangent(x, factor.cotangent(x, g))
                y = z if penalty is None else penalty.prox(z, t)
            else:
                y, z, self.multipliers[i] = tangent_prox(
                    constraint, penalty, x, g, t, self.multipliers[i]
                )
            ends.append(y)
            subgradients.append(z * 0 if penalty is None else penalty._subgradient(z, t))
        return ends, subgradients

    def finish(self, point: Point) -> Point:
        """A point beside `point` that is on the manifold and has exact zeros.

        A step's end has the zeros but is ‖V‖² off the manifold, and the retraction fills them in.
        So this takes one more step, and returns to the manifold through the non-zeros alone.
        If no such step goes down, the one that rises least is worth it for its zeros.
        """
        assert isinstance(point, _AimedPoint)
        allowed = max(64 * self.objective.eps, 4 * self.space.residual(point.x))
        candidates = []
        for t in (point.t / 4**k for k in range(8)):
            ends, parts = self.aim(point, t)[0], []
            for factor, h, x, y in zip(
                self.space.factors, self.penalties, point.x, ends, strict=True
            ):
                if h is None:
                    parts.append(factor.move(x, y - x))
                else:
                    parts.append(
                        y if factor.linear else restore(factor, y, partial(without_dust, h))
                    )
            if self.space.residual(parts) <= allowed and (sparse := self.evaluate(parts)).finite:
                sparse.grad_norm = point.grad_norm
                if sparse.fun <= point.fun + BLUR * self.noise:
                    return sparse
                if _zeros(parts) > _zeros(point.x):
                    candidates.append(sparse)
        return min(candidates, key=lambda candidate: candidate.fun, default=point)


def suits(penalties: Sequence[_Norm | None] | None, space: Space, x: Parts) -> bool:
    """Whether this method is likely to be quicker than rounds of a smooth one.

    Of many sparse orthonormal columns some barely overlap, so the subproblem is nearly singular.
    """
    if penalties is None:
        return False
    return not any(
        isinstance(h, L1) and isinstance(factor, OrthonormalGeometry) and min(a.shape[-2:]) >= _MANY
        for h, factor, a in zip(penalties, space.factors, x, strict=True)
    )


def _zeros(parts: Parts) -> int:
    return sum(int((x == 0).sum()) for x in parts)


def proximal(model: PenalizedModel, goal: Goal) -> Iterates:
    """ManPG (Chen, Ma, So and Zhang, 2020), with Barzilai–Borwein sizes and a non-monotone search.

    The sizes come from the objective's gradient plus a subgradient of the penalty, which has no
    curvature of its own but adds to the multiplier of the manifold's.
    """
    space = model.space
    point = model.evaluate(model.x0)
    if not point.finite:
        yield Iterate(point)
        return
    values = deque([point.fun], maxlen=_WINDOW)
    ceiling = point.fun
    t: float | None = None
    short = False
    while True:
        x = space.flatten(point.x)
        # So long a step would move a point by its own norm if nothing cancelled.
        unit = max(model.size, norm(x)) / (norm(point.egrad) + model.pull or 1.0)
        t = 0.2 * unit if t is None else min(t, 1000 * unit)
        ends, model.subgradients = model.aim(point, t)
        y, subgradient = space.flatten(ends), space.flatten(model.subgradients)
        # These two agree, except that a very short step is lost in rounding.
        covector = space.cotangent(point.x, point.egrad + subgradient)
        measure = max(norm(y - x) / t, norm(covector))
        yield Iterate(_AimedPoint(point.x, point.fun, point.egrad, point.covector, measure, t=t))

        trial = _backtrack(model, point, space.tangent(point.x, y - x), t, ceiling)
        if isinstance(trial, Status):
            yield Iterate(point, moved=False, stuck=True, failure=trial)
            return
        change = space.cotangent(trial.x, trial.egrad + subgradient) - covector
        change = torch.where(y == 0, 0, change)
        s = space.flatten(trial.x) - x
        sy, short = abs(dot(s, change)), not short
        t = 2 * t if sy == 0 else sy / norm(change) / norm(change) if short else dot(s, s) / sy
        point = trial
        values.append(point.fun)
        ceiling = min(ceiling, max(values))  # or the allowance for rounding would add up


def _backtrack(
    model: Model, point: Point, step: Tensor, t: float, reference: float
) -> Point | Status:
    length = norm(step)
    failure = Status.STALLED
    share = 1.0 if length <= model.longest else model.longest / length
    shortest = min(length / 2, model.objective.eps * norm(model.space.flatten(point.x)))
    while share * length > shortest and share > 1e-40:
        trial = model.move(point, step * share)
        if not trial.finite:
            failure = Status.NON_FINITE
        elif trial.fun <= reference + BLUR * model.noise - 1e-4 * share * length * length / t:
            return trial
        share /= 4
    return failure
