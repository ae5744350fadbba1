"""Real 3 × 3 matrices, whose closed forms need no call of LAPACK for each.

The formulas lay a stack out as (3, 3, ...), to have each entry's values together. The kernel has
quicker ones for values that need no derivative.
"""

import torch
from torch import Tensor

from .._numerics.angles import angle_over_sine


def fits(x: Tensor) -> bool:
    return x.shape[-2:] == (3, 3) and not x.is_complex()


def orientation(x: Tensor) -> Tensor:
    """The sign of det X."""
    x = _by_entries(x.detach())
    return (x[0] * _cross(x[1], x[2])).sum(0).sign()


def log(x: Tensor, y: Tensor) -> Tensor:
    """X·log R for R = XᵀY, from R's quaternion q.

    4qqᵀ is linear in R, and the column of its largest diagonal entry has all of q's digits.
    """
    x, y = (_by_entries(t[(None,) * (max(x.ndim, y.ndim) - t.ndim)]) for t in (x, y))
    change = y - x
    d = sum((x[k, :, None] * change[k] for k in (1, 2)), x[0, :, None] * change[0])  # R − I
    trace = d[0, 0] + d[1, 1] + d[2, 2]
    sine = torch.stack([d[2, 1] - d[1, 2], d[0, 2] - d[2, 0], d[1, 0] - d[0, 1]])
    columns = [torch.cat([(trace + 4)[None], sine])]
    q, largest = columns[0], columns[0][0]
    for i in range(3):
        rest = [d[i, j] + d[j, i] - trace if i == j else d[i, j] + d[j, i] for j in range(3)]
        columns.append(torch.stack([sine[i], *rest]))
        q, largest = torch.where(rest[i] > largest, columns[-1], q), torch.maximum(rest[i], largest)
    # Beside the manifold the columns differ, and this product makes their derivatives agree.
    q = (torch.stack(columns) * q[:, None]).sum(0)
    q = torch.where(q[0] < 0, -q, q)
    return _along(x, q[1:] * (2 * angle_over_sine(q[1:].square().sum(0), q[0])))


def lyapunov(h: Tensor, c: Tensor) -> Tensor:
    """The skew Ω with HΩ + ΩH = C. On their axes, that is (tr H − H)ω = c."""
    h, c = _by_entries(h), _by_entries(c)
    eye = torch.eye(3, dtype=h.dtype, device=h.device).view(3, 3, *[1] * (h.ndim - 2))
    m = (h[0, 0] + h[1, 1] + h[2, 2]) * eye - h
    # No pivoting, since tr H − H is positive definite where the projection is smooth.
    first, second = m[1, 0] / m[0, 0], m[2, 0] / m[0, 0]
    pivot, coupling = m[1, 1] - first * m[1, 0], m[2, 1] - second * m[1, 0]
    third = coupling / pivot
    b0, b1 = c[2, 1], c[0, 2] - first * c[2, 1]
    w2 = (c[1, 0] - second * b0 - third * b1) / (m[2, 2] - second * m[2, 0] - third * coupling)
    w1 = b1 / pivot - third * w2
    return _along(eye, torch.stack([b0 / m[0, 0] - first * w1 - second * w2, w1, w2]))


def _by_entries(x: Tensor) -> Tensor:
    return x.movedim((-2, -1), (0, 1)).contiguous()


def _along(x: Tensor, w: Tensor) -> Tensor:
    """The tangent vectors at X that turn about the axes w, as an ordinary stack."""
    return _cross(x.transpose(0, 1), w[:, None]).movedim((1, 0), (-2, -1))


def _cross(u: Tensor, v: Tensor) -> Tensor:
    return torch.stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)])
