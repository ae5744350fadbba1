"""Checks of an objective's gradient and Hessian."""

from typing import Any

import torch
from torch import Tensor

from .._numerics.vectors import dot, gaussian, norm
from ..manifolds import Manifold, Stiefel
from ..solvers._model import Model, Point
from ..solvers._objective import Objective
from ..solvers._space import Space
from ..solvers._starts import on_manifold
from ..solvers._unknowns import Function, Unknowns
from ._report import CheckError, Report, checking, slope_of

_STIEFEL = Stiefel()


def check_gradient(
    fun: Function,
    x: Any,
    manifold: Manifold | tuple[Manifold, ...] = _STIEFEL,
    *,
    jac: Function | bool | None = None,
) -> Report:
    """Check that f(R(tV)) − f(X) − t⟨grad f, V⟩ has slope 2, or raise `CheckError`.

    The arguments are those of `minimize`. Without `jac`, this checks autograd's gradient.
    """
    with checking() as report:
        _gradient(report, *_prepare(fun, x, manifold, jac, None))
    return report


def check_hessian(
    fun: Function,
    x: Any,
    manifold: Manifold | tuple[Manifold, ...] = _STIEFEL,
    *,
    jac: Function | bool | None = None,
    hessp: Function | None = None,
) -> Report:
    """Check the gradient, and that the Hessian is symmetric and its model has slope 3.

    The arguments are those of `minimize`. It raises `CheckError` on failure.
    """
    with checking() as report:
        model, point = _prepare(fun, x, manifold, jac, hessp)
        _gradient(report, model, point)
        if not report.failures:
            _hessian(report, model, point)
    return report


def _prepare(fun: Any, x: Any, manifold: Any, jac: Any, hessp: Any) -> tuple[Model, Point]:
    unknowns = Unknowns(x, manifold)
    start = list(map(on_manifold, unknowns.manifolds, unknowns.start))
    model = Model(Objective(unknowns, fun, jac, hessp), Space(unknowns.manifolds, start), start)
    point = model.evaluate(start, graph=True)
    if not point.finite:
        raise CheckError(Report(failures=["the objective or its gradient is not finite at x"]))
    model.calibrate(point)
    return model, point


def _directions(model: Model, point: Point) -> list[Tensor]:
    """Two random tangent vectors, and the gradient: in many dimensions they all but miss it."""
    generator = torch.Generator().manual_seed(1)
    vectors = [gaussian(point.egrad, generator), gaussian(point.egrad, generator)]
    if point.grad_norm > model.objective.eps**0.5 * model.scale:
        vectors.append(point.covector / norm(point.covector))
    vectors = [model.space.tangent(point.x, v) for v in vectors]
    # With both signs, the error's even and odd terms can't cancel.
    return [v * (s * model.size / norm(v)) for v in vectors if norm(v) > 1e-3 for s in (1, -1)]


def _gradient(report: Report, model: Model, point: Point) -> None:
    models = [(v, dot(point.covector, v)) for v in _directions(model, point)]

    def error(t: float) -> float:
        return sum(abs(model.move(point, t * v).fun - point.fun - t * a) for v, a in models)

    slope = slope_of(error, model.noise, model.objective.eps)
    report._slope("gradient", slope, 2, "the gradient is wrong, or fun is not smooth at x")
    if model.objective.eps * abs(point.fun) > 1e-3 * model.scale * model.size > 0:
        report.failures.append("rounding hides the changes of fun: check in double precision")


def _hessian(report: Report, model: Model, point: Point) -> None:
    space, hessian, eps = model.space, model.hessian(point), model.objective.eps
    pairs = [(v, hessian(v)) for v in _directions(model, point)]

    def error(t: float) -> float:
        total = 0.0
        for v, hv in pairs:
            # The nearest point is a retraction of second order, which not every `retract` is.
            parts = space.each(point.x, t * v)
            value = model.evaluate([m.project(x + step) for m, x, step in parts]).fun
            total += abs(value - point.fun - t * dot(point.covector, v) - t * t / 2 * dot(hv, v))
        return total

    report._slope("hessian", slope_of(error, model.noise, eps), 3, "the Hessian is wrong")
    size = model.size * (model.scale + sum(norm(hv) for _, hv in pairs)) or 1.0
    gaps = [abs(dot(u, hv) - dot(hu, v)) / size for u, hu in pairs for v, hv in pairs]
    report._error("symmetry", max(gaps, default=0), 10 * eps**0.5, "the Hessian is not symmetric")
