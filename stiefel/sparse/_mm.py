"""`mm`, and the autograd functions that give its sparse matrix a sparse gradient."""

import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.internals import is_watched, source_values, will_execute
from ._entries import same_pattern, stored_indices, stored_values, with_values
from ._pattern import Pattern, PatternCache, equal
from ._products import multiply

_HOOKED = "stiefel.hooked"  # marks the node that stores a leaf's gradient


def mm(a: Tensor, x: Tensor) -> Tensor:
    """The product AX, in O(nnz × width) time and O(nnz + rows × width) memory.

    The gradient for `a` has `a`'s layout and support. Derivatives of any order work. The first
    call checks and prepares `a`'s indices, and that work is kept for as long as they live.
    Half precision is computed in float32, and autocast lowers nothing.

    If a CSR or CSC `a` was built from values that need a gradient, that goes straight to them,
    since torch's constructor has a dense backward pass. `a` itself then gets one only if it has a
    hook, or if `autograd.grad` asks for it and not for the values.

    Args:
        a: a COO, CSR or CSC matrix (m, n), real or complex. Duplicate COO entries add up.
        x: a dense vector (n,), matrix (n, k) or batch of matrices (..., n, k).
    """
    if torch.compiler.is_compiling():  # the compiler traces no sparse tensors
        return torch.compiler.disable(_mm)(a, x)
    return _mm(a, x)


def _mm(a: Tensor, x: Tensor) -> Tensor:
    _check(a, x)
    support = _support(a)
    if a.requires_grad and torch.is_grad_enabled():
        values = _Values.apply(a, _source(a, support), support)
    else:
        values = _values(a, support)
    by_columns = a.layout == torch.sparse_csc  # its indices are those of Aᵀ in CSR
    if by_columns:
        values = values.conj()
    if x.ndim == 2:
        return multiply(support.pattern, values, x, by_columns)
    if x.ndim == 1:
        return multiply(support.pattern, values, x.unsqueeze(1), by_columns).squeeze(1)
    x = x.movedim(-2, 0)
    y = multiply(support.pattern, values, x.flatten(1), by_columns)
    return y.unflatten(1, x.shape[1:]).movedim(0, -2).contiguous()


def _check(a: Tensor, x: Tensor) -> None:
    if not isinstance(a, Tensor) or not isinstance(x, Tensor):
        raise TypeError(
            f"mm takes torch tensors, not {type(a).__name__} and {type(x).__name__}: "
            "stiefel.nn.SparseLinear accepts a SciPy matrix, and its .matrix() is a tensor"
        )
    if a.layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        raise ValueError(f"a has the layout {a.layout}: convert it with .to_sparse_csr()")
    if a.ndim != 2 or a.dense_dim():
        raise ValueError(
            f"a has shape {tuple(a.shape)} with {a.sparse_dim()} sparse dimensions: "
            "it must be a matrix with two"
        )
    if x.layout != torch.strided:
        raise ValueError(f"x has the layout {x.layout}: convert it with .to_dense()")
    if x.ndim == 0 or x.shape[-min(x.ndim, 2)] != a.shape[1]:
        raise ValueError(
            f"a has shape {tuple(a.shape)} and x {tuple(x.shape)}: x needs {a.shape[1]} rows"
        )
    if a.device != x.device:
        raise ValueError(f"a is on {a.device} and x on {x.device}: move one with .to()")


@dataclass(frozen=True)
class _Support:
    """A tensor's pattern, and for COO entries that are out of order, their `places` in it."""

    pattern: Pattern
    places: Tensor | None = None
    # For each CSR leaf on this pattern, by its id: its `_Collect`, while some graph uses that.
    collectors: weakref.WeakValueDictionary[int, Tensor] = field(
        default_factory=weakref.WeakValueDictionary
    )


_SUPPORTS: PatternCache[_Support] = PatternCache()


def _support(a: Tensor) -> _Support:
    indices = stored_indices(a)
    rows, columns = a.shape
    shape = (columns, rows) if a.layout == torch.sparse_csc else (rows, columns)

    def build() -> _Support:
        if a.layout == torch.sparse_coo:
            return _Support(*Pattern.from_coo(indices[0], shape))
        return _Support(Pattern.from_csr(indices[0], indices[1], shape))

    return _SUPPORTS.get((a,), indices, shape, build)


def _values(a: Tensor, support: _Support) -> Tensor:
    """The values of `a` in the order of its pattern."""
    values = stored_values(a)
    if values.shape != stored_indices(a)[-1].shape[-1:]:
        raise ValueError(
            f"a has {len(values)} values for {stored_indices(a)[-1].shape[-1]} indices"
        )
    if support.places is None:
        return values
    return values.new_zeros(len(support.pattern.col)).index_add_(0, support.places, values)


def _source(a: Tensor, support: _Support) -> Tensor | None:
    """A dense vector that can take the gradient of `a`'s values in its place.

    torch's sum of two CSR tensors leaks its result, so all uses of a CSR leaf, transposed or not,
    share one such vector.
    """
    leaf, node = a, a.grad_fn
    if node is not None and a.layout == torch.sparse_csc and not is_watched(a):
        transposed = node.name() in ("TBackward0", "TransposeBackward0", "PermuteBackward0")
        leaf = getattr(node.next_functions[0][0], "variable", a) if transposed else a
    if not leaf.is_leaf or leaf.layout != torch.sparse_csr:
        return source_values(a)
    collector = support.collectors.get(id(leaf))
    if collector is None:
        collector = support.collectors[id(leaf)] = _Collect.apply(leaf, support)
        accumulator = collector.grad_fn.next_functions[0][0]
        if _HOOKED not in accumulator.metadata:
            accumulator.metadata[_HOOKED] = accumulator.register_prehook(partial(_add_grad, leaf))
    return collector


def _add_grad(leaf: Tensor, grads: tuple[Tensor | None]) -> tuple[Tensor] | None:
    """Add `.grad` to the gradient that is about to be stored, so that torch need not."""
    new, old = grads[0], leaf.grad
    if new is None or old is None or old.layout != new.layout or torch.is_grad_enabled():
        return None
    if same_pattern(new, old):
        new = with_values(new, stored_values(new) + stored_values(old))
    elif len(stored_values(old)):  # zero_grad(set_to_none=False) leaves no entries
        return None
    leaf.grad = None
    return (new,)


class _Collect(torch.autograd.Function):
    """A stand-in for the values of a leaf. It saves nothing, so any number of graphs can use it."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, support: _Support) -> Tensor:
        ctx.like, ctx.support = leaf.detach(), support
        ctx.set_materialize_grads(False)
        return stored_values(leaf).new_empty(()).expand(len(support.pattern.col))

    @staticmethod
    def backward(ctx: Any, values: Tensor | None) -> tuple[Tensor | None, None]:
        return None if values is None else _gradient(values, ctx.like, ctx.support), None


def _gradient(values: Tensor, a: Tensor, support: _Support) -> Tensor:
    if torch.is_grad_enabled():
        return _Assemble.apply(values, a.detach(), support)
    return _assemble(values, a, support)


# torch's own derivatives of `values()` and of the sparse constructors pass through dense matrices.
class _Values(torch.autograd.Function):
    """From a sparse tensor to its values. Their gradient goes straight to `source`, if wanted."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, source: Tensor | None, support: _Support) -> Tensor:
        ctx.support, ctx.shortcut = support, None if source is None else source.grad_fn
        ctx.source = source  # which must live as long as this graph
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(a)
        return _values(a, support).detach()

    @staticmethod
    def backward(ctx: Any, values: Tensor | None) -> tuple[Tensor | None, ...]:
        if values is None or (ctx.shortcut and will_execute(ctx.shortcut)):
            return None, values, None
        (a,) = ctx.saved_tensors
        return _gradient(values, a, ctx.support), None, None


class _Assemble(torch.autograd.Function):
    """From values to a sparse tensor like `a`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, a: Tensor, support: _Support) -> Tensor:
        ctx.support, ctx.by_columns = support, a.layout == torch.sparse_csc
        return _assemble(values.detach(), a, support)

    @staticmethod
    def backward(ctx: Any, v: Tensor) -> tuple[Tensor, None, None]:
        return _restrict(v.t() if ctx.by_columns else v, ctx.support.pattern), None, None


def _assemble(values: Tensor, a: Tensor, support: _Support) -> Tensor:
    values, indices = values.resolve_conj().contiguous(), stored_indices(a)
    if a.layout != torch.sparse_coo:
        return with_values(a, values)
    if support.places is not None:
        indices = (torch.stack([support.pattern.rows(), support.pattern.col]).long(),)
    return torch.sparse_coo_tensor(
        indices[0], values, a.shape, device=a.device, is_coalesced=True, check_invariants=False
    )


def _restrict(v: Tensor, pattern: Pattern) -> Tensor:
    """The entries of `v`, dense or by rows on any pattern, at the places of `pattern`."""
    if v.layout == torch.strided:
        return v[pattern.rows(), pattern.col]
    support = _support(v)
    values, other = _Values.apply(v, None, support), support.pattern
    if equal(other.crow, pattern.crow) and equal(other.col, pattern.col):
        return values
    if not len(values):
        return values.new_zeros(len(pattern.col))
    wanted, given = (p.rows().long() * p.shape[1] + p.col for p in (pattern, other))
    given, order = given.sort()
    places = torch.searchsorted(given, wanted).clamp_max_(len(given) - 1)
    return torch.where(given[places] == wanted, values[order[places]], 0)
