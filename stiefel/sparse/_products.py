"""Products of a pattern and its values with a dense matrix, differentiable to any order.

Three maps are closed under differentiation: AX, AᴴX, and the entries of GXᴴ on the pattern.
"""

from typing import Any

import torch
from torch import Tensor

from .._base.precision import full_precision, working
from ._pattern import Pattern


def multiply(pattern: Pattern, values: Tensor, x: Tensor, adjoint: bool = False) -> Tensor:
    """AX or AᴴX for a matrix X, in the dtype that `values` and `x` promote to."""
    dtype = torch.promote_types(values.dtype, x.dtype)
    if not (dtype.is_floating_point or dtype.is_complex):
        raise ValueError(f"got {values.dtype} and {x.dtype}: convert one to a floating-point dtype")
    inner = working(dtype)  # torch has no sparse kernels for half precision on the CPU
    if values.dtype == x.dtype == inner:
        return _product(pattern, values, x, adjoint)
    return _product(pattern, values.to(inner), x.to(inner), adjoint).to(dtype)


def traceable_multiply(crow: Tensor, col: Tensor, values: Tensor, x: Tensor) -> Tensor:
    """AX for `torch.export`, which can neither read the indices nor trace a sparse tensor."""
    dtype = torch.promote_types(values.dtype, x.dtype)
    values, x = values.to(working(dtype)), x.to(working(dtype))

    def real_product(a: Tensor, b: Tensor) -> Tensor:
        return torch.nn.functional.embedding_bag(
            col, b.contiguous(), crow, mode="sum", per_sample_weights=a, include_last_offset=True
        )

    if not dtype.is_complex:
        return real_product(values, x).to(dtype)
    real = real_product(values.real, x.real) - real_product(values.imag, x.imag)
    imaginary = real_product(values.real, x.imag) + real_product(values.imag, x.real)
    return torch.complex(real, imaginary).to(dtype)


def _product(pattern: Pattern, values: Tensor, x: Tensor, adjoint: bool) -> Tensor:
    if torch.is_grad_enabled() and (values.requires_grad or x.requires_grad):
        return _Product.apply(pattern, values, plain(x), adjoint)
    return _product_kernel(pattern, values.detach(), plain(x.detach()), adjoint)


def _sampled(pattern: Pattern, g: Tensor, x: Tensor) -> Tensor:
    if torch.is_grad_enabled() and (g.requires_grad or x.requires_grad):
        return _Sampled.apply(pattern, g, x)
    return _sampled_kernel(pattern, g, x)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pattern: Pattern, values: Tensor, x: Tensor, adjoint: bool) -> Tensor:
        ctx.pattern, ctx.adjoint = pattern, adjoint
        ctx.set_materialize_grads(False)
        _, for_values, for_x, _ = ctx.needs_input_grad
        ctx.save_for_backward(values if for_x else None, x if for_values else None)
        return _product_kernel(pattern, values.detach(), x.detach(), adjoint)

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> tuple[Tensor | None, ...]:
        if g is None:
            return None, None, None, None
        values, x = ctx.saved_tensors
        g = plain(g)
        d_values = d_x = None
        if x is not None:
            d_values = _sampled(ctx.pattern, *((x, g) if ctx.adjoint else (g, x)))
        if values is not None:
            d_x = _product(ctx.pattern, values, g, not ctx.adjoint)
        return None, d_values, d_x, None


class _Sampled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pattern: Pattern, g: Tensor, x: Tensor) -> Tensor:
        ctx.pattern = pattern
        ctx.save_for_backward(g, x)
        return _sampled_kernel(pattern, g, x)

    @staticmethod
    def backward(ctx: Any, w: Tensor) -> tuple[Tensor | None, ...]:
        g, x = ctx.saved_tensors
        _, for_g, for_x = ctx.needs_input_grad
        d_g = _product(ctx.pattern, w, x, False) if for_g else None
        d_x = _product(ctx.pattern, w, g, True) if for_x else None
        return None, d_g, d_x


def _product_kernel(pattern: Pattern, values: Tensor, x: Tensor, adjoint: bool) -> Tensor:
    if adjoint:
        pattern, order = pattern.transposed
        values = values.index_select(0, order).conj()
    values, width = plain(values), x.shape[1]
    if not (values.numel() and width):
        return x.new_zeros(pattern.shape[0], width)
    with full_precision():
        if x.is_cpu and x.dtype == torch.float32 and width >= 16:
            # A row of AX is a weighted sum of rows of X, and for that torch has a tuned kernel.
            return torch.embedding_bag(
                x, pattern.col, pattern.crow, per_sample_weights=values, include_last_offset=True
            )[0]
        y = x.new_empty(pattern.shape[0], width)
        if width == 1:
            y.zero_().view(-1).addmv_(pattern.matrix(values), x.view(-1))
            return y
        return y.addmm_(pattern.matrix(values), x, beta=0)


def _sampled_kernel(pattern: Pattern, g: Tensor, x: Tensor) -> Tensor:
    zeros = x.new_zeros(len(pattern.col))
    if not (zeros.numel() and x.shape[1]):
        return zeros
    with full_precision():
        a = torch.sparse.sampled_addmm(pattern.matrix(zeros), g, plain(x.conj()).T, beta=0)
    return a.values().detach()


def plain(x: Tensor) -> Tensor:
    """`x` as the sparse kernels need it: contiguous, with no lazy conjugation or negation."""
    x = x.resolve_conj().resolve_neg()
    if x.is_contiguous():
        return x
    large = x.is_cpu and x.ndim == 2 and x.numel() >= 1 << 14 and not x.is_complex()
    return _ByRows.apply(x) if large and x.T.is_contiguous() else x.contiguous()


class _ByRows(torch.autograd.Function):
    """`contiguous()` for a matrix stored by columns, as a layer's input and output are.

    It shuffles the channels of one pixel, which is the only transposition that torch vectorises.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        size = x.numel()
        pixel = x.detach().as_strided((1, size, 1, 1), (size, 1, size, size))
        return torch.native_channel_shuffle(pixel, x.shape[1]).view(x.shape).detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        return g
