"""The smooth function that one round minimizes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._numerics.numbers import Number
from ..._numerics.vectors import dot
from ...penalties import L1, L21, Box, Max
from .._model import Model, Point
from .._objective import Objective, Product
from .._space import Parts
from .._unknowns import Function, Unknowns
from .pieces import Piece
from .pull_backs import Differences


@dataclass
class Reading:
    """What one evaluation found: f, and each piece's values, next multiplier and smoothed value."""

    fun: float
    values: list[Tensor]
    estimates: list[Tensor]
    smoothed: list[float]


class Augmented(Objective):
    """f(x) + Σ env(c(x) + λ/ρ) − ‖λ‖²/2ρ over the pieces, for env(u) = min h(z) + ρ‖z − u‖²/2.

    Attributes:
        reading: of the last evaluation, or None if f was not finite.
        needs_every_part: whether it is a mistake that nothing depends on some part of x.
    """

    needs_every_part = True

    def __init__(
        self,
        unknowns: Unknowns,
        fun: Function | None,
        jac: Function | bool | None,
        precondition: Function | None,
        pieces: list[Piece],
    ) -> None:
        self.has_fun, self.pieces = fun is not None, pieces
        if fun is None:
            fun, jac = (lambda *_: 0.0), True if unknowns.numpy else None
        super().__init__(unknowns, fun, jac, None, precondition)
        self.twice = self.twice and all(
            piece.pull_back is None and type(piece.term) in (L1, L21, Max, Box) for piece in pieces
        )  # a user's proximal map may not suit autograd
        if any(isinstance(piece.pull_back, Differences) for piece in pieces):
            self.eps = self.eps**0.75  # which covers the differences' error, ε^(2/3), at a stall
        self.reading: Reading | None = None
        self.may_ignore_parts = bool(pieces)

    def evaluate(self, x: Parts, graph: bool = False) -> tuple[Number, Parts, Product | None]:
        if not self.pieces:
            if self.has_fun:
                return super().evaluate(x, graph)
            self.calls += 1
            return 0.0, list(map(torch.zeros_like, x)), None
        unknowns, graph, self.reading = self.unknowns, graph and self.twice, None
        with torch.enable_grad():
            leaves = x if unknowns.numpy else [a.detach().requires_grad_() for a in x]
            given = None if unknowns.numpy else unknowns.pack(unknowns.tensors(leaves))
            gradient = _Gradient(leaves)
            if not math.isfinite(fun := self._smooth_part(x, given, gradient)):
                gradient, graph = _Gradient(leaves), False
                fun = self._continued(x, gradient)
            if not math.isfinite(fun):
                return fun, [torch.full_like(a, torch.nan) for a in x], None
            reading = Reading(fun, [], [], [])
            for piece in self.pieces:
                c = piece.values(unknowns, leaves, given)
                estimate, smoothed = piece.respond(c if graph else c.detach())
                reading.values.append(c.detach())
                reading.estimates.append(estimate.detach())
                reading.smoothed.append(smoothed)
                if piece.part is not None:
                    units = unknowns.units
                    gradient.add(piece.part, estimate * units[piece.part] if units else estimate)
                elif piece.pull_back is not None:
                    gradient.add_all(piece.pull_back(x, estimate))
                else:
                    gradient.follow(c, estimate)
            grads = gradient.total(graph)
        if unused := [name for name, g in zip(unknowns.names, grads, strict=True) if g is None]:
            if self.needs_every_part:
                raise self.detached(unused)
            grads = [torch.zeros_like(a) if g is None else g for a, g in zip(x, grads, strict=True)]
        self.reading, product = reading, partial(self._product, grads, leaves) if graph else None
        return fun + sum(reading.smoothed), [g.detach() for g in grads], product

    def _smooth_part(self, x: Parts, given: Any, gradient: "_Gradient") -> float:
        """f(x), whose share goes into `gradient`."""
        if self.has_fun and not self.autograd:
            fun, grads, _ = super().evaluate(x)
            gradient.add_all(grads)
            return fun
        self.calls += 1
        if not self.has_fun:
            return 0.0
        fun = self.number(value := self.fun(given))
        if getattr(value, "requires_grad", False):
            gradient.follow(value, torch.ones_like(value))
        elif math.isfinite(fun):
            raise self.detached(self.unknowns.names)
        return fun

    def _continued(self, x: Parts, gradient: "_Gradient") -> float:
        """f along its tangent at the nearest point within the bounds on x, or NaN.

        The iterates cross a bound, which may be there since f is not defined beyond it.
        """
        unknowns = self.unknowns
        near = list(unknowns.times_units(x))
        for piece in self.pieces:
            if piece.part is not None and isinstance(piece.term, Box):
                near[piece.part] = piece.term.prox(near[piece.part])
        if all(map(torch.equal, inside := unknowns.over_units(near), x)):
            return math.nan
        fun, grads, _ = super().evaluate(inside)
        gradient.add_all(grads)
        return fun + sum(dot(g, a - b) for g, a, b in zip(grads, x, inside, strict=True))

    def values(self, x: Parts) -> list[Tensor]:
        return [piece.values(self.unknowns, x) for piece in self.pieces]

    def true_value(self, reading: Reading) -> tuple[float, float]:
        """The objective with its terms as they are, and the largest violation of a set."""
        fun, violation = reading.fun, 0.0
        for piece, c in zip(self.pieces, reading.values, strict=True):
            value = piece.term.value(c).item()
            if piece.is_set or value == math.inf:
                nearest = piece.term.prox(c, 1e-30)
                value = piece.term.value(nearest).nan_to_num(0.0, 0.0).item()
                violation = max(violation, (c - nearest).abs().max().item())
            fun += value
        return fun, violation

    @contextmanager
    def without_terms(self) -> Iterator[None]:
        pieces, self.pieces = self.pieces, []
        try:
            yield
        finally:
            self.pieces = pieces

    @contextmanager
    def stiffened(self, factor: float) -> Iterator[None]:
        """Multiply every ρ for a while."""
        saved = [piece.rho for piece in self.pieces]
        for piece in self.pieces:
            piece.rho = piece.rho * factor
        try:
            yield
        finally:
            for piece, rho in zip(self.pieces, saved, strict=True):
                piece.rho = rho

    def softened(self) -> AbstractContextManager[None]:
        """All but the plain Lagrangian f + Σ⟨λ, c⟩, in which the terms have no kinks."""
        return self.stiffened(1e-4 / max(piece.growth for piece in self.pieces))


class _Gradient:
    """A sum of known gradients, and of those that one pass of autograd gives."""

    def __init__(self, leaves: Parts) -> None:
        self.leaves = leaves
        self.parts: list[Any] = [None] * len(leaves)
        self.outputs: list[Tensor] = []
        self.weights: list[Tensor] = []

    def add(self, i: int, g: Tensor | None) -> None:
        if g is not None:
            self.parts[i] = g if self.parts[i] is None else self.parts[i] + g

    def add_all(self, grads: Sequence[Tensor | None]) -> None:
        for i, g in enumerate(grads):
            self.add(i, g)

    def follow(self, output: Tensor, weights: Tensor) -> None:
        """Add the gradient of Re⟨weights, output⟩."""
        self.outputs.append(output)
        self.weights.append(weights)

    def total(self, graph: bool) -> list[Any]:
        """The sum for each part, or None for one that nothing depends on."""
        if self.outputs:
            outputs, leaves, weights = self.outputs, self.leaves, self.weights
            self.add_all(
                torch.autograd.grad(outputs, leaves, weights, True, graph, allow_unused=True)
            )
        return self.parts


class AugmentedModel(Model):
    """Gives each point the `Reading` of its evaluation.

    Attributes:
        lowest: the least value that has been `shown`, and its point.
    """

    objective: Augmented
    lowest: tuple[Number, Point | None] = math.inf, None

    def evaluate(self, x: Parts, graph: bool = False) -> Point:
        point = super().evaluate(x, graph)
        point.reading = self.objective.reading
        return point

    def shown(self, point: Point) -> Number:
        """The value with each term as it is, and each constraint as the round sees it."""
        if (reading := point.reading) is None:
            return point.fun
        fun = reading.fun
        for piece, c, smoothed in zip(
            self.objective.pieces, reading.values, reading.smoothed, strict=True
        ):
            value = math.inf if piece.is_set else piece.term.value(c).item()
            fun += value if value < math.inf else smoothed
        if fun < self.lowest[0]:
            self.lowest = fun, replace(point, product=None)
        return fun
