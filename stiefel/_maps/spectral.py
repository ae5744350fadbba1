"""Muon's direction, the steepest in the spectral norm: on Stiefel, and for any matrix."""

import torch
from torch import Tensor

from .._base.devices import off_mps
from .._numerics.linalg import add_product, exact_gram, is_wide, largest, shift_, skew
from .._numerics.products import TORCH, Products

_Steps = tuple[tuple[float, float, float], ...]

# Each step is σ ← aσ + bσ³ + cσ⁵, with the quintic that is closest to 1 on what the steps before
# have left of [0.0015, 1], and 1% to spare above. They end within 0.056 of 1.
# The kernel has a copy.
_QUINTICS = (
    (8.29987, -23.74991, 17.19702),
    (4.09498, -2.96623, 0.5437),
    (3.81077, -2.79088, 0.52752),
    (3.00868, -2.21394, 0.46454),
    (2.09445, -1.45975, 0.38583),
)
# Three such steps take [0.02, 1] to within 0.1 of 1. The kernel has a copy.
_FEW_QUINTICS = (
    (7.64178, -21.49102, 15.48163),
    (3.19977, -2.35587, 0.47992),
    (2.2179, -1.57299, 0.39705),
)
_SHIFT = 5e-7  # of KᴴK's norm: above single precision's rounding, so that a low rank factors too
_LEAST_SHIFT = 1e-12  # for a K of zero, beside an Ω of about 1


def orthogonalize(
    g: Tensor,
    a: Tensor,
    k: Tensor | None,
    products: Products = TORCH,
    careful: bool = False,
    by_gram: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """msign(MXᴴ − XMᴴ)·X for M = XA/2 + K, as its own A and K. A square X has no K.

    It is zero for what rounding leaves of a normal gradient G, which would grow to a whole step.
    With K = QR, that skew matrix is [[A, −Rᴴ], [R, 0]] in the basis [X, Q]. R comes from KᴴK,
    which only a `careful` call is sure to factor. Otherwise a failure gives NaN.

    `by_gram` takes fewer steps, and for a tall X gives `gram_sign` instead.
    """
    share = 0.5 / g.shape[-2] ** 0.5  # A's entries are sums over the rows
    unit = largest(a) * share if k is None else largest(k).add(largest(a), alpha=share)
    unit = torch.threshold(unit.sub(largest(g), alpha=64 * torch.finfo(g.dtype).eps), 0, torch.inf)
    if k is None:
        return skew_sign(_divided(a, unit), products, _FEW_QUINTICS if by_gram else _QUINTICS), None
    a, k = _divided(a, unit), _divided(k, unit)
    if by_gram:
        return gram_sign(a, k, products)
    if products.few_calls:
        return _without_factors(a, k, products)
    r = _root(exact_gram(k) if careful else products.gram(k)).to(k.dtype)
    rows = [a, -r.mH], [r, torch.zeros_like(r)]
    sign = skew_sign(torch.cat([torch.cat(row, -1) for row in rows], -2), products)
    top, bottom = sign.narrow(-1, 0, k.shape[-1]).tensor_split(2, -2)
    return top, products.product(k, torch.linalg.solve_triangular(r, bottom, upper=True))


def gram_sign(a: Tensor, k: Tensor, products: Products) -> tuple[Tensor, Tensor]:
    """The tangent part of msign(V) = V(VᴴV)^(−1/2) for V = XA + K, as its own A and K.

    The steps V ← V·q(VᴴV) run on the p × p matrices VᴴV = AᴴA + KᴴK and Z, the product of the qs.
    Singular values under ‖V‖_F/50 may be only partly raised.
    """
    h = products.gram(a).add_(products.gram(k))
    square = torch.linalg.matrix_norm(h, keepdim=True).clamp_min(0.1)  # a bound on ‖V‖₂²
    h, z = h.div_(square), square.rsqrt()
    for step, (linear, cubic, quintic) in enumerate(_FEW_QUINTICS, 1):
        q = shift_(products.product(h, h, quintic, h, cubic, symmetry=1), linear)
        z = z * q if step == 1 else products.product(z, q, symmetry=1)
        if step < len(_FEW_QUINTICS):
            h = products.product(q, products.product(h, q, symmetry=1), symmetry=1)
    return skew(products.product(a, z)), products.product(k, z)


def skew_sign(s: Tensor, products: Products, quintics: _Steps = _QUINTICS) -> Tensor:
    """About UVᴴ for a skew S = UΣVᴴ that is zero or has an entry of modulus ½ or more.

    Every product is Hermitian or skew, so it costs half. Singular values under ‖S‖_F/500 may be
    only partly raised, so that noise doesn't count as signal.
    """
    h = products.gram(s)
    square = torch.linalg.matrix_norm(h, keepdim=True).clamp_min(0.1)  # a bound on ‖S‖₂²
    s, h = s * square.rsqrt(), h / square
    for step, (a, b, c) in enumerate(quintics):
        h = products.gram(s) if step else h
        s = products.product(s, products.product(h, h, c, h, b, symmetry=1), 1, s, a, symmetry=-1)
    return (s - s.mH) / 2


def matrix_sign(a: Tensor) -> Tensor:
    """UVᴴ for A = UΣVᴴ, by Newton–Schulz steps with Chen and Chow's scaling.

    Singular values under ‖A‖_F/1000 are only partly raised, so that noise doesn't count as signal.
    """
    if is_wide(a):
        return matrix_sign(a.mT).mT
    limits = torch.finfo(a.dtype)
    a = a / largest(a).clamp_min(limits.tiny)
    a = a / (1.01 * torch.linalg.matrix_norm(a, keepdim=True).clamp_min(1))
    lowest = 1e-3
    while lowest < 1 - 4 * limits.eps:
        scale = (3 / (1 + lowest + lowest**2)) ** 0.5
        a = add_product(a * (1.5 * scale), a, a.mH @ a, -0.5 * scale**3)
        lowest = 1.5 * scale * lowest - 0.5 * (scale * lowest) ** 3
    return a


def _divided(a: Tensor, unit: Tensor) -> Tensor:
    """A over a real number. torch's complex division forms 1/unit, which may overflow."""
    if not a.is_complex():
        return a / unit
    return torch.view_as_complex(torch.view_as_real(a.resolve_conj()) / unit.unsqueeze(-1))


@off_mps
def _root(gram: Tensor) -> Tensor:
    """The Cholesky factor R of KᴴK plus a small multiple of I, or NaN if there is none."""
    shift = (_SHIFT * torch.linalg.matrix_norm(gram, keepdim=True)).clamp_min(_LEAST_SHIFT)
    gram = gram + shift * torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    r, failed = torch.linalg.cholesky_ex(gram, upper=True)
    return torch.where(failed.view_as(shift) == 0, r, torch.nan)


def _without_factors(a: Tensor, k: Tensor, products: Products) -> tuple[Tensor, Tensor]:
    """`orthogonalize` in the basis [X, K], where the skew matrix is S = [[A, −KᴴK], [I, 0]].

    SᴴS becomes −S², and the square of its Frobenius norm the trace of S⁴.
    """
    p = k.shape[-1]
    upper = add_product(a, k.mH, k, -1, 0)
    upper.diagonal(dim1=-2, dim2=-1).mul_(1 + 4 * p * torch.finfo(k.dtype).eps)  # above rounding
    lower = torch.eye(p, 2 * p, dtype=k.dtype, device=k.device).expand(*a.shape[:-1], 2 * p)
    s = torch.cat([torch.cat([a, upper], -1), lower], -2)
    h = s @ s
    square = (h * h.mT).real.sum((-2, -1), keepdim=True).clamp_min(0.01).sqrt()
    s, h = s * square.rsqrt(), h / square
    for linear, cubic, quintic in _QUINTICS[:-1]:
        s = add_product(s, s, add_product(h, h, h, quintic, -cubic), 1, linear)
        h = s @ s
    # Only the first block of columns is needed, and half of it, for the skew part of its top.
    linear, cubic, quintic = _QUINTICS[-1]
    factor = add_product(h.narrow(-1, 0, p), h, h.narrow(-1, 0, p), quintic, -cubic)
    top, bottom = add_product(s.narrow(-1, 0, p), s, factor, 0.5, linear / 2).tensor_split(2, -2)
    return top - top.mH, products.product(k, bottom, 2)
