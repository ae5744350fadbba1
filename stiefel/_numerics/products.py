"""The products that the Cayley step is made of, in torch. A back end may have faster ones."""

import torch
from torch import Tensor

from .._base.internals import has_values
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
        """N(I + hN)⁻¹, as N(I + P)(I + P²)(I + P⁴)… for P = −hN if that is small.

        On the CPU an inverse costs about ten products, and looking at ‖P²‖ costs nothing.
        """
        if not (n.is_cpu and n.numel() and has_values(n)) or n.requires_grad or n.shape[-1] < 8:
            return n @ inverse(shift_(n * h, 1))
        first, power = self.first_factor(n, h)
        size, eps = torch.linalg.matrix_norm(power).max().item(), torch.finfo(n.dtype).eps
        if not size < 0.25:
            return n @ inverse(shift_(n * h, 1))
        result = add_product(first, first, power)
        if size**3 <= eps < size**2:  # I + P² + P⁴ is enough, and saves a product
            return add_product(first, result, power)
        while (size := size * size) > eps:
            power = power @ power
            result = add_product(result, result, power)
        return result

    def first_factor(self, n: Tensor, h: float | Tensor) -> tuple[Tensor, Tensor]:
        """N(I + P), and P²."""
        power = n @ (n * h) if isinstance(h, Tensor) else self.product(n, n, h)
        return n - power, power * h


TORCH = Products()


def by_columns(a: Tensor) -> bool:
    """Whether A is the transpose of a wide matrix. Its products should be stored as it is."""
    return a.shape[-2] > a.shape[-1] > 1 and a.stride(-2) == 1
