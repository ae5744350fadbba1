"""The user's functions, and their derivatives by autograd."""

import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._numerics.numbers import Number, finite, read, some
from .._numerics.vectors import norm
from ._space import Parts
from ._unknowns import Function, Unknowns

# The Euclidean Hessian's product at one point. It gives None if autograd can't compute it.
Product = Callable[[Parts], Parts | None]


class Objective:
    """Calls the user's functions on lists of tensors, and checks what comes back.

    Attributes:
        eps: the machine epsilon of x, or of the value if that is coarser.
        calls, products: how often `fun` was called, and the Hessian applied.
        twice: whether to try autograd's second derivative.
        may_ignore_parts: whether a part of x may be missing from `fun`, being in a term.
    """

    may_ignore_parts = False

    def __init__(
        self,
        unknowns: Unknowns,
        fun: Function,
        jac: Function | bool | None = None,
        hessp: Function | None = None,
        precondition: Function | None = None,
    ) -> None:
        self.unknowns, self.batch = unknowns, unknowns.batch
        self.autograd = jac is None or jac is False
        if unknowns.numpy and self.autograd:
            raise TypeError(
                "x0 is a NumPy array, which autograd can't follow: pass the gradient as jac=, "
                "or write fun in torch and start from torch.from_numpy(x0)"
            )
        self.fun = unknowns.adapt(fun, "fun", 1)
        self.jac = None if self.autograd or jac is True else unknowns.adapt(jac, "jac", 1)
        self.hessp = None if hessp is None else unknowns.adapt(hessp, "hessp", 2)
        self.precondition = (
            None if precondition is None else unknowns.adapt(precondition, "precondition", 2)
        )
        self.twice = self.autograd and hessp is None and not unknowns.has_sparse
        self.eps = torch.finfo(unknowns.start[0].dtype).eps
        self.calls = self.products = 0

    def evaluate(self, x: Parts, graph: bool = False) -> tuple[Number, Parts, Product | None]:
        """The value and the Euclidean gradient, and with `graph` the Hessian's product."""
        self.calls += 1
        unknowns = self.unknowns
        with torch.enable_grad():
            leaves, given = self._leaves(x) if self.autograd else ([], unknowns.export(x))
            value = self.fun(given)
            if not self.autograd and self.jac is None:
                if not isinstance(value, tuple | list) or len(value) != 2:
                    raise TypeError("with jac=True, fun must return the pair (value, gradient)")
                value, gradient = value
            number = self.number(value)
            if not some(finite(number)):  # such as inf outside the domain
                return number, [torch.full_like(a, torch.nan) for a in x], None
            if self.jac is not None:
                grads = unknowns.read(self.jac(unknowns.export(x)), "jac")
            elif not self.autograd:
                grads = unknowns.read(gradient, "fun")
            else:
                grads = self._differentiate(value, leaves, graph and self.twice)
        if graph and self.twice:
            return number, [g.detach() for g in grads], partial(self._product, grads, leaves)
        return number, grads, self.exact_product(x) if graph else None

    def _leaves(self, x: Parts) -> tuple[Parts, Any]:
        """What autograd differentiates by, and `fun`'s argument.

        A leaf for each part of a stack is slow, and serves only to name one that `fun` ignores.
        """
        unknowns = self.unknowns
        if unknowns.stacks and self.calls > 1:
            leaves = [a.detach().requires_grad_() for a in x]
            return leaves, unknowns.pack(unknowns.tensors(leaves))
        leaves = [a.detach().requires_grad_() for a in unknowns.tensors(x)]
        return leaves, unknowns.pack(leaves)

    def _as_values(self, vectors: Parts) -> Parts:
        """Autograd's vectors for `_leaves`, as the methods have them."""
        are_stacks = len(vectors) < len(self.unknowns.names)
        return [v.to_dense() for v in vectors] if are_stacks else self.unknowns.values(vectors)

    def exact_product(self, x: Parts) -> Product | None:
        """The user's Hessian product, or else autograd's if it has one."""
        if self.hessp is not None:
            return partial(self.call, "hessp", x)
        return self.evaluate(_beside_zeros(x), graph=True)[2] if self.twice else None

    def gradient_with_graph(self, x: Parts) -> tuple[Parts, Callable[[Parts], Parts]]:
        """The Euclidean gradient, with a graph to all that `fun` uses, and the Hessian's product.

        That product never calls `fun`, so it holds after its variables have been rebound.
        """
        unknowns = self.unknowns
        leaves = [a.detach().requires_grad_() for a in unknowns.tensors(_beside_zeros(x))]
        with torch.enable_grad():
            given = unknowns.pack(leaves)
            if self.autograd:
                grads = self._differentiate(self.fun(given), leaves, True)
            else:
                found = self.fun(given)[1] if self.jac is None else self.jac(given)
                grads = unknowns.values(found if unknowns.several else [found])

        def product(v: Parts) -> Parts:
            pairs = [(g, u) for g, u in zip(grads, v, strict=True) if g.requires_grad]
            if not pairs:
                return list(map(torch.zeros_like, v))
            outputs, vectors = zip(*pairs, strict=True)
            found = torch.autograd.grad(outputs, leaves, vectors, True, materialize_grads=True)
            return unknowns.values(found)

        return grads, product

    def call(self, name: str, x: Parts, v: Parts) -> Parts:
        """hessp(x, v) or precondition(x, v)."""
        with torch.enable_grad():
            answer = getattr(self, name)(self.unknowns.export(x), self.unknowns.export(v))
        return self.unknowns.read(answer, name)

    def _differentiate(self, value: Any, leaves: Parts, graph: bool) -> Parts:
        unused = self.unknowns.names
        if isinstance(value, Tensor) and value.requires_grad:
            # The graph is retained because fun may share a part of it between calls.
            grads = torch.autograd.grad(
                value.sum() if self.batch else value,
                leaves,
                retain_graph=True,
                create_graph=graph,
                allow_unused=True,
            )
            if self.may_ignore_parts:
                pairs = zip(grads, leaves, strict=True)
                grads = tuple(torch.zeros_like(a) if g is None else g for g, a in pairs)
            if all(g is not None for g in grads):
                return self._as_values(grads)
            if len(grads) == len(unused):
                unused = [name for name, g in zip(unused, grads, strict=True) if g is None]
        raise self.detached(unused)

    @staticmethod
    def detached(unused: list[str]) -> ValueError:
        names = ", ".join(unused[:3]) + (f" and {len(unused) - 3} more" if unused[3:] else "")
        return ValueError(
            f"fun's value is detached from {names}, so autograd has no gradient: "
            "compute it from fun's argument with torch operations (no .item(), .detach(), NumPy "
            "or no_grad), pass the gradient as jac=, or leave out a part of x0 that it ignores"
        )

    def _product(self, grads: Parts, leaves: Parts, v: Parts) -> Parts | None:
        # A gradient with no graph is a constant, or comes from a function that autograd can
        # differentiate only once. Others of that kind, such as torch.pdist, raise.
        with suppress(RuntimeError):
            if self.twice:
                images = torch.autograd.grad(grads, leaves, v, retain_graph=True)
                found = self._as_values(images) if self.batch or self.unknowns.stacks else images
                # A second derivative may be NaN where the first is not, as eigh's is.
                if self.batch or all(math.isfinite(norm(h)) for h in found):
                    return found  # `Model.hessian` replaces a batch's NaN, problem by problem
        self.twice = False
        return None

    def require_independence(self, near: Parts) -> None:
        """Raise if the value of one problem of a batch depends on another's point, `near`.

        Any two problems differ in some bit of their numbers. So for each bit, the gradient of the
        values on one side of it must be zero on the other.
        """
        with torch.enable_grad():
            leaves = [a.detach().requires_grad_() for a in self.unknowns.tensors(near)]
            values = self.fun(self.unknowns.pack(leaves))
        self.number(values)
        if not getattr(values, "requires_grad", False):
            return  # which the first evaluation explains
        numbers = torch.arange(values.numel(), device=values.device)
        for bit, side in itertools.product(range((len(numbers) - 1).bit_length()), (0, 1)):
            chosen = (numbers >> bit) & 1 == side
            weights = chosen.to(values.dtype).view(values.shape)
            grads = torch.autograd.grad(values, leaves, weights, True, materialize_grads=True)
            if any(g[~chosen].nan_to_num(0.0, 0.0, 0.0).any() for g in self.unknowns.values(grads)):
                raise ValueError(
                    "with batch_dims, each of fun's values may depend only on its own problem's "
                    "point, and one depends on another's: reduce over the last dimensions only, "
                    "as in .sum((-2, -1))"
                )

    def number(self, value: Any) -> Number:
        """The value that `fun` gave, as a float or for a batch as an array."""
        if not isinstance(value, Tensor | np.ndarray | np.number | int | float | complex):
            hint = ": pass jac=True if that is (value, gradient)" * isinstance(value, tuple)
            raise TypeError(f"fun must return a real scalar, not {type(value).__name__}{hint}")
        if isinstance(value, float) and not self.batch:
            return float(value)
        value = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        if self.batch and value.shape != self.batch:
            raise ValueError(
                f"fun must return a value for each problem, of shape {self.batch}, not "
                f"{tuple(value.shape)}: reduce over the last dimensions only, as in .sum((-2, -1))"
            )
        if not self.batch and value.numel() != 1:
            raise ValueError(
                f"fun must return a real scalar, not shape {tuple(value.shape)}: "
                "reduce it with .sum(), or pass batch_dims if the problems are independent"
            )
        if value.is_complex():
            raise TypeError("fun must return a real scalar, not a complex one: take its .real")
        if value.dtype is torch.float32:
            self.eps = torch.finfo(torch.float32).eps
        elif value.dtype in (torch.float16, torch.bfloat16):
            raise TypeError(f"fun returned {value.dtype}: a line search needs float32 or float64")
        return read(value) if self.batch else float(value.item())


def _beside_zeros(x: Parts) -> list[Tensor]:
    """At an exact zero, autograd gives |x|² no second derivative."""
    return [torch.where(a == 0, torch.finfo(a.dtype).tiny ** 0.4, a.detach()) for a in x]
