"""Functions of an angle's square, which unlike the angle is smooth at zero."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .derivatives import is_tracked

_SMALL = 0.01  # the square below which the series are used, whose eight terms are then exact
_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(8)]
_SINC = [(-1) ** k / math.factorial(2 * k + 1) for k in range(8)]
_ARCTANGENT = [(-1) ** k / (2 * k + 1) for k in range(8)]


def cosine(square: Tensor) -> Tensor:
    """cos θ."""
    return _even(torch.cos, _COSINE, square)


def sinc(square: Tensor) -> Tensor:
    """sin θ/θ."""
    return _even(lambda angle: angle.sin() / angle, _SINC, square)


def angle_over_sine(square: Tensor, cos: Tensor) -> Tensor:
    """atan2(s, c)/s from s² and c."""
    small = (square < _SMALL * cos * cos) & (cos > 0)
    sine, near = torch.where(small, 1, square).sqrt(), torch.where(small, cos, 1)
    series = _polynomial(_ARCTANGENT, torch.where(small, square, 0) / (near * near)) / near
    return torch.where(small, series, torch.atan2(sine, cos) / sine)


def length(square: Tensor) -> Tensor:
    """The square root. While autograd watches, that of zero is tiny and not zero.

    Only so can the first and second derivatives of a length's square be right there.
    """
    if not is_tracked(square):
        return square.sqrt()
    least = 1e-24 if square.dtype == torch.float32 else 1e-200  # whose power of −3/2 is finite
    return torch.where(square < least, square + least, square).sqrt()


def _even(function: Callable[[Tensor], Tensor], terms: Sequence[float], square: Tensor) -> Tensor:
    small = square < _SMALL
    series = _polynomial(terms, torch.where(small, square, 0))
    return torch.where(small, series, function(torch.where(small, 1, square).sqrt()))


def _polynomial(terms: Sequence[float], x: Tensor) -> Tensor:
    total = x * terms[-1] + terms[-2]
    for term in reversed(terms[:-2]):
        total = total * x + term
    return total
