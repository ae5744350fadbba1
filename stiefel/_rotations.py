"""Real 3 × 3 matrices, in closed forms that take one torch call an entry and none a matrix.

Inside, a stack has the shape (3, 3, ...), so that each entry's values lie together.
"""

import torch
from torch import Tensor

from ._angles import angle_over_sine
from ._derivatives import is_tracked

_SWEEPS = 4  # of Jacobi's method, which leave few matrices unfinished even in double precision


def fits(x: Tensor) -> bool:
    return x.shape[-2:] == (3, 3) and not x.is_complex()


def by_entries(x: Tensor) -> Tensor:
    return x.movedim((-2, -1), (0, 1)).contiguous()


def as_matrices(x: Tensor) -> Tensor:
    """The inverse of `by_entries`, as a view, which that then has no need to copy."""
    return x.movedim((0, 1), (-2, -1))


def admit(x: Tensor, proper: bool) -> tuple[Tensor, Tensor]:
    """`x` after a Newton–Schulz step, and its residual."""
    x = by_entries(x)
    e = _defect(x)
    residual = e.detach().abs().amax((0, 1))
    if proper:
        residual = torch.maximum(residual, 1 - determinant(x.detach()).sign())
    return as_matrices(x.add(_product(x, e), alpha=-0.5)), residual


def _defect(x: Tensor) -> Tensor:
    """XᵀX − I, by entries."""
    eye = torch.eye(3, dtype=x.dtype, device=x.device).view(3, 3, *[1] * (x.ndim - 2))
    return _product(x.transpose(0, 1), x) - eye


def determinant(x: Tensor) -> Tensor:
    """Of matrices by entries."""
    return (x[0] * _cross(x[1], x[2])).sum(0)


def rotation_vector(x: Tensor, y: Tensor) -> Tensor:
    """The axis of R = XᵀY times its angle, for matrices by entries.

    4qqᵀ is linear in R for its quaternion q, and the column of the largest diagonal entry has all
    of q's digits.
    """
    d = _product(x.transpose(0, 1), y - x)  # R − I, with its digits where Y is near X
    trace = d[0, 0] + d[1, 1] + d[2, 2]
    sine = torch.stack([d[2, 1] - d[1, 2], d[0, 2] - d[2, 0], d[1, 0] - d[0, 1]])
    columns = [torch.cat([(trace + 4)[None], sine])]
    for i in range(3):
        rest = [d[i, j] + d[j, i] - trace if i == j else d[i, j] + d[j, i] for j in range(3)]
        columns.append(torch.stack([sine[i], *rest]))
    q, largest = columns[0], columns[0][0]
    for i in range(1, 4):
        q = torch.where(columns[i][i] > largest, columns[i], q)
        largest = torch.maximum(columns[i][i], largest)
    # Off the manifold the columns disagree, and each product takes that to a higher order.
    for _ in range(2 if is_tracked(x, y) else 1):
        q = sum((columns[i] * q[i] for i in range(1, 4)), columns[0] * q[0])
    q = torch.where(q[0] < 0, -q, q)
    return q[1:] * (2 * angle_over_sine(q[1:].square().sum(0), q[0]))


def along(x: Tensor, w: Tensor) -> Tensor:
    """The tangent vector at X that turns about w, by entries: each row is X's times w."""
    return _cross(x.transpose(0, 1), w[:, None]).transpose(0, 1)


def nearest(z: Tensor, proper: bool) -> tuple[Tensor, Tensor]:
    """The nearest orthogonal matrix or rotation, and whether it was found.

    Jacobi's rotations V make the columns of ZV orthogonal. U's column for the shortest of them is
    the cross product of the others.
    """
    z = by_entries(z.mT)
    eps, eye = torch.finfo(z.dtype).eps, torch.eye(3, dtype=z.dtype, device=z.device)
    z = z / z.abs().amax((0, 1))
    columns = list(torch.cat([z, eye.view(3, 3, *[1] * (z.ndim - 2)).expand_as(z)], 1))  # ZV over V
    for _ in range(_SWEEPS):
        for i, j in ((0, 1), (0, 2), (1, 2)):
            columns[i], columns[j] = _orthogonalized(columns[i], columns[j])
    scaled, v = torch.stack(columns).tensor_split(2, 1)
    squares = scaled.square().sum(1, keepdim=True)
    u, shortest = scaled * squares.rsqrt(), squares == squares.amin(0)
    shortest[1] &= ~shortest[0]
    shortest[2] = ~(shortest[0] | shortest[1])
    crossed = torch.stack([_cross(u[i - 2], u[i - 1]) for i in range(3)])
    if not proper:
        crossed = crossed.where((crossed * scaled).sum(1, keepdim=True) >= 0, -crossed)
    y = _product(torch.where(shortest, crossed, u).transpose(0, 1), v)
    h = _product(z, y)  # ZᵀY, which is symmetric for the answer
    symmetric = (h - h.transpose(0, 1)).abs().amax((0, 1)) <= 32 * eps
    y, residual = admit(as_matrices(y), proper=False)
    return y, symmetric & (residual <= 32 * eps)


def lyapunov(h: Tensor, c: Tensor) -> Tensor:
    """The skew Ω with HΩ + ΩH = C. On their axes, that is (tr H − H)ω = c."""
    h, c = by_entries(h), by_entries(c)
    eye = torch.eye(3, dtype=h.dtype, device=h.device).view(3, 3, *[1] * (h.ndim - 2))
    unit = h.abs().amax((0, 1))
    m = ((h[0, 0] + h[1, 1] + h[2, 2]) * eye - h) / unit
    # Cholesky's elimination, since tr H − H is positive definite where the projection is smooth.
    first, second = m[1, 0] / m[0, 0], m[2, 0] / m[0, 0]
    pivot, coupling = m[1, 1] - first * m[1, 0], m[2, 1] - second * m[1, 0]
    third = coupling / pivot
    b0, b1 = c[2, 1], c[0, 2] - first * c[2, 1]
    w2 = (c[1, 0] - second * b0 - third * b1) / (m[2, 2] - second * m[2, 0] - third * coupling)
    w1 = b1 / pivot - third * w2
    w0 = b0 / m[0, 0] - first * w1 - second * w2
    return as_matrices(along(eye, torch.stack([w0, w1, w2]) / unit))


def _orthogonalized(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Two columns, turned until their upper halves are orthogonal."""
    gap = ((a[:3] - b[:3]) * (a[:3] + b[:3])).sum(0)
    angle = (a[:3] * b[:3]).sum(0).div_(gap).nan_to_num_(0.0).mul_(2).atan_().mul_(0.5)
    cos, sin = angle.cos(), angle.sin()
    return (a * cos).addcmul_(b, sin), (b * cos).addcmul_(a, sin, value=-1)


def _product(a: Tensor, b: Tensor) -> Tensor:
    total = a[:, 0, None] * b[0]
    return total.addcmul(a[:, 1, None], b[1]).addcmul(a[:, 2, None], b[2])


def _cross(u: Tensor, v: Tensor) -> Tensor:
    return torch.stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)])
