"""A success is a minimum, however the problem is shifted, scaled or conditioned."""

import math
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from sklearn.datasets import load_breast_cancer, load_wine

import stiefel
from stiefel import L1, Euclidean, Grassmann, SpecialOrthogonal, Sphere, Stiefel, minimize
from tests.solvers.cases import smooth

DOUBLE = {"dtype": torch.float64}
LEVELS = torch.arange(1.0, 21, **DOUBLE)[:, None]


def registration(offset, dtype, seed):
    """The objective, its start and manifolds, and the minimum by SciPy's Kabsch."""
    random = np.random.default_rng(seed)
    p = 10 * random.normal(size=(100, 3))
    q = Rotation.random(rng=random).apply(p) + 5 + 0.01 * random.normal(size=p.shape)
    p, q = (torch.tensor(a + offset, dtype=dtype) for a in (p, q))
    centred = [(a.double() - a.double().mean(0)).numpy() for a in (q, p)]
    minimum = ((Rotation.align_vectors(*centred)[0].apply(centred[1]) - centred[0]) ** 2).sum()
    start = torch.eye(3, dtype=dtype), torch.zeros(3, dtype=dtype)
    manifolds = SpecialOrthogonal(), Euclidean()
    return lambda r, t: (p @ r.T + t - q).square().sum(), start, manifolds, minimum


@pytest.mark.parametrize("method", [None, "lbfgs", "trust-region"])
@pytest.mark.parametrize(
    ("offset", "dtype", "allowed"), [(1e3, torch.float32, 0.05), (5e6, torch.float64, 1e-5)]
)
@pytest.mark.parametrize("seed", range(3))
def test_registration_far_from_the_origin(method, offset, dtype, allowed, seed):
    *problem, minimum = registration(offset, dtype, seed)
    result = minimize(*problem, method=method)
    assert result.success
    assert result.fun == pytest.approx(minimum, rel=allowed)
    assert method in (None, result.method)


@pytest.mark.parametrize("shift", [1e10, 1e11, 1e15, 1e17])
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_large_constant_is_no_excuse_until_precision_runs_out(shift, by_hand):
    d = LEVELS + shift
    jac = (lambda x: 2 * d * x) if by_hand else None
    result = minimize(lambda x: (x * d * x).sum(), Stiefel().random(20, 3, **DOUBLE), jac=jac)
    if shift < 1e12:
        assert result.success
        assert (result.x * LEVELS * result.x).sum().item() == pytest.approx(6, abs=1e-6)
    else:
        assert not result.success and "precision has run out" in result.message


@pytest.mark.parametrize(
    ("load", "rank", "most"), [(load_breast_cancer, 10, 500), (load_wine, 5, 300)]
)
def test_the_default_changes_to_trust_regions_on_raw_covariances(load, rank, most):
    c = torch.tensor(np.cov(load().data.T))
    x0 = Stiefel().random(len(c), rank, **DOUBLE)
    result = minimize(lambda x: -(x * (c @ x)).sum(), x0)
    assert (result.success, result.method) == (True, "trust-region")
    assert result.fun == pytest.approx(-torch.linalg.eigvalsh(c)[-rank:].sum().item(), rel=1e-12)
    assert result.nfev + result.nhev <= most
    assert (
        minimize(lambda x: -(x * (c @ x)).sum(), x0, method="lbfgs", max_iter=200).method == "lbfgs"
    )


@smooth
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("columns", [[17, 18, 19], [0, 1, 3]])
def test_a_start_on_a_saddle_goes_on(method, dtype, columns):
    def fun(x):
        return (x.abs().square() * LEVELS.to(x.real)).sum()

    x0, before = torch.eye(20, dtype=dtype)[:, columns], torch.get_rng_state()
    result = minimize(fun, x0, method=method)
    assert result.success and result.fun == pytest.approx(6, rel=1e-5)
    assert result.curvature > -1e-2 and result.nhev > 0
    assert torch.equal(before, torch.get_rng_state())
    unseen = minimize(fun, x0, method=method, escape_saddles=False)
    assert (unseen.nit, unseen.success) == (0, True) and math.isnan(unseen.curvature)
    stopped = minimize(fun, x0, method=method, max_iter=0)
    assert not stopped.success and stopped.curvature < -1


def test_the_curvature_is_the_hessians_lowest_and_a_symmetry_is_no_saddle():
    x0 = torch.eye(8, 2, **DOUBLE)
    results = [
        minimize(lambda x: (x * LEVELS[:8] * x).sum(), x0, m) for m in (Grassmann(), Stiefel())
    ]
    assert results[0].curvature == pytest.approx(2 * (3 - 2), rel=0.05)
    assert abs(results[1].curvature) < 1e-8
    assert [(r.success, r.nit, r.nhev <= 24) for r in results] == [(True, 0, True)] * 2


@settings(max_examples=60)
@given(
    seed=st.integers(0, 10**6),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    condition=st.integers(0, 8),
    shift=st.sampled_from([0, 0, 1e2, 1e5, 1e9, 1e13]),
    scale=st.integers(-8, 8),
    on_saddle=st.booleans(),
)
def test_no_false_success_on_eigenproblems(seed, dtype, condition, shift, scale, on_saddle):
    torch.manual_seed(seed)
    q, values = (
        Stiefel().random(12, 12, **DOUBLE),
        torch.logspace(0, -condition - 0.5, 12, **DOUBLE),
    )
    a = ((q * values @ q.T + shift * torch.eye(12)) * 10.0**scale).to(dtype)
    x0 = q[:, [0, 2, 5]] if on_saddle else Stiefel().random(12, 3, **DOUBLE)
    result = minimize(lambda x: -(x * (a @ x)).sum(), x0.to(dtype), max_iter=3000)
    x = Stiefel().project(result.x.double())
    gap = values[:3].sum() - (x * (q * values @ q.T @ x)).sum()
    rounding = torch.finfo(dtype).eps * (1 + shift)
    assert not result.success or gap <= min(200 * rounding + 1e-13, 1e-2)
    assert result.success or rounding > 1e-4


def test_special_starts_are_named():
    target = SpecialOrthogonal().random(4, 4, **DOUBLE)
    with pytest.warns(UserWarning, match="x0 has rank 0 of 3"):
        result = minimize(lambda x: -(x * LEVELS * x).sum(), torch.zeros(20, 3, **DOUBLE))
    assert result.fun == pytest.approx(-57)
    x0 = Stiefel().random(4, 4, det=-1, **DOUBLE)
    wrong, right = (minimize(lambda x: (x - target).square().sum(), x0, restarts=k) for k in (0, 1))
    assert wrong.fun == pytest.approx(4) and "restarts=1" in wrong.message
    assert right.fun < 1e-15 and "restarts" not in right.message


@pytest.mark.parametrize("make", [int, np.random.default_rng, torch.Generator().manual_seed])
def test_a_seed_or_any_generator_repeats_the_restarts(make):
    def starts(seed):
        x0 = torch.ones(5, **DOUBLE)
        options = {"restarts": 2, "max_iter": 0, "generator": make(seed)}
        return minimize(lambda x: x[0], x0, Sphere(), **options).history["fun"]

    before = torch.get_rng_state()
    assert starts(1) == starts(1) != starts(2)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_l1_takes_a_weight_for_each_entry(dtype):
    target, weights = torch.randn(6, 3, dtype=dtype), 2 * torch.rand(6, 3, **DOUBLE)
    weights[0] = 0
    shrunk = target.sgn() * (target.abs() - weights).clamp_min(0)

    def fun(x):
        return (x - target).abs().square().sum() / 2

    result = minimize(fun, torch.ones_like(target), Euclidean(), penalty=L1(weights))
    torch.testing.assert_close(result.x, shrunk)
    # On a sphere the answer is the same, scaled to length one.
    weights = weights.numpy()[:, :1] / 4
    shrunk = target.sgn() * (target.abs() - torch.tensor(weights)).clamp_min(0)
    result = minimize(fun, target, Sphere(-2), penalty=L1(weights))
    torch.testing.assert_close(result.x, shrunk / shrunk.norm(dim=0))
    with pytest.raises(ValueError, match=r"weights have shape \(6,\)"):
        minimize(fun, target, penalty=L1(torch.ones(6)))


def test_a_shallow_saddle_at_columns_of_the_identity():
    w = torch.logspace(0, 3, 100, **DOUBLE)[:, None]
    result = minimize(lambda x: (w * x * x).sum(), torch.eye(100, **DOUBLE)[:, 5:8])
    assert result.success and result.fun == pytest.approx(w[:3].sum().item())


def test_a_huge_weight_only_holds_its_entries_at_zero():
    z, weights, ends = torch.randn(10, 10, **DOUBLE), torch.rand(10, 3, **DOUBLE), []
    x0 = Stiefel().random(10, 3, **DOUBLE)
    x0[1] = 0
    for big in (1e2, 1e6):
        weights[1] = big
        ends.append(
            minimize(lambda x: -(z @ x).square().sum(), x0, penalty=L1(weights), max_iter=500)
        )
        assert ends[-1].success and not ends[-1].x[1].any()


def test_hartree_fock_leaves_the_saddle_that_the_core_guess_leads_to():
    """N₂ at 1.1 Å in the STO-3G basis. PySCF 2.15 computed the integrals and the energy."""
    with np.load(Path(__file__).parents[1] / "fixtures" / "nitrogen.npz") as file:
        data = {name: torch.from_numpy(array) for name, array in file.items()}
    coupling = 2 * data["repulsion"] - data["repulsion"].transpose(1, 2)

    def energy(c):
        density = c @ c.T
        repulsion = torch.einsum("ij,ijkl,kl", density, coupling, density)
        return 2 * (data["core"] * density).sum() + repulsion + data["nuclear"]

    guess = torch.from_numpy(scipy.linalg.eigh(data["core"], data["overlap"])[1][:, :7])
    manifold = stiefel.GeneralizedStiefel(data["overlap"])
    assert minimize(energy, guess, manifold, escape_saddles=False).fun > data["energy"] + 0.5
    result = minimize(energy, guess, manifold)
    assert result.success
    assert result.fun == pytest.approx(data["energy"].item(), abs=1e-8)
