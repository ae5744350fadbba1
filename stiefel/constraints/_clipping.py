"""Gradients' norms, counting only the part that a step can follow."""

from typing import Any

import torch
from torch import Tensor, nn

from .._base.precision import full_precision, widen
from ..sparse._entries import canonical, stored_values
from ._layout import Constraint, is_sharded, local
from ._record import constrained, parameters_of, require_module


@torch.no_grad()
def clip_grad_norm_(module: nn.Module, max_norm: float) -> Tensor:
    """Scale the module's gradients so that the part a step can follow has at most `max_norm`.

    A constrained gradient counts with its tangent part alone.

    Returns:
        The Euclidean norm of those parts before clipping.
    """
    require_module(module, "clip_grad_norm_")
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be at least 0, not {max_norm}")
    params, norms = [], []
    for _, param, constraint in parameters_of(module):
        if param.grad is None:
            continue
        g = widen(param.grad)
        if not constraint.geometry.unconstrained:
            g = _tangent_part(g, param, constraint)
        norm: Any = torch.linalg.vector_norm(stored_values(canonical(g)))
        norms.append(norm.full_tensor() if is_sharded(norm) else norm)
        params.append(param)
    if not params:
        return torch.zeros(())
    total = torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]))
    # A NaN must not spread to the other gradients, or the step would name the wrong parameter.
    scale = (max_norm / (total + 1e-6)).clamp_max(1).nan_to_num(1)
    for param in params:
        grad: Any = param.grad
        if grad.layout != torch.strided:  # sparse gradients may share their values
            grad = param.grad = grad.clone()
        stored_values(local(grad)).mul_(scale.to(grad.device))
    return total


@torch.no_grad()
def keep_tangent_grads_(module: nn.Module) -> None:
    """Drop the part of each constrained gradient that no step can follow."""
    for _, param, constraint in constrained(module):
        g = param.grad
        if g is not None and g.layout == torch.strided and not constraint.geometry.unconstrained:
            constraint.store(g, _tangent_part(widen(g), param, constraint))


def _tangent_part(g: Tensor, param: Tensor, constraint: Constraint) -> Tensor:
    g = constraint.load(g if constraint.geometry.linear else g.to_dense())
    with full_precision():
        return constraint.manifold.tangent(constraint.point(constraint.load(param)), g)
