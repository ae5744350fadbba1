import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import matplotlib.figure
import matplotlib.image
import numpy as np
import pytest
import torch

import stiefel
from stiefel.runner._config import bundled


def test_help_and_list_import_nothing_heavy():
    code = (
        "import sys; from stiefel.runner import main; main(['--help']); main(['list']); "
        "sys.exit(any(name in sys.modules for name in ('torch', 'numpy', 'matplotlib')))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0
    assert all(name in done.stdout for name in bundled())


def test_wrong_usage_is_one_line(cli):
    outcome = cli("run")
    assert (outcome.status, outcome.err.count("\n")) == (2, 1)


def test_info(cli):
    from stiefel._kernel import library

    lines = cli("info").out
    assert all(
        fact in lines for fact in (stiefel.__version__, torch.__version__, library.describe())
    )


@pytest.mark.parametrize("name", bundled())
def test_show_prints_the_config_with_every_setting_explained(cli, name):
    text = cli("show", name).out
    shown, original = tomllib.loads(text), tomllib.loads(bundled()[name])
    assert shown == original
    table = text[text.index("[problem]") : text.index("[optimizer]")]
    for entry in table.strip().split("\n\n")[1:]:
        *comments, setting = entry.split("\n")
        assert " = " in setting
        assert comments
        assert not any(line.split()[2:3] == ["="] for line in comments[1:])


def test_output_in_a_pipe_is_the_summary_alone(cli):
    outcome = cli.attempt("procrustes", "problem.n=4")
    assert outcome.err == ""
    assert outcome.out.startswith("procrustes: StiefelSGD converged")


def test_a_terminal_gets_a_bar(cli, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "0/10000" in cli.attempt("procrustes", "problem.n=4").err


def is_drawn(path):
    """Whether a picture shows data. Axes, grids and labels are grey, and data are in colour."""
    pixels = matplotlib.image.imread(path)[..., :3]
    return (np.ptp(pixels, axis=-1) > 0.2).sum() > 200


def test_empty_axes_do_not_count_as_drawn(tmp_path):
    figure = matplotlib.figure.Figure()
    figure.subplots(3, 2)[0, 0].set(title="objective", xlabel="steps")
    figure.savefig(tmp_path / "empty.png")
    assert not is_drawn(tmp_path / "empty.png")


def test_the_curves_are_the_runs_metrics(cli, monkeypatch):
    from stiefel.runner import _plots

    figures = []
    monkeypatch.setattr(_plots, "_save", lambda figure, path: figures.append(figure) or path)
    result = cli.run("procrustes", "problem.n=4")
    assert cli("plot", "out").status == 0
    rows = cli.metrics("out")
    columns = {key: np.array([float(row[key]) for row in rows]) for key in rows[0]}
    (gap,), (gradient,), (residual,) = (axes.lines for axes in figures[0].axes[::2])
    np.testing.assert_array_equal(gap.get_xdata(), columns["step"])
    np.testing.assert_array_equal(gap.get_ydata(), abs(columns["objective"] - result["optimum"]))
    np.testing.assert_array_equal(gradient.get_ydata(), columns["grad_norm"])
    np.testing.assert_allclose(residual.get_ydata(), columns["residual"], rtol=0, atol=2e-16)


def test_plots_of_a_run_and_of_a_comparison(plotting):
    plotting.run("thomson", "problem.points=6", "optimizer.restarts=1")
    assert is_drawn("out/convergence.png")
    assert is_drawn("out/solution.png")
    assert plotting("plot", "out", "out", "--out", "both.svg").status == 0
    assert "gradient norm" in Path("both.svg").read_text("utf-8")
    assert "not a run folder" in plotting("plot", ".").err


@pytest.mark.parametrize(
    "name",
    [
        "sparse_pca",
        "joint_diagonalization",
        "total_energy",
        "procrustes",
        "robust_pca",
        "dictionary_learning",
        "packing problem.dimension=4",
    ],
)
def test_pictures(cli, name, monkeypatch):
    from stiefel.runner import _plots

    monkeypatch.setattr(_plots, "convergence", lambda folders, path: path)
    cli.run(*name.split(), "optimizer.steps=2")
    assert cli("plot", "out").status == 0
    assert is_drawn("out/solution.png")


def test_without_matplotlib(plotting, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    outcome = plotting.attempt("procrustes", "problem.n=4", "--out", "out")
    assert outcome.status == 0
    assert "stiefel[plot]" in outcome.err
    assert plotting("plot", "out").status == 1


def test_column_names_stay_text_in_a_spreadsheet(cli):
    Path("t.csv").write_text("=1+1,b\n1,2\n2,5\n4,3\n")
    cli.run("pca", "problem.data=t.csv")
    assert "\n'=1+1," in Path("out/loadings.csv").read_text()


def own(body, signature=""):
    Path("own.py").write_text(
        "import torch\nfrom pathlib import Path\nfrom stiefel import *\n"
        f"from stiefel.problems import Problem\ndef build({signature}):\n    {body}\n"
    )
    Path("own.toml").write_text("[problem]\nname = 'own.py:build'\n")
    return "own.toml"


@pytest.mark.parametrize("method", ["lbfgs", "StiefelSGD"])
def test_a_users_problem_of_two_tensors(cli, method):
    a = np.random.default_rng(0).normal(size=(5, 4))
    np.save("a.npy", a)
    config = own(
        "import numpy; a = torch.tensor(numpy.load(file)); return Problem(lambda u, v: "
        "(u.T @ a @ v).trace(), (Stiefel().random(5, k), Stiefel().random(4, k)), maximize=True)",
        "file: Path, k=1",
    )
    assert "problem.file is missing" in cli.refuses(config)
    result = cli.run(config, "problem.file=a.npy", "problem.k=2", f"optimizer.name={method}")
    assert result["status"] == "converged"
    assert result["objective"] == pytest.approx(np.linalg.svd(a)[1][:2].sum())
    assert np.load("out/solution.npz")["x1"].shape == (4, 2)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return 1 / 0", "own.py, line 6: ZeroDivisionError"),
        ("raise SystemExit(0)", "line 6: RuntimeError: the problem called sys.exit(0)"),
        ("pass\nraise SystemExit('no data')", "line 7: RuntimeError"),
        ("return (", "SyntaxError"),
        ("return None", "must return stiefel.problems.Problem"),
        ("return Problem(lambda x: x, torch.eye(2))", "real scalar"),
        ("return Problem(lambda x: x.detach().sum(), torch.eye(2))", "no gradient"),
        ("return Problem(lambda x: x.log().sum(), torch.eye(2))", "-inf at the start"),
        ("return Problem(torch.sum, torch.ones(2, 2))", "x0 is not on Stiefel"),
    ],
)
def test_mistakes_in_a_users_problem(cli, body, cause):
    assert cause in cli.refuses(own(body))


def test_traceback_on_request(cli):
    with pytest.raises(ZeroDivisionError):
        cli("run", own("return 1 / 0"), "--traceback")


def test_divergence_fails_the_command_and_leaves_valid_json(cli):
    config = own("return Problem(lambda x: x.pow(4).sum(), torch.ones(2), Euclidean())")
    outcome = cli.attempt(config, "optimizer.name=RiemannianSGD", "optimizer.lr=10", "--out", "out")
    assert outcome.status == 1
    assert cli.result("out")["status"] == "non_finite"
    assert "Infinity" not in Path("out/result.json").read_text()


def test_a_known_optimum_exposes_a_false_minimum(cli):
    start = "torch.diag(torch.tensor([-1.0, 1.0]))"
    result = cli.run(own(f"return Problem(torch.trace, {start}, maximize=True, optimum=2)"))
    assert (result["status"], result["gap"]) == ("stalled", 2)


def test_a_narrow_terminal_encoding():
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    command = [sys.executable, "-m", "stiefel", "run", "π"]
    done = subprocess.run(command, capture_output=True, env=environment)
    assert (done.returncode, done.stderr.count(b"\n")) == (1, 1)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("layout", ["coo", "csr"])
@pytest.mark.parametrize(
    "method", [["optimizer.name=lbfgs"], ["optimizer.name=RiemannianSGD", "optimizer.lr=0.3"]]
)
def test_a_users_sparse_point(cli, layout, method):
    loss = "lambda w: (sparse.mm(w, torch.ones(3, 1)) - 2).square().sum()"
    config = own(f"return Problem({loss}, torch.eye(3).to_sparse_{layout}(), SparseSupport())")
    cli.run(config, *method, "optimizer.steps=0")
    assert cli.run("out", "--resume", "optimizer.steps=99")["status"] == "converged"
    solution = np.load("out/solution.npz")
    assert solution["x0.indices"].tolist() == [[0, 1, 2], [0, 1, 2]]
    assert solution["x0.values"] == pytest.approx([2, 2, 2])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("method", ["lbfgs", "StiefelSGD"])
def test_one_restart_tries_the_other_determinant(cli, method, seed):
    config = own(
        "t = torch.eye(4); return Problem(lambda x: (x - t).square().sum(), "
        "Stiefel().random(4, 4, det=-1))"
    )
    result = cli.run(config, f"seed={seed}", "optimizer.restarts=1", f"optimizer.name={method}")
    assert result["status"] == "converged"
    assert result["objective"] < 1e-12


@pytest.mark.parametrize("seed", range(3))
def test_restarts_of_a_noisy_objective_are_ranked_on_the_same_batches(cli, seed):
    """The best start is x0, and the noise is far larger than the others' distance from it."""
    config = own(
        "t = torch.eye(4, 1); return Problem(lambda x: (x - t).square().sum() + "
        "1e3 * torch.randn(()), t, smooth=False)"
    )
    cli.run(config, f"seed={seed}", "optimizer.restarts=5", "optimizer.steps=1")
    assert np.load("out/solution.npy")[0, 0] == pytest.approx(1)


def test_the_summary_does_not_depend_on_the_order_of_keys(cli):
    first = cli.attempt("pca", "--out", "out").out
    Path("out/result.json").write_text(json.dumps(cli.result("out"), sort_keys=True))
    again = cli("run", "out", "--resume").out
    assert sorted(again.splitlines()) == sorted(first.splitlines())
    assert "versions" not in again
