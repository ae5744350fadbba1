"""Stiefel's formulas against dense ones. test_common.py has what all manifolds share."""

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

from stiefel import Stiefel
from stiefel.manifolds.base import geometry_of
from stiefel.optim._step.fused import Fused
from stiefel.optim._step.operands import Operands
from stiefel.optim._step.plan import Plan
from tests.helpers import dense_cayley, exact, orthogonality_error, point

DOUBLES = [torch.float64, torch.complex128]
RETRACTIONS = ["cayley", "qr", "polar", "exp"]
METRICS = ["canonical", "euclidean"]


def close(a, b, tolerance=1e-10):
    torch.testing.assert_close(a, b, rtol=0, atol=tolerance)


def pair(shape, dtype, device, length):
    x = point(shape, dtype, device).detach()
    return x, Stiefel().tangent(x, torch.randn_like(x)) * length


@given(
    n=st.integers(1, 12),
    p=st.integers(1, 12),
    batch=st.sampled_from([(), (3,), (2, 2)]),
    dtype=st.sampled_from(DOUBLES),
    tau=st.sampled_from([1e-6, 0.01, 1.0, 300.0]),
)
def test_cayley_along_the_gradient_is_the_dense_formula(device, n, p, batch, dtype, tau):
    x = point((*batch, n, p), dtype, device).detach()
    g = torch.randn_like(x)
    y = Stiefel().retract(x, -tau * Stiefel().gradient(x, g))
    close(exact(y), dense_cayley(exact(x), exact(g), tau))


@pytest.mark.parametrize("shape", [(333, 333), (2, 150, 150), (400, 330), (5, 30, 12)])
@pytest.mark.parametrize("dtype", DOUBLES)
@pytest.mark.parametrize("tau", [0.003, 0.3])
def test_blocked_and_series_forms_are_the_dense_formula(device, shape, dtype, tau):
    x = point(shape, dtype, device).detach()
    g = torch.randn_like(x)
    step = Fused(Plan(tau), Operands(geometry_of(Stiefel()), [x], [g], []))
    close(exact(step.results[0]), dense_cayley(exact(x), exact(g), tau))
    assert step.probes[0] < 1e-11


@pytest.mark.parametrize("dtype", DOUBLES)
@pytest.mark.parametrize("shape", [(9, 4), (5, 5), (3, 8), (5, 4)])
@pytest.mark.parametrize("length", [0.02, 0.7, 40.0])
def test_other_retractions_against_scipy(device, dtype, shape, length):
    x, v = pair(shape, dtype, device, length)
    xe, ve = exact(x).numpy(), exact(v).numpy()
    q, r = scipy.linalg.qr(xe + ve, mode="economic")
    half = ve - xe @ (xe.conj().T @ ve) / 2
    expected = {
        "qr": q * np.sign(np.diag(r)),
        "polar": scipy.linalg.polar(xe + ve)[0],
        "exp": scipy.linalg.expm(half @ xe.conj().T - xe @ half.conj().T) @ xe,
    }
    for name, y in expected.items():
        close(exact(Stiefel(name).retract(x, v)), torch.from_numpy(y))


@pytest.mark.parametrize("retraction", RETRACTIONS)
def test_the_stable_form_of_a_very_tall_matrix_is_the_quick_one(device, retraction):
    x, v = pair((2, 20_483, 3), torch.complex128, device, 1e-3)
    geometry = geometry_of(Stiefel(retraction))
    close(geometry.retraction.stable(x, v), geometry.retraction.quick(x, v), 1e-13)


def test_euclidean_geodesic_solves_its_differential_equation(device):
    x, v = pair((6, 3), torch.float64, device, 0.8)

    def motion(_, z):
        y, dy = z.reshape(2, 6, 3)
        return np.concatenate([dy, -y @ dy.T @ dy]).ravel()

    start = torch.cat([x, v]).cpu().numpy().ravel()
    end = scipy.integrate.solve_ivp(motion, (0, 1), start, "DOP853", rtol=1e-13, atol=1e-13).y
    close(Stiefel("exp", "euclidean").retract(x, v).cpu(), torch.tensor(end[:18, -1]).view(6, 3))


def test_a_short_polar_step_uses_products_alone(monkeypatch):
    x, v = pair((40, 5), torch.float64, "cpu", 0.02)
    expected = torch.from_numpy(scipy.linalg.polar((x + v).numpy())[0])
    for name in ("svd", "qr", "eigh", "inv_ex", "cholesky_ex"):
        monkeypatch.delattr(torch.linalg, name)
    close(Stiefel("polar").retract(x, v), expected)


def test_random_points_follow_haar_measure():
    q = Stiefel().random(4000, 3, 3, dtype=torch.float64)
    assert orthogonality_error(q) < 1e-14
    # On the 2-sphere each coordinate is uniform (Archimedes).
    for entry in (q[:, 0, 0], q[:, 2, 1]):
        assert scipy.stats.kstest(entry.numpy(), "uniform", args=(-1, 2)).pvalue > 1e-3
    assert abs(q.det().mean()) < 0.06


def test_random_takes_the_determinant_and_a_cpu_generator(device):
    signs = torch.tensor([1.0, -1.0, -1.0, 1.0])
    draw = [
        Stiefel().random(4, 6, 6, det=signs, device=device, generator=torch.Generator())
        for _ in range(2)
    ]
    close(draw[0].det().cpu(), signs, 1e-5)
    assert torch.equal(*draw)
    with pytest.raises(ValueError, match="real square"):
        Stiefel().random(5, 3, det=1)
    with pytest.raises(ValueError, match="positive or negative"):
        Stiefel().random(3, 3, det=0)


@pytest.mark.parametrize("shape", [(8, 3), (3, 8)])
def test_project_is_the_polar_factor(device, shape):
    z = torch.randn(shape, dtype=torch.complex128)
    close(Stiefel().project(z.to(device)).cpu(), torch.from_numpy(scipy.linalg.polar(z.numpy())[0]))
    assert orthogonality_error(Stiefel().project(torch.zeros(shape, device=device))) < 1e-6


@pytest.mark.parametrize("shape", [(4, 2), (3, 3), (1, 9, 8)])
def test_retract_is_differentiable(shape):
    x, v = pair(shape, torch.float64, "cpu", 0.05)
    m = Stiefel()
    assert torch.autograd.gradcheck(lambda u: m.retract(x, m.tangent(x, u)), v.requires_grad_())


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"unknown retraction 'svd'.*cayley"):
        Stiefel("svd")
    with pytest.raises(ValueError, match="shape of its point"):
        Stiefel().tangent(torch.eye(3), torch.ones(3, 2))
    with pytest.raises(TypeError, match=r"\.float\(\)"):
        Stiefel().project(torch.ones(3, 2, dtype=torch.long))
    with pytest.raises(ValueError, match="NaN"):
        Stiefel().project(torch.full((3, 2), torch.nan))


def test_random_takes_a_seed():
    expected = Stiefel().random(5, 2, generator=torch.Generator().manual_seed(0))
    assert torch.equal(Stiefel().random(5, 2, generator=0), expected)
    assert not torch.equal(Stiefel().random(5, 2, generator=1), expected)
    with pytest.raises(TypeError, match="must be a seed"):
        Stiefel().random(5, 2, generator="0")
