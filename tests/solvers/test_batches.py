"""`batch_dims`, and gradients through the answer."""

import itertools
import time
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stiefel import (
    L1,
    Euclidean,
    GeneralizedStiefel,
    Grassmann,
    SpecialOrthogonal,
    Sphere,
    Status,
    Stiefel,
    minimize,
)
from tests.helpers import DTYPES

DOUBLE = {"dtype": torch.float64}


def hermitian(*shape, **like):
    a = torch.randn(*shape, shape[-1], **like)
    return (a + a.mH) / 2


def trace(a, x):
    return (x.conj() * (a @ x)).real.sum((-2, -1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("manifold", [Stiefel(), Grassmann("qr")])
def test_each_problem_has_its_own_scale(device, dtype, manifold):
    like = {"dtype": dtype, "device": device}
    scales = torch.logspace(-12, 12, 120, device=device).view(4, 30)
    a = hermitian(4, 30, 7, **like) * scales[..., None, None]
    x0 = manifold.random(4, 30, 7, 2, **like)
    x0[0, :9] = torch.linalg.eigh(a[0, :9]).eigenvectors[..., 1:3]  # saddles
    result = minimize(lambda x: trace(a, x), x0, manifold, batch_dims=2)
    assert result.success.all()
    error = (result.fun - torch.linalg.eigvalsh(a)[..., :2].sum(-1)) / scales
    assert error.abs().max() <= 300 * torch.finfo(dtype).eps
    assert result.residual.max() <= 30 * torch.finfo(dtype).eps
    for name in ("fun", "grad_norm", "nit", "start", "status", "message", "curvature", "success"):
        assert getattr(result, name).shape == (4, 30)
    assert len(result.nit.unique()) > 1


def test_a_stiff_problem_is_solved_in_a_batch_as_it_is_alone(device):
    d = torch.logspace(0, 12, 10, device=device, **DOUBLE)
    x0 = Sphere().random(8, 10, device=device, **DOUBLE)
    result = minimize(lambda x: (d * x * x).sum(-1), x0, Sphere(), batch_dims=1)
    assert result.success.all()
    torch.testing.assert_close(result.fun, torch.ones_like(result.fun), rtol=1e-9, atol=0)


@given(
    seed=st.integers(0, 2**16),
    manifold=st.sampled_from([Sphere(-2), Stiefel(), Stiefel("qr", "euclidean"), Grassmann()]),
    dtype=st.sampled_from([torch.float64, torch.complex128]),
    # For each problem, the decades of its scale, of its condition and of a constant on top.
    decades=st.lists(
        st.tuples(st.integers(-30, 30), st.integers(1, 12), st.sampled_from([0, 0, 6, 30])),
        min_size=2,
        max_size=3,
    ),
)
def test_a_batch_ends_as_its_problems_do_one_by_one(device, seed, manifold, dtype, decades):
    torch.manual_seed(seed)
    like = {"device": device, **DOUBLE}
    spectra = torch.stack([torch.logspace(0, k, 6, **like) + (10.0**c - 1) for _, k, c in decades])
    scales = torch.tensor([10.0**s for s, _, _ in decades], **like)
    d, x0 = spectra * scales[:, None], manifold.random(len(decades), 6, 2, dtype=dtype).to(device)

    def solve(d, x0, **options):
        return minimize(lambda x: trace(d.diag_embed().to(dtype), x), x0, manifold, **options)

    batch = solve(d, x0, batch_dims=1)
    minima = 2 * d[:, 0] if isinstance(manifold, Sphere) else d[:, :2].sum(1)
    for i, method in itertools.product(range(len(d)), ["trust-region", None]):
        alone = solve(d[i], x0[i], method=method)
        assert batch.status[i] is alone.status
        assert batch.fun[i].item() == pytest.approx(alone.fun, rel=1e-7, abs=0)
        if alone.success:
            assert alone.fun == pytest.approx(minima[i].item(), rel=1e-7, abs=0)


@pytest.mark.parametrize("path", ["kernel", "torch"], indirect=True)
@pytest.mark.parametrize("max_iter", [3, None])
def test_a_problem_takes_the_same_steps_whatever_is_beside_it(path, device, max_iter):
    """With many local minima, so that another path would end elsewhere."""
    waves = 4 * torch.randn(12, 5, 2, device=device, **DOUBLE)
    x0 = Stiefel().random(12, 5, 2, device=device, **DOUBLE)

    def solve(waves, x0, **options):
        def fun(x):
            return (waves * x + 1).sin().sum((-2, -1))

        return minimize(fun, x0, method="trust-region", max_iter=max_iter, **options)

    batch, alone = solve(waves, x0, batch_dims=1), list(map(solve, waves, x0))
    assert list(batch.status) == [result.status for result in alone]
    assert batch.nit.tolist() == [result.nit for result in alone]
    torch.testing.assert_close(batch.x, torch.stack([result.x for result in alone]))


def test_a_second_derivative_that_is_nan_gives_way_to_differences():
    def fun(x):  # the eigenvalues are all 1, where eigh has no second derivative
        return trace(a, x) + torch.linalg.eigvalsh(x.mH @ x).square().sum(-1)

    a, x0 = hermitian(3, 5, **DOUBLE), torch.eye(5, 2, **DOUBLE).repeat(3, 1, 1)
    result = minimize(fun, x0, batch_dims=1)
    assert result.success.all()
    torch.testing.assert_close(result.fun, torch.linalg.eigvalsh(a)[:, :2].sum(1) + 2)


@pytest.mark.parametrize("equal_starts", [False, True])
@pytest.mark.parametrize(
    "other",
    [
        lambda x: x.mean(0),
        lambda x: x.mean(1, keepdim=True),
        lambda x: x.roll(2, 1),
        lambda x: torch.where(torch.arange(12).view(3, 4, 1, 1) == 11, x[0, 3], x),  # one pair
    ],
)
def test_any_coupling_of_the_problems_is_refused(other, equal_starts):
    x0 = torch.eye(5, 2).repeat(3, 4, 1, 1) if equal_starts else Stiefel().random(3, 4, 5, 2)
    with pytest.raises(ValueError, match="another's"):
        minimize(lambda x: (x - other(x)).square().sum((-2, -1)), x0, batch_dims=2)


def test_the_look_for_couplings_stays_in_the_domain():
    p = torch.full((8,), 1 - 1e-6, **DOUBLE)
    loss = partial(torch.nn.functional.binary_cross_entropy, target=p, reduction="none")
    assert minimize(loss, p, Euclidean(), batch_dims=1).success.all()


def test_a_nan_second_derivative_costs_the_other_problems_nothing():
    d, x0 = torch.logspace(0, 10, 6, **DOUBLE), Sphere().random(3, 6, **DOUBLE)

    def solve(last):  # 0^1.5 has a first derivative, and no second
        shifts = torch.tensor([1, 1, last], **DOUBLE)

        def fun(x):
            return (d * x * x).sum(-1) + (0 * x[:, 0] + shifts) ** 1.5

        return minimize(fun, x0, Sphere(), batch_dims=1, max_iter=40)

    plain, upset = solve(1), solve(0)
    assert torch.equal(upset.nit[:2], plain.nit[:2]) and upset.success[:2].all()
    assert upset.fun[2] < 1e-3 * (d * x0[2] ** 2).sum()


def test_the_deadline_makes_no_success_of_a_point_in_a_valley(monkeypatch):
    """The time runs out while a kink holds up the others' second look."""
    d, calls = torch.logspace(0, 16, 10, **DOUBLE), []
    kinked = (torch.arange(40) == 0).double()

    def fun(x):
        calls.append(None)
        return (1 - kinked) * (d * x * x).sum(-1) + kinked * (x - 0.1).abs().sum(-1)

    x0 = Sphere().random(40, 10, **DOUBLE)
    for limit in (60, 90, 120):
        calls.clear()
        monkeypatch.setattr(time, "perf_counter", lambda: float(len(calls)))
        result = minimize(fun, x0, Sphere(), batch_dims=1, max_time=limit)
        assert Status.MAX_TIME in list(result.status)
        assert (result.fun[1:][result.success[1:]] < 1 + 1e-6).all()


def test_a_users_numpy_warnings_are_not_silenced():
    def fun(x):
        return x.sum(-1) + np.exp(-np.ones(1) / 0)

    with pytest.warns(RuntimeWarning, match="divide by zero"):
        minimize(fun, np.eye(2, 3), Sphere(), jac=np.ones_like, batch_dims=1)


def test_each_fit_on_the_orthogonal_group_has_its_own_restart(device):
    targets, x0 = Stiefel().random(2, 200, 3, 3, device=device, **DOUBLE)
    wrong = targets.det() * x0.det() < 0
    first, second = (
        minimize(lambda x: (x - targets).square().sum((1, 2)), x0, batch_dims=1, restarts=k)
        for k in (0, 1)
    )
    torch.testing.assert_close(first.fun, 4 * wrong.double())
    assert "restarts=1" in first.message[0]
    torch.testing.assert_close(second.x, targets)
    assert second.success.all() and torch.equal(second.start, wrong.long())


def test_each_has_its_own_status():
    a, x0 = hermitian(4, 30, **DOUBLE), Sphere().random(4, 30, **DOUBLE)
    a[0], a[1] = torch.nan, a[1] + 1e17 * torch.eye(30)
    x0[2] = torch.linalg.eigh(a[2]).eigenvectors[:, 0]
    result = minimize(lambda x: trace(a, x[..., None]), x0, Sphere(), batch_dims=1, max_iter=2)
    assert list(result.status) == [
        Status.NON_FINITE,
        Status.STALLED,
        Status.CONVERGED,
        Status.MAX_ITER,
    ]
    assert result.success.tolist() == [False, False, True, False]
    assert "precision" in result.message[1] and result.nit.tolist()[2:] == [0, 2]


@pytest.mark.parametrize("with_hessp", [False, True])
def test_numpy_derivatives(with_hessp):
    a, x0 = hermitian(20, 6, **DOUBLE).numpy(), Stiefel().random(20, 6, 2, **DOUBLE).numpy()
    options = {
        "jac": lambda x: 2 * a @ x,
        "hessp": (lambda x, v: 2 * a @ v) if with_hessp else None,
    }
    result = minimize(lambda x: (x * (a @ x)).sum((1, 2)), x0, batch_dims=1, **options)
    assert isinstance(result.success, np.ndarray) and result.success.all()
    np.testing.assert_allclose(result.fun, np.linalg.eigvalsh(a)[:, :2].sum(1), atol=1e-12)


def test_a_metric_that_is_not_the_ambient_one():
    a, b = hermitian(20, 6, **DOUBLE), torch.linspace(1, 50, 6, **DOUBLE)
    manifold = GeneralizedStiefel(b.diag())
    result = minimize(lambda x: trace(a, x), manifold.random(20, 6, 2), manifold, batch_dims=1)
    assert result.success.all()
    torch.testing.assert_close(
        result.fun, torch.linalg.eigvalsh(a / b.outer(b).sqrt())[:, :2].sum(1)
    )


def kabsch(p, q):
    u, _, vh = torch.linalg.svd((q - q.mean(-2, True)).mT @ (p - p.mean(-2, True)))
    r = torch.cat([u[..., :2], u[..., 2:] * (u @ vh).det()[..., None, None]], -1) @ vh
    return r, (q - p @ r.mT).mean(-2)


@pytest.mark.parametrize("batch", [(), (5,)])
def test_gradients_through_several_unknowns_are_those_of_the_svd(device, batch):
    p, q = (30 + torch.randn(2, *batch, 12, 3, device=device, **DOUBLE)).requires_grad_().unbind()

    def fun(r, t):
        return (p @ r.mT + t.unsqueeze(-2) - q).square().sum((-2, -1))

    x0 = torch.eye(3).to(p).repeat(*batch, 1, 1), p.new_zeros(*batch, 3)
    manifolds = SpecialOrthogonal(), Euclidean()
    result = minimize(fun, x0, manifolds, batch_dims=len(batch), differentiable=True)
    torch.testing.assert_close(result.x, kabsch(p, q), rtol=0, atol=1e-5)
    weights = [torch.randn_like(x) for x in x0]
    found, wanted = (torch.autograd.grad(x, (p, q), weights) for x in (result.x, kabsch(p, q)))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("batch", [(), (2, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128])
@pytest.mark.parametrize("manifold", [Stiefel(), Grassmann()])
@pytest.mark.parametrize("by_hand", [False, True])
def test_gradients_through_a_subspace_are_those_of_eigh(device, batch, dtype, manifold, by_hand):
    like = {"dtype": dtype, "device": device}
    z = (
        torch.randn(*batch, 8, 8, **like) / 4 + torch.arange(8.0).to(**like).diag()
    ).requires_grad_()
    a, weights = z + z.mH, torch.randn(*batch, 8, 8, **like)
    options = {"batch_dims": len(batch), "jac": (lambda x: 2 * a @ x) if by_hand else None}
    x0 = manifold.random(*batch, 8, 3, **like)
    x = minimize(lambda x: trace(a, x), x0, manifold, differentiable=True, **options).x
    found, wanted = (
        torch.autograd.grad((y @ y.mH * weights).real.sum(), z, retain_graph=True)[0]
        for y in (x, torch.linalg.eigh(a).eigenvectors[..., :3])
    )
    torch.testing.assert_close(found, wanted, rtol=0, atol=10 * torch.finfo(dtype).eps ** 0.5)


def test_a_loss_that_depends_on_a_free_basis_has_no_derivative():
    a = hermitian(6, **DOUBLE).requires_grad_()
    x0 = Stiefel().random(6, 3, **DOUBLE)
    with pytest.raises(RuntimeError, match="no derivative for this loss"):
        minimize(lambda x: trace(a, x), x0, differentiable=True).x[0, 0].backward()
    with pytest.warns(UserWarning, match="has not converged"):
        minimize(lambda x: trace(a, x), x0, differentiable=True, max_iter=1)
    with torch.no_grad():
        assert not minimize(lambda x: trace(a, x), x0, differentiable=True).x.requires_grad


def test_the_graph_does_not_grow_with_the_iterations():
    a, x0, sizes = hermitian(40, **DOUBLE).requires_grad_(), Sphere().random(40, **DOUBLE), []
    for start in (x0, torch.linalg.eigh(a.detach()).eigenvectors[:, 0]):
        x = minimize(lambda x: x @ a @ x, start, Sphere(), differentiable=True).x
        nodes, seen = [x.grad_fn], set()
        while nodes:
            seen.add(node := nodes.pop())
            nodes += [n for n, _ in node.next_functions if n is not None and n not in seen]
        sizes.append(len(seen))
    assert sizes[0] == sizes[1]


ONE = {"type": "eq", "fun": lambda x: x.sum()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_dims": 1, "penalty": L1(1)}, "batch_dims can't be used with penalty"),
        ({"batch_dims": 1, "method": "cg"}, "batch_dims can't be used with method='cg'"),
        ({"batch_dims": 1, "constraints": ONE}, "batch_dims can't be used with constraints"),
        ({"differentiable": True, "penalty": L1(1)}, "differentiable can't be used with penalty"),
        ({"batch_dims": 2}, "one problem's x0 is 1-D"),
        ({"batch_dims": 1, "fun": lambda x: x.sum()}, r"for each problem, of shape \(4,\)"),
        ({"batch_dims": 1, "fun": lambda x: (x - x.mean(0)).square().sum((1, 2))}, "another's"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        minimize(**{"fun": lambda x: x.sum((1, 2)), **options}, x0=Stiefel().random(4, 5, 2))


def test_gradients_are_those_of_the_objective_as_it_was():
    targets, ends = torch.randn(2, 3, **DOUBLE).requires_grad_(), []
    for m in targets:
        ends.append(minimize(lambda x: -m @ x, m.detach() + 1, Sphere(), differentiable=True).x)  # noqa: B023
    found, wanted = (
        torch.autograd.grad(x[0], targets)[0] for x in (ends[0], targets[0] / targets[0].norm())
    )
    torch.testing.assert_close(found, wanted)


def test_a_gradient_that_autograd_cant_follow_is_refused():
    a, x0 = hermitian(5, **DOUBLE).requires_grad_(), Sphere().random(5, **DOUBLE)
    with pytest.raises(ValueError, match="second derivative"):
        minimize(
            lambda x: x @ a @ x, x0, Sphere(), jac=lambda x: 2 * a @ x.detach(), differentiable=True
        )


def test_registrations_far_from_the_origin():
    p = 10 * torch.randn(4, 100, 3, **DOUBLE)
    q = p @ SpecialOrthogonal().random(4, 3, 3, **DOUBLE) + 0.01 * torch.randn_like(p) + 5e6
    p = p + 5e6

    def fun(r, t):
        return (p @ r.mT + t.unsqueeze(-2) - q).square().sum((-2, -1))

    x0 = torch.eye(3).to(p).repeat(4, 1, 1), p.new_zeros(4, 3)
    result = minimize(fun, x0, (SpecialOrthogonal(), Euclidean()), batch_dims=1, max_iter=100)
    assert result.success.all()
    torch.testing.assert_close(result.fun, fun(*kabsch(p, q)), rtol=1e-4, atol=0)


def test_a_failed_problem_that_the_loss_leaves_out_spoils_no_gradient():
    w, c = torch.randn(5, 2).double().requires_grad_(), torch.randn(4, 5, 2).double()
    c[1] = torch.nan
    x0 = Stiefel().random(4, 5, 2, dtype=torch.float64)
    with pytest.warns(UserWarning, match="not converged"):
        result = minimize(
            lambda x: -((c + w) * x).sum((1, 2)), x0, batch_dims=1, differentiable=True
        )
    u, _, vh = torch.linalg.svd(c[[0, 2, 3]] + w, full_matrices=False)
    (found,) = torch.autograd.grad(result.x[result.success].sum(), w, retain_graph=True)
    torch.testing.assert_close(found, torch.autograd.grad((u @ vh).sum(), w)[0])
    assert torch.autograd.grad(result.x.sum(), w)[0].isnan().all()
