"""Derivatives through the answer, beyond the first backward pass: right, or refused."""

import pytest
import torch
from torch.autograd import forward_ad, functional

from stiefel import Euclidean, GeneralizedStiefel, Sphere, minimize

DOUBLE = {"dtype": torch.float64}


def nearest(t, differentiable=True):
    return minimize(
        lambda x: -x @ t, torch.ones(4, **DOUBLE), Sphere(), differentiable=differentiable
    ).x


@pytest.mark.parametrize("grad", [True, False])
def test_the_forward_mode(grad):
    t, v = torch.randn(2, 4, **DOUBLE)
    with forward_ad.dual_level(), torch.set_grad_enabled(grad):
        dual = forward_ad.make_dual(t, v)
        found, wanted = (
            forward_ad.unpack_dual(x).tangent for x in (nearest(dual), dual / dual.norm())
        )
        assert forward_ad.unpack_dual(nearest(dual, differentiable=False)).tangent is None
    torch.testing.assert_close(found, wanted)


def test_a_derivative_of_the_backward_pass_is_refused():
    t = torch.randn(4, **DOUBLE, requires_grad=True)
    (gradient,) = torch.autograd.grad(nearest(t)[0], t, create_graph=True)
    torch.testing.assert_close(gradient, torch.autograd.grad(t[0] / t.norm(), t)[0])
    for attempt in (
        lambda: functional.hessian(lambda t: nearest(t)[0], t),
        lambda: functional.jvp(nearest, t, t),
    ):
        with pytest.raises(RuntimeError, match="first derivatives only"):
            attempt()


def test_a_learnable_b_is_refused():
    b, x0 = torch.eye(4, **DOUBLE, requires_grad=True), torch.eye(4, 2, **DOUBLE)
    with pytest.raises(ValueError, match="no gradient to the B"):
        minimize(torch.sum, x0, GeneralizedStiefel(2 * b), differentiable=True)
    assert minimize(lambda x: x[3, 0], x0, GeneralizedStiefel(b)).success


@pytest.mark.parametrize("condition", [7, 10])
@pytest.mark.parametrize("manifold", [Euclidean(), Sphere()], ids=type)
def test_the_backward_pass_uses_the_preconditioner(manifold, condition):
    d, x0 = torch.logspace(0, condition, 300, **DOUBLE), torch.ones(300, **DOUBLE)
    t = torch.randn(300, **DOUBLE, requires_grad=True)
    x = minimize(
        lambda x: x @ (d * x) / 2 - x @ t,
        x0,
        manifold,
        precondition=lambda x, v: v / d,
        differentiable=True,
    ).x
    (found,) = torch.autograd.grad(x.sum(), t)
    x, wanted = x.detach(), 1 / d
    if isinstance(manifold, Sphere):  # by the bordered system of the Lagrangian
        shifted = d - x @ (d * x - t.detach())
        wanted = (1 - x * (x / shifted).sum() / (x * x / shifted).sum()) / shifted
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-6)
