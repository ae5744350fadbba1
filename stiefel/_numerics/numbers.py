"""Arithmetic that serves one problem or a batch, so that a rule is written once for both.

A `Number` is a float for one problem, and for a batch a float64 array with a value for each.
`Flags` is a bool, or an array of them. Combine flags with `&`, `|` and `no`. A batch's tensors have
the problems along their first axis. For arrays, the caller silences NumPy's warnings about NaN.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

Number = Any
Flags = Any


def where(flags: Flags, chosen: Number, otherwise: Number) -> Number:
    if isinstance(flags, np.ndarray):
        return np.where(flags, chosen, otherwise)
    return chosen if flags else otherwise


def some(flags: Flags) -> bool:
    return bool(flags.any()) if isinstance(flags, np.ndarray) else flags


def no(flags: Flags) -> Flags:
    """The negation. `~` would turn a bool into an integer."""
    return flags ^ True


def finite(a: Number) -> Flags:
    return abs(a) < math.inf


def larger(a: Number, b: Number) -> Number:
    """Python's `max`, which gives `a` if either is NaN."""
    return where(b > a, b, a)


def smaller(a: Number, b: Number) -> Number:
    """Python's `min`, which gives `a` if either is NaN."""
    return where(b < a, b, a)


def ratio(a: Number, b: Number, otherwise: Number = 0.0) -> Number:
    """a/b, and `otherwise` where b is zero."""
    return where(b == 0, otherwise, a / nonzero(b))


def nonzero(a: Number, otherwise: Number = 1.0) -> Number:
    return where(a == 0, otherwise, a)


def sqrt(a: Number) -> Number:
    return np.sqrt(a) if isinstance(a, np.ndarray) else math.sqrt(a)


def hypot(*sides: Number) -> Number:
    return np.hypot.reduce(sides) if isinstance(sides[0], np.ndarray) else math.hypot(*sides)


def read(values: Tensor) -> np.ndarray:
    """The `Number` of a batch, from a tensor with a value for each problem."""
    return values.numpy(force=True).astype(np.float64).ravel()


def times(v: Tensor, t: Number) -> Tensor:
    return v * _beside(t, v)


def over(v: Tensor, t: Number) -> Tensor:
    return v / _beside(t, v)


def plus(u: Tensor, v: Tensor, t: Number) -> Tensor:
    """U + tV."""
    return u.addcmul(v, _beside(t, v)) if isinstance(t, np.ndarray) else u.add(v, alpha=t)


def choose(flags: Flags, chosen: Tensor, otherwise: Tensor | float) -> Tensor:
    """`where`, for tensors."""
    if not some(no(flags)):
        return chosen
    return torch.where(_beside(np.asarray(flags), chosen), chosen, otherwise)


def _beside(t: Number, v: Tensor) -> Any:
    """`t` in a form that broadcasts against `v`."""
    if not isinstance(t, np.ndarray):
        return t
    column = torch.from_numpy(t.reshape(t.shape + (1,) * (v.ndim - t.ndim)))
    return column.to(v.device, torch.bool if t.dtype == bool else v.dtype.to_real())
