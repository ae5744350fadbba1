"""Retractions of tall matrices with orthonormal columns, other than the quick Cayley one.

A tangent vector at X is V = XA + K with A skew-Hermitian and XᴴK = 0. The quick forms (`polar`,
`_cayley.py`, `_formulas.geodesic`) are exact to rounding for ordinary steps and lose orthogonality
on extreme ones, which `defect` shows. The `stable_` forms hold for any step, through `in_double`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._devices import off_mps
from ._linalg import BLOCK_ROWS, add_product, cholesky_qr, expm, inverse, largest, shift_, skew, sym
from ._precision import double


def polar(x: Tensor, v: Tensor, longest: float = 0.5) -> Tensor:
    """The polar factor of Z = X + V from products alone, for ‖V‖₂ up to about `longest`."""
    z, short = x + v, longest <= 0.5
    square, scale = z.mH @ z, 1.0 if short else 2 / (2 + longest**2)
    # Newton–Schulz iterates towards (ZᴴZ)^(−1/2).
    root = shift_(square * (-0.5 * scale**1.5), 1.5 * scale**0.5)
    for _ in range(3 if short else 6):
        root = add_product(root, root, shift_(root.mH @ square @ root, -1), -0.5)
    return z @ root


def stable_geodesic(x: Tensor, v: Tensor, euclidean: bool) -> Tensor:
    """The exponential map of either metric (Edelman, Arias and Smith, 1998)."""
    a, exp = skew(x.mH @ v), partial(expm, squarings=48)
    return _rotate(x, v, 2 * a, exp) @ exp(-a) if euclidean else _rotate(x, v, a, exp)


def stable_cayley(x: Tensor, v: Tensor) -> Tensor:
    """The Cayley retraction through a skew system, whose condition is ‖V‖ rather than ‖V‖²."""
    return _rotate(x, v, skew(x.mH @ v), lambda s: shift_(2 * inverse(shift_(s * -0.5, 1)), -1))


def stable_polar(x: Tensor, v: Tensor) -> Tensor:
    """The polar factor of X + V by Newton's iteration with Higham's scaling."""
    q, r = torch.linalg.qr(x + v)
    for _ in range(10):  # enough for a condition number of 1e16
        dual = inverse(r).mH
        norms = [torch.linalg.matrix_norm(a, keepdim=True) for a in (dual, r)]
        scale = (norms[0] / norms[1]).sqrt()
        r = (r * scale + dual / scale) / 2
    return q @ r


@off_mps
def in_double(retraction: Callable[[Tensor, Tensor], Tensor], x: Tensor, v: Tensor) -> Tensor:
    """A stable retraction in double precision, from and to exactly orthonormal matrices.

    Their error is about ε‖V‖, so a step with ‖V‖ over 1e-4/ε, whose direction rounding has
    all but erased, is shortened to that length.
    """
    if x.shape[-2] > BLOCK_ROWS and x.shape[-1] <= BLOCK_ROWS // 64:
        return _in_blocks(partial(in_double, retraction), x, v)
    y, v = cholesky_qr(double(x)), double(v)
    bound = largest(v) * (v.shape[-2] * v.shape[-1]) ** 0.5
    longest = 1e-4 / torch.finfo(v.dtype).eps
    v = v * (longest / bound.clamp_min(longest))
    y = retraction(y, add_product(v, y, sym(y.mH @ v), -1))
    return cholesky_qr(y).to(x.dtype)


def _in_blocks(retraction: Callable[[Tensor, Tensor], Tensor], x: Tensor, v: Tensor) -> Tensor:
    """A retraction of a very tall X, with no double-precision copy of it.

    Each block of rows of [X, V] is QR, and retractions commute with the isometry diag(Q₁, Q₂, …).
    So retract the stacked Rs and map back, computing each Q again in place of keeping it.
    """
    blocks = list(zip(x.split(BLOCK_ROWS // 4, -2), v.split(BLOCK_ROWS // 4, -2), strict=True))

    def factor(block: tuple[Tensor, Tensor]) -> Any:
        return torch.linalg.qr(torch.cat([double(part) for part in block], -1))

    rs = [factor(block).R for block in blocks]
    ys = retraction(*torch.cat(rs, -2).tensor_split(2, -1)).split([r.shape[-2] for r in rs], -2)
    return torch.cat([(factor(b).Q @ y).to(x.dtype) for b, y in zip(blocks, ys, strict=True)], -2)


def _rotate(x: Tensor, v: Tensor, a: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """[X Q]·function([[A, −Rᴴ], [R, 0]])·[I; 0], where QR is the part K of V outside X's span."""
    n, p = x.shape[-2:]
    if n == p:
        return x @ function(a)
    q, r = torch.linalg.qr(add_product(v, x, x.mH @ v, -1))
    s = torch.cat([torch.cat([a, -r.mH], -1), torch.cat([r, torch.zeros_like(r)], -1)], -2)
    top, bottom = function(s).narrow(-1, 0, p).split(p, -2)
    return add_product(x @ top, q, bottom)
