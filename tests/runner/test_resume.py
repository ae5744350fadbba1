"""Nothing is lost, and nothing is overwritten unasked."""

import errno
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from stiefel.runner import _folder

FIXTURES = Path(__file__).parents[1] / "fixtures"
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and locks")


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def assert_same_run(cli, a, b):
    assert cli.metrics(a) == cli.metrics(b)
    assert contents(a)["solution.npy"] == contents(b)["solution.npy"]
    assert {**cli.result(a), "seconds": 0} == {**cli.result(b), "seconds": 0}


def stop_at(monkeypatch, call, number=signal.SIGINT):
    monkeypatch.setenv("STOP_AT", str(call))
    monkeypatch.setenv("STOP_WITH", str(int(number)))


@posix
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("method", ["StiefelSGD", "StiefelAdam", "StiefelMuon"])
@pytest.mark.parametrize("call", [12, 32, 45])
def test_after_a_signal(cli, noisy, monkeypatch, method, number, call):
    settings = f"optimizer.name={method}", "optimizer.lr=0.02", "optimizer.restarts=1"
    settings += "optimizer.schedule=cosine", *["optimizer.momentum=0.9"] * (method != "StiefelAdam")
    cli.run(noisy, *settings, out="whole")
    stop_at(monkeypatch, call, number)
    assert cli.attempt(noisy, *settings, "--out", "broken").status == 128 + number
    assert cli.result("broken")["status"] == "interrupted"
    stop_at(monkeypatch, 0)
    assert cli("run", "broken", "--resume").status == 0
    assert_same_run(cli, "whole", "broken")


@posix
def test_after_kill_9(cli, noisy):
    cli.run(noisy, "checkpoint_seconds=0", out="whole")
    command = [sys.executable, "-m", "stiefel", "run", noisy, "--set", "checkpoint_seconds=0"]
    done = subprocess.run(command, env={**os.environ, "STOP_AT": "35", "STOP_WITH": "9"})
    assert done.returncode == -9
    with open("runs/noisy/metrics.csv", "a") as file:
        file.write("99,0.1,rows after the checkpoint")
    assert "from step 11" in cli.attempt(noisy, "--resume").err
    assert_same_run(cli, "whole", "runs/noisy")


@posix
def test_a_solver_goes_on_from_its_point(cli, noisy, monkeypatch):
    stop_at(monkeypatch, 12)
    settings = "problem.noise=0", "optimizer.name=lbfgs", "optimizer.steps=100"
    assert cli.attempt(noisy, *settings, "--out", "out").status == 130
    before = cli.metrics("out")
    stop_at(monkeypatch, 0)
    assert cli.run("out", "--resume")["objective"] == pytest.approx(3)
    after = cli.metrics("out")
    assert after[: len(before)] == before
    assert [int(row["step"]) for row in after] == list(range(len(after)))
    assert float(after[len(before)]["objective"]) <= float(before[-1]["objective"])


def test_more_steps_and_more_time(cli):
    cli.run("eigenspace", "optimizer.steps=20", out="whole")
    assert (
        cli.run("eigenspace", "optimizer.steps=5", "optimizer.max_time=0")["status"] == "max_time"
    )
    assert cli.run("out", "--resume", "optimizer.max_time=1000")["steps"] == 5
    cli.run("out", "--resume", "optimizer.steps=20")
    assert_same_run(cli, "whole", "out")


def test_a_finished_run_stays_as_it_is(cli):
    cli.run("procrustes", "problem.n=4")
    before = contents("out")
    assert "--resume" in cli.refuses("procrustes", "--out", "out")
    assert "problem.n is 4" in cli.refuses("procrustes", "problem.n=5", "--out", "out", "--resume")
    assert "finished already" in cli.attempt("procrustes", "--out", "out", "--resume").err
    assert contents("out") == before


def test_each_run_gets_a_new_folder(cli):
    for n in (3, 4, 5):
        assert cli.attempt("procrustes", f"problem.n={n}").status == 0
    folders = "procrustes", "procrustes-2", "procrustes-3"
    assert [len(np.load(f"runs/{folder}/solution.npy")) for folder in folders] == [3, 4, 5]
    assert "procrustes-3 has finished" in cli.attempt("procrustes", "--resume").err


def test_overwrite_removes_only_the_runs_files(cli):
    cli.run("pca")
    Path("out/notes.txt").write_text("mine")
    cli.refuses("pca", "problem.rank=99", "--out", "out", "--overwrite")
    assert cli.run("procrustes", "problem.n=3", "--overwrite")["problem"] == "procrustes"
    assert Path("out/notes.txt").exists()
    assert not Path("out/loadings.csv").exists()


@pytest.mark.parametrize("flags", [[], ["--resume"], ["--overwrite"]])
def test_a_users_folder_is_never_taken(cli, flags):
    Path("config.toml").write_text("[problem]\nname = 'pca'\n")
    Path("metrics.csv").write_text("from another tool\n")
    assert "holds no run" in cli.refuses("config.toml", "--out", ".", *flags)


def test_resume_with_nothing_saved_starts(cli):
    Path("out").mkdir()
    Path("out/metrics.csv").touch()
    assert cli.run("pca", "--resume")["status"] == "converged"


@posix
def test_two_runs_never_share_a_folder(cli):
    with _folder.claimed(Path("out")):
        assert "another run" in cli.refuses("pca", "--out", "out")


def test_changed_data_is_noticed(cli):
    np.save("a.npy", np.diag(np.arange(9.0)))
    cli.run("eigenspace", "problem.matrix=a.npy", "optimizer.steps=2")
    np.save("a.npy", np.diag(np.arange(9.0)[::-1]))
    assert "problem.matrix has changed" in cli.refuses("out", "--resume", "optimizer.steps=9")


@pytest.mark.parametrize("failing", [7, 8])
def test_a_full_disk_leaves_the_last_checkpoint(cli, noisy, monkeypatch, failing):
    cli.run(noisy, out="whole")
    syncs = iter(range(failing))

    def fsync(descriptor):
        if next(syncs, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        outcome = cli.attempt(noisy, "checkpoint_seconds=0", "--out", "out")
    assert outcome.status == 1
    assert "No space left" in outcome.err
    assert torch.load("out/checkpoint.pt", weights_only=True)["step"] == 2
    cli.run(noisy, "--resume")
    assert_same_run(cli, "whole", "out")


@pytest.mark.parametrize("damage", ["truncated", "flipped", "object", "newer"])
def test_a_bad_checkpoint_is_refused(cli, damage):
    cli.run("procrustes", "problem.n=30", "optimizer.steps=2")
    path = Path("out/checkpoint.pt")
    data, record = bytearray(path.read_bytes()), torch.load(path, weights_only=True)
    if damage == "truncated":
        path.write_bytes(data[:-50])
    elif damage == "flipped":
        data[len(data) // 3] ^= 1
        path.write_bytes(data)
    else:
        torch.save({**record, **({"best": path} if damage == "object" else {"format": 2})}, path)
    line = cli.refuses("out", "--resume", "optimizer.steps=9")
    assert ("upgrade" if damage == "newer" else "damaged") in line


def test_a_run_folder_of_format_1(cli):
    """It holds 5 steps of this experiment, and must open in every release."""
    shutil.copytree(FIXTURES / "run_v1", "out")
    old = cli.metrics("out")
    assert cli("plot", "out", "--out", "old.svg").status == 0
    result = cli.run("out", "--resume", "optimizer.steps=2000")
    assert cli.metrics("out")[:6] == old
    assert result["status"] == "converged"
    assert result["objective"] == pytest.approx(0.84952436, abs=1e-8)


@pytest.mark.skipif(sys.platform == "win32", reason="splits words as a POSIX shell does")
@pytest.mark.parametrize("folder", ["pca", "my run"])
def test_the_advised_command_resumes_that_run(cli, folder):
    advice = cli.attempt("pca", "optimizer.steps=2", "--out", folder).out.split("stiefel ")[-1]
    assert cli(*shlex.split(advice)).status == 0
    assert cli.result(folder)["status"] == "converged"


@pytest.mark.parametrize("key", ["problem.data", "sweep.problem.data"])
def test_overwrite_never_deletes_the_input(cli, key):
    cli.run("joint_diagonalization")
    before = contents("out")
    assert "input" in cli.refuses("pca", f"{key}=out/sources.csv", "--out", "out", "--overwrite")
    assert contents("out") == before
