"""Each objective against its formula in NumPy, and each answer against an independent one."""

import itertools
import math

import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from stiefel import Stiefel, problems
from stiefel.problems import _spectrum


def normal(*shape, seed=0, complex=False):
    parts = np.random.default_rng(seed).normal(size=(2, *shape))
    return parts[0] + 1j * parts[1] if complex else parts[0]


def second_difference(n):
    return 2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)


def solved(problem):
    result = problem.solve()
    assert result.success, result.message
    return result, problem.answer(result.x)


def at_start(problem):
    return problem.x0.numpy(force=True), problem.objective(problem.x0).item()


@given(
    n=st.integers(1, 9),
    share=st.floats(0, 1),
    power=st.integers(-20, 20),
    which=st.sampled_from(["largest", "smallest"]),
    forms=st.tuples(*[st.booleans()] * 3),
)
def test_eigenspace(n, share, power, which, forms, device):
    is_complex, is_sparse, has_mass = forms
    a, b = (normal(n, n, seed=seed, complex=is_complex) for seed in (n, n + 1))
    a, b = (
        (a + a.conj().T) * 10.0**power,
        b @ b.conj().T + 1e-3 * np.eye(n) if has_mass else np.eye(n),
    )
    rank, form = max(1, round(share * n)), scipy.sparse.coo_array if is_sparse else torch.tensor
    mass = form(b) if has_mass else None
    result, answer = solved(problems.eigenspace(form(a), rank, which, mass, device=device))
    values = scipy.linalg.eigvalsh(a, b)[:: -1 if which == "largest" else 1][:rank]
    assert_allclose(answer.values["eigenvalues"], values, rtol=1e-8)
    assert_allclose(result.fun, values.sum(), atol=1e-9 * abs(values).max())
    x = answer.solution.numpy()
    assert_allclose(a @ x, b @ x * values, atol=1e-5 * abs(a).max() * abs(x).max())
    assert_allclose(x.conj().T @ b @ x, np.eye(rank), atol=1e-9)


@pytest.mark.parametrize("factorize", [True, False])
@pytest.mark.parametrize("which", ["largest", "smallest"])
def test_eigenspace_past_the_dense_limit(monkeypatch, which, factorize):
    n = 3000 if factorize else 150
    monkeypatch.setattr(_spectrum, "DENSE_LIMIT", 100)
    if not factorize:
        monkeypatch.setattr(_spectrum, "_MAX_FLOPS", 0)
    a = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(n, n))
    values = 4 * np.sin(np.pi * np.arange(1, n + 1) / (2 * n + 2)) ** 2
    _, answer = solved(problems.eigenspace(a, 2, which))
    wanted = values[:2] if which == "smallest" else values[::-1][:2]
    assert_allclose(answer.values["eigenvalues"], wanted, rtol=1e-8)


@pytest.mark.parametrize("a", [np.zeros((6, 6)), np.eye(6), np.ones((6, 6))])
def test_eigenspace_with_repeated_eigenvalues(a):
    _, answer = solved(problems.eigenspace(a, 3))
    assert_allclose(answer.values["eigenvalues"], np.linalg.eigvalsh(a)[::-1][:3], atol=1e-12)


def test_stiffness_and_mass_from_one_matlab_file(tmp_path):
    k, m = second_difference(8), np.diag(np.arange(1.0, 9))
    scipy.io.savemat(path := tmp_path / "beam.mat", {"K": k, "M": scipy.sparse.csc_array(m)})
    problem = problems.eigenspace(path, 2, "smallest", path, "M", variable="K")
    assert_allclose(solved(problem)[1].values["eigenvalues"], scipy.linalg.eigvalsh(k, m)[:2])


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
@pytest.mark.parametrize("mass", [[[1, 1], [1, 1]], [[1, 2], [2, 1]], [[1, 0], [0, 0]]])
def test_a_mass_that_is_not_definite(mass, form):
    with pytest.raises(ValueError, match="must be positive definite"):
        problems.eigenspace(np.eye(2), 1, mass=form(np.array(mass)))


@pytest.mark.parametrize("standardize", [False, True])
def test_pca_of_columns_in_unlike_units(standardize):
    data = normal(40, 6) @ normal(6, 6, seed=1) * np.logspace(-2, 2, 6) + 100
    result, answer = solved(problems.pca(data, 3, standardize))
    centred = (data - data.mean(0)) / (data.std(0, ddof=1) if standardize else 1)
    _, sigma, axes = np.linalg.svd(centred, full_matrices=False)
    assert_allclose(answer.values["variances"], sigma[:3] ** 2 / 39, rtol=1e-9)
    assert_allclose(abs(answer.solution.numpy()), abs(axes[:3].T), atol=1e-6)
    assert_allclose(solved(problems.sparse_pca(data, 3, 0, standardize))[0].fun, -result.fun)


def test_sparse_pca_finds_the_planted_supports():
    _, answer = solved(problems.sparse_pca())
    assert [np.flatnonzero(x).tolist() for x in answer.solution.T] == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("shape", [(6, 6), (4, 6)])
def test_procrustes_of_a_badly_conditioned_pair(shape, is_complex):
    source = normal(30, shape[0], complex=is_complex) * np.logspace(0, 4, shape[0])
    target = source @ scipy.linalg.polar(normal(*shape, seed=1))[0] + normal(30, 6, seed=2) / 100
    result, _ = solved(problems.procrustes(source=source, target=target))
    assert_allclose(result.x, scipy.linalg.polar(source.conj().T @ target)[0], atol=1e-5)


def test_unbalanced_procrustes():
    source, x = normal(30, 6), scipy.linalg.polar(normal(6, 2, seed=1))[0]
    assert_allclose(
        solved(problems.procrustes(source=source, target=source @ x))[0].x, x, atol=1e-7
    )


def test_maxcut_brackets_the_true_cut():
    weights = np.triu(normal(9, 9), 1)
    weights += weights.T
    cuts = {
        s: (weights * np.not_equal.outer(s, s)).sum() / 2
        for s in itertools.product((0, 1), repeat=9)
    }
    result, answer = solved(problems.maxcut(weights + np.eye(9)))
    sides = tuple(side for _, side in answer.tables["cut"][1])
    assert answer.values["cut"] == pytest.approx(cuts[sides]) == max(cuts.values())
    assert max(cuts.values()) <= result.fun + 1e-9
    assert answer.values["upper_bound"] == pytest.approx(result.fun)


def test_total_energy_formula():
    x, value = at_start(problems.total_energy(7, 3, 0.6))
    laplacian, rho = second_difference(7), (x**2).sum(1)
    wanted = np.trace(x.T @ laplacian @ x) / 2 + 0.15 * rho @ np.linalg.solve(laplacian, rho)
    assert value == pytest.approx(wanted, rel=1e-12)


def test_compressed_modes_formula():
    problem = problems.compressed_modes(10, 4, 0)
    x, value = at_start(problem)
    h = scipy.linalg.circulant([2, -1, *[0] * 7, -1]) / (2 * 5.0**2)
    assert value == pytest.approx(np.trace(x.T @ h @ x), rel=1e-12)
    assert problem.optimum == pytest.approx(np.linalg.eigvalsh(h)[:4].sum())


def test_joint_diagonalization_recovers_sources():
    random = np.random.default_rng(0)
    sources = np.c_[random.laplace(size=5000), random.uniform(size=5000), random.random(5000) < 0.5]
    mixed = np.c_[sources @ normal(3, 4) * [1e-4, 1, 1e4, 1] + 7, np.full(5000, 0.1)]
    _, answer = solved(problems.joint_diagonalization(mixed))
    found = (mixed - mixed.mean(0)) @ answer.solution.numpy()
    assert_allclose(found, answer.tables["sources"][1])
    assert (abs(np.corrcoef(sources.T, found.T)[:3, 3:]).max(1) > 0.995).all()


def test_unitary_synthesis_gives_a_circuit_for_its_target(device):
    target = scipy.linalg.polar(normal(8, 8, complex=True))[0]
    _, answer = solved(problems.unitary_synthesis(target, device=device))
    u = np.eye(8)
    for k, first, second in answer.tables["circuit"][1]:
        gate = answer.solution[k].numpy(force=True)
        u = np.kron(np.kron(np.eye(2**first), gate), np.eye(2 ** (2 - second))) @ u
    assert_allclose(u, target, atol=1e-6)


def test_sparse_regression():
    source, target = normal(30, 5) * np.logspace(-3, 3, 5), normal(30, 4, seed=1)
    support = normal(5, 4, seed=2) > 0
    support[:, 0] = False
    result, _ = solved(problems.sparse_regression(source, target, scipy.sparse.coo_array(support)))
    for w, rows, output in zip(result.x.numpy().T, support.T, target.T, strict=True):
        assert not w[~rows].any()
        assert_allclose(w[rows], np.linalg.pinv(source[:, rows]) @ output, rtol=1e-5)


def test_copying_sequences_and_baseline():
    problem = problems.copying(5, 8)
    silent = [torch.zeros_like(x) for x in problem.x0]
    assert problem.objective(*silent).item() == pytest.approx(math.log(9))
    answer = problem.answer(*problem.x0)
    assert answer.values["baseline"] == pytest.approx(10 * math.log(8) / 25)
    assert Stiefel().residual(answer.solution["rnn.weight_hh_l0"]) < 1e-5


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: problems.eigenspace(np.ones((2, 3))), "must be square"),
        (lambda: problems.eigenspace(np.full((2, 2), np.nan)), "NaN"),
        (lambda: problems.eigenspace(np.eye(6), mass=np.eye(3)), "must agree"),
        (lambda: problems.eigenspace(np.eye(6) * 1e40, dtype=torch.float32), "out of range"),
        (lambda: problems.pca(np.ones((1, 3))), "at least two"),
        (lambda: problems.pca(np.c_[[0.1] * 3, [1, 2, 4]], standardize=True), "constant"),
        (lambda: problems.procrustes(source=np.eye(3)), "target is missing"),
        (lambda: problems.procrustes(source=np.eye(3), target=np.eye(4)), "a row in both"),
        (lambda: problems.procrustes(source="a", target="b", drop_missing=True), "unpair"),
        (lambda: problems.unitary_synthesis(np.ones((4, 4))), "not unitary"),
        (lambda: problems.unitary_synthesis(np.eye(6)), "of size 4, 8"),
        (lambda: problems.sparse_regression(np.eye(3), np.eye(3), np.eye(2)), "a row for each"),
        (lambda: problems.joint_diagonalization(np.ones((9, 2))), "constant"),
        (lambda: problems.Problem(sum, (torch.eye(2),) * 2, (Stiefel(),)), "one manifold"),
    ],
)
def test_bad_input(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


@pytest.mark.parametrize("which", ["largest", "smallest"])
@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
@pytest.mark.parametrize("kind", ["identity", "rank one", "complex", "mass"])
def test_lanczos_references(monkeypatch, kind, form, which):
    monkeypatch.setattr(_spectrum, "DENSE_LIMIT", 10)
    z = normal(60, 60, complex=kind == "complex")
    a = {"identity": np.eye(60), "rank one": np.outer(z[0], z[0])}.get(kind, z + z.conj().T)
    b = second_difference(60) if kind == "mass" else None
    problem = problems.eigenspace(form(a), 3, which, None if b is None else form(b))
    values = scipy.linalg.eigvalsh(a, b)[:: -1 if which == "largest" else 1][:3]
    assert_allclose(solved(problem)[1].values["eigenvalues"], values, rtol=1e-7, atol=1e-10)
    assert problem.optimum == pytest.approx(values.sum(), abs=1e-9)


def test_part_of_a_covariance_whose_names_repeat(tmp_path):
    (tmp_path / "c.csv").write_text("x,x,y\n2,1,0\n1,3,1\n0,1,9\n")
    problem = problems.pca(tmp_path / "c.csv", rank=1, covariance=True, columns=[1])
    assert problem.optimum == pytest.approx(3)


def test_a_text_tables_settings_spare_the_other_file(tmp_path):
    table, array = tmp_path / "a.csv", tmp_path / "b.npy"
    table.write_text("5,9\n6,0\n0,2\n")
    np.save(array, 2 * np.eye(2))
    assert problems.eigenspace(table, 1, mass=array, header=True).optimum == pytest.approx(3)
    assert problems.procrustes(source=array, target=table, header=True).optimum == pytest.approx(16)
    with pytest.raises(ValueError, match="not a text table"):
        problems.procrustes(source=array, target=array, header=True)


@pytest.mark.parametrize("seed", range(4))
def test_unbalanced_procrustes_avoids_false_minima(seed):
    random = np.random.default_rng(1)
    source, planted = random.normal(size=(30, 10)), np.linalg.qr(random.normal(size=(10, 9)))[0]
    noise = 0.1 * random.normal(size=(30, 9))
    torch.manual_seed(seed)
    problem = problems.procrustes(source=source, target=source @ planted + noise)
    result = problem.solve(method="trust-region")
    assert result.success
    assert result.fun <= (noise**2).sum()  # what the planted matrix leaves


def test_unbalanced_procrustes_accepts_an_exact_start():
    source, planted = normal(30, 6), np.linalg.qr(normal(6, 3, seed=1))[0]
    problem = problems.procrustes(source=source, target=source @ planted)
    result = problem.solve()
    assert (result.success, result.nit) == (True, 0)
    assert_allclose(result.x, planted, atol=1e-12)


@pytest.mark.parametrize("kind", ["real", "complex", "mass"])
def test_a_narrow_gap_far_from_the_end_of_a_spectrum_takes_few_products(kind):
    values = np.concatenate([np.linspace(0, 1, 300), np.geomspace(1.001, 2, 6)])
    ties = np.full(305, 1e-4j if kind == "complex" else 1e-4)
    a = scipy.sparse.diags_array([ties.conj(), values, ties], offsets=[-1, 0, 1])
    mass = 2 * scipy.sparse.eye_array(306) if kind == "mass" else None
    result = problems.eigenspace(a, 6, mass=mass).solve()
    expected = np.linalg.eigvalsh(a.toarray())[-6:].sum() / (1 if mass is None else 2)
    assert result.success and result.fun == pytest.approx(expected, rel=1e-10)
    assert result.nfev + result.nhev < 150
