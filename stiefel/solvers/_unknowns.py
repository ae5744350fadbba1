"""The user's x0: a dense or sparse tensor, a NumPy array, or a tuple of them."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..manifolds import Euclidean, Manifold
from ..manifolds.base import geometry_of
from ..sparse._entries import canonical, values_on, with_values
from ._space import Parts

Function = Callable[..., Any]


class Unknowns:
    """Converts between the form of x0 and the lists of dense tensors that the methods work on.

    Attributes:
        start: a copy of x0. A sparse part is there as its stored values.
        patterns: each sparse part itself, and None for a dense one.
        manifolds: the manifold of each item of `start`.
    """

    def __init__(self, x0: Any, manifold: Any) -> None:
        self.several = isinstance(x0, tuple | list)
        given = list(x0) if self.several else [x0]
        if not given:
            raise ValueError("x0 is empty: give it a tensor for each manifold")
        self.names = [f"x0[{i}]" for i in range(len(given))] if self.several else ["x0"]
        self.numpy = isinstance(given[0], np.ndarray)
        self.start: list[Tensor] = []
        self.patterns: list[Tensor | None] = []
        self.manifolds: list[Manifold] = []
        for x, m, name in zip(given, self.matching(manifold, "manifold"), self.names, strict=True):
            self._add(_as_tensor(x, name), m, name)
        if any(isinstance(x, np.ndarray) != self.numpy for x in given) or any(
            (x.dtype.to_real(), x.device) != (self.start[0].dtype.to_real(), self.start[0].device)
            for x in self.start
        ):
            raise TypeError(
                "the parts of x0 differ in type, precision or device: convert them to one of each"
            )
        self._arrays = [x.numpy() for x in self.start] if self.numpy else []

    def matching(self, value: Any, name: str) -> list[Any]:
        """An argument as a list with an item for each part of x0. A single item serves them all."""
        count = len(self.names)
        if not isinstance(value, tuple | list):
            return [value] * count
        if not self.several or len(value) != count:
            found = f"has {count}" if self.several else "is not a tuple"
            raise ValueError(f"{name} has {len(value)} parts and x0 {found}: make them match")
        return list(value)

    def tensors(self, x: Parts) -> list[Tensor]:
        """`x` with the sparse parts of x0 sparse again."""
        pairs = zip(self.patterns, x, strict=True)
        return [a if pattern is None else with_values(pattern, a) for pattern, a in pairs]

    def values(self, vectors: Parts) -> Parts:
        """The inverse of `tensors`, for vectors of any layout."""
        pairs = zip(self.patterns, vectors, strict=True)
        return [v.to_dense() if pattern is None else values_on(pattern, v) for pattern, v in pairs]

    def pack(self, parts: list[Any]) -> Any:
        return tuple(parts) if self.several else parts[0]

    def export(self, x: Parts) -> Any:
        """A copy of `x` in the form of x0."""
        if self.numpy:
            return self.pack([a.resolve_conj().numpy().copy() for a in x])
        return self.pack(self.tensors([a.resolve_conj().clone() for a in x]))

    def read(self, value: Any, name: str) -> Parts:
        """A copy of the vector that the function `name` returned, which may reuse its buffer."""
        parts = value if self.several else [value]
        if not isinstance(parts, tuple | list) or len(parts) != len(self.start):
            raise ValueError(f"{name} must return a tuple with one array for each part of x0")
        if self.numpy and all(map(_is_like, parts, self._arrays)):  # the usual case, in few calls
            return [torch.from_numpy(v.copy()) for v in parts]
        vectors = []
        for v, x in zip(parts, self.tensors(self.start), strict=True):
            if not isinstance(v, Tensor | np.ndarray | np.generic):
                raise TypeError(f"{name} must return a tensor or an array, not {type(v).__name__}")
            v = v.detach() if isinstance(v, Tensor) else torch.from_numpy(np.array(v))
            if v.shape != x.shape:
                raise ValueError(
                    f"{name} returned shape {tuple(v.shape)}: it must be x0's, {tuple(x.shape)}"
                )
            if v.is_complex() and not x.is_complex():
                raise TypeError(f"{name} returned complex numbers for a real x0: take their .real")
            vectors.append(v.to(x.device, x.dtype, copy=True))
        return self.values(vectors)

    def adapt(self, function: Any, name: str, count: int, extra: tuple[Any, ...] = ()) -> Function:
        """`function` as one of `count` tuples, if it takes their parts as separate arguments."""
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {function!r}")
        if self.several and _takes_parts(
            function, count * len(self.start) + len(extra), count + len(extra)
        ):
            return lambda *tuples: function(*(part for parts in tuples for part in parts), *extra)
        return (lambda *tuples: function(*tuples, *extra)) if extra else function

    def _add(self, x: Tensor, manifold: Any, name: str) -> None:
        if not isinstance(manifold, Manifold):
            raise TypeError(f"manifold must be an instance such as Stiefel(), not {manifold!r}")
        geometry_of(manifold).check(x, name)
        pattern = None if x.layout == torch.strided else canonical(x).clone()
        if pattern is not None:
            x, manifold = pattern.values(), Euclidean()
        if x.numel() == 0:
            raise ValueError(f"{name} has no entries: there is nothing to optimize")
        if not x.isfinite().all():
            raise ValueError(f"{name} has NaN or infinite entries: start from manifold.random(...)")
        self.start.append(x.resolve_conj().clone(memory_format=torch.contiguous_format))
        self.patterns.append(pattern)
        self.manifolds.append(manifold)


def _is_like(v: Any, like: np.ndarray) -> bool:
    return type(v) is np.ndarray and v.shape == like.shape and v.dtype == like.dtype


def _as_tensor(x: Any, name: str) -> Tensor:
    if isinstance(x, np.ndarray):
        x = torch.from_numpy(np.array(x, dtype=x.dtype.newbyteorder("=")))
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor or a NumPy array, not {type(x).__name__}")
    if x.dtype not in (torch.float32, torch.float64, torch.complex64, torch.complex128):
        raise TypeError(
            f"{name} has dtype {x.dtype}, and a line search needs single or double precision: "
            "convert it to float32 or float64"
        )
    return x.detach()


def _takes_parts(function: Function, spread: int, packed: int) -> bool:
    """Whether to call `function` with `spread` arguments rather than with `packed` tuples."""
    try:
        signature = inspect.signature(getattr(function, "forward", function))
        signature.bind(*range(spread))
    except TypeError:
        return False
    except ValueError:  # a built-in function may have no signature
        return True
    # The extra arguments of `lambda x, a=a: ...` are not meant for parts of x.
    required = [p for p in signature.parameters.values() if p.default is p.empty]
    variadic = any(p.kind is p.VAR_POSITIONAL for p in required)
    return variadic or spread == packed or len(required) != packed
