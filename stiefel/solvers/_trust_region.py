"""The Riemannian trust-region method."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ._line_search import BLUR
from ._problem import Iterates, Point, Problem
from ._result import Status
from ._vectors import dot, norm


class _Proposal(NamedTuple):
    step: Tensor
    decrease: float  # of the model
    radius: float  # the step's length in the preconditioner's norm
    on_boundary: bool


def trust_region(problem: Problem) -> Iterates:
    """Newton steps within a radius that follows the model's fit (Absil, Baker and Gallivan, 2007).

    An iteration ends with an accepted step. All its Hessian products use one gradient graph.
    """
    point = problem.evaluate(problem.x0, graph=True)
    yield point
    first = point.grad_norm
    descent = problem.precondition(point, point.covector)
    radius = problem.size / 8 * math.sqrt(abs(dot(point.covector, descent))) / norm(descent)
    failure = Status.STALLED
    while True:
        forcing = min(0.1, math.sqrt(point.grad_norm / first))
        proposal = _truncated_cg(problem, point, radius, forcing)
        length = norm(proposal.step)
        if not math.isfinite(length + proposal.decrease):
            return Status.NON_FINITE
        if length <= problem.objective.eps**2 * problem.size or proposal.decrease <= 0:
            return failure
        trial = problem.move(point, proposal.step, graph=True)
        decrease = point.fun - trial.fun
        if max(abs(decrease), proposal.decrease) <= BLUR * problem.noise:
            # Rounding hides the change of the value, which the trapezoid rule still gives.
            decrease = -dot(point.covector + trial.covector, proposal.step) / 2
        fit = decrease / proposal.decrease if trial.finite else -math.inf
        if fit < 0.25:
            radius = proposal.radius / 4
        elif fit > 0.75 and proposal.on_boundary and length < problem.longest:
            radius *= 2
        if not trial.finite:
            failure = Status.NON_FINITE
        if fit > 0.1:
            point.product, point, failure = None, trial, Status.STALLED
            yield point


def _truncated_cg(problem: Problem, point: Point, radius: float, forcing: float) -> _Proposal:
    """Steihaug and Toint's solution of the model problem (Conn, Gould and Toint, 2000, 7.5.1)."""
    hessian = problem.hessian(point)
    residual = point.covector
    z = problem.precondition(point, residual)
    rz = dot(residual, z)
    if not rz > 0:  # too small for any floating-point number
        return _Proposal(z * 0, 0.0, 0.0, False)
    enough = rz * max(forcing, problem.gtol / point.grad_norm / 2) ** 2
    step, direction = torch.zeros_like(z), -z
    # Inner products of the step and the direction, in the preconditioner's norm.
    ss, sd, dd = 0.0, 0.0, rz
    decrease = 0.0
    for _ in range(2 * len(z)):
        unit = 1 / math.sqrt(dd)  # H·d goes with the objective's square, and might overflow
        image = hessian(direction * unit)
        curvature = dot(direction, image) / unit
        t = rz / curvature if curvature > 0 else math.inf
        if not ss + t * (2 * sd + t * dd) < radius * radius:
            t = (math.sqrt(sd * sd + dd * max(radius * radius - ss, 0.0)) - sd) / dd
            decrease += t * (rz - t * curvature / 2)
            return _Proposal(step + direction * t, decrease, radius, True)
        step = step.add(direction, alpha=t)
        ss += t * (2 * sd + t * dd)
        decrease += t * rz / 2
        residual = problem.space.cotangent(point.x, residual.add(image, alpha=t / unit))
        z = problem.precondition(point, residual)
        rz, previous = dot(residual, z), rz
        if rz <= enough or problem.out_of_time():
            break
        beta = rz / previous
        direction = (direction * beta).sub_(z)
        sd, dd = beta * (sd + t * dd), rz + beta * beta * dd
    return _Proposal(step, decrease, math.sqrt(ss), False)
