"""Every smooth method on every manifold, against closed forms."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stiefel import Euclidean, Grassmann, Sphere, Stiefel, minimize

from .cases import CASES, SMOOTH, brockett, eigenspace, hermitian, pairing, pencil, smooth

pytestmark = pytest.mark.filterwarnings("error")


@smooth
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128, torch.float32], ids=str)
@pytest.mark.parametrize("build", CASES)
def test_closed_forms(build, dtype, method, device):
    fun, x0, manifold, minimum = build(dtype=dtype, device=device)
    result = minimize(fun, x0, manifold, method=method)
    eps = torch.finfo(dtype).eps
    assert result.success, result.message
    assert result.fun == pytest.approx(minimum.item(), rel=100 * eps)
    assert max(result.history["residual"]) < 100 * eps
    assert result.nit < {"trust-region": 30}.get(method, 400)


@smooth
@pytest.mark.parametrize(("dtype", "near"), [(torch.float64, 1e-7), (torch.float32, 1e-3)], ids=str)
def test_the_answer_does_not_depend_on_the_scale(method, dtype, near, device):
    fun, x0, manifold, _ = brockett(dtype=dtype, device=device)
    expected = minimize(fun, x0, manifold, method=method)
    for scale in (1e-20, 1e-8, 1e8, 1e20):
        result = minimize(lambda x, scale=scale: scale * fun(x), x0, manifold, method=method)
        assert result.success, result.message
        torch.testing.assert_close(result.x, expected.x, rtol=0, atol=near)


@smooth
@pytest.mark.parametrize(
    ("scale", "status"),
    [(1e-200, "stalled"), (1e-100, "converged"), (1e100, "converged"), (1e200, "non_finite")],
)
def test_success_ends_with_the_range_of_squares(method, scale, status, device):
    fun, x0, manifold, minimum = brockett(dtype=torch.float64, device=device)
    result = minimize(lambda x: scale * fun(x), x0, manifold, method=method)
    assert result.status == status
    expected = minimum if status == "converged" else fun(x0)
    assert fun(result.x).item() == pytest.approx(expected.item())
    assert result.grad_norm > 0  # where its square underflows, zero would pass for convergence


@smooth
def test_a_constant_that_swallows_the_values_does_no_harm(method, device):
    fun, x0, manifold, minimum = brockett(dtype=torch.float64, device=device)
    result = minimize(lambda x: fun(x) + 1e12, x0, manifold, method=method)
    assert result.success
    assert fun(result.x).item() == pytest.approx(minimum.item(), rel=1e-13)


@smooth
def test_a_start_at_the_answer_succeeds_at_once(method, device):
    fun, x0, manifold, _ = eigenspace(dtype=torch.float64, device=device)
    answer = minimize(fun, x0, manifold, gtol=1e-12).x
    result = minimize(fun, answer, manifold, method=method)
    assert (result.success, result.nit) == (True, 0)


@smooth
def test_a_huge_first_gradient_does_not_loosen_the_tolerance(method, device):
    x0 = torch.tensor([3.0, -2.5, 0.1], dtype=torch.float64, device=device)
    result = minimize(lambda x: (15 * (x - 1)).cosh().sum(), x0, Euclidean(), method=method)
    assert result.success
    assert (result.x - 1).abs().max() < 1e-9


@smooth
def test_a_single_precision_objective_of_a_double_point(method, device):
    fun, x0, manifold, minimum = brockett(dtype=torch.float32, device=device)
    result = minimize(lambda x: fun(x.float()), x0.double(), manifold, method=method)
    assert result.success
    assert result.fun == pytest.approx(minimum.item(), rel=1e-5)


@given(
    n=st.integers(1, 5),
    p=st.integers(1, 5),
    method=st.sampled_from(SMOOTH),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.complex64]),
    seed=st.integers(0, 1000),
)
def test_eigenspaces_of_any_small_shape(n, p, method, dtype, seed, device):
    torch.manual_seed(seed)
    a, p = hermitian(n, dtype=dtype, device=device), min(n, p)
    for manifold in (Stiefel(), Grassmann()):
        x0 = manifold.random(n, p, dtype=dtype, device=device)
        result = minimize(lambda x: pairing(x, a @ x), x0, manifold, method=method)
        assert result.success, result.message
        assert result.fun == pytest.approx(torch.linalg.eigvalsh(a)[:p].sum().item(), abs=1e-5)


@smooth
@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (0, 1)])
def test_a_minimum_of_zero_on_a_circle(method, signs, device):
    target = Sphere().project(torch.tensor(signs, dtype=torch.float64, device=device))
    x0 = target.new_tensor([0.8, 0.6])
    result = minimize(lambda x: (x - target).square().sum(), x0, Sphere(), method=method)
    assert result.success
    assert result.fun < 1e-26


@smooth
@pytest.mark.parametrize("build", [brockett, pencil])
def test_gtol_is_an_absolute_bound_on_the_riemannian_gradient(build, method, device):
    fun, x0, m, _ = build(dtype=torch.float64, device=device)
    result = minimize(lambda x: 1e3 * fun(x), x0, m, method=method, gtol=1e-2)
    x = result.x.requires_grad_()
    grad = m.gradient(x, torch.autograd.grad(1e3 * fun(x), x)[0])
    assert result.grad_norm == pytest.approx(m.inner(x, grad, grad).sqrt().item(), rel=1e-6)
    assert result.grad_norm <= 1e-2 < min(result.history["grad_norm"][:-1])


def stiff(device):
    scales = torch.logspace(0, 6, 40, dtype=torch.float64, device=device)
    a = scales.diag() + 0.1 * hermitian(40, dtype=torch.float64, device=device)
    x0 = Sphere().random(40, dtype=torch.float64, device=device)
    return lambda x: x @ a @ x, x0, scales, torch.linalg.eigvalsh(a)[0].item()


@pytest.mark.parametrize("method", SMOOTH[1:])
def test_a_preconditioner_is_used(method, device):
    fun, x0, scales, minimum = stiff(device)
    result = minimize(fun, x0, Sphere(), method=method, precondition=lambda x, v: v / scales)
    assert result.success
    assert result.fun == pytest.approx(minimum, rel=1e-9)
    assert result.nit < 100


def test_lbfgs_learns_a_diagonal_scaling(device):
    fun, x0, _, minimum = stiff(device)
    result = minimize(fun, x0, Sphere())
    assert (result.method, result.success) == ("lbfgs", True)
    assert result.fun == pytest.approx(minimum, rel=1e-9)
    assert result.nit < 400  # with a multiple of the identity it takes thousands


def test_trust_regions_reuse_one_graph_and_converge_superlinearly(device):
    fun, x0, manifold, _ = brockett(dtype=torch.float64, device=device)
    result = minimize(fun, x0, manifold, method="trust-region", gtol=1e-12)
    assert result.nfev <= 2 * result.nit
    assert sum(1e-11 < norm < 1e-2 for norm in result.history["grad_norm"]) <= 4


def test_trust_regions_without_a_second_derivative(device):
    x0 = Sphere().random(4, 3, dtype=torch.float64, device=device)
    result = minimize(lambda x: (1 / torch.pdist(x)).sum(), x0, Sphere(), method="trust-region")
    assert result.success
    assert result.nit < 20
    assert result.fun == pytest.approx(6 / (8 / 3) ** 0.5)  # a regular tetrahedron
