"""Tuples of many equal parts, which `minimize` joins."""

import numpy as np
import pytest
import torch

from stiefel import Euclidean, Sphere, Stiefel, minimize

DOUBLE = {"dtype": torch.float64}


def mixed(device="cpu"):
    """Targets and manifolds: interleaved frames, shifts and unit vectors, and two odd ones."""
    kinds = [(Stiefel(), (4, 2)), (Euclidean(), ()), (Sphere(), (3,))] * 9
    kinds += [(Stiefel(), (3, 1)), (Sphere(0), (3, 2))]
    manifolds = tuple(manifold for manifold, _ in kinds)
    return [torch.randn(shape, device=device, **DOUBLE) for _, shape in kinds], manifolds


def distance(parts, targets, weights=None):
    weights = weights or [1] * len(parts)
    return sum(w * ((x - t) ** 2).sum() for x, t, w in zip(parts, targets, weights, strict=True))


def starts(targets, manifolds):
    return tuple(m.project(torch.randn_like(t)) for m, t in zip(manifolds, targets, strict=True))


@pytest.mark.parametrize("method", [None, "trust-region", "cg"])
def test_each_part_comes_back_in_its_place(device, method):
    targets, manifolds = mixed(device)
    x0, options = starts(targets, manifolds), {"method": method, "restarts": 1}
    result = minimize(lambda *x: distance(x, targets), x0, manifolds, **options)
    assert result.success
    for x, target, manifold in zip(result.x, targets, manifolds, strict=True):
        torch.testing.assert_close(x, manifold.project(target), rtol=0, atol=1e-7)


def test_with_numpy():
    targets, manifolds = mixed()
    x0, arrays = tuple(x.numpy() for x in starts(targets, manifolds)), [t.numpy() for t in targets]

    def jac(*parts):
        return tuple(2 * (x - t) for x, t in zip(parts, arrays, strict=True))

    result = minimize(lambda *x: distance(x, arrays), x0, manifolds, jac=jac)
    for x, target, manifold in zip(result.x, targets, manifolds, strict=True):
        np.testing.assert_allclose(x, manifold.project(target), atol=1e-7)


def test_a_faint_part_is_still_solved_in_its_own_units():
    targets = [Stiefel().random(4, 2, **DOUBLE) for _ in range(10)]
    weights, x0 = [1e12] * 9 + [1], starts(targets, [Stiefel()] * 10)
    result = minimize(lambda *x: distance(x, targets, weights), x0)
    assert result.success and (result.x[-1] - targets[-1]).abs().max() < 1e-6


def test_a_part_that_is_ignored_is_named():
    x0 = tuple(Stiefel().random(10, 4, 2))
    with pytest.raises(ValueError, match=r"detached from x0\[9\],"):
        minimize(lambda *x: sum(x[:9]).sum(), x0)


def test_gradients_through_the_answer():
    targets = torch.randn(9, 4, 2, **DOUBLE).requires_grad_()
    x0 = tuple(Stiefel().random(9, 4, 2, **DOUBLE))
    x = minimize(lambda *x: distance(x, targets), x0, differentiable=True).x
    ends = torch.stack(x), Stiefel().project(targets)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), targets)[0] for y in ends))
