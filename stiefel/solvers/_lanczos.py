"""The lowest curvature that a few Hessian products can find, for a batch of problems."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._numerics.conjugates import dot
from .._numerics.vectors import Linear


def budget(x: Sequence[Tensor]) -> int:
    """The most products. Exact zeros are the mark of a symmetry that has held the whole descent."""
    return 150 if any(bool((part == 0).any()) for part in x) else 24


def lowest_curvature(
    hessian: Linear,
    clean: Linear,
    start: Tensor,
    precondition: Linear | None,
    below: Tensor,
    limit: int,
) -> tuple[Tensor, Tensor]:
    """Each problem's lowest v·Hv over unit vectors v, and such a v where that is `below`.

    Lanczos's iteration on rows, from the random covectors `start`. A problem stops early once its
    polynomial is so large at zero that a negative eigenvalue would have shown, for all but one
    start in a thousand. `clean` removes the normal part that rounding adds.
    """
    count, size = start.shape
    w, z = start, start if precondition is None else precondition(start)
    beta, previous = dot(w, z).clamp_min(0).sqrt(), torch.zeros_like(start)
    going = beta > 0
    at_zero, before = torch.ones_like(beta), torch.zeros_like(beta)
    basis, alphas, betas, used = [], [], [], []
    for _ in range(min(limit, size)):
        inverse = torch.where(going, beta.reciprocal(), 0)
        q = w * inverse
        basis.append(q if precondition is None else z * inverse)
        w = hessian(basis[-1])
        alpha = dot(basis[-1], w)
        w = clean(w.addcmul(alpha, q, value=-1).addcmul_(beta, previous, value=-1))
        z = w if precondition is None else precondition(w)
        alphas.append(alpha), betas.append(beta), used.append(going)  # type: ignore[func-returns-value]
        grown = alpha * at_zero - beta * before
        beta, previous = dot(w, z).clamp_min(0).sqrt(), q
        at_zero, before = grown / beta, at_zero
        # A change of sign shows a negative Ritz value, and more steps find a better direction.
        going = going & (at_zero < 1e3 * math.sqrt(size)) & (at_zero.abs() < 1e5 * math.sqrt(size))
        going &= beta > 100 * torch.finfo(start.dtype).eps * alpha.abs()
        if not going.any():
            break
    alpha, beta, mask = (torch.cat(column, 1) for column in (alphas, betas, used))
    # The steps after a problem's last get its first value, which is no lower than its lowest.
    alpha, beta = torch.where(mask, alpha, alpha[:, :1]), torch.where(mask, beta, 0)
    tridiagonal = (alpha.diag_embed() + beta[:, 1:].diag_embed(-1)).cpu()
    broken = ~tridiagonal.isfinite().all((1, 2))
    tridiagonal[broken] = 0
    lowest = torch.linalg.eigvalsh(tridiagonal)[:, 0].masked_fill(broken, math.nan).to(start.device)
    rows = torch.arange(count, device=start.device)
    rows = rows[lowest < below] if precondition is None else rows
    weights = torch.linalg.eigh(tridiagonal[rows.cpu()]).eigenvectors[..., :1].to(start.device)
    found = (torch.stack([v[rows] for v in basis], 1) * weights).sum(1)
    square = dot(found, found).clamp_min(torch.finfo(start.dtype).tiny)
    directions = torch.zeros_like(start).index_copy_(0, rows, found * square.rsqrt())
    return lowest if precondition is None else lowest / square[:, 0], directions
