"""The lowest curvature that a few Hessian products can find."""

import math

import numpy as np
import torch
from torch import Tensor

from .._numerics.numbers import Number, read
from .._numerics.vectors import Linear


def lowest_curvature(
    hessian: Linear,
    clean: Linear,
    start: Tensor,
    precondition: Linear | None,
    below: Number,
    limit: Number,
) -> tuple[Number, Tensor]:
    """Each problem's lowest v·Hv over unit vectors v, and such a v where that is `below`.

    Lanczos's iteration along the last axis, from the random covectors `start`. A problem stops
    after `limit` products, or once its polynomial is so large at zero that a negative eigenvalue
    would have shown, for all but one start in a thousand. `clean` removes the normal part that
    rounding adds.
    """
    size, limits = start.shape[-1], torch.as_tensor(limit, device=start.device)[..., None]
    w, z = start, start if precondition is None else precondition(start)
    beta, previous = _dot(w, z).clamp_min(0).sqrt(), torch.zeros_like(start)
    going = beta > 0
    at_zero, before = torch.ones_like(beta), torch.zeros_like(beta)
    basis, steps = [], []
    for count in range(1, min(np.max(limit), size) + 1):
        inverse = torch.where(going, beta.reciprocal(), 0)
        q = w * inverse
        basis.append(q if precondition is None else z * inverse)
        w = hessian(basis[-1])
        alpha = _dot(basis[-1], w)
        w = clean(w.addcmul(alpha, q, value=-1).addcmul_(beta, previous, value=-1))
        z = w if precondition is None else precondition(w)
        steps.append((alpha, beta, going))
        grown = alpha * at_zero - beta * before
        beta, previous = _dot(w, z).clamp_min(0).sqrt(), q
        at_zero, before = grown / beta, at_zero
        # A change of sign shows a negative Ritz value, and more steps find a better direction.
        going = going & (at_zero < 1e3 * math.sqrt(size)) & (at_zero.abs() < 1e5 * math.sqrt(size))
        going &= (beta > 100 * torch.finfo(start.dtype).eps * alpha.abs()) & (limits > count)
        if not going.any():
            break
    # With a preconditioner, the value too needs the direction's length.
    below = torch.as_tensor(below if precondition is None else math.inf, device="cpu")
    alpha, beta, used = (torch.cat(column, -1).cpu() for column in zip(*steps, strict=True))
    lowest, weights = _ritz(alpha, beta, used, below)
    wanted, found = lowest < below, torch.zeros_like(start)
    vectors = torch.stack([v[wanted] for v in basis], 1)
    found[wanted] = (vectors * weights[wanted][..., None].to(start.device)).sum(1)
    square = _dot(found, found).clamp_min(torch.finfo(start.dtype).tiny)
    lowest = lowest if precondition is None else lowest / square[..., 0].cpu()
    return read(lowest) if lowest.ndim else lowest.item(), found * square.rsqrt()


def _ritz(alpha: Tensor, beta: Tensor, used: Tensor, below: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest eigenvalue of each tridiagonal matrix, and its vector where that is `below`.

    A matrix has as many rows as its problem has `used` steps. One that isn't finite gives NaN.
    """
    lowest, weights = torch.full_like(alpha[..., 0], math.nan), torch.zeros_like(alpha)
    sizes = used.sum(-1) * torch.where(used, alpha + beta, 0).isfinite().all(-1)
    for size in sizes[sizes > 0].unique().tolist():
        alike = sizes == size
        tridiagonal = alpha[alike][:, :size].diag_embed()
        tridiagonal.diagonal(-1, -2, -1).copy_(beta[alike][:, 1:size])
        lowest[alike] = torch.linalg.eigvalsh(tridiagonal)[:, 0]
        wanted = alike & (lowest < below)
        vectors = torch.linalg.eigh(tridiagonal[wanted[alike]]).eigenvectors[..., 0]
        weights[wanted] = torch.nn.functional.pad(vectors, (0, alpha.shape[-1] - size))
    return lowest, weights


def _dot(u: Tensor, v: Tensor) -> Tensor:
    """Inner products that stay on the device, since only the end of the iteration is read."""
    return (u * v).sum(-1, keepdim=True)
