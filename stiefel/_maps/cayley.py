"""The Cayley retraction of a tall X along V = −2h(XA + K), for a skew A and XᴴK = 0.

That is (I − S/2)⁻¹(I + S/2)X for the skew S of rank 2p with SX = V (Wen and Yin, 2013).
Woodbury's identity and one block elimination leave a p × p system:

    N = A + hKᴴK,    W = (X − hK)·N(I + hN)⁻¹,    Y = X − 2h(K + W).

Adding an increment to X keeps rounding errors in proportion to the step. A square X has no K.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .._base.internals import has_values
from .._numerics.linalg import add_scaled, largest, skew
from .._numerics.products import TORCH, Products

Turn = Callable[[Tensor], Tensor]

_BLOCK = 128  # the most columns that `_elimination` resolves at once
_REACH = 100  # the largest entry of hN that is resolved. The kernel has a copy.


def cayley(x: Tensor, v: Tensor, products: Products = TORCH) -> Tensor:
    """The retraction of the tangent vector V, for a step of ordinary length."""
    b = x.mH @ v
    if x.shape[-2] == x.shape[-1]:
        return x + turning(x, None, skew(b), -0.5, products)(x)
    k = products.product(x, b, -1, v)
    return x + (k + turning(x, k, skew(b), -0.5, products)(x.add(k, alpha=0.5)))


def turning(
    x: Tensor,
    k: Tensor | None,
    a: Tensor,
    h: float | Tensor,
    products: Products = TORCH,
    square: Tensor | None = None,
) -> Turn:
    """The map from rows of X − hK to those of W. The `square` is KᴴK. A may be overwritten."""
    n = a
    if k is not None:
        n = products.add_gram(a, k, h) if square is None else add_scaled(a, square, h)
    if not products.few_calls and _is_too_long(n, h):
        return lambda u: u * torch.nan
    rows, p = x.shape[-2:]
    # On the CPU, elimination by products is faster than LAPACK for a large N.
    eliminates = p > _BLOCK and x.is_cpu and not (products.few_calls or n.requires_grad)
    if not eliminates or x.shape[:-2] != n.shape[:-2]:
        return partial(products.product, b=products.resolve(n, h))
    turn = _elimination(n, h, products)
    if rows <= 8 * p:  # past that, one long product is worth the p³ of resolving N on its own
        return turn
    identity = torch.eye(p, dtype=n.dtype, device=n.device).expand(n.shape).contiguous()
    return partial(products.product, b=turn(identity))


def _is_too_long(n: Tensor, h: float | Tensor) -> bool:
    """Whether hN is too large to resolve. Only the CPU is asked.

    Errors grow as ε(hN)², and may leave no defect: they can even end in a reflection.
    """
    if not (n.is_cpu and n.numel() and has_values(n)):
        return False
    if isinstance(h, Tensor):
        return bool((h * largest(n)).max() > _REACH)
    return abs(h) * n.abs().max().item() > _REACH


def _elimination(n: Tensor, h: float | Tensor, products: Products) -> Turn:
    """U ↦ W = ZN for Z(I + hN) = U, by block LU. Z is U − hW, so a small h loses no digits.

    The Hermitian part of I + hN is positive definite, so it needs no pivoting. N is overwritten.
    """
    p = n.shape[-1]
    count = -(-p // _BLOCK)
    blocks = [slice(p * i // count, p * (i + 1) // count) for i in range(count)]
    resolved = []
    for block in blocks:
        resolved.append(products.resolve(n[..., block, block], h))
        if block.stop < p:
            rest = slice(block.stop, p)
            lower = n[..., rest, block]
            products.add_(lower, lower * -h, resolved[-1])
            products.add_(n[..., rest, rest], lower * -h, n[..., block, rest])

    def turn(u: Tensor) -> Tensor:
        w = torch.zeros_like(u)

        def z(block: slice) -> Tensor:
            return add_scaled(u[..., block], w[..., block], h, -1)

        for block, diagonal in zip(blocks, resolved, strict=True):
            products.add_(w[..., block], z(block), diagonal)
            if block.stop < p:
                products.add_(w[..., block.stop :], z(block), n[..., block, block.stop :])
        for block in reversed(blocks[1:]):
            products.add_(w[..., : block.start], z(block), n[..., block, : block.start])
        return w

    return turn
