"""The check that a manifold's methods agree with each other, and with autograd."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._numerics.vectors import dot, gaussian, norm
from ..manifolds import Manifold
from ..manifolds.base import BuiltIn, Geometry, geometry_of
from ._report import CheckError, Report, checking, slope_of


def check_manifold(
    manifold: Manifold,
    *shape: int | Sequence[int],
    dtype: torch.dtype = torch.float64,
    device: torch.device | str | None = None,
    gradients: bool = True,
) -> Report:
    """Check that a manifold's methods agree with each other, or raise `CheckError`.

    They are tried at a random point of the given shape: `check_manifold(Sphere(), 5, 3)`. With
    `gradients`, autograd's derivatives of them are checked too.
    """
    if not isinstance(manifold, Manifold):
        raise TypeError(f"manifold must be an instance such as Stiefel(), not {manifold!r}")
    if not shape or any(isinstance(size, Tensor) for size in shape):
        raise TypeError("check_manifold needs the shape of a point: check_manifold(m, 5, 3)")
    generator = torch.Generator().manual_seed(0)
    with checking() as report:
        x = manifold.random(*shape, dtype=dtype, device=device, generator=generator)
        draw = partial(gaussian, x, generator)
        _manifold(report, _Guarded(manifold, report), x, draw)
        if not report.failures:
            _optional_names(report, manifold, x, draw)
        if not report.failures:
            v = draw()
            v = manifold.tangent(x, v * (0.2 * (norm(x) or 1.0) / norm(v)))
            if has_geodesics := _has_geodesics(manifold, x):
                _geodesics(report, manifold, x, v)
            if gradients:
                _gradients(report, manifold, x, v, draw, has_geodesics)
    return report


class _Guarded:
    """Wraps a manifold, and fails if a method changes its arguments or returns a wrong tensor."""

    def __init__(self, manifold: Manifold, report: Report) -> None:
        self.manifold, self.report = manifold, report

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        def method(*arguments: Tensor) -> Tensor:
            x, copies = arguments[0], [a.clone() for a in arguments]
            answer = getattr(self.manifold, name)(*copies)
            real = name in ("residual", "inner")
            wanted = (x.shape[:-2], x.dtype.to_real()) if real else (x.shape, x.dtype)
            if not isinstance(answer, Tensor) or (answer.shape, answer.dtype) != wanted:
                fault = f"must return a tensor of shape {tuple(wanted[0])} and dtype {wanted[1]}"
            elif not all(map(torch.equal, arguments, copies)):
                fault = "changes its arguments"
            elif not answer.isfinite().all():
                fault = "returns NaN or infinite values"
            else:
                return answer
            self.report.failures.append(f"{name} {fault}")
            raise CheckError(self.report)

        return method


def _manifold(report: Report, m: _Guarded, x: Tensor, draw: Callable[[], Tensor]) -> None:
    eps = torch.finfo(x.dtype).eps
    allowed, size = 10 * eps ** (2 / 3), norm(x) or 1.0

    def on(name: str, y: Tensor) -> None:
        residual = float(m.residual(y).abs().max())
        report._error(name, residual, allowed, f"{name} gives a point with a residual")

    def same(name: str, a: Tensor, b: Tensor, cause: str, unit: float = size) -> None:
        report._error(name, norm(a - b) / unit, allowed, cause)

    g, h = (a * (size / norm(a)) for a in (draw(), draw()))
    on("random", x)
    on("project", nearest := m.project(x + g))
    same("project at a point", m.project(x), x, "project moves a point of the manifold")
    if norm(x + g - nearest) > 1e-3 * size and not m.residual(x + g).max() > allowed:
        report.failures.append("residual is not positive at a point that project moves")

    u, v = m.tangent(x, g), m.tangent(x, h)
    same("tangent twice", m.tangent(x, v), v, "tangent is not a projection")
    same("tangent of a sum", m.tangent(x, g - 2 * h), u - 2 * v, "tangent is not linear")
    away = slope_of(lambda t: norm(m.project(x + t * v) - x - t * v), eps * size, eps)
    report._slope("tangent", away, 2, "tangent gives a vector that leaves the manifold")

    on("retract", y := m.retract(x, v / 2))
    same("retract of zero", m.retract(x, 0 * v), x, "retract moves a point along a zero vector")
    aside = slope_of(lambda t: norm(m.retract(x, t * v) - x - t * v), eps * size, eps)
    report._slope("retract", aside, 2, "retract does not set out along its vector")

    carried = m.transport(x, y, u)
    same("transport", m.tangent(y, carried), carried, "transport gives no tangent vector")
    same("transport in place", m.transport(x, x, u), u, "transport from x to x changes a vector")

    if norm(u) > allowed * size:  # or else the manifold is a set of isolated points
        squares, gradient = m.inner(x, u, u), m.gradient(x, g)
        if not (squares > 0).all():
            report.failures.append("inner is not positive")
        unit = norm(squares) + norm(m.inner(x, v, v)) or 1.0
        same("inner", m.inner(x, u, v), m.inner(x, v, u), "inner is not symmetric", unit)
        tangent = m.tangent(x, gradient)
        same("gradient", tangent, gradient, "gradient is not tangent", norm(gradient) or 1.0)
        gap = max(abs(float(m.inner(x, gradient, w).sum()) - dot(g, w)) for w in (u, v))
        cause = "gradient does not match inner: inner(x, gradient(x, g), v) must be Re⟨g, v⟩"
        report._error("gradient and inner", gap / size**2, allowed, cause)


def _optional_names(report: Report, m: Manifold, x: Tensor, draw: Callable[[], Tensor]) -> None:
    """Check those of `supports_batches`, `weingarten` and `equations` that the manifold has."""
    geometry, size, eps = geometry_of(m), norm(x) or 1.0, torch.finfo(x.dtype).eps
    g = draw()
    v = m.tangent(x, g * (size / norm(g)))

    def same(name: str, a: Tensor, b: Tensor, unit: float, cause: str) -> None:
        error = norm(a - b) / unit if a.shape == b.shape else math.inf
        report._error(name, error, 10 * eps**0.5, cause)

    if m.supports_batches and x.ndim >= 2:
        y, vectors = m.retract(x, v), (v, draw())
        for name, arguments in (
            ("tangent", [(x, y), vectors]),
            ("retract", [(x, y), (v, m.transport(x, y, v))]),
            ("residual", [(x + v, y + vectors[1])]),
        ):
            method = getattr(m, name)
            alone = torch.stack(list(map(method, *arguments)))
            together = method(*map(torch.stack, arguments))
            cause = f"supports_batches is set, and {name} mixes the matrices of a batch"
            same(f"{name} of a batch", together, alone, max(norm(alone), size), cause)
    if "weingarten" in geometry.overridden:
        g = draw()
        normal = g - geometry.cotangent(x, g)
        wanted = geometry.cotangent(x, Geometry.bending(geometry, x, normal)(v))
        found = geometry.cotangent(x, m.weingarten(x, v, normal))
        same("weingarten", found, wanted, norm(g), "weingarten is not the derivative of tangent")
    if "equations" in geometry.overridden:
        linearization = geometry.linearize(x)
        assert linearization is not None
        value, unit = m.equations(x), size * linearization.gain**0.5
        same("equations", value, 0 * value, unit, "equations is not zero at a point")
        cause = "equations changes along a tangent vector"
        same("equations along a tangent", linearization.apply(v), 0 * value, unit, cause)


def _geodesics(report: Report, m: Manifold, x: Tensor, v: Tensor) -> None:
    """Check `exp` and `log` along a short tangent vector `v`."""
    eps, size = torch.finfo(x.dtype).eps, norm(x) or 1.0
    allowed, y = 10 * eps ** (2 / 3), m.exp(x, v)
    report._error("exp", float(m.residual(y).max()), allowed, "exp gives a point with a residual")
    aside = slope_of(lambda t: norm(m.exp(x, t * v) - x - t * v), eps * size, eps)
    report._slope("exp", aside, 2, "exp does not set out along its vector")
    if report.failures:
        return
    report._error("log", norm(m.log(x, y) - v) / size, allowed, "log does not undo exp")
    half = m.exp(x, v / 2)
    gap = norm(m.log(half, x) + m.log(half, y)) / size
    report._error("geodesic", gap, allowed, "exp is no geodesic: its midpoint is not halfway")


def _gradients(
    report: Report,
    m: Manifold,
    x: Tensor,
    v: Tensor,
    draw: Callable[[], Tensor],
    has_geodesics: bool,
) -> None:
    """Check autograd against central differences, at a point and a zero vector, and elsewhere."""
    eps, size, y = torch.finfo(x.dtype).eps, norm(x) or 1.0, m.retract(x, v)
    g, h = (a * (0.1 * size / norm(a)) for a in (draw(), draw()))
    u = m.tangent(x, g)

    curves: dict[str, Callable[[Any], Tensor]] = {
        "project at a point": lambda t: m.project(x + t * g),
        "project": lambda t: m.project(x + h + t * g),
        "retract at a zero vector": lambda t: m.retract(x, t * u),
        "retract": lambda t: m.retract(x, v + t * u),
        "tangent": lambda t: m.tangent(x + t * u, h + t * g),
        "gradient": lambda t: m.gradient(x + t * u, h + t * g),
        "inner": lambda t: m.inner(x + t * u, v + t * u, u),
        "transport": lambda t: m.transport(x, y + t * m.tangent(y, g), v + t * u),
    }
    if has_geodesics:
        curves["exp at a zero vector"] = lambda t: m.exp(x, t * u)
        curves["exp"] = lambda t: m.exp(x, v + t * u)
        curves["log at the same point"] = lambda t: m.log(x, x + t * u)
        curves["log"] = lambda t: m.log(x + t * u, y)
    reach = eps ** (1 / 3)
    for name, curve in curves.items():
        wanted = (curve(reach) - curve(-reach)) / (2 * reach)
        weights = gaussian(wanted, torch.Generator().manual_seed(1))
        found = _derivative(curve, weights)
        if found is not None:
            unit = norm(weights) * (norm(wanted) + norm(curve(0.0)) + 0.1 * size)
            error = abs(found - dot(weights, wanted)) / unit
            cause = f"autograd's gradient of {name} is wrong (gradients=False skips this)"
            report._error(f"gradient of {name}", error, 30 * eps ** (2 / 3), cause)


def _derivative(curve: Callable[[Tensor], Tensor], weights: Tensor) -> float | None:
    """Autograd's derivative of ⟨weights, curve(t)⟩ at zero, or None if autograd refuses."""
    t = weights.real.new_zeros(()).requires_grad_()
    with torch.enable_grad():
        try:
            value = (weights.conj() * curve(t)).real.sum() + 0 * t
            return torch.autograd.grad(value, t)[0].item()
        except RuntimeError:
            return None


def _has_geodesics(m: Manifold, x: Tensor) -> bool:
    """Whether to check `exp` and `log`. A subclass that changes the geometry must define both."""
    overridden = geometry_of(m).overridden
    if overridden or not isinstance(m, BuiltIn):
        return {"exp", "log"} <= overridden
    try:
        m.log(x, x)
    except NotImplementedError:
        return False
    return True
