"""Further equations and inequalities, by the augmented Lagrangian method.

With the constraints c = 0 and c ≥ 0, each round minimizes f + Σ(λ̃² − λ²)/2ρ, where λ̃ is λ − ρc,
and for an inequality at least zero. λ̃ is the next λ (Nocedal and Wright, 2006, chapter 17).
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._numerics.vectors import dot, norm
from ._goal import Goal
from ._model import Model
from ._objective import Objective
from ._outcome import Outcome
from ._result import Status
from ._space import Parts, Space
from ._unknowns import Function, Unknowns

_ROUNDS = 60
_SHIFT = 1e-3


@dataclass
class _Condition:
    """One of the user's dicts. The last three fields have a number for each of its values.

    Attributes:
        spread: about how much the value changes over the size of x, which is its unit.
    """

    name: str
    equality: bool
    fun: Function
    jac: Function | None
    multiplier: Any = None
    rho: Any = None
    spread: Any = None

    def estimate(self, values: Tensor) -> Tensor:
        shifted = self.multiplier - self.rho * values
        return shifted if self.equality else shifted.clamp_min(0)

    def violation(self, values: Tensor) -> Tensor:
        return values.abs() if self.equality else (-values).clamp_min(0)

    def follow(self, values: Tensor, spread: Tensor) -> bool:
        """Rescale the values whose spread has changed tenfold, and say whether there were any.

        Too large a ρ would hide the objective below the penalty's rounding, and too small a one
        leaves a violation. A spread may rightly vanish with its violation, as that of x² = 0 does.
        """
        steeper = spread > 10 * self.spread
        flatter = (spread < self.spread / 10) & (self.violation(values) > _SHIFT * spread)
        spread = torch.where(steeper | flatter, spread, self.spread)
        self.rho, self.spread = self.rho * (self.spread / spread) ** 2, spread
        self.multiplier = self.multiplier.masked_fill(steeper, 0)
        return bool((steeper | flatter).any())


class Augmented(Objective):
    """The user's objective with the constraints' terms."""

    def __init__(self, *arguments: Any, constraints: Any) -> None:
        super().__init__(*arguments)
        listed = [constraints] if isinstance(constraints, Mapping) else list(constraints)
        self.conditions = [
            _read(c, f"constraints[{i}]", self.unknowns) for i, c in enumerate(listed)
        ]
        self.plain, self.weighted = self.fun, False
        if self.autograd:
            self.fun = self._with_terms

    def evaluate(self, x: Parts, graph: bool = False) -> Any:
        value, grads, product = super().evaluate(x, graph)
        if self.autograd or not self.weighted or not math.isfinite(value):
            return value, grads, product
        for condition in self.conditions:
            with torch.enable_grad():
                leaves = [a.detach().requires_grad_(not self.unknowns.numpy) for a in x]
                values = self._values(condition, self._packed(leaves))
            value += float(_term(condition, values.detach()))
            pulled = self._pull_back(condition, leaves, values, condition.estimate(values.detach()))
            grads = [g - p for g, p in zip(grads, pulled, strict=True)]
        return value, grads, None

    def values(self, x: Parts) -> list[Tensor]:
        return [self._values(c, self.unknowns.export(x)).detach() for c in self.conditions]

    def _packed(self, x: Parts) -> Any:
        return self.unknowns.export(x) if self.unknowns.numpy else self.unknowns.pack(list(x))

    def _with_terms(self, x: Any) -> Any:
        value = self.plain(x)
        if not self.weighted:  # a part of x may be in the constraints alone
            return value + 0 * sum(self._values(c, x).sum() for c in self.conditions)
        return value + sum(_term(c, self._values(c, x)) for c in self.conditions)

    def _values(self, condition: _Condition, x: Any) -> Tensor:
        values, like = condition.fun(x), self.unknowns.start[0]
        if isinstance(values, list | tuple) and any(isinstance(v, Tensor) for v in values):
            values = torch.cat([torch.as_tensor(v, device=like.device).ravel() for v in values])
        values = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
        if not values.numel():
            raise ValueError(f"{condition.name} gives no values: leave it out")
        if values.is_complex() or values.dtype == torch.bool:
            raise TypeError(
                f"{condition.name} must give real numbers: c(x) for c(x) = 0 or c(x) ≥ 0"
            )
        parts = x if self.unknowns.several else [x]
        if getattr(parts[0], "requires_grad", False) and not values.requires_grad:
            raise ValueError(
                f"the value of {condition.name} is detached from x: use only torch operations"
            )
        return values.to(like.device, like.dtype.to_real())

    def _pull_back(self, condition: _Condition, x: Parts, values: Tensor, weights: Tensor) -> Parts:
        if not self.unknowns.numpy:
            return torch.autograd.grad(values, x, weights, materialize_grads=True)
        assert condition.jac is not None
        found = condition.jac(self._packed(x))
        pulled = []
        for jacobian, a in zip(found if self.unknowns.several else [found], x, strict=True):
            if np.size(jacobian) != values.numel() * a.numel():
                raise ValueError(
                    f"the jac of {condition.name} has shape {np.shape(jacobian)}: it needs "
                    f"{a.numel()} entries for each of its {values.numel()} values"
                )
            rows = torch.from_numpy(np.array(jacobian)).to(a.dtype).reshape(values.numel(), -1)
            pulled.append((weights.reshape(-1).to(a.dtype) @ rows).view(a.shape))
        return pulled


def _term(condition: _Condition, values: Tensor) -> Tensor:
    """(λ̃² − λ²)/2ρ, in a form that doesn't cancel."""
    c = values if condition.equality else values.clamp(max=condition.multiplier / condition.rho)
    return (c * (condition.rho / 2 * c - condition.multiplier)).sum()


def _read(given: Any, name: str, unknowns: Unknowns) -> _Condition:
    keys = {"type", "fun", "jac", "args"}
    if (
        not isinstance(given, Mapping)
        or given.get("type") not in ("eq", "ineq")
        or given.keys() - keys
    ):
        raise ValueError(
            f'{name} must be a dict as in SciPy, with "type" ("eq" or "ineq"), "fun", and perhaps '
            f'"jac" and "args", not {given!r:.80}'
        )
    if unknowns.numpy and given.get("jac") is None:
        raise TypeError(f'x0 is a NumPy array, which autograd can\'t follow: give {name} a "jac"')
    extra = tuple(given.get("args", ()))

    def adapted(key: str) -> Function:
        return unknowns.adapt(given.get(key), f'{name}["{key}"]', 1, extra)

    return _Condition(
        name, given["type"] == "eq", adapted("fun"), adapted("jac") if unknowns.numpy else None
    )


def satisfy(
    objective: Augmented, model: Model, goal: Goal, descend: Callable[[Parts, Goal], Outcome]
) -> Outcome:
    """Rounds of `descend` from the model's start. The outcome has the objective's own value."""
    objective.weighted = False
    conditions, x = objective.conditions, model.x0
    _set_scales(objective, model)
    objective.weighted = True
    allowed, left = 1e-10 if objective.eps < 1e-10 else 1e-5, goal.max_iter
    error, growth, met = 1.0, 1.0, False
    for _ in range(_ROUNDS):
        # Early rounds need only be as exact as their multipliers are.
        slack = max(1.0, min(1e6, 1e-2 * error / allowed)) if error > 100 * allowed else 1.0
        end = descend(x, replace(goal, max_iter=left, slack=slack))
        x, left, previous = end.point.x, left - end.nit, error
        values, error = objective.values(x), 0.0
        spreads = _spreads(objective, model.space, x)
        for condition, found, spread in zip(conditions, values, spreads, strict=True):
            estimate = condition.estimate(found)
            # A start that was far too large must not make the tolerance so.
            spread = spread.clamp(1e-3 * condition.spread, condition.spread)
            change = ((estimate - condition.multiplier).abs() / condition.rho / spread).max().item()
            error, condition.multiplier = max(error, change), estimate
        if end.status not in (Status.CONVERGED, Status.STALLED):
            break
        rescaled = any(list(map(_Condition.follow, conditions, values, spreads)))
        met = error <= allowed and slack == 1 and not rescaled
        if met or growth > 1e8:
            break
        if error > max(0.2 * previous, allowed) and not rescaled:
            growth *= 4
            for condition in conditions:
                condition.rho = 4 * condition.rho
    pairs = zip(conditions, values, strict=True)
    violation = max(condition.violation(found).max().item() for condition, found in pairs)
    if not met and end.status in (Status.CONVERGED, Status.STALLED):
        note = (
            f"the constraints are not met: the largest violation is {violation:.1e}. They may "
            "contradict each other, or need another start (restarts=) or double precision"
        )
        end = end._replace(status=Status.STALLED, note=note)
    objective.weighted = False
    point = replace(end.point, fun=objective.evaluate(x)[0])
    return end._replace(
        point=point,
        multipliers=[condition.multiplier for condition in conditions],
        violation=violation,
        feasible=error <= 1e3 * allowed,
    )


def _set_scales(objective: Augmented, model: Model) -> None:
    """Choose each ρ so that a violation of a value's own size outweighs the objective."""
    x, space = model.x0, model.space
    for condition, values in zip(objective.conditions, objective.values(x), strict=True):
        if not values.isfinite().all():
            raise ValueError(
                f"{condition.name} is NaN or infinite at the start: leave out a bound that is "
                "infinite, or start elsewhere"
            )
    grads = objective.evaluate(x)[1]
    shifted = _shifted(space, x, 0)
    change = space.flatten(objective.evaluate(shifted)[1]) - space.flatten(grads)
    bending = abs(dot(change, space.flatten(shifted) - space.flatten(x))) / _SHIFT**2
    slope = sum(norm(g) * (norm(a) or 1.0) for g, a in zip(grads, x, strict=True))
    size = slope + (bending if math.isfinite(bending) else 0.0)
    for condition, spread in zip(objective.conditions, _spreads(objective, space, x), strict=True):
        condition.spread, condition.multiplier = spread, torch.zeros_like(spread)
        condition.rho = 10 * (size or 1.0) / spread / spread


def _spreads(objective: Augmented, space: Space, x: Parts) -> list[Tensor]:
    """How much each value changes as a part of `x` changes by its own norm, or 1 if by nothing.

    That goes by its slope. Where it is flat, it goes by a long move, up to the value's own size.
    """
    here, flat = objective.values(x), space.flatten(x)
    near = [_shifted(space, x, seed) for seed in range(4)]
    steps = [space.tangent(x, space.flatten(point) - flat) for point in near]
    far = [space.move(x, v * ((norm(flat) or 1.0) / (norm(v) or 1.0))) for v in steps]

    def changes(points: list[Parts]) -> Iterator[Tensor]:
        for start, *ends in zip(here, *map(objective.values, points), strict=True):
            yield (torch.stack(ends) - start).nan_to_num(0.0, 0.0, 0.0).abs().amax(0)

    each = zip(here, changes(near), changes(far), strict=True)
    found = [torch.maximum(short / _SHIFT, long.fmin(value.abs())) for value, short, long in each]
    return [torch.where(spread > 0, spread, 1) for spread in found]


def _shifted(space: Space, x: Parts, seed: int) -> Parts:
    """Each entry moved by a share of its part's norm, but no part by more than a tenth of it."""
    flat = space.flatten(x)
    noises = space.split(space.jitter(flat, seed))
    shares = (min(_SHIFT, 0.1 / math.sqrt(a.numel())) for a in x)
    return [a + n * (s * (norm(a) or 1.0)) for a, n, s in zip(x, noises, shares, strict=True)]
