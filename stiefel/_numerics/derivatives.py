"""Functions whose values come from one computation, and whose derivatives from another.

An SVD or an iteration finds a smooth function's value well, and autograd through it goes wrong
where singular values repeat or no iteration was needed. Here the value is computed on plain
tensors, also under `torch.vmap`, so it may read them, loop and raise. All the tensors of one call
have the same leading dimensions, to which `vmap` adds its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.func import vjp

from .._base.internals import has_values, is_forward_mode, is_forward_mode_nested, is_transformed
from .._base.precision import full_precision

Function = Callable[..., Tensor]
# From the gradient of the value, the value and the arguments, to the arguments' gradients.
Pullback = Callable[..., Sequence[Tensor]]


def is_tracked(*tensors: Tensor) -> bool:
    """Whether autograd or a transform is following these tensors."""
    if torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
        return True
    return is_transformed() or is_forward_mode()


def with_pullback(value: Function, pullback: Pullback, *tensors: Tensor) -> Tensor:
    """value(*tensors). Its higher derivatives are those of the pullback."""
    return _Opaque.apply(value, pullback, *tensors) if is_tracked(*tensors) else value(*tensors)


def with_derivatives_of(formula: Function, value: Function, *tensors: Tensor) -> Tensor:
    """value(*tensors), for a formula that gives the same in a way that autograd can follow."""
    return with_pullback(value, lambda g, _, *ts: vjp(formula, *ts)[1](g), *tensors)


def require(holds: Tensor, complaint: Callable[[str], str]) -> None:
    """Raise a ValueError unless all of a batch's flags are set, also under `torch.vmap`.

    The complaint gets words that name the first item at fault, which are empty for no batch.
    """

    def look(flags: Tensor) -> Tensor:
        if has_values(flags) and not flags.all():
            faults = flags.logical_not().nonzero()
            index = ", ".join(map(str, faults[0].tolist()))
            others = f" and {len(faults) - 1} more" if len(faults) > 1 else ""
            raise ValueError(complaint(f" (item [{index}]{others})" if flags.ndim else ""))
        return flags.clone()

    with_pullback(look, lambda *_: [], holds)


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(value: Function, pullback: Pullback, *tensors: Tensor) -> Tensor:
        return value(*(t.detach() for t in tensors)).resolve_conj()

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        _, ctx.pullback, *tensors = inputs
        ctx.save_for_backward(output, *tensors)
        ctx.save_for_forward(output, *tensors)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        # A view sheds the wrapper of a transform that has ended, which a new one would trip over.
        tensors = [t.view_as(t) for t in (g, *ctx.saved_tensors)]
        with full_precision():
            return None, None, *ctx.pullback(*tensors)

    @staticmethod
    def jvp(ctx: Any, _value: None, _pullback: None, *changes: Tensor) -> Tensor:
        """The pullback is linear in the gradient, and this is its adjoint."""
        if is_forward_mode_nested():  # where torch would take this derivative for a constant
            raise NotImplementedError(
                "forward mode over forward mode is not supported here: use torch.func.hessian, "
                "or jacrev for one of the two"
            )
        saved = [unpack_dual(t).primal for t in ctx.saved_tensors]
        pull = vjp(lambda g: tuple(ctx.pullback(g, *saved)), torch.zeros_like(saved[0]))[1]
        return pull(changes)[0]

    @staticmethod
    def vmap(
        info: Any, dims: Sequence[int | None], value: Function, pullback: Pullback, *tensors: Tensor
    ) -> tuple[Tensor, int]:
        stacks = [
            t.expand(info.batch_size, *t.shape) if dim is None else t.movedim(dim, 0)
            for t, dim in zip(tensors, dims[2:], strict=True)
        ]
        return _Opaque.apply(value, pullback, *stacks), 0
