"""`constraints=`."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import torch

from stiefel import Euclidean, Grassmann, Sphere, Stiefel, minimize

DOUBLE = {"dtype": torch.float64}


@pytest.mark.parametrize(("scale", "unit"), [(1, 1), (1e6, 1e-5), (1e-6, 1e4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_non_negative_pca_and_its_multipliers(device, scale, unit, dtype):
    """For A = vvᵀ the answer is v's larger signed part, and λ = −2(v·x)·v where x is zero."""
    v = torch.randn(30, dtype=dtype, device=device) + 0.5
    x = v.clamp_min(0) / v.clamp_min(0).norm()
    positive = {"type": "ineq", "fun": lambda x, unit: unit * x, "args": (unit,)}
    result = minimize(
        lambda x: -scale * (v @ x) ** 2, torch.ones_like(v), Sphere(), constraints=positive
    )
    allowed = 1e-4 if dtype == torch.float32 else 1e-8
    assert result.success and result.residual <= allowed * max(unit, 1)
    torch.testing.assert_close(result.x, x, rtol=0, atol=allowed)
    assert result.fun == pytest.approx(-scale * (v @ x).item() ** 2, rel=10 * allowed)
    wanted = -2 * (v @ x) * v.clamp_max(0)
    torch.testing.assert_close(
        result.multipliers[0] * unit / scale, wanted, rtol=0, atol=300 * allowed
    )


def test_twelve_points_form_an_icosahedron():
    i, j = torch.triu_indices(12, 12, 1)
    apart = {"type": "ineq", "fun": lambda x, t: t - (x @ x.T)[i, j]}
    x0 = Sphere().random(12, 3, **DOUBLE), torch.ones((), **DOUBLE)
    result = minimize(lambda x, t: t, x0, (Sphere(), Euclidean()), constraints=[apart], restarts=1)
    assert result.success and result.fun == pytest.approx(5**-0.5, abs=1e-8)
    assert result.multipliers[0].sum().item() == pytest.approx(1)
    assert (result.multipliers[0] > 1e-6).sum() <= 30


@pytest.mark.parametrize("form", ["numpy", "torch", "torch with jac"])
def test_equations_and_inequalities_agree_with_slsqp(form):
    random = np.random.default_rng(0)
    c, rows, x0 = random.normal(size=6), random.normal(size=(3, 6)), np.ones(6) / 6**0.5

    def conditions(rows):
        return [
            {"type": "eq", "fun": lambda x: rows[0] @ x - 0.1, "jac": lambda x: rows[0]},
            {"type": "ineq", "fun": lambda x: rows[1:] @ x - 0.2, "jac": lambda x: rows[1:]},
        ]

    unit = {"type": "eq", "fun": lambda x: x @ x - 1}
    wanted = scipy.optimize.minimize(
        lambda x: c @ x, x0, constraints=[*conditions(rows), unit], tol=1e-14
    )
    c, rows, x0 = (a if form == "numpy" else torch.tensor(a) for a in (c, rows, x0))
    jac = None if form == "torch" else lambda x: c
    result = minimize(lambda x: c @ x, x0, Sphere(), jac=jac, constraints=conditions(rows))
    assert result.success and type(result.multipliers[1]) is type(x0)
    np.testing.assert_allclose(np.asarray(result.x), wanted.x, atol=1e-6)
    left = c - result.multipliers[0] * rows[0] - result.multipliers[1] @ rows[1:]
    assert abs(left - (left @ result.x) * result.x).max() < 1e-7


def test_constraints_that_cant_be_met_are_no_success():
    beyond = {"type": "ineq", "fun": lambda x: x[0, 0] - 2}
    result = minimize(lambda x: x.sum(), Stiefel().random(5, 2, **DOUBLE), constraints=beyond)
    assert not result.success and "constraints are not met" in result.message
    assert result.residual == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("constraint", "error", "message"),
    [
        ({"type": ">=", "fun": torch.sum}, ValueError, "a dict as in SciPy"),
        ({"type": "eq"}, TypeError, r'constraints\[0\]\["fun"\] must be a function'),
        ({"type": "ineq", "fun": lambda x: x >= 0}, TypeError, "must give real numbers"),
        ({"type": "eq", "fun": lambda x: x.detach()[0]}, ValueError, "detached"),
    ],
)
def test_mistakes_are_named(constraint, error, message):
    with pytest.raises(error, match=message):
        minimize(torch.sum, Stiefel().random(5, 2), constraints=[constraint])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("unit", [1e2, 1e5])
def test_parts_and_values_in_different_units(dtype, unit):
    x0 = torch.ones(3, dtype=dtype), torch.full((3,), unit, dtype=dtype)
    above = {"type": "ineq", "fun": lambda x, t: torch.stack([unit * (x[0] + 2), x[1] - 0.9])}
    manifolds = Sphere(), Euclidean()
    result = minimize(
        lambda x, t: x[1] + (t / unit - 1).square().sum(), x0, manifolds, constraints=above
    )
    assert result.success and result.fun == pytest.approx(0.9, abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("start", [(0, 0.1, 1), (1e-3, -1, 1), (1e-2, 0.1, 1), (1e-5, 1, 0.1)])
def test_a_constraint_that_is_flat_at_the_start(dtype, start):
    x0, wanted = torch.tensor(start, dtype=dtype), pytest.approx([0.5, 0.75**0.5, 0], abs=1e-3)
    below = {"type": "ineq", "fun": lambda x: 0.0625 - x[0] ** 4}
    result = minimize(lambda x: -x[0] - x[1], x0, Sphere(), constraints=below)
    assert result.success and result.x.tolist() == wanted
    assert result.multipliers[0].item() == pytest.approx(2 - 2 / 3**0.5, rel=1e-2)


def test_a_violation_that_is_flat_at_the_start_is_met():
    def solve(power, **options):
        above = {"type": "ineq", "fun": lambda x: x[0] ** power - 0.5**power}
        x0 = torch.tensor([1e-5, 1, 0.1], **DOUBLE)
        return minimize(lambda x: x[0] ** 2 - x[1], x0, Sphere(), constraints=above, **options)

    # With x⁴, x = 0 is a minimum of the augmented objective for every penalty.
    for result in (solve(2), solve(4), solve(4, restarts=3, generator=0)):
        assert result.success
        assert result.x.abs().tolist() == pytest.approx([0.5, 0.75**0.5, 0], abs=1e-6)


@pytest.mark.parametrize("rate", [10, 20, 30])
def test_a_constraint_that_is_steep_at_the_start(rate):
    steep = {"type": "ineq", "fun": lambda x: 1 - torch.exp(rate * x[0])}
    x0 = torch.tensor([1, 0.1, 0.1], **DOUBLE)
    result = minimize(lambda x: -x[0] - x[1], x0, Sphere(), constraints=steep)
    assert result.success and result.x.tolist() == pytest.approx([0, 1, 0], abs=1e-6)


def test_a_list_of_values_and_values_that_are_refused():
    def solve(fun):
        constraint = {"type": "ineq", "fun": fun}
        return minimize(
            torch.sum, torch.tensor([1.0, 1, -1]).double(), Sphere(), constraints=constraint
        )

    assert solve(lambda x: [x[0], x[1]]).x.tolist() == pytest.approx([0, 0, -1], abs=1e-6)
    with pytest.raises(ValueError, match=r"constraints\[0\] is NaN or infinite"):
        solve(lambda x: x + torch.inf)
    with pytest.raises(ValueError, match="gives no values"):
        solve(lambda x: x[:0])


@pytest.mark.parametrize("form", ["torch", "numpy", "numpy with jac"])
@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_array])
def test_scipys_objects_agree_with_slsqp(form, layout):
    random = np.random.default_rng(1)
    c, rows, x0 = random.normal(size=6), random.normal(size=(2, 6)), np.ones(6) / 6**0.5
    jac = (lambda x: layout(np.diag(2 * x)[:2])) if form == "numpy with jac" else "2-point"
    conditions = [
        scipy.optimize.LinearConstraint(layout(rows), [0.1, -np.inf], [0.1, 0.3]),
        scipy.optimize.NonlinearConstraint(lambda x: x[:2] ** 2, 0, [0.04, 0.25], jac),
    ]
    bounds = scipy.optimize.Bounds(-0.5, np.full(6, 0.6))
    unit = scipy.optimize.NonlinearConstraint(lambda x: x @ x, 1, 1)
    start, cost = (torch.tensor(a) if form == "torch" else a for a in (x0, c))
    options = {"constraints": [*conditions, bounds], "jac": form != "torch" and (lambda x: c)}
    result = minimize(lambda x: cost @ x, start, Sphere(), **options)
    x = np.asarray(result.x)
    wanted = scipy.optimize.minimize(
        lambda x: c @ x, x + 0.01, bounds=bounds, constraints=[*conditions, unit], tol=1e-13
    )
    assert result.success and x.min() >= -0.5 and x.max() <= 0.6 and {-0.5, 0.6} & set(x)
    np.testing.assert_allclose(x, wanted.x, atol=1e-6)
    linear, squares, own = map(np.asarray, result.multipliers)
    left = c - linear @ rows - squares @ np.diag(2 * x)[:2] - own
    assert abs(left - (left @ x) * x).max() < 1e-6


@pytest.mark.parametrize("numpy", [False, True])
def test_a_complex_equation(numpy):
    """The nearest unit vector to t that is orthogonal to v."""
    t, v = Sphere().random(2, 5, dtype=torch.complex128)
    wanted = Sphere().project(t - v * torch.vdot(v, t))
    t, v = (t.numpy(), v.numpy()) if numpy else (t, v)
    across = {"type": "eq", "fun": lambda x: v.conj() @ x, "jac": lambda x: v.conj()}
    jac = numpy and (lambda x: -t)
    result = minimize(lambda x: -(t.conj() @ x).real, t, Sphere(), jac=jac, constraints=across)
    assert result.success
    torch.testing.assert_close(torch.as_tensor(result.x), wanted, rtol=0, atol=1e-8)


@pytest.mark.filterwarnings("error")
def test_a_constraint_on_a_span_is_no_dependence_on_the_basis():
    d, x0 = torch.arange(1, 7, **DOUBLE)[:, None], Grassmann().random(6, 2, **DOUBLE)

    def solve(fun):
        condition = {"type": "eq", "fun": fun}
        return minimize(lambda x: -(d * x * x).sum(), x0, Grassmann(), constraints=condition)

    assert solve(lambda x: x[5]).fun == pytest.approx(-9)
    with pytest.warns(UserWarning, match="depends on the basis"):
        solve(lambda x: x[5] - torch.tensor([0.5, 0]) + x[4, 0])


def test_objects_that_cant_be_honoured_are_refused():
    for constraint, message in (
        (scipy.optimize.Bounds(0, 1, keep_feasible=True), "keep_feasible"),
        (scipy.optimize.LinearConstraint(np.ones((1, 3)), 0), "each of the 10 entries"),
    ):
        with pytest.raises(ValueError, match=message):
            minimize(torch.sum, Stiefel().random(5, 2), constraints=constraint)


def test_an_objective_that_has_no_minimum_outside_the_constraints():
    """Hock and Schittkowski's problem 37."""
    limits = [scipy.optimize.Bounds(0, 42), scipy.optimize.LinearConstraint([1, 2, 2], 0, 72)]
    result = minimize(lambda x: -x.prod(), torch.ones(3, **DOUBLE), Euclidean(), constraints=limits)
    assert result.success and result.x.tolist() == pytest.approx([24, 12, 12])


def test_an_objective_that_is_not_defined_outside_its_bounds():
    a, bounds = torch.tensor([1, -1, -2], **DOUBLE), scipy.optimize.Bounds(0, np.inf)
    result = minimize(
        lambda x: (x**1.5).sum() + a @ x, torch.ones_like(a), Euclidean(), constraints=bounds
    )
    assert result.success and result.x.tolist() == pytest.approx([0, 4 / 9, 16 / 9], abs=1e-7)


def test_a_large_unknown_hides_no_contradiction_in_a_small_one():
    rows = [[1, 0], [0, 1], [0, 1]]
    limits = scipy.optimize.LinearConstraint(rows, [1e5, 1, -np.inf], [np.inf, np.inf, 0])
    assert not minimize(lambda x: x @ x, torch.zeros(2), Euclidean(), constraints=limits).success
