"""Each check passes what is right and catches a planted error."""

import math
import pickle

import numpy as np
import pytest
import torch

from stiefel import Euclidean, Sphere, Stiefel
from stiefel.testing import CheckError, check_gradient, check_hessian, check_manifold


def quartic(device, dtype=torch.float64, scale=1.0):
    x = Stiefel().random(30, 4, dtype=dtype, device=device)
    t = torch.randn_like(x)
    return (
        lambda y: scale * (y - t).pow(4).sum(),
        x,
        lambda y: scale * 4 * (y - t) ** 3,
        lambda y, v: scale * 12 * (y - t) ** 2 * v,
    )


@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e8])
@pytest.mark.parametrize(("dtype", "slip"), [(torch.float64, 1.001), (torch.float32, 2.0)], ids=str)
def test_right_derivatives_pass_and_scaled_ones_fail(scale, dtype, slip, device):
    fun, x, jac, hessp = quartic(device, dtype, scale)
    assert check_gradient(fun, x, jac=jac).slopes["gradient"] == pytest.approx(2, abs=0.1)
    for given in ({}, {"jac": jac}, {"hessp": hessp}):
        assert check_hessian(fun, x, **given).slopes["hessian"] == pytest.approx(3, abs=0.3)
    with pytest.raises(CheckError, match="gradient is wrong") as caught:
        check_gradient(fun, x, jac=lambda y: slip * jac(y))
    assert caught.value.report.slopes["gradient"] == pytest.approx(1, abs=0.1)
    with pytest.raises(CheckError, match="Hessian is wrong"):
        check_hessian(fun, x, hessp=lambda y, v: slip * hessp(y, v))


def test_one_wrong_entry_and_a_detached_term_are_caught(device):
    fun, x, jac, _ = quartic(device)
    fault = torch.zeros_like(x)
    fault[3, 1] = 0.1
    with pytest.raises(CheckError, match="gradient is wrong"):
        check_hessian(fun, x, jac=lambda y: jac(y) + fault)
    with pytest.raises(AssertionError, match="gradient is wrong"):
        check_gradient(lambda y: fun(y) + y.detach().sum(), x)


def test_a_skew_hessian_is_caught(device):
    fun, x, _, hessp = quartic(device)
    with pytest.raises(CheckError, match=r"^the Hessian is not symmetric"):
        check_hessian(fun, x, hessp=lambda y, v: hessp(y, v) + v.roll(1, 0) - v.roll(-1, 0))


def test_a_missing_conjugate_is_caught_in_numpy():
    t = np.array([1 + 2j, 3 - 1j, 1j])
    check_gradient(lambda x: np.vdot(t, x).real, t.conj(), Sphere(), jac=lambda x: t)
    with pytest.raises(CheckError):
        check_gradient(lambda x: np.vdot(t, x).real, t.conj(), Sphere(), jac=lambda x: t.conj())


def test_exact_models_critical_points_and_tuples_pass(device):
    x = torch.randn(5, dtype=torch.float64, device=device)
    assert check_hessian(lambda y: y @ y, x, Euclidean()).slopes["hessian"] == math.inf
    check_hessian(lambda y: -(y @ x), x, Sphere())
    check_hessian(lambda y: y @ y, x, Sphere())
    check_hessian(lambda a, b: (a @ b).sin(), (x, x.flip(0)), (Sphere(), Euclidean()))


def test_a_check_that_can_see_nothing_fails(device):
    fun, x, _, _ = quartic(device, torch.float32)
    with pytest.raises(CheckError, match="rounding hides"):
        check_gradient(lambda y: fun(y) + 1e10, x)
    with pytest.raises(CheckError, match="not finite") as caught:
        check_gradient(lambda y: fun(y) / 0, x)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


GOOD = Sphere()


@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        ("project", lambda x: 1.01 * GOOD.project(x), "project gives a point with a residual"),
        ("project", lambda x: -GOOD.project(x), "project moves a point"),
        ("residual", lambda x: 0 * GOOD.residual(x), "residual is not positive"),
        ("residual", lambda x: GOOD.residual(x).item(), "residual must return a tensor of shape"),
        ("tangent", lambda x, v: v, "tangent gives a vector that leaves"),
        ("tangent", lambda x, v: 2 * GOOD.tangent(x, v), "tangent is not a projection"),
        ("retract", lambda x, v: x + v, "retract gives a point with a residual"),
        ("retract", lambda x, v: GOOD.retract(x, v / 2), "retract does not set out"),
        ("retract", lambda x, v: GOOD.project(x.add_(v)), "retract changes its arguments"),
        ("retract", lambda x, v: GOOD.retract(x, v) * v.norm() / v.norm(), "retract returns NaN"),
        ("transport", lambda x, y, v: v, "transport gives no tangent vector"),
        ("inner", lambda x, u, v: 2 * GOOD.inner(x, u, v), "gradient does not match inner"),
        ("gradient", lambda x, egrad: egrad, "gradient is not tangent"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_planted_error_in_a_manifold_is_caught(name, wrong, message, dtype, device):
    planted = type("Planted", (Sphere,), {name: staticmethod(wrong)})
    with pytest.raises(CheckError, match=message):
        check_manifold(planted(), 4, 3, dtype=dtype, device=device)


def test_check_manifold_names_what_it_needs():
    with pytest.raises(TypeError, match="shape of a point"):
        check_manifold(Sphere())
    with pytest.raises(TypeError, match="an instance"):
        check_manifold(Sphere, 3)


class ThroughSvd(Stiefel):
    def project(self, x):
        u, _, vh = torch.linalg.svd(x, full_matrices=False)
        return u @ vh


class Detached(Sphere):
    def retract(self, x, v):
        return super().retract(x, v.detach())


class InNumpy(Sphere):
    def retract(self, x, v):
        return torch.from_numpy(super().retract(x.numpy(), v.numpy()))


class Chords(Sphere):
    def exp(self, x, v):
        return self.retract(x, v)

    def log(self, x, y):
        return y / (x * y).sum(-1, keepdim=True) - x


def test_check_manifold_finds_wrong_gradients_and_geodesics():
    for manifold, words in (
        (ThroughSvd(), "gradient of project at a point"),
        (Detached(), "gradient of retract"),
    ):
        with pytest.raises(CheckError, match=words):
            check_manifold(manifold, 4, 3)
        assert not check_manifold(manifold, 4, 3, gradients=False).failures
    with pytest.raises(CheckError, match="no geodesic"):
        check_manifold(Chords(), 4, 3)
    assert "gradient of retract" not in check_manifold(InNumpy(), 4, 3).errors
    assert check_manifold(Stiefel(), 4, 3).errors["gradient of log at the same point"] < 1e-10
