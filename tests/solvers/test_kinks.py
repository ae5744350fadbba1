"""A non-smooth `fun` as it stands: the subgradient method, and what smooth methods say."""

import math

import pytest
import torch

from stiefel import Euclidean, Sphere, Stiefel, minimize

from .test_terms import mismatch, planted

DOUBLE = {"dtype": torch.float64}


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize(
    ("dtype", "near"), [(torch.float64, 1e-7), (torch.complex128, 1e-7), (torch.float32, 1e-3)]
)
def test_subgradients_find_a_sharp_minimum_and_certify_it(dtype, near, scale, device):
    q, y = planted(6, 300, dtype, device)
    x0 = Stiefel().random(6, 6, dtype=dtype, device=device)
    result = minimize(lambda x: scale * (x.mH @ y).abs().sum(), x0, method="subgradient")
    assert result.success and mismatch(q, result.x) < near and result.nfev < 2000


def test_subgradients_travel_far_and_take_a_numpy_jac():
    values = (torch.randn(3, 21, **DOUBLE) + 1e4).numpy()
    result = minimize(
        lambda x: abs(x - values).sum(),
        0 * values[:, :1],
        Euclidean(),
        jac=lambda x: ((x > values) * 2.0 - 1).sum(1, keepdims=True),
        method="subgradient",
    )
    assert result.success
    assert result.x[:, 0] == pytest.approx(torch.tensor(values).median(1).values, abs=1e-3)


def test_a_steep_start_does_not_loosen_the_tolerance():
    x0 = torch.full((3,), 15, **DOUBLE)
    result = minimize(
        lambda x: (x.exp() + (x - 1).abs() / 2).sum(), x0, Euclidean(), method="subgradient"
    )
    assert result.success and result.x.tolist() == pytest.approx([-math.log(2)] * 3, abs=1e-6)


def test_subgradients_leave_a_peak_and_claim_nothing_with_a_wrong_gradient():
    x0 = torch.tensor([1.0, 0, 0], **DOUBLE)
    result = minimize(lambda x: -x[1:].abs().sum(), x0, Sphere(), method="subgradient")
    assert result.success and result.fun == pytest.approx(-(2**0.5))
    result = minimize(lambda x: x[1], x0, Sphere(), jac=lambda x: x.roll(2), method="subgradient")
    assert not result.success


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("method", [None, "cg", "trust-region"])
def test_a_smooth_method_says_that_it_met_a_kink(method, dtype):
    i, j = torch.triu_indices(8, 8, 1)
    x0 = Sphere().random(8, 3, dtype=dtype)
    result = minimize(lambda x: (x @ x.T)[i, j].max(), x0, Sphere(), method=method, max_iter=300)
    assert not result.success and "kink" in result.message and "subgradient" in result.message


def test_noise_and_a_wrong_gradient_are_no_kinks():
    v = torch.randn(5, **DOUBLE)
    noisy = minimize(lambda x: x @ (v + 0.1 * torch.randn(5)), v, Sphere(), max_iter=200)
    wrong = minimize(lambda x: x @ v, v.roll(1), Sphere(), jac=lambda x: -v)
    for result in (noisy, wrong):
        assert not result.success and "kink" not in result.message


def test_a_bound_with_a_kink_is_not_called_a_contradiction():
    v = torch.tensor([3, 2, 1.5, 0.2, -0.1], **DOUBLE)
    bound = {"type": "ineq", "fun": lambda x: 1.5 - x.abs().sum()}
    result = minimize(lambda x: -v @ x, v, Sphere(), constraints=bound)
    assert not result.success and "kink" in result.message and "contradict" not in result.message


def test_a_start_on_a_kink_is_a_success_only_if_that_is_a_minimum():
    x0 = torch.eye(4, 2, dtype=torch.float64)
    result = minimize(lambda x: -x.abs().sum(), x0)
    assert not result.success and "kink" in result.message
    assert minimize(lambda x: x.abs().sum(), x0).success
