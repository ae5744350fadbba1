"""The user's functions and starting point, in the user's own form: tensors, arrays or tuples."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..manifolds import Manifold
from ._space import Parts

Function = Callable[..., Any]
Product = Callable[[Parts], Parts]


class Objective:
    """Calls the user's functions on lists of tensors, and checks what comes back."""

    def __init__(
        self,
        fun: Function,
        x0: Any,
        jac: Function | bool | None = None,
        hessp: Function | None = None,
        precondition: Function | None = None,
    ) -> None:
        self.several = isinstance(x0, tuple | list)
        given = list(x0) if self.several else [x0]
        if not given:
            raise ValueError("x0 is empty: give it a tensor for each manifold")
        self.names = [f"x0[{i}]" for i in range(len(given))] if self.several else ["x0"]
        self.start = [_as_start(x, name) for x, name in zip(given, self.names, strict=True)]
        self.numpy = isinstance(given[0], np.ndarray)
        kinds = {
            (isinstance(a, np.ndarray), x.dtype.to_real(), x.device)
            for a, x in zip(given, self.start, strict=True)
        }
        if len(kinds) > 1:
            raise TypeError(
                "the parts of x0 differ in type, precision or device: convert them to one of each"
            )
        self.autograd = jac is None or jac is False
        if self.numpy and self.autograd:
            raise TypeError(
                "x0 is a NumPy array, which autograd can't follow: pass the gradient as jac=, "
                "or write fun in torch and start from torch.from_numpy(x0)"
            )
        self.fun = self._adapt(fun, "fun", 1)
        self.jac = self._adapt(jac, "jac", 1) if not self.autograd and jac is not True else None
        self.hessp = None if hessp is None else self._adapt(hessp, "hessp", 2)
        self.precondition = (
            None if precondition is None else self._adapt(precondition, "precondition", 2)
        )
        self.eps = torch.finfo(self.start[0].dtype).eps
        self.calls = 0

    def matching(self, value: Any, name: str) -> list[Any]:
        """An argument as a list with an item for each part of x0. A single item serves them all."""
        if not isinstance(value, tuple | list):
            return [value] * len(self.start)
        if not self.several or len(value) != len(self.start):
            found = f"has {len(self.start)} parts" if self.several else "is not a tuple"
            raise ValueError(f"{name} has {len(value)} parts and x0 {found}: make them match")
        return list(value)

    def manifolds(self, manifold: Any) -> list[Manifold]:
        manifolds = self.matching(manifold, "manifold")
        for m, x, name in zip(manifolds, self.start, self.names, strict=True):
            if not isinstance(m, Manifold):
                raise TypeError(f"manifold must be an instance such as Stiefel(), not {m!r}")
            m._check(x, name)
        return manifolds

    def export(self, x: Parts) -> Any:
        """A copy of `x` in the form of x0."""
        parts = [a.resolve_conj().numpy().copy() if self.numpy else a.clone() for a in x]
        return tuple(parts) if self.several else parts[0]

    def evaluate(self, x: Parts, graph: bool = False) -> tuple[float, Parts, Product | None]:
        """The value and the Euclidean gradient, and with `graph` autograd's Hessian product."""
        self.calls += 1
        if not self.autograd:
            return *self._by_hand(x), None
        leaves = [a.detach().requires_grad_() for a in x]
        with torch.enable_grad():
            value = self.fun(tuple(leaves) if self.several else leaves[0])
            number = self._number(value)
            if not math.isfinite(number):  # such as a constant inf outside the objective's domain
                return number, [torch.full_like(a, torch.nan) for a in x], None
            grads = self._differentiate(value, leaves, graph)
        if not graph:
            return number, grads, None
        return number, [g.detach() for g in grads], lambda v: _second_derivative(grads, leaves, v)

    def call(self, name: str, x: Parts, v: Parts) -> Parts:
        """hessp(x, v) or precondition(x, v)."""
        with torch.enable_grad():
            return self._vectors(getattr(self, name)(self.export(x), self.export(v)), name)

    def _by_hand(self, x: Parts) -> tuple[float, Parts]:
        with torch.enable_grad():
            value = self.fun(self.export(x))
            if self.jac is None:
                if not isinstance(value, tuple | list) or len(value) != 2:
                    raise TypeError("with jac=True, fun must return the pair (value, gradient)")
                return self._number(value[0]), self._vectors(value[1], "fun")
            number = self._number(value)
            if not math.isfinite(number):
                return number, [torch.full_like(a, torch.nan) for a in x]
            return number, self._vectors(self.jac(self.export(x)), "jac")

    def _differentiate(self, value: Any, leaves: Parts, graph: bool) -> Parts:
        unused = self.names
        if isinstance(value, Tensor) and value.requires_grad:
            # The graph is kept because fun may share a part of it between calls.
            grads = torch.autograd.grad(
                value, leaves, retain_graph=True, create_graph=graph, allow_unused=True
            )
            unused = [name for name, g in zip(self.names, grads, strict=True) if g is None]
            if not unused:
                return [g.to_dense() if g.is_sparse else g for g in grads]
        raise ValueError(
            f"fun's value is detached from {', '.join(unused)}, so autograd has no gradient: "
            "compute it from fun's argument with torch operations (no .item(), .detach(), NumPy "
            "or no_grad), or pass the gradient as jac="
        )

    def _number(self, value: Any) -> float:
        if isinstance(value, Tensor) and value.is_floating_point() and value.numel() == 1:
            self.eps = max(self.eps, torch.finfo(value.dtype).eps)
            return value.item()
        if isinstance(value, Tensor | np.ndarray | np.generic | int | float | complex):
            array = torch.as_tensor(value if isinstance(value, Tensor) else np.array(value))
            if array.numel() != 1:
                raise ValueError(
                    f"fun must return a real scalar, not shape {tuple(array.shape)}: "
                    "reduce it with .sum()"
                )
            if array.is_complex():
                raise TypeError("fun must return a real scalar, not a complex one: take its .real")
            return float(array)
        raise TypeError(
            f"fun must return a real scalar, not {type(value).__name__}"
            + (": pass jac=True if that is (value, gradient)" if isinstance(value, tuple) else "")
        )

    def _vectors(self, value: Any, name: str) -> Parts:
        parts = value if self.several else [value]
        if not isinstance(parts, tuple | list) or len(parts) != len(self.start):
            raise ValueError(f"{name} must return a tuple with one array for each part of x0")
        vectors = []
        for v, x in zip(parts, self.start, strict=True):
            if not isinstance(v, Tensor | np.ndarray | np.generic):
                raise TypeError(f"{name} must return a tensor or an array, not {type(v).__name__}")
            v = v.detach().to_dense() if isinstance(v, Tensor) else torch.from_numpy(np.array(v))
            if v.shape != x.shape:
                raise ValueError(
                    f"{name} returned shape {tuple(v.shape)}: it must be x0's, {tuple(x.shape)}"
                )
            if v.is_complex() and not x.is_complex():
                raise TypeError(f"{name} returned complex numbers for a real x0: take their .real")
            vectors.append(v.to(x.device, x.dtype, copy=True))  # the user may reuse the buffer
        return vectors

    def _adapt(self, function: Any, name: str, count: int) -> Function:
        """`function` as one of `count` tuples, if it takes their parts as separate arguments."""
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {function!r}")
        if self.several and _accepts(function, count * len(self.start), count):
            return lambda *tuples: function(*(part for parts in tuples for part in parts))
        return function


def _accepts(function: Function, spread: int, packed: int) -> bool:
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


def _as_start(x: Any, name: str) -> Tensor:
    if isinstance(x, np.ndarray):
        x = torch.from_numpy(np.array(x, dtype=x.dtype.newbyteorder("=")))
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor or a NumPy array, not {type(x).__name__}")
    if x.dtype not in (torch.float32, torch.float64, torch.complex64, torch.complex128):
        raise TypeError(
            f"{name} has dtype {x.dtype}, and a line search needs single or double precision: "
            "convert it to float32 or float64"
        )
    if x.layout != torch.strided:
        raise ValueError(
            f"{name} is sparse: start from its values and build the matrix inside fun, "
            "or use .to_dense() with manifold=stiefel.SparseSupport(mask)"
        )
    if x.numel() == 0:
        raise ValueError(f"{name} has shape {tuple(x.shape)}: there is nothing to optimize")
    if not x.isfinite().all():
        raise ValueError(f"{name} has NaN or infinite entries: start from manifold.random(...)")
    return x.detach().resolve_conj().clone(memory_format=torch.contiguous_format)


def _second_derivative(grads: Parts, leaves: Parts, v: Parts) -> Parts:
    curved = [i for i, g in enumerate(grads) if g.requires_grad]
    if not curved:  # a linear objective
        return [torch.zeros_like(a) for a in v]
    products = torch.autograd.grad(
        [grads[i] for i in curved],
        leaves,
        [v[i] for i in curved],
        retain_graph=True,
        allow_unused=True,
    )
    return [torch.zeros_like(a) if h is None else h for a, h in zip(v, products, strict=True)]
