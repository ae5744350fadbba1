"""Wen and Yin's curvilinear search."""

from ..._numerics.vectors import dot
from .._goal import Goal, Iterate, Iterates
from .._model import Model
from .._result import Status
from .line_search import search

_MEMORY = 0.85


def bb(model: Model, goal: Goal) -> Iterates:
    """Gradient steps of the two Barzilai–Borwein lengths in turn (Wen and Yin, 2013, algorithm 2).

    A step must fall below a running mean of the past values (Zhang and Hager, 2004).
    """
    point = model.evaluate(model.x0)
    yield Iterate(point)
    t: float | None = None
    grad = model.space.vector(point.x, point.covector)
    mean, weight = point.fun, 1.0
    short = False
    while True:
        step = search(model, point, -grad, t, reference=max(mean, point.fun))
        if isinstance(step, Status):
            yield Iterate(point, moved=False, stuck=True, failure=step)
            return
        old, point = point, step.point
        yield Iterate(point)
        old_grad, grad = grad, model.space.vector(point.x, point.covector)
        # With s = −t·grad and y the gradient's change: ⟨s, s⟩/⟨s, y⟩, then ⟨s, y⟩/⟨y, y⟩.
        square = old.grad_norm * old.grad_norm
        ss = step.t * step.t * square
        sy = abs(step.t * (step.slope + square))
        yy = dot(point.covector - old.covector, grad - old_grad) if short else 0.0
        t = None if sy == 0 else sy / yy if yy > 0 else ss / sy
        weight = _MEMORY * weight + 1
        mean += (point.fun - mean) / weight
        short = not short
