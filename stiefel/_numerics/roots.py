"""The derivatives of an equation's solution, of every order, by the implicit function theorem.

If F(w, θ) = 0 and J = ∂F/∂w, a gradient g on w becomes −(∂F/∂θ)ᵀλ on θ, where Jᵀλ = g. That λ is
the solution of an equation too, which gives the next order.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.func import vjp

from .._base.devices import off_mps
from .conjugates import Conjugates
from .derivatives import Function, with_pullback
from .numbers import choose
from .vectors import dot

# Up to so many real unknowns, and so many entries in their copies of θ, J is built in one pass.
_FEW_UNKNOWNS, _FEW_ENTRIES = 64, 1 << 21

_Inverse = Callable[..., Tensor]  # from (transposed, c, w, *θ) to the s with Js = c, or Jᵀs = c


def root(solve: Function, equation: Function, *known: Tensor, batched: bool = True) -> Tensor:
    """The w = solve(*known) at which equation(w, *known), which has w's shape, is zero.

    Each matrix of w has an equation of its own, and `equation` takes further leading dimensions.
    Unless `batched`, all of w is one unknown. Where J is singular, the gradient is not finite.
    """
    return _root(solve, equation, partial(solve_linearized, equation, batched), *known)


def _root(solve: Function, equation: Function, inverse: _Inverse, *known: Tensor) -> Tensor:
    def adjoint(multiplier: Tensor, g: Tensor, w: Tensor, *known: Tensor) -> Tensor:
        return vjp(lambda w: equation(w, *known), w)[1](multiplier)[0] - g

    def adjoint_inverse(transposed: bool, c: Tensor, _: Tensor, __: Tensor, *at: Tensor) -> Tensor:
        return inverse(not transposed, c, *at)

    def pullback(g: Tensor, w: Tensor, *known: Tensor) -> Sequence[Tensor]:
        multiplier = _root(partial(inverse, True), adjoint, adjoint_inverse, g, w, *known)
        return vjp(partial(equation, w), *known)[1](-multiplier)

    return with_pullback(solve, pullback, *known)


@off_mps
def solve_linearized(
    equation: Function, batched: bool, transposed: bool, c: Tensor, w: Tensor, *known: Tensor
) -> Tensor:
    """The s with Js = c, or Jᵀs = c."""
    if not c.numel():
        return c.clone()
    batch = c.shape[:-2] if batched else torch.Size()
    known = tuple(t.detach() for t in known)

    def rows(t: Tensor) -> Tensor:
        t = torch.view_as_real(t.resolve_conj()) if t.is_complex() else t
        return t.reshape(-1, unknowns)

    def shaped(t: Tensor) -> Tensor:
        t = torch.complex(t[..., 0::2], t[..., 1::2]) if c.is_complex() else t
        return t.reshape(*t.shape[:-2], *c.shape)

    unknowns = c.numel() // batch.numel() * (1 + c.is_complex())
    entries = unknowns * max(t.numel() for t in known)
    with torch.enable_grad():
        if batched and unknowns <= _FEW_UNKNOWNS and entries <= _FEW_ENTRIES:
            w, *copies = (t.detach().expand(unknowns, *t.shape).clone() for t in (w, *known))
            basis = torch.eye(unknowns, dtype=c.dtype.to_real(), device=c.device)
            basis = shaped(basis[:, None].expand(-1, batch.numel(), -1))
            (pulled,) = torch.autograd.grad(equation(w.requires_grad_(), *copies), w, basis)
            jacobian = rows(pulled).unflatten(0, (unknowns, -1)).transpose(0, 1)
            system = jacobian.mT if transposed else jacobian
            return shaped(torch.linalg.solve_ex(system, rows(c)[..., None]).result[..., 0])
        w, dummy = w.detach().requires_grad_(), torch.zeros_like(c, requires_grad=True)
        value = equation(w, *known)
        (pulled,) = torch.autograd.grad(value, w, dummy, create_graph=True)

    def product(output: Tensor, leaf: Tensor, v: Tensor) -> Tensor:
        return rows(torch.autograd.grad(output, leaf, shaped(v), retain_graph=True)[0])

    forward, backward = partial(product, pulled, dummy), partial(product, value, w)
    maps = (backward, forward) if transposed else (forward, backward)
    return shaped(_least_squares(*maps, rows(c)))


def _least_squares(apply: Function, adjoint: Function, c: Tensor) -> Tensor:
    """Each row's s with As = c, from AᵀAs = Aᵀc. It is NaN if that doesn't converge."""
    size = c.abs().amax(1, keepdim=True)
    c = c / torch.where(size > 0, size, 1)
    with np.errstate(all="ignore"):
        enough = torch.finfo(c.dtype).eps ** 2 * dot(c, c, batched=True)
        cg = Conjugates(lambda v: adjoint(apply(v)), -adjoint(c), batched=True)
        cg.going = cg.square > enough
        s = cg.solution(lambda _, square: square <= enough, 1000)
        return choose(cg.square <= enough, s * size, torch.nan)
