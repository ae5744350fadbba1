"""The user's x0: a dense or sparse tensor, a NumPy array, or a tuple of them."""

import inspect
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..manifolds import Euclidean, Manifold, Sphere
from ..manifolds.base import geometry_of
from ..sparse._entries import canonical, values_on, with_values
from ._space import Parts
from ._stacks import Stacks

Function = Callable[..., Any]


class Unknowns:
    """Converts between the form of x0 and the lists of dense tensors that the methods work on.

    Attributes:
        start: a copy of x0. A sparse part is there as its stored values, and a part of a batch
            has one first axis for the problems.
        batch: the shape of x0's batch of problems, which is empty for one problem.
        patterns: each sparse part itself, and None for a dense one.
        manifolds: the manifold of each item of `start`.
        stacks: if set, many equal parts of x0 are one item of `start`.
        units: if set, the methods work on x over these, entry by entry.
    """

    def __init__(self, x0: Any, manifold: Any, batch_dims: int = 0) -> None:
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
        self.has_sparse = any(pattern is not None for pattern in self.patterns)
        self.units: Parts | None = None
        self.stacks: Stacks | None = None
        self._shapes = [x.shape for x in self.start]
        self.batch = tuple(self._shapes[0][:batch_dims])
        if batch_dims:
            self.start = [self._stacked(i, batch_dims) for i in range(len(given))]

    def stack_equal_parts(self) -> None:
        """Join them, unless x0 is a batch or has a sparse part."""
        stacks = Stacks(self.start, self.manifolds)
        if not (self.batch or self.has_sparse) and len(stacks.members) < len(self.start):
            self.stacks, self.start = stacks, stacks.join(self.start)
            self.manifolds = [self.manifolds[members[0]] for members in stacks.members]

    @property
    def counts(self) -> list[int]:
        """How many parts of x0 each item of `start` has."""
        return list(map(len, self.stacks.members)) if self.stacks else [1] * len(self.start)

    def matching(self, value: Any, name: str) -> list[Any]:
        """An argument as a list with an item for each part of x0. A single item serves them all."""
        count = len(self.names)
        if not isinstance(value, tuple | list):
            return [value] * count
        if not self.several or len(value) != count:
            found = f"has {count}" if self.several else "is not a tuple"
            hint = ", or add up terms with +" if name == "penalty" else ""
            raise ValueError(f"{name} has {len(value)} parts and x0 {found}: make them match{hint}")
        return list(value)

    def tensors(self, x: Parts) -> list[Tensor]:
        """`x` with the shapes of x0, and with its sparse parts sparse again."""
        if self.batch:
            return [a.reshape(shape) for a, shape in zip(x, self._shapes, strict=True)]
        if self.stacks:
            return self.stacks.split(self.times_units(x))
        pairs = zip(self.patterns, self.times_units(x), strict=True)
        return [a if pattern is None else with_values(pattern, a) for pattern, a in pairs]

    def values(self, vectors: Parts) -> Parts:
        """The adjoint of `tensors`, for vectors of any layout. With no units it is the inverse."""
        if self.batch:
            return [v.to_dense().reshape(x.shape) for v, x in zip(vectors, self.start, strict=True)]
        if self.stacks:
            return self.times_units(self.stacks.join([v.to_dense() for v in vectors]))
        pairs = zip(self.patterns, vectors, strict=True)
        return self.times_units([v.to_dense() if p is None else values_on(p, v) for p, v in pairs])

    def times_units(self, parts: Parts) -> Parts:
        """The user's x for the methods' point, or the methods' gradient for the user's."""
        return parts if self.units is None else list(map(torch.mul, parts, self.units))

    def over_units(self, parts: Parts) -> Parts:
        return parts if self.units is None else list(map(torch.div, parts, self.units))

    def pack(self, parts: list[Any]) -> Any:
        return tuple(parts) if self.several else parts[0]

    def export(self, x: Parts) -> Any:
        """A copy of `x` in the form of x0."""
        if self.numpy:
            x = self.tensors(x) if self.batch or self.stacks else self.times_units(x)
            return self.pack([a.resolve_conj().numpy().copy() for a in x])
        return self.pack(self.tensors([a.resolve_conj().clone() for a in x]))

    def export_numbers(self, numbers: Any) -> Any:
        """A number as it is, or for a batch an array like x0 with one for each problem."""
        if not self.batch:
            return numbers
        like = self.start[0]
        found = torch.from_numpy(np.broadcast_to(numbers, len(like)).reshape(self.batch).copy())
        found = found.to(like.device, like.dtype.to_real() if found.is_floating_point() else None)
        return found.numpy() if self.numpy else found

    def read(self, value: Any, name: str) -> Parts:
        """A copy of the vector that the function `name` returned, which may reuse its buffer."""
        parts = value if self.several else [value]
        if not isinstance(parts, tuple | list) or len(parts) != len(self.names):
            raise ValueError(f"{name} must return a tuple with one array for each part of x0")
        if self.numpy and all(map(_is_like, parts, self._arrays)):  # the usual case, in few calls
            copies = [torch.from_numpy(v.copy()) for v in parts]
            return self.values(copies) if self.batch or self.stacks else self.times_units(copies)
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

    def adapt(self, function: Any, name: str, count: int, extra: int = 0) -> Function:
        """`function` as one of `count` tuples and `extra` arguments, if it takes their parts."""
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {function!r}")
        spread, packed = count * len(self.names) + extra, count + extra
        takes_parts = self.several and _takes_parts(function, spread, packed)
        if self.batch:  # whose solver silences NumPy's warnings, which must not include the user's
            function = np.errstate(**np.geterr())(function)
        if not takes_parts:
            return function
        return lambda *given: function(*chain(*given[:count]), *given[count:])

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

    def _stacked(self, i: int, batch_dims: int) -> Tensor:
        """Part `i` with one axis for the problems. Raises unless it is a batch of points."""
        x, manifold, name = self.start[i], self.manifolds[i], self.names[i]
        if self.patterns[i] is not None or not manifold.supports_batches:
            what = f"the sparse {name}" if self.patterns[i] is not None else repr(manifold)
            advice = "count dim from the end" if isinstance(manifold, Sphere) else "use a loop"
            raise ValueError(f"batch_dims can't be used with {what}: {advice}")
        if x.ndim < batch_dims or x.shape[:batch_dims] != self.batch:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}: with batch_dims={batch_dims}, every part "
                f"begins with the same {batch_dims} dimensions"
            )
        one = x[(0,) * batch_dims]
        geometry_of(manifold).check(one, f"one problem's {name}")
        # A manifold takes the last two dimensions for one matrix, so they must not be the batch.
        return x.reshape(-1, *torch.atleast_2d(one).shape)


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
