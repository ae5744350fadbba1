import tomllib
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stiefel.runner import _config
from stiefel.runner._settings import Given, convert

CONFIG = '# café\nseed = 3\n[problem]\nname = "total_energy"\nn = 6\nrank = 2\n'


def resolved(folder="out"):
    return tomllib.loads(Path(folder, "config.toml").read_text())


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_any_editors_file(tmp_path, encoding, newline):
    (tmp_path / "a.toml").write_bytes(CONFIG.replace("\n", newline).encode(encoding))
    values = {key: g.value for key, g in _config.load(str(tmp_path / "a.toml")).values.items()}
    assert values == {"seed": 3, "problem.name": "total_energy", "problem.n": 6, "problem.rank": 2}


@pytest.mark.parametrize("encoding", ["utf-8", "cp1251", "shift_jis"])
def test_a_config_is_never_garbled_in_silence(tmp_path, caplog, encoding):
    (tmp_path / "a.toml").write_bytes('[problem]\ncolumns = "масса"\n'.encode(encoding))
    right = _config.load(str(tmp_path / "a.toml")).values["problem.columns"].value == "масса"
    assert right == (encoding == "utf-8") == ("save it as UTF-8" not in caplog.text)


def test_a_config_sets_the_encoding_of_its_table(cli):
    Path("a.csv").write_text("質量,y\n1.5,2\n3,4.5\n7,1\n", "shift_jis")
    assert cli.run("pca", "problem.data=a.csv", "problem.encoding=shift_jis")["notices"] == []
    assert "質量" in Path("out/loadings.csv").read_text("utf-8")


def test_a_binary_file_is_no_config(cli):
    np.save("a.npy", np.eye(3))
    assert "data goes in a setting" in cli.refuses("a.npy")


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [
        ("1e4", int, 10_000),
        (".5", float, 0.5),
        ("3", float, 3.0),
        ("True", bool, True),
        ("auto", float | Literal["auto"], "auto"),
        ("007", str, "007"),
        (",", str | None, ","),
        ("a,b c,2:", list[str | int] | str, ["a", "b c", "2:"]),
        ("[a, 1]", list[str | int], ["a", 1]),
        ('"a,b"', list[str] | str, "a,b"),
        ("0.8,0.9", tuple[float, float], (0.8, 0.9)),
    ],
)
def test_typed_values(text, kind, value):
    converted = convert(Given.typed(text), kind, "key")
    assert (converted, type(converted)) == (value, type(value))


@pytest.mark.parametrize("name", ["2024", "a,b.csv", "true", "a=b c.mtx"])
def test_any_file_name(name):
    config = _config.load("pca").with_assignment(f"problem.data={name}")
    assert convert(config.values["problem.data"], Path | str, "key") == Path(name).resolve()


@settings(max_examples=100)
@given(
    st.text("012.e-_,[]{}=#\"'\\ \n\0é٣ainf", max_size=8),
    st.sampled_from([int, float, bool, list[int], tuple[float, float]]),
)
def test_any_text_converts_or_is_refused_by_name(text, kind):
    try:
        value = convert(Given.typed(text), kind, "the.key")
    except ValueError as error:
        assert str(error).startswith("the.key must be")
    else:
        assert type(value) is getattr(kind, "__origin__", kind)


def test_paths_are_relative_to_where_they_are_written(cli):
    Path("sub").mkdir()
    np.save("sub/a.npy", np.diag([1.0, 2.0]))
    np.save("a.npy", np.diag([1.0, 3.0]))
    Path("sub/e.toml").write_text('[problem]\nname = "eigenspace"\nmatrix = "a.npy"\nrank = 1\n')
    assert cli.run("sub/e.toml")["objective"] == pytest.approx(2)
    assert cli.run("sub/e.toml", "problem.matrix=a.npy", out="b")["objective"] == pytest.approx(3)


@pytest.mark.parametrize("method", ["StiefelSGD", "StiefelAdam", "StiefelMuon", "cg"])
def test_the_resolved_config_gives_the_same_numbers(cli, noisy, method, monkeypatch):
    noise = f"problem.noise={0 if method == 'cg' else 0.1}"
    cli.run(noisy, noise, f"optimizer.name={method}", "seed=5", "optimizer.restarts=1")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    cli.run("../out/config.toml")
    assert cli.metrics("out") == cli.metrics("../out")
    assert resolved() == resolved("../out")
    cli.run("../out", "seed=6", out="other")
    assert cli.metrics("other") != cli.metrics("out")


def test_switching_the_method_keeps_what_it_can(cli, noisy):
    with open(noisy, "a") as file:
        file.write("lr = 0.03\ndampening = 0.5\n")
    cli.run(noisy, "optimizer.name=StiefelAdam")
    assert resolved()["optimizer"]["lr"] == 0.03
    assert "dampening" not in resolved()["optimizer"]


@pytest.mark.parametrize(
    ("schedule", "wanted"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.5, 0]),
        ("cosine", [0.5, 1, 1, 0.5, 0]),
        ("exponential", [0.5, 1, 1, 1e-3, 1e-6]),
    ],
)
def test_schedules(cli, noisy, schedule, wanted):
    settings = "optimizer.lr=1", "optimizer.warmup=2", "optimizer.steps=4"
    cli.run(noisy, f"optimizer.schedule={schedule}", *settings)
    assert [float(row["lr"]) for row in cli.metrics("out")] == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["eigenspce"], "did you mean eigenspace?"),
        (["nowhere.toml"], "there is no config"),
        (["pca", "--overwrite"], "needs --out"),
        (["pca", "problem.rnak=2"], "did you mean problem.rank?"),
        (["pca", "rank=2"], "did you mean problem.rank?"),
        (["pca", "problem.steps=2"], "did you mean optimizer.steps?"),
        (["pca", "optimiser.steps=2"], "did you mean optimizer?"),
        (["pca", "problem.rank=two"], "problem.rank must be a whole number"),
        (["pca", "problem.rank=2.5"], "problem.rank must be a whole number"),
        (["pca", "problem.rank=true"], "problem.rank must be a whole number"),
        (["pca", "problem.rank=13"], "from 1 to 12"),
        (["pca", "problem.rank=0"], "from 1 to 12"),
        (["pca", "problem.data="], "--set takes KEY=VALUE"),
        (["pca", "problem.data=none.csv"], "there is no file"),
        (["pca", "problem.data=."], "folder"),
        (["pca", "problem.drop_missing=true"], "data names none"),
        (["pca", "problem=3"], "problem is a table"),
        (["pca", "problem.name=pcb"], "did you mean pca?"),
        (["pca", "dtype=float16"], '"float64" or "float32"'),
        (["pca", "device=gpu"], "unknown device"),
        (["pca", "device=cuda:99"], "not available"),
        (["pca", "seed=-1"], "seed must be"),
        (["pca", "optimizer.name=stiefelsgd"], "did you mean StiefelSGD?"),
        (["pca", "optimizer.lr=0.1"], "not a setting of lbfgs"),
        (["pca", "optimizer.steps=-1"], "at least 0"),
        (["procrustes", "optimizer.lr=nan"], "must be a number"),
        (["procrustes", "optimizer.name=StiefelAdam", "optimizer.betas=2,2"], "betas"),
        (["procrustes", "problem.n=1000000"], "the limit is"),
        (["procrustes", "problem.l1=1", "optimizer.name=cg"], "smooth"),
        (["packing", "optimizer.name=proximal"], "only an L1 or L21"),
        (["thomson", "problem.points=1e9"], "from 2 to 5,000"),
        (["eigenspace", "problem.which=top"], '"largest" or "smallest"'),
    ],
)
def test_bad_arguments(cli, arguments, cause):
    assert cause in cli.refuses(*arguments)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "problem.name is missing"),
        ("format = 2", "upgrade"),
        ("[problem]\nname = pca", "put text in quotes"),
        ("[problem]\nname = “pca”", "straight quotes"),
        ('[problem]\ndata = "C:\\Users\\a.csv"', "single quotes"),
        ("[problem]\nmu = 0,5\n", "with a point"),
        ("[problem]\nstandardize = True\n", "lower case"),
        ("seed =\xa03", "no-break space"),
        ("[problems]\nname = 'pca'", "did you mean problem?"),
        ("a = " + "[" * 5000, "nest"),
        ("#" * (_config.MAX_BYTES + 1), "limit"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files(cli, text, cause):
    Path("bad.toml").write_text(text, "utf-8")
    assert cause in cli.refuses("bad.toml")


def test_an_asymmetric_matrix(cli):
    np.save("a.npy", np.array([[1.0, 2.0], [3.0, 4.0]]))
    assert "a.npy is not symmetric" in cli.refuses("eigenspace", "problem.matrix=a.npy")


def test_torchs_default_dtype_is_restored(cli):
    cli.run("procrustes", "problem.n=3")
    assert torch.get_default_dtype() == torch.float32


def test_a_config_becomes_a_solvers_by_its_name_alone(cli):
    text = cli("show", "eigenspace").out.replace('name = "StiefelSGD"', 'name = "cg"')
    Path("cg.toml").write_text(text.replace('lr = "auto"\n', "lr = 0.01\n"), "utf-8")
    result = cli.run("cg.toml")
    assert (result["optimizer"], result["status"]) == ("cg", "converged")
    assert result["notices"] == ["optimizer.lr is not used: cg picks its own step sizes"]
    assert "lr" not in resolved()["optimizer"]


def test_a_data_file_in_the_place_of_a_config(cli):
    Path("table.csv").write_text("1,2\n3,4\n")
    assert "--set problem.data=FILE" in cli.refuses("table.csv")
