"""Logarithms of unitary matrices, of subspaces and of tall orthonormal bases.

They take stacks of one shape in double precision, read their values and carry no gradient. Each
starts from Y − X, which keeps the digits of points that are close.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.linalg import matrix_norm

from .._numerics.linalg import expm, orientation, shift_, skew
from .._numerics.roots import solve_linearized
from .formulas import basis_gap
from .polar import nearest

_ITERATIONS, _EUCLIDEAN_ITERATIONS = 500, 40
# Planes are near or far on either side of the widest gap between their cosines in this range.
_BETWEEN = (-0.9, -0.3)


def unitary_log(v: Tensor) -> Tensor:
    """The shortest skew L with exp L = V. A real V has determinant 1.

    V = C + S has a Hermitian and a skew part, which commute, and L = S·θ/sin θ for cos θ = C. That
    loses digits near a half turn. Such far planes take the log E of −V, and L = E − π·sign(E).
    """
    cos, u = torch.linalg.eigh((v + v.mH) / 2)
    s, far = skew(u.mH @ skew(v) @ u), _are_far(cos)
    angle = torch.where(far, -cos, cos).clamp(-1, 1).acos()
    log = torch.where(far[..., None] == far[..., None, :], s, 0) / _sinc(angle)[..., None, :]
    if far.any():
        both = far[..., None] & far[..., None, :]
        log = torch.where(both, math.pi * _sign(skew(log) * both, both) - log, log)
    return skew(u @ log @ u.mH)


def subspace_log(x: Tensor, y: Tensor) -> Tensor:
    """KV(θ/sin θ)Uᴴ, for the part K of Y outside X's span and XᴴY = U·cos θ·Vᴴ."""
    m, k = _parts(x, y)
    u, cos, vh = torch.linalg.svd(m)
    return k @ (vh.mH / _sinc(cos.clamp_max(1).acos())[..., None, :] @ u.mH)


def squared_angles(x: Tensor, y: Tensor) -> Tensor:
    """Σθ² over the principal angles between two spans, in their own precision.

    Cosines lose a small angle's digits, and there Σsin²θ = ‖K‖² has them.
    """
    cos = torch.linalg.svdvals(x.mH @ y).clamp_max(1)
    angles = cos.acos()
    total = angles.square().sum(-1)
    if (close := total < 0.5).any():
        sines = _parts(x[close], y[close])[1].abs().square().sum((-2, -1))
        rest = (angles.square() - angles.sin().square())[close].sum(-1)
        total[close] = sines + rest.clamp(0 * sines, sines.square())
    return total


def basis_log(x: Tensor, y: Tensor, euclidean: bool) -> Tensor:
    """XA + QB, where Q spans the rest of Y. It is NaN where the iterations fail."""
    p = x.shape[-1]
    m, k = _parts(x, y)
    q = torch.linalg.qr(torch.cat([x, k], -1)).Q[..., p:]  # normal to X, whatever K's rank
    target = torch.cat([m, q.mH @ k], -2).reshape(-1, p + q.shape[-1], p)
    found = _by_completing(target, euclidean)
    if euclidean and (left := found[:, 0, 0].isnan()).any():
        found[left] = _by_shooting(target[left])
    return torch.cat([x, q], -1) @ found.reshape(*x.shape[:-2], *found.shape[1:])


def _by_completing(target: Tensor, euclidean: bool) -> Tensor:
    """[A; B] from [I; 0] to the target, by Zimmermann's iteration.

    Complete the target to a unitary V, and turn the new columns until log V is [[A, −Bᴴ], [B, 0]].
    The Euclidean metric has 2A there, for a V whose first columns are times exp A. That A is found
    along the way, if its angles are well under a quarter turn.
    """
    p = target.shape[-1]
    rest, a = _completion(target), torch.zeros_like(target[:, :p])
    found = torch.full_like(target, torch.nan)
    rows = torch.arange(len(target), device=target.device)
    for iteration in range(_EUCLIDEAN_ITERATIONS if euclidean else _ITERATIONS):
        log = unitary_log(torch.cat([target @ _exp(a) if euclidean else target, rest], -1))
        top, b, c = log[:, :p, :p], log[:, p:, :p], log[:, p:, p:]
        lag = top / 2 - a if euclidean else 0 * top
        done = matrix_norm(c) + matrix_norm(lag) <= _rounding(log)
        a = a + lag + _conjugated(lag, top / 2 if iteration else 0 * top) if euclidean else top
        found[rows[done]] = torch.cat([a, b], -2)[done]
        if done.all():
            break
        rest = rest @ _exp(_correction(b, c))
        target, rest, a, rows = target[~done], rest[~done], a[~done], rows[~done]
    return found


@torch.inference_mode(False)
def _by_shooting(target: Tensor) -> Tensor:
    """The Euclidean [A; B], by Newton's method in short steps from the canonical one.

    A geodesic that is longer than the canonical path is surely not the shortest, and is dropped.
    """
    target, gap = target.clone(), partial(basis_gap, True)
    v, found = _by_completing(target, euclidean=False), torch.full_like(target, torch.nan)
    start = torch.eye(*target.shape[1:], dtype=target.dtype, device=target.device)
    longest, rows = matrix_norm(v) + 1e-9, torch.arange(len(target), device=target.device)
    for _ in range(_EUCLIDEAN_ITERATIONS):
        known = start.expand_as(v), target[rows]
        miss = gap(v, *known)
        done = matrix_norm(miss) <= _rounding(v)
        short = done & (matrix_norm(v) <= longest[rows])
        found[rows[short]] = v[short]
        going = ~done & (matrix_norm(v) < 2 * longest[rows])
        v, miss, *known, rows = (t[going] for t in (v, miss, *known, rows))  # type: ignore[assignment]
        if not len(rows):
            break
        step = solve_linearized(gap, True, False, miss, v, *known)
        v = v - step / (2 * matrix_norm(step)).clamp_min(1)[:, None, None]
    return found


def _rounding(a: Tensor) -> Tensor:
    return 4 * torch.finfo(a.dtype).eps * a.shape[-2] * matrix_norm(a).clamp_min(0.25)


def _parts(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The M and K of Y = XM + K with XᴴK = 0."""
    change = y - x
    m = x.mH @ change
    k = change - x @ m
    return shift_(m, 1), k


def _completion(given: Tensor) -> Tensor:
    """The columns that make a unitary matrix nearest to I, and if it is real a rotation."""
    p = given.shape[-1]
    rest = torch.linalg.qr(given, "complete").Q[..., p:].clone()
    if not given.is_complex():
        rest[..., 0] *= orientation(torch.cat([given, rest], -1))[..., None]
    return rest @ nearest(rest[..., p:, :].mH, proper=not given.is_complex())


def _correction(b: Tensor, c: Tensor) -> Tensor:
    """The Γ with SΓ + ΓS = C for S = BBᴴ/12 − I/2, which cancels C to third order."""
    squares, u = torch.linalg.eigh(b @ b.mH)
    s = (squares / 12 - 0.5).clamp_max(-0.2)  # past that the series is no guide
    return skew(u @ (u.mH @ c @ u / (s[..., None] + s[..., None, :])) @ u.mH)


def _conjugated(lag: Tensor, a: Tensor) -> Tensor:
    turn = _exp(a)
    return skew(turn @ lag @ turn.mH)


def _are_far(cos: Tensor) -> Tensor:
    low, high = (torch.full_like(cos[..., :1], bound) for bound in _BETWEEN)
    edges = torch.cat([low, cos.clamp(*_BETWEEN), high], -1)
    gaps = edges.diff()
    widest = gaps.argmax(-1, keepdim=True)
    far = cos < edges.gather(-1, widest) + gaps.gather(-1, widest) / 2
    return far & (cos[..., :1] < low)


def _sign(e: Tensor, block: Tensor) -> Tensor:
    """The skew J with J² = −I on the block, for which E is J times a positive matrix.

    At an exact half turn any J will do, and a nudge picks one.
    """
    size, eps = e.shape[-1], torch.finfo(e.dtype).eps
    eye = torch.eye(size, dtype=e.dtype, device=e.device)
    pairs = (torch.arange(size - 1, device=e.device) % 2 == 0).to(e.dtype).diag(-1)
    j = e + (1j * eye if e.is_complex() else pairs - pairs.mT) * block * (eps / 3)
    j = j / matrix_norm(j, keepdim=True).clamp_min(eps**2)
    for _ in range(_ITERATIONS):  # Newton–Schulz, which keeps J skew however small E's parts are
        defect = j.mH @ j - eye * block
        j = skew(j - j @ defect / 2)
        if defect.abs().max() <= eps**0.5 / size:
            break
    return j


def _sinc(angle: Tensor) -> Tensor:
    return torch.sinc(angle / math.pi)


def _exp(a: Tensor) -> Tensor:
    return expm(a, squarings=9)
