"""The bundled configs, as they stand and on public data."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.linalg

import stiefel
from stiefel.runner._config import bundled
from stiefel.runner._method import OPTIMIZERS

SMALL = {
    "copying": ["problem.delay=3", "problem.hidden=8", "optimizer.steps=3"],
    "thomson": ["problem.points=12", "optimizer.restarts=1"],
    "procrustes": ["problem.n=8"],
    "compressed_modes": ["problem.n=32", "problem.rank=2", "optimizer.restarts=0"],
}


def test_each_problem_has_a_config():
    assert set(bundled()) == set(stiefel.problems.__all__) - {"Problem", "Answer"}


@pytest.mark.parametrize("name", bundled())
def test_runs_small(cli, name, device):
    result = cli.run(name, f"device={device}", *SMALL.get(name, []))
    assert result["status"] == ("finished" if name == "copying" else "converged")
    assert result["residual"] < 1e-5
    assert result["format"] == 1
    solution = "solution.npz" if name == "copying" else "solution.npy"
    files = {"config.toml", "metrics.csv", "checkpoint.pt", "result.json", solution}
    assert {path.name for path in Path("out").iterdir()} == files | set(result["tables"])


@pytest.mark.parametrize("seed", range(6))
def test_procrustes_fits_for_every_seed(cli, seed):
    result = cli.run("procrustes", f"seed={seed}")
    assert result["optimizer"] == "StiefelSGD"
    assert result["objective"] < 1e-6


def test_procrustes_with_a_penalty_beats_its_target(cli):
    settings = "problem.target=t.npy", "problem.l1=0.01", "optimizer.steps=200"
    np.save("t.npy", target := scipy.linalg.qr(np.random.default_rng(0).normal(size=(8, 8)))[0])
    result = cli.run("procrustes", *settings)
    x = np.load("out/solution.npy")
    assert result["status"] == "finished"
    assert result["objective"] == pytest.approx(
        ((x - target) ** 2).sum() + 0.01 * abs(x).sum() ** 2
    )
    assert result["objective"] < 0.01 * abs(target).sum() ** 2


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("name", ["eigenspace", "procrustes"])
def test_sgd_suits_any_scale(cli, name, scale):
    a = np.random.default_rng(0).normal(size=(12, 12))
    np.save("a.npy", (a + a.T) * scale)
    result = cli.run(name, f"problem.{'matrix' if name == 'eigenspace' else 'target'}=a.npy")
    assert (result["optimizer"], result["status"]) == ("StiefelSGD", "converged")
    if name == "eigenspace":
        wanted = np.linalg.eigvalsh(a + a.T)[::-1][:5]
        np.testing.assert_allclose(np.array(result["eigenvalues"]) / scale, wanted, rtol=1e-9)
    else:
        wanted = scipy.linalg.polar(a + a.T)[0]
        np.testing.assert_allclose(np.load("out/solution.npy"), wanted, atol=1e-6)


@pytest.mark.parametrize(
    ("file", "which", "method"),
    [
        ("494_bus", "largest", "StiefelSGD"),
        ("494_bus", "smallest", "lbfgs"),
        ("bcsstk01", "smallest", "lbfgs"),
    ],
)
def test_eigenvalues_match_lapack(cli, data, file, which, method):
    path = data / "matrices" / f"{file}.mtx"
    result = cli.run("eigenspace", f"problem.matrix={path}", f"problem.which={which}")
    values = np.linalg.eigvalsh(scipy.io.mmread(path).toarray())
    assert (result["optimizer"], result["status"]) == (method, "converged")
    wanted = values[:5] if which == "smallest" else values[::-1][:5]
    np.testing.assert_allclose(result["eigenvalues"], wanted, rtol=1e-6)
    assert tomllib.loads(Path("out/config.toml").read_text())["optimizer"]["name"] == method


def test_the_example_config(cli, data):
    matrix = data / "matrices" / "494_bus.mtx"
    Path("example.toml").write_text(
        f"seed = 0\ndevice = 'auto'\ndtype = 'float64'\n"
        f"[problem]\nname = 'eigenspace'\nmatrix = '{matrix}'\nrank = 8\n"
        "[optimizer]\nname = 'StiefelSGD'\nlr = 0.01\nsteps = 2000\n"
    )
    values = np.linalg.eigvalsh(scipy.io.mmread(matrix).toarray())
    assert cli.run("example.toml")["objective"] == pytest.approx(values[-8:].sum(), rel=1e-9)


def test_a_named_optimizer_has_no_fallback_and_admits_failure(cli):
    np.save("a.npy", np.diag(np.logspace(0, 9, 20)))
    settings = "problem.matrix=a.npy", "problem.which=smallest", "optimizer.steps=100"
    outcome = cli.attempt("eigenspace", *settings, "optimizer.name=StiefelSGD", "--out", "out")
    assert cli.result("out")["status"] == "max_iter"
    assert "StiefelSGD did NOT converge" in outcome.out


def test_a_small_gradient_with_wrong_eigenvalues_is_not_convergence(cli):
    q = scipy.linalg.qr(np.random.default_rng(0).normal(size=(20, 20)))[0]
    np.save("a.npy", (q * np.logspace(0, 9, 20)) @ q.T)
    result = cli.run(
        "eigenspace", "problem.matrix=a.npy", "problem.which=smallest", "dtype=float32"
    )
    assert result["status"] == "stalled"
    assert "float64" in result["message"]


@pytest.mark.parametrize("method", [*OPTIMIZERS, "bb", "cg", "lbfgs", "trust-region"])
@pytest.mark.parametrize("name", ["procrustes", "thomson"])
def test_any_method_by_name(cli, name, method):
    size = ["problem.n=6"] if name == "procrustes" else ["problem.points=4", "optimizer.restarts=0"]
    result = cli.run(name, *size, f"optimizer.name={method}", "optimizer.steps=200")
    tetrahedron = 6 / (8 / 3) ** 0.5
    assert result["optimizer"] == method
    assert result["objective"] == pytest.approx(
        0 if name == "procrustes" else tetrahedron, abs=1e-4
    )


@pytest.mark.parametrize(
    ("name", "settings", "reference", "digits"),
    [
        ("thomson", ["problem.points=12", "optimizer.restarts=0"], 49.165253058, 9),
        ("thomson", ["optimizer.restarts=4"], 412.261274651, 9),
        ("total_energy", ["problem.n=10", "problem.rank=2", "problem.alpha=0.6"], 0.84952436, 8),
        ("total_energy", [], 210.70857052, 8),
        ("compressed_modes", ["optimizer.restarts=0"], 1.88473, 5),
        ("compressed_modes", ["problem.n=256", "problem.rank=15"], 10.097755, 6),
        ("packing", [], 5**-0.5, 8),
        ("packing", ["problem.points=6"], 0, 8),
        ("packing", ["problem.points=8", "problem.dimension=4"], 0, 8),
    ],
)
def test_reference_values(cli, name, settings, reference, digits):
    result = cli.run(name, *settings)
    assert result["status"] == "converged"
    assert result["objective"] == pytest.approx(reference, abs=10.0**-digits)


def test_a_dictionary_from_a_table(cli):
    random = np.random.default_rng(0)
    atoms = scipy.linalg.qr(random.normal(size=(5, 5)))[0]
    codes = random.normal(size=(300, 5)) * (random.random((300, 5)) < 0.3)
    stiefel.io.write_table("y.csv", list("abcde"), codes @ atoms.T)
    result = cli.run("dictionary_learning", "problem.data=y.csv")
    assert result["status"] == "converged"
    assert result["objective"] == pytest.approx(abs(codes).sum())
    assert result["zeros"] == (codes == 0).mean()
    found = stiefel.io.read_table("out/codes.csv").values
    np.testing.assert_allclose(found @ np.load("out/solution.npy").T, codes @ atoms.T, atol=1e-9)


def test_a_subspace_from_a_table_with_outliers(cli):
    random = np.random.default_rng(0)
    line = np.array([1, 2, -2]) / 3
    rows = np.r_[np.outer(random.normal(size=60), line), 3 * random.normal(size=(6, 3))]
    stiefel.io.write_table("y.csv", list("xyz"), rows)
    result = cli.run("robust_pca", "problem.data=y.csv", "problem.rank=1")
    assert result["status"] == "converged" and not result["notices"]
    assert abs(np.load("out/solution.npy")[:, 0]) == pytest.approx(abs(line))
    distances = stiefel.io.read_table("out/distances.csv", columns="distance").values[:, 0]
    assert distances == pytest.approx(np.linalg.norm(np.cross(rows, line), axis=1), abs=1e-7)


def test_maxcut_reference_value(cli, data):
    result = cli.run("maxcut", f"problem.graph={data / 'graphs/G1.txt'}")
    assert result["objective"] == pytest.approx(12083.1977, abs=1e-4)
    assert result["upper_bound"] == pytest.approx(12083.1977, abs=1e-3)


def test_pitprops_reference_value(cli, data):
    table = f"problem.data={data / 'tables/pitprops.csv'}"
    settings = "problem.covariance=true", "problem.rank=1", "problem.columns=0,1,6,8,9"
    assert cli.run("pca", table, *settings)["objective"] == pytest.approx(3.406155, abs=1e-6)


def test_penguins(cli, data):
    path = data / "tables/penguins.csv"
    assert "drop_missing" in cli.refuses("pca", f"problem.data={path}")
    result = cli.run("pca", f"problem.data={path}", "problem.drop_missing=true")
    table = np.genfromtxt(path, delimiter=",", skip_header=1)[:, [2, 3, 4, 5, 7]]
    variances = np.linalg.eigvalsh(np.cov(table[~np.isnan(table).any(1)].T))
    np.testing.assert_allclose(result["variances"], variances[::-1][:2], rtol=1e-8)
    assert any("species" in notice for notice in result["notices"])


def test_singular_mass(cli, data):
    matrix, mass = (data / "matrices" / name for name in ("bcsstk01.mtx", "bcsstm01.mtx"))
    line = cli.refuses("eigenspace", f"problem.matrix={matrix}", f"problem.mass={mass}")
    assert "bcsstm01.mtx is singular" in line


def test_sparse_pca_of_wine_against_slsqp(cli, data):
    settings = f"data={data / 'tables/wine.data'}", "columns=1:", "standardize=true", "mu=1"
    result = cli.run("sparse_pca", *(f"problem.{setting}" for setting in settings))
    assert result["status"] == "converged" and result["steps"] > 0
    assert result["objective"] == pytest.approx(-1.84506045, abs=1e-7)
    assert (np.load("out/solution.npy") == 0).any()


def test_sparse_pca_of_columns_in_unlike_units(cli, data):
    path = data / "tables/wdbc.data"
    result = cli.run("sparse_pca", f"problem.data={path}", "problem.columns=2:")
    x, c = np.load("out/solution.npy"), np.cov(np.genfromtxt(path, delimiter=",")[:, 2:].T)
    plain = np.linalg.eigh(c)[1][:, -2:]
    assert result["status"] == "converged"
    assert result["objective"] < -np.trace(plain.T @ c @ plain) + 0.5 * abs(plain).sum() - 0.1
    assert (x == 0).any()
