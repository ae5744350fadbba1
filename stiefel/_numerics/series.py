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
        power = n @ (n * h) if isinstance(h, Tensor) else self.product(n, n, h)
        result, power = n - power, power * h
        result = add_product(result, result, power)
        for _ in range(2, self.factors):
            power = power @ power
            result = add_product(result, result, power)
        self.tail = torch.linalg.matrix_norm(power.detach()).max()
        return result


class Division(Products):
    """The series in one call a factor, for a step that is known to turn by at most 1.3 radians.

    A factor multiplies both N and I + hN, and takes the second nearer to I (Goldschmidt's method).
    """

    few_calls = True

    def resolve(self, n: Tensor, h: float | Tensor) -> Tensor:
        p = n.shape[-1]
        fraction = torch.cat([n, shift_(n * h, 1)], -2)
        for _ in range(5 if n.dtype.to_real() == torch.float32 else 6):
            fraction = add_product(fraction, fraction, fraction.narrow(-2, p, p), -1, 2)
        return fraction.narrow(-2, 0, p)
