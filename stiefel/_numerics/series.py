"""The Cayley step's p × p system by products alone, for accelerators.

With P = −hN, N(I + hN)⁻¹ = N(I + P)(I + P²)(I + P⁴)…, and s factors leave a relative error of
P^(2^s). A step that turns by θ has ‖P‖ of about tan(θ/2).
"""

import torch
from torch import Tensor

from .linalg import add_product, shift_
from .products import Products

# The relative error of a step that counts as none, in the Frobenius norm.
_NEGLIGIBLE = {torch.float32: 1e-5, torch.float64: 1e-13}


class Series(Products):
    """The series with enough factors for a turn of about 0.3 radians, or with `long` of about 1.2.

    Attributes:
        tail: after `resolve`, the norm of the last power, whose square bounds the error.
    """

    few_calls = True
    tail: Tensor

    def __init__(self, dtype: torch.dtype, long: bool = False) -> None:
        self.factors = (3 if dtype.to_real() == torch.float32 else 4) + 2 * long
        self.most_tail = _NEGLIGIBLE[dtype.to_real()] ** 0.5

    def resolve(self, n: Tensor, h: float | Tensor) -> Tensor:
        result, power = self.first_factor(n, h)
        result = add_product(result, result, power)
        for _ in range(2, self.factors):
            power = power @ power
            result = add_product(result, result, power)
        self.tail = torch.linalg.matrix_norm(power.detach()).max()
        return result


class ShortSeries(Series):
    """N(I + P)(I + P² + … + P^2k), in k + 1 products. Its `tail` is the norm of P^(2k + 1).

    In single precision, one term serves a turn of about 0.1 radians, and two of about 0.3.
    """

    def __init__(self, dtype: torch.dtype, terms: int) -> None:
        self.terms = terms
        self.most_tail = _NEGLIGIBLE[dtype.to_real()] ** ((2 * terms + 1) / (2 * terms + 2))

    def resolve(self, n: Tensor, h: float | Tensor) -> Tensor:
        first, square = self.first_factor(n, h)
        result = first
        for _ in range(self.terms):
            before, result = result, add_product(first, result, square)
        self.tail = torch.linalg.vector_norm((result - before) * h)
        return result


class Division(Products):
    """The series in one call a factor, for a step that is known to turn by at most 1.3 radians.

    A factor multiplies both N and D = I + hN, and takes D nearer to I (Goldschmidt's method). The
    last is I + (I − D) + (I − D)², which makes 24 terms in single precision and 96 in double.
    """

    few_calls = True

    def resolve(self, n: Tensor, h: float | Tensor) -> Tensor:
        p = n.shape[-1]
        fraction = torch.cat([n, shift_(n * h, 1)], -2)
        for _ in range(3 if n.dtype.to_real() == torch.float32 else 5):
            fraction = add_product(fraction, fraction, fraction.narrow(-2, p, p), -1, 2)
        n, d = fraction.split(p, -2)
        return add_product(n, add_product(n, n, d, -1 / 3), d, -3, 3)
