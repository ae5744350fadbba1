"""Trust regions for many independent problems, each with its own radius, tolerance and status.

The rules are those of `_trust_region.py`, `_loop.py` and `_second_look.py`, with a column of
numbers for each Python number there. A finished problem drops out of all but `fun` itself.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._numerics.conjugates import Conjugates, dot
from .._numerics.vectors import gaussian
from ._lanczos import budget, lowest_curvature
from ._loop import TOLERANCE, Goal
from ._model import COARSEST, FLAT, has_one_span
from ._objective import Objective
from ._result import Status
from ._space import Parts
from ._stack import Local, Stack, choose, norm

STATUSES = list(Status)
_RUNNING = -1
_FEW = 0.1  # the share of the problems that no longer hold up the others' inner iterations
_PATIENCE = 8  # iterations without progress


class Ends(NamedTuple):
    """Where each problem has got to. All but `x` have one value a problem."""

    x: list[Tensor]
    fun: Tensor
    grad_norm: Tensor
    gtol: Tensor
    margin: Tensor  # the least change of the value that is not rounding
    status: Tensor  # an index of `STATUSES`
    imprecise: Tensor
    curvature: Tensor
    nit: Tensor


class Scales:
    """The sizes of a `Local`'s gradient and curvature, and its Hessian over a `unit` of them."""

    def __init__(self, local: Local) -> None:
        self.local, stack, hessian = local, local.stack, local.hessian()
        sizes, tiny = local.sizes(), torch.finfo(local.egrad.dtype).tiny
        rough = stack.map("tangent", local.x, local.random(0))  # which may have been all but normal
        probes = stack.map("tangent", local.x, rough).split(stack.sizes, 1)
        self.movable = sum(map(norm, probes)) > 100 * local.objective.eps
        curvatures = []
        for i, probe in enumerate(probes):
            alone = torch.cat(
                [p if k == i else torch.zeros_like(p) for k, p in enumerate(probes)], 1
            )
            image = local.clean(hessian(alone)).split(stack.sizes, 1)[i]
            curvatures.append((norm(image) / norm(probe)).nan_to_num(0.0, 0.0))
        self.size = torch.cat(sizes, 1).norm(dim=1, keepdim=True)
        self.curved = dot(torch.cat(curvatures, 1), torch.cat(sizes, 1))
        self.scale = self.curved + norm(local.egrad)
        self.unit = (self.scale / self.size).clamp_min(tiny)
        self.hessian = lambda v: hessian(v) / self.unit
        self.weights = None
        if len(probes) > 1:
            top = torch.cat(curvatures, 1).amax(1, keepdim=True)
            ratios = [torch.where(c > 0, top / c, 1) for c in curvatures]
            self.weights = torch.cat(
                [r.expand(-1, n) for r, n in zip(ratios, stack.sizes, strict=True)], 1
            )
        self.plain = stack.isotropic and self.weights is None

    def precondition(self, covector: Tensor) -> Tensor:
        local = self.local
        v = covector if local.stack.isotropic else local.stack.map("gradient", local.x, covector)
        return v if self.weights is None else v * self.weights


class Descent:
    """From one start for each problem to its end."""

    def __init__(self, objective: Objective, stack: Stack, x0: Parts, goal: Goal) -> None:
        self.objective, self.stack, self.goal = objective, stack, goal
        self.x = [x.clone() for x in stack.stacked(x0)]
        like = self.x[0].real.new_zeros(len(self.x[0]), 1)
        self.fun, self.grad_norm, self.gtol, self.margin, self.radius = (
            like.clone() for _ in range(5)
        )
        self.curvature, self.flattest = like + math.nan, like + math.inf
        self.nit, self.idle = like.long(), like.long()
        self.status, self.imprecise = self.nit + _RUNNING, like.bool()

    def run(self) -> Ends:
        while len(rows := self._rows(self.status == _RUNNING)):
            while len(rows):
                self._iterate(Local(self.objective, self.stack, self.x, rows, graph=True))
                rows = self._rows(self.status == _RUNNING)
            unseen = (self.status == STATUSES.index(Status.CONVERGED)) & self.curvature.isnan()
            if self.goal.escape_saddles and len(rows := self._rows(unseen)):
                self._leave_saddles(
                    Local(self.objective, self.stack, self.x, rows).with_exact_hessian()
                )
        columns = self.fun, self.grad_norm, self.gtol, self.margin, self.status, self.imprecise
        return Ends(self.x, *(c[:, 0] for c in (*columns, self.curvature, self.nit)))

    def _rows(self, mask: Tensor) -> Tensor:
        return mask.nonzero()[:, 0]

    def _iterate(self, local: Local) -> None:
        goal, rows, eps, g = self.goal, local.rows, self.objective.eps, local.grad_norm
        scales, margin = Scales(local), local.resolution()
        wanted: Tensor = TOLERANCE * scales.curved
        gtol = (
            torch.maximum(wanted, 4 * eps * scales.scale) if goal.automatic else g * 0 + goal.gtol
        )
        small = g <= gtol
        in_doubt = small & (g > 0) & ((g > wanted) | (len(self.x) > 1)) & goal.automatic
        stepping = local.finite & (~small | in_doubt)
        # No step is solved more exactly than the tolerance needs, or than the last one has earned.
        forcing = torch.maximum((g / scales.scale).sqrt().clamp_max(0.1), gtol / g / 2)
        radius = torch.where(self.radius[rows] > 0, self.radius[rows], scales.size / 4)
        step, decrease, length = _truncated_cg(
            scales, radius, torch.where(in_doubt, 1e-4, forcing), stepping
        )
        worthwhile = decrease > margin

        status = torch.full_like(self.status[rows], _RUNNING)
        stalled, at_floor = self.idle[rows] > _PATIENCE, g <= 100 * eps * scales.scale
        converged = (small & ~(in_doubt & worthwhile)) | (stalled & at_floor & goal.automatic)
        coarse = 4 * eps * scales.scale > COARSEST * scales.curved
        if has_one_span(self.stack.factors, self.x):
            coarse &= scales.curved > FLAT * eps * scales.scale
        imprecise = converged & coarse & scales.movable & (scales.scale > 0) & goal.automatic
        escaped = scales.size > eps**-2
        for mask, verdict in [
            (torch.full_like(small, goal.out_of_time()), Status.MAX_TIME),
            (self.nit[rows] >= goal.max_iter, Status.MAX_ITER),
            (stalled, Status.STALLED),
            (converged, Status.CONVERGED),
            (imprecise, Status.STALLED),
            (~local.finite | escaped, Status.NON_FINITE),
        ]:
            status.masked_fill_(mask, STATUSES.index(verdict))
        self.status[rows], self.imprecise[rows] = status, imprecise
        self.fun[rows], self.grad_norm[rows] = local.fun.to(g.dtype), g
        self.gtol[rows], self.margin[rows] = gtol, margin.to(g.dtype)
        if not (going := status == _RUNNING).any():
            return

        trial = local.moved(step * going)
        poor = going & trial.finite & (local.fun - trial.fun < 0.75 * decrease) & worthwhile
        trial = _corrected(trial, poor)
        fall = local.fun - trial.fun
        hidden = (fall.abs() <= 10 * margin) & (decrease <= 10 * margin) & ~in_doubt & ~poor
        fall = torch.where(hidden, -dot(local.covector + trial.covector, step) / 2, fall)
        fit = torch.where(trial.finite, fall / decrease, -math.inf).nan_to_num(-math.inf)
        taken = going & (fit > 0.1)
        grown = torch.where((fit > 0.75) & (length >= radius), 2 * radius, radius)
        self.radius[rows] = torch.where(fit < 0.25, length / 4, grown)
        progress = (taken & (fall > margin)) | (g < 0.9 * self.flattest[rows])
        self.flattest[rows] = torch.minimum(self.flattest[rows], g)
        self.idle[rows] = torch.where(progress, 0, self.idle[rows] + (taken | ~worthwhile))
        self.nit[rows] += going
        self.x = list(local.among_all(choose(taken, trial.x, local.x)))

    def _leave_saddles(self, local: Local) -> None:
        scales, rows, stack = Scales(local), local.rows, self.stack
        below = (
            -4 * local.grad_norm / scales.size.clamp_max(1) / scales.unit - 10 * self.objective.eps
        )
        noise = gaussian(local.covector[0], torch.Generator().manual_seed(1))
        start = local.clean(local.clean(noise.expand_as(local.covector))) * scales.movable
        precondition = None if scales.plain else scales.precondition
        lowest, direction = lowest_curvature(
            scales.hessian, local.clean, start, precondition, below[:, 0], budget(local.x)
        )
        self.curvature[rows] = curvature = lowest[:, None] * scales.unit
        direction = stack.map("tangent", local.x, direction)
        direction = torch.where(dot(local.covector, direction) > 0, -direction, direction)
        bounded = all(factor.fixed_norm for factor in stack.factors)
        t, margin = scales.size.clamp_max(1) if bounded else scales.size, self.margin[rows]
        x, searching = local.x, lowest[:, None] < below
        escaped = torch.zeros_like(searching)
        while (
            searching := searching & (-curvature * t * t / 2 > margin) & (t > 1e-6 * scales.size)
        ).any():
            trial = local.moved(direction * (t := t / 3) * searching)
            lower = searching & trial.finite & (trial.fun < local.fun - margin)
            x, searching, escaped = choose(lower, trial.x, x), searching & ~lower, escaped | lower
        self.x, rows = list(local.among_all(x)), rows[escaped[:, 0]]
        self.status[rows], self.curvature[rows], self.flattest[rows] = _RUNNING, math.nan, math.inf
        self.radius[rows], self.idle[rows] = 0, 0


def _corrected(trial: Local, poor: Tensor) -> Local:
    """As `attempt`: the `poor` trials with their linear parts solved again, where that is lower."""
    stack = trial.stack
    linear = [factor.linear for factor in stack.factors]
    if all(linear) or not any(linear) or not poor.any():
        return trial
    parts = zip(trial.covector.split(stack.sizes, 1), linear, strict=True)
    mask = torch.cat([poor.expand_as(part) & flag for part, flag in parts], 1)
    hessian = Local(trial.objective, stack, trial.everyone, trial.rows, graph=True).hessian()
    residual = torch.where(mask, trial.covector, 0)
    size = norm(residual)
    cg = Conjugates(lambda v: torch.where(mask, hessian(v), 0), (residual / size).nan_to_num(0.0))
    for _ in range(4):
        curvature = cg.curvature()
        going = (curvature > 0) & (cg.square > 1e-8)
        cg.advance(torch.where(going, cg.square / curvature, 0))
        cg.turn(going)
    better = trial.moved(cg.solution * size)
    return trial.at(choose(better.finite & (better.fun < trial.fun), better.x, trial.x))


def _truncated_cg(
    scales: Scales, radius: Tensor, forcing: Tensor, going: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The steps, the model's decreases, and the steps' lengths in the preconditioner's norm."""
    local, clean = scales.local, scales.local.across_symmetry(scales.unit)
    few = _FEW * int(going.sum())
    residual = torch.where(going, local.covector / scales.unit, 0)
    cg = Conjugates(scales.hessian, residual, scales.precondition, clean)
    enough, going = cg.square * forcing**2, going & (cg.square > 0)
    # Inner products of the step and the direction, in the preconditioner's norm.
    ss = sd = decrease = 0 * cg.square
    dd, on_boundary = cg.square, torch.zeros_like(going)
    for _ in range(2 * residual.shape[1]):
        if going.sum() <= few:  # every product costs as much as for all
            break
        curvature = cg.curvature()
        t = cg.square / curvature
        inside = (curvature > 0) & (ss + t * (2 * sd + t * dd) < radius**2)
        to_boundary = ((sd * sd + dd * (radius**2 - ss).clamp_min(0)).sqrt() - sd) / dd
        t = torch.where(going, torch.where(inside, t, to_boundary), 0)
        decrease = decrease + torch.where(going, t * (cg.square - t * curvature / 2), 0)
        ss, on_boundary = ss + t * (2 * sd + t * dd), on_boundary | (going & ~inside)
        cg.advance(t)
        going = going & inside & (cg.square > enough)
        beta = cg.turn(going)
        sd, dd = beta * (sd + t * dd), torch.where(going, cg.square + beta * beta * dd, 0)
    return cg.solution, decrease * scales.unit, torch.where(on_boundary, radius, ss.sqrt())
