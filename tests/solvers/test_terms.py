"""Non-smooth terms of smooth functions, against planted answers, closed forms and SciPy."""

import math

import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer

from stiefel import (
    L1,
    L21,
    Box,
    Euclidean,
    GeneralizedStiefel,
    Grassmann,
    Max,
    SparseSupport,
    SpecialOrthogonal,
    Sphere,
    Stiefel,
    Term,
    minimize,
)

from .cases import definite, pairing

DOUBLE = {"dtype": torch.float64}
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def planted(n, samples, dtype=torch.float64, device=None):
    q = Stiefel().random(n, n, dtype=dtype, device=device)
    codes = torch.randn(n, samples, dtype=dtype) * (torch.rand(n, samples) < 0.3)
    return q, q @ codes.to(device)


def mismatch(q, x):
    """How far the columns of x are from those of q, in any order and with any signs."""
    return (q.mH @ x).abs().sort(0).values[:-1].max().item()


def test_a_planted_dictionary_is_recovered_in_few_evaluations():
    q, y = planted(20, 1500)
    starts = (Stiefel().random(20, 20, **DOUBLE) for _ in range(10))
    results = [minimize(None, x0, penalty=L1(1, of=lambda x: x.T @ y)) for x0 in starts]
    assert sum(r.success and mismatch(q, r.x) < 1e-6 for r in results) >= 9
    assert np.median([r.nfev + r.nhev for r in results]) < 500


@pytest.mark.parametrize(
    ("dtype", "near"), [(torch.complex128, 1e-7), (torch.float32, 2e-4), (torch.complex64, 2e-4)]
)
def test_complex_numbers_and_single_precision(dtype, near, device):
    q, y = planted(6, 300, dtype, device)
    x0 = Stiefel().random(6, 6, dtype=dtype, device=device)
    result = minimize(None, x0, penalty=L1(1, of=lambda x: x.mH @ y))
    assert result.success and mismatch(q, result.x) < near
    assert result.fun == pytest.approx((result.x.mH @ y).abs().sum().item(), rel=1e-6)


def test_the_multipliers_certify_the_answer():
    """They are a subgradient at of(x), with which the Riemannian gradient vanishes."""
    y = planted(5, 100)[1] + 0.1 * torch.randn(5, 100, **DOUBLE)
    result = minimize(None, Stiefel().random(5, 5, **DOUBLE), penalty=L1(2, of=lambda x: x.T @ y))
    x, (mu,) = result.x, result.multipliers
    assert result.success and mu.abs().max() <= 2
    assert (mu * (x.T @ y)).sum().item() == pytest.approx(result.fun, rel=1e-9)
    turn = x.T @ y @ mu.T
    assert (turn - turn.T).norm() < 1e-6 * turn.norm()


@pytest.mark.parametrize("what", ["objective", "data", "constraint"])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_a_scale_changes_neither_the_answer_nor_the_cost(what, scale):
    y, c = torch.randn(6, 40, **DOUBLE), definite(6, **DOUBLE)
    x0 = Stiefel().random(6, 2, **DOUBLE)

    def solve(objective=1.0, data=1.0, constraint=1.0):
        terms = L1(0.05 * objective / data, of=lambda x: x.T @ (data * y)) + L1(0.3 * objective)
        tied = {"type": "eq", "fun": lambda x: constraint * (x[:, 0].sum() - 0.5)}
        return minimize(
            lambda x: -objective * pairing(x, c @ x), x0, penalty=terms, constraints=tied
        )

    plain, scaled = solve(), solve(**{what: scale})
    assert plain.success and scaled.success
    torch.testing.assert_close(scaled.x, plain.x, rtol=0, atol=1e-6)
    assert scaled.nfev + scaled.nhev < 1.5 * (plain.nfev + plain.nhev)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize("start", [0, 1])
def test_least_deviations_and_basis_pursuit_agree_with_a_linear_program(scale, start):
    a, b = torch.randn(40, 4, **DOUBLE), torch.randn(40, **DOUBLE)
    x0, eye = torch.full((4,), start, **DOUBLE), np.eye(40)
    wanted = scipy.optimize.linprog(
        np.r_[np.zeros(4), np.ones(80)],
        A_eq=np.c_[a, eye, -eye],
        b_eq=b,
        bounds=[(None, None)] * 4 + [(0, None)] * 80,
    )
    result = minimize(None, x0, Euclidean(), penalty=L1(1, of=lambda x: a @ x - scale * b))
    assert result.success
    np.testing.assert_allclose(result.x / scale, wanted.x[:4], atol=1e-6)

    wanted = scipy.optimize.linprog(np.ones(80), A_eq=np.c_[a.T, -a.T], b_eq=b[:4]).x
    fits = scipy.optimize.LinearConstraint(a.T.numpy(), scale * b[:4], scale * b[:4])
    x0 = torch.full((40,), start, **DOUBLE)
    result = minimize(None, x0, Euclidean(), penalty=L1(1), constraints=fits)
    assert result.success and result.x.count_nonzero() == 4
    np.testing.assert_allclose(result.x / scale, wanted[:40] - wanted[40:], atol=1e-6)


@pytest.mark.parametrize("form", ["torch", "numpy", "subgradient"])
@pytest.mark.parametrize(("dtype", "near"), [(torch.float64, 1e-7), (torch.float32, 1e-3)])
def test_columns_in_unlike_units(form, dtype, near):
    a, b = np.random.default_rng(0).normal(size=(30, 3)), np.random.default_rng(1).normal(size=30)
    bounds = [(None, None)] * 3 + [(0, None)] * 60
    costs, system = np.r_[np.zeros(3), np.ones(60)], np.c_[a, np.eye(30), -np.eye(30)]
    wanted = scipy.optimize.linprog(costs, A_eq=system, b_eq=b, bounds=bounds)
    data = torch.tensor(a * [1e6, 1, 1e-6], dtype=dtype), torch.tensor(b, dtype=dtype)
    a, b, x0 = (v.numpy() if form == "numpy" else v for v in (*data, torch.zeros(3, dtype=dtype)))
    term = L1(1, of=lambda x: a @ x - b, vjp=(lambda x, w: w @ a) if form == "numpy" else None)
    options = (
        {"fun": term, "method": form} if form == "subgradient" else {"fun": None, "penalty": term}
    )
    result = minimize(x0=x0, manifold=Euclidean(), **options)
    assert result.success and result.fun == pytest.approx(wanted.fun, rel=near)
    assert term(result.x).item() == pytest.approx(result.fun, rel=1e-6)


@pytest.mark.parametrize("penalty", [L1(0.01), L1(0.01) + Box(0)], ids=["l1", "sum"])
@pytest.mark.parametrize(("dtype", "unit"), [(torch.float64, 1e11), (torch.float32, 1e6)])
def test_a_small_entry_that_matters_is_not_made_zero(penalty, dtype, unit):
    a, t = torch.tensor([[1, unit, 1], [1, 1, 0.001]], dtype=dtype)
    result = minimize(lambda x: (a * x - t).square().sum(), 0 * t, Euclidean(), penalty=penalty)
    assert result.success and (a * result.x).tolist() == pytest.approx([0.995, 1, 0], abs=1e-5)
    assert result.x[2] == 0


@pytest.mark.parametrize("method", [None, "proximal"])
@pytest.mark.parametrize("unit", [1e-6, 1e8])
def test_a_free_part_in_other_units_than_a_curved_one(unit, method):
    g = torch.tensor([2, -1, 0.3, 0.8])
    shrunk = torch.nn.functional.softshrink(g)
    result = minimize(
        lambda x, y: (y / unit - g).square().sum() / 2 - g @ x,
        (torch.ones(4), torch.zeros(4)),
        (Sphere(), Euclidean()),
        penalty=(L1(0.5), L1(0.5 / unit)),
        method=method,
    )
    assert result.success
    torch.testing.assert_close(result.x[0], shrunk / shrunk.norm(), rtol=0, atol=1e-4)
    torch.testing.assert_close(result.x[1] / unit, shrunk, rtol=0, atol=1e-4)


def test_a_huge_weight_does_not_loosen_the_tolerance():
    d, weights = torch.arange(1.0, 6), torch.tensor([1e4, 0, 0, 0, 0])
    result = minimize(lambda x: x @ (d * x), torch.ones(5), Sphere(), penalty=L1(weights))
    assert result.success and result.fun == pytest.approx(2, abs=1e-5)


@pytest.mark.parametrize("n", [3, 8])
def test_a_start_at_the_peak_of_a_violation_or_a_term(n):
    x0 = torch.ones(n, **DOUBLE)
    result = minimize(None, x0, Sphere(), constraints={"type": "eq", "fun": torch.sum})
    assert result.success and abs(result.x.sum()) < 1e-9
    result = minimize(None, x0, Sphere(), penalty=L1(1, of=lambda x: x))
    assert result.success and result.fun == pytest.approx(1)


@pytest.mark.parametrize(("points", "cosine"), [(4, -1 / 3), (6, 0), (12, 5**-0.5)])
@pytest.mark.parametrize(("dtype", "near"), [(torch.float64, 1e-8), (torch.float32, 1e-4)])
def test_packings(points, cosine, dtype, near, device):
    i, j = torch.triu_indices(points, points, 1, device=device)
    x0 = Sphere().random(points, 3, dtype=dtype, device=device)
    result = minimize(None, x0, Sphere(), penalty=Max(lambda x: (x @ x.T)[i, j]))
    assert result.success and result.fun == pytest.approx(cosine, abs=near)
    assert result.multipliers[0].sum().item() == pytest.approx(1, abs=near)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_subspace_among_outliers(dtype, device):
    q = Stiefel().random(12, 2, dtype=dtype, device=device)
    y = torch.cat([q @ torch.randn(2, 80).to(q), torch.randn(12, 30).to(q) / 2], 1)
    distances = L21(1, dim=0, of=lambda x: y - x @ (x.mH @ y))
    result = minimize(None, torch.linalg.svd(y).U[:, :2], Grassmann(), penalty=distances)
    assert result.success and (q - result.x @ (result.x.mH @ q)).norm() < 1e-8


def test_the_median_of_rotations_ignores_a_minority():
    turns = SpecialOrthogonal().random(9, 3, 3, **DOUBLE)
    turns[:5] = turns[0]
    apart = L21(1, of=lambda x: (x - turns).flatten(1))
    result = minimize(None, turns.mean(0), SpecialOrthogonal(), penalty=apart)
    assert result.success
    torch.testing.assert_close(result.x, turns[0], rtol=0, atol=1e-8)


@pytest.mark.parametrize(("dtype", "near"), [(torch.float64, 1e-14), (torch.float32, 2e-6)])
def test_non_negative_factors_are_exactly_so(dtype, near, device):
    groups = torch.nn.functional.one_hot(torch.arange(30) % 3).to(device, dtype)
    data = (groups * (0.5 + torch.rand(30, 1, device=device))) @ torch.rand(3, 20).to(groups)
    x0 = Stiefel().random(30, 3, dtype=dtype, device=device)
    result = minimize(lambda x: -(x.T @ data).square().sum(), x0, penalty=Box(0))
    assert result.success and result.x.min() == 0 and result.residual < near
    assert result.x.count_nonzero() == 30
    assert result.fun == pytest.approx(-data.square().sum().item(), rel=1e-5)


@pytest.mark.parametrize("manifold", [Euclidean(), SparseSupport(torch.arange(8) > 0)], ids=type)
def test_a_sum_on_x_itself_is_a_threshold_and_a_clamp(manifold):
    t = torch.tensor([0, -3, -0.7, -0.2, 0.3, 0.9, 1.4, 5], **DOUBLE)
    result = minimize(
        lambda x: (x - t).square().sum() / 2, t, manifold, penalty=L1(0.5) + Box(-1, 2)
    )
    assert result.success and result.x[[0, 1, 3, 4, 7]].tolist() == [0, -1, 0, 0, 2]
    assert result.x[[2, 5, 6]].tolist() == pytest.approx([-0.2, 0.4, 0.9], abs=1e-8)
    torch.testing.assert_close(result.multipliers[0] + result.multipliers[1], t - result.x)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("penalty", [L1(0.3), L21(1.5)], ids=repr)
@pytest.mark.parametrize("manifold", [Stiefel(), GeneralizedStiefel(torch.arange(1.0, 9).diag())])
def test_rounds_keep_the_exact_zeros_of_the_proximal_method(manifold, penalty, dtype):
    c, x0 = definite(8, dtype=dtype), manifold.random(8, 2, dtype=dtype)

    def solve(x0, method):
        return minimize(lambda x: -pairing(x, c @ x), x0, manifold, penalty=penalty, method=method)

    rounds = solve(x0, "lbfgs")
    proximal = solve(rounds.x, "proximal")
    assert rounds.success and rounds.residual < 1e-14
    assert torch.equal(rounds.x == 0, proximal.x == 0)
    assert rounds.fun == pytest.approx(proximal.fun, abs=1e-8)


def test_the_default_leaves_the_proximal_method_for_a_dozen_columns():
    def method(columns, penalty):
        return minimize(torch.sum, torch.eye(20, columns), penalty=penalty, max_iter=1).method

    assert method(11, L1(1)) == method(12, L21(1)) == "proximal" != method(12, L1(1))


@pytest.mark.parametrize("form", ["parts", "tuple", "vjp", "differences"])
def test_several_unknowns_and_numpy(form):
    """A rigid motion from points of which a quarter are wrong."""
    r, t, p = SpecialOrthogonal().random(3, 3, **DOUBLE), torch.randn(3, 1), torch.randn(3, 20)
    t, p = t.double(), p.double()
    q = r @ p + t + torch.randn(3, 20) * (torch.arange(20) < 5)
    x0 = torch.eye(3, **DOUBLE), 0 * t
    if form in ("vjp", "differences"):
        p, q, x0 = p.numpy(), q.numpy(), tuple(x.numpy() for x in x0)
    of = (lambda x: x[0] @ p + x[1] - q) if form == "tuple" else lambda r, t: r @ p + t - q
    vjp = (lambda r, t, w: (w @ p.T, w.sum(1, keepdims=True))) if form == "vjp" else None
    result = minimize(
        None, x0, (SpecialOrthogonal(), Euclidean()), penalty=L21(1, 0, of=of, vjp=vjp)
    )
    assert result.success and type(result.multipliers[0]) is type(p)
    np.testing.assert_allclose(np.c_[result.x], np.c_[r, t], atol=1e-7)


class Nuclear(Term):
    def value(self, x):
        return torch.linalg.svdvals(x).sum()

    def prox(self, x, step=1.0):
        u, s, vh = torch.linalg.svd(x, full_matrices=False)
        return u * (s - step).relu() @ vh


class Ball(Term):
    """‖x‖₁ ≤ 1.5."""

    def value(self, x):
        return torch.where(x.abs().sum() <= 1.5, 0.0, math.inf)

    def prox(self, x, step=1.0):
        sums = x.abs().sort(descending=True).values.cumsum(0) - 1.5
        return x.sgn() * (x.abs() - (sums / torch.arange(1, len(x) + 1)).max().relu()).relu()


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_terms_of_your_own(scale):
    t = torch.randn(5, 4, **DOUBLE)
    result = minimize(
        lambda x: scale * (x - t).square().sum() / 2,
        t,
        Euclidean(),
        penalty=Nuclear(of=lambda x: scale * x),
    )
    assert result.success
    torch.testing.assert_close(result.x, Nuclear().prox(t), rtol=0, atol=1e-7)

    v = torch.tensor([3, 2, 1.5, 0.2, -0.1], **DOUBLE)
    cut = scipy.optimize.brentq(lambda c: (w := (v.abs() - c).relu()).sum() / w.norm() - 1.5, 0, 2)
    result = minimize(lambda x: -scale * v @ x, v, Sphere(), penalty=Ball())
    assert result.success and result.x[3:].tolist() == [0, 0]
    torch.testing.assert_close(result.x, Sphere().project((v - cut).relu()), rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("penalty", "method", "wanted"),
    [
        (L1(0.01), None, -10.98),
        (L1(0.01), "proximal", -10.98),
        (L1(0.01), "lbfgs", -10.98),
        (Box(0), None, -11),
    ],
)
def test_a_saddle_is_left(penalty, method, wanted):
    d, x0 = torch.arange(1, 7, **DOUBLE)[:, None], torch.eye(6, 2, **DOUBLE)
    options = {"penalty": penalty, "method": method}
    result = minimize(lambda x: -(d * x * x).sum(), x0, **options)
    assert result.success and result.fun == pytest.approx(wanted, abs=1e-8)
    assert minimize(lambda x: -(d * x * x).sum(), x0, **options, escape_saddles=False).fun > -3.1


def test_a_callback_sees_the_true_value_and_an_early_stop_is_within_the_bounds():
    y, seen = torch.randn(5, 30, **DOUBLE), []
    term = L1(1, of=lambda x: x @ y)
    result = minimize(
        None,
        torch.randn(5, **DOUBLE),
        Sphere(),
        penalty=term + L1(1),
        callback=seen.append,
        max_iter=9,
    )
    assert result.status == "max_iter" and result.nit == 9 and result.residual < 1e-14
    for state in (*seen, result):
        assert state.fun == pytest.approx((term + L1(1))(state.x).item())


@settings(max_examples=40)
@given(
    seed=st.integers(0, 10_000),
    kind=st.sampled_from(["l1", "l21", "max", "on x", "box"]),
    manifold=st.sampled_from([Stiefel(), Sphere(0), Euclidean(), SpecialOrthogonal()]),
    dtype=st.sampled_from([torch.float64, torch.float32]),
)
def test_no_feasible_point_near_a_success_is_lower(seed, kind, manifold, dtype):
    torch.manual_seed(seed)
    shape = (3, 3) if isinstance(manifold, SpecialOrthogonal) else (4, 2)
    y, c = torch.randn(shape[0], 12, **DOUBLE), torch.randn(shape[0], shape[0], **DOUBLE)
    target = torch.randn(shape, **DOUBLE)
    terms = {
        "l1": L1(0.3, of=lambda x: x.T @ y.to(x)),
        "l21": L21(0.3, 0, of=lambda x: x.T @ y.to(x)),
        "max": Max(lambda x: (x.T @ y.to(x)).sin()),
        "on x": L1(0.3) + L21(0.5),
        "box": Box(-0.4, 0.8),
    }[kind]

    def fun(x):
        return pairing(x, c.to(x) @ x).sin() + (x - target.to(x)).square().sum()

    result = minimize(fun, manifold.random(shape, dtype=dtype), manifold, penalty=terms)
    assert result.success, result.message
    x = manifold.project(result.x.double())
    allowed = 1e-8 if dtype == torch.float64 else 2e-4

    def value(v):
        near = manifold.project(x + torch.from_numpy(v).view(shape))
        outside = (near - terms.prox(near)).abs().sum() if kind == "box" else 0
        return (fun(near) + (100 * outside if kind == "box" else terms(near))).item()

    start = np.zeros(x.numel())
    simplex = np.r_[start[None], 1e-3 * np.eye(len(start))]
    options = {"initial_simplex": simplex, "maxfev": 200, "xatol": 0, "fatol": 0}
    bounds = [(-1e-3, 1e-3)] * len(start)
    found = scipy.optimize.minimize(
        value, start, method="Nelder-Mead", bounds=bounds, options=options
    )
    assert found.fun > result.fun - allowed


@pytest.mark.parametrize(
    ("manifold", "shape", "box", "seed"),
    [(Sphere(), (4,), Box(-0.1, 0.8), 19), (Stiefel(), (6, 2), Box(0, 0.7), 2)],
)
def test_bounds_are_met_from_a_start_that_leads_away_from_them(manifold, shape, box, seed):
    torch.manual_seed(seed)
    target, x0 = torch.randn(shape, **DOUBLE), manifold.random(shape, **DOUBLE)
    result = minimize(lambda x: (x - target).square().sum(), x0, manifold, penalty=box)
    assert result.success and result.residual < 1e-14
    assert box.lower <= result.x.min() and result.x.max() <= box.upper


def test_single_precision_certifies_a_noisy_dictionary():
    torch.manual_seed(0)
    q = Stiefel().random(10, 10)
    y = q @ (torch.randn(10, 500) * (torch.rand(10, 500) < 0.3)) + 0.05 * torch.randn(10, 500)
    term = L1(1, of=lambda x: x.T @ y.to(x))
    single = minimize(None, Stiefel().random(10, 10), penalty=term)
    assert single.success
    assert single.fun == pytest.approx(minimize(None, single.x.double(), penalty=term).fun, 1e-5)


def test_single_precision_claims_no_success_that_is_off_in_the_fourth_digit():
    table = torch.tensor(load_breast_cancer().data, dtype=torch.float32)
    term = L1(1, of=lambda x: table[:, 1:] @ x - table[:, 0])
    result = minimize(None, torch.zeros(29), Euclidean(), penalty=term)
    if result.success:
        assert result.fun == pytest.approx(21.4805135, rel=2e-4)  # by SciPy's linprog
    else:
        assert "Double precision" in result.message


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "None beside a penalty"),
        ({"penalty": L1(1, of=lambda x: x.detach())}, ValueError, "detached"),
        ({"penalty": L1(1, of=3)}, TypeError, "of must be a function"),
        ({"penalty": L1(torch.ones(4), of=torch.sin)}, ValueError, "must broadcast"),
        ({"penalty": Box(torch.zeros(5))}, ValueError, "must broadcast"),
        ({"penalty": Max(lambda x: 1j * x)}, TypeError, "no maximum"),
        ({"penalty": Box(0, of=lambda x: 1j * x)}, TypeError, "only an equation"),
        ({"penalty": L1(1, of=lambda x: x / 0)}, ValueError, "NaN or infinite at the start"),
        ({"penalty": Box(0), "method": "proximal"}, ValueError, "only an L1 or L21"),
        ({"penalty": Box(0), "method": "subgradient"}, ValueError, "can't use penalty"),
        ({"penalty": Box(0), "manifold": Grassmann()}, ValueError, "changes with the basis"),
        ({"constraints": Box(0)}, ValueError, "pass a term as penalty="),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        minimize(None, torch.eye(3, 2), **options)
