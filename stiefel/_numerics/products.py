"""The products that the Cayley step is made of, in torch. A back end may have faster ones."""

import torch
from torch import Tensor

from .linalg import add_product, add_product_, add_scaled, gram, inverse, shift_


class Products:
    few_calls = False  # whether to factorize nothing, and to do more arithmetic for fewer calls

    def product(
        self,
        a: Tensor,
        b: Tensor,
        alpha: float = 1.0,
        start: Tensor | None = None,
        beta: float = 1.0,
        symmetry: int = 0,
    ) -> Tensor:
        """beta·start + alpha·AB. A `symmetry` of 1 or −1 vouches that this is Hermitian or skew."""
        if by_columns(a if start is None else start):
            return self.product(b.mT, a.mT, alpha, start if start is None else start.mT, beta).mT
        if start is not None:
            return add_product(start, a, b, alpha, beta)
        if alpha == 1:
            return a @ b
        if a.shape[-1] == b.shape[-1] and a.shape[:-2] == b.shape[:-2]:
            return add_product(a, a, b, alpha, 0)  # A only lends its shape
        return (a @ b).mul_(alpha)

    def add_(self, c: Tensor, a: Tensor, b: Tensor, alpha: float = 1.0) -> Tensor:
        """C + alpha·AB, in place."""
        return add_product_(c, a, b, alpha)

    def add_gram(self, a: Tensor, k: Tensor, h: float | Tensor) -> Tensor:
        """A + hKᴴK."""
        if not self.few_calls or isinstance(h, Tensor):
            return add_scaled(a, self.gram(k), h)
        return add_product(a, k.mH, k, h)

    def gram(self, x: Tensor) -> Tensor:
        return x.mH @ x if self.few_calls else gram(x)

    def resolve(self, n: Tensor, h: float | Tensor) -> Tensor:
        """N(I + hN)⁻¹."""
        return n @ _inverse_near_identity(shift_(n * h, 1))


TORCH = Products()


def by_columns(a: Tensor) -> bool:
    """Whether A is the transpose of a wide matrix. Its products should be stored as it is."""
    return a.shape[-2] > a.shape[-1] > 1 and a.stride(-2) == 1


def _inverse_near_identity(m: Tensor) -> Tensor:
    """M⁻¹, as (I + D)(I + D²)(I + D⁴)… for D = I − M if that is small.

    Inverting a batch on the CPU costs over ten products, and looking at ‖D‖ there costs nothing.
    """
    if m.ndim == 2 or not m.is_cpu or m.shape[-1] < 8 or m.numel() == 0 or m.requires_grad:
        return inverse(m)
    d = shift_(-m, 1)
    error = torch.linalg.matrix_norm(d).max().item() ** 2
    if not error < 0.25:
        return inverse(m)
    result = shift_(d.clone(), 1)
    while error > torch.finfo(m.dtype).eps:
        d, error = d @ d, error**2
        result = add_product(result, result, d)
    return result
