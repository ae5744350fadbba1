import csv
import json
from pathlib import Path
from typing import NamedTuple

import pytest

from stiefel.runner import _commands, main

# A user's problem with random batches from all three generators. It can signal its own process.
NOISY = """
import os, random
import numpy as np, torch
from stiefel import Stiefel
from stiefel.problems import Problem

def build(n: int = 6, noise: float = 0.1):
    a = torch.diag(torch.arange(1.0, n + 1))
    calls = 0

    def objective(x):
        nonlocal calls
        calls += 1
        if calls == int(os.environ.get("STOP_AT", 0)):
            os.kill(os.getpid(), int(os.environ["STOP_WITH"]))
        shake = torch.randn_like(x) * np.random.rand() * random.random()
        return (x * (a @ x + noise * shake)).sum()

    return Problem(objective, Stiefel().random(n, 2), smooth=not noise)
"""


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class Command:
    """Runs `stiefel` in this process, in an empty folder."""

    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *arguments):
        return Outcome(main([str(a) for a in arguments]), *self.capsys.readouterr())

    def attempt(self, source, *words):
        """`stiefel run` with a --set before each KEY=VALUE."""
        words = [part for w in map(str, words) for part in (["--set", w] if "=" in w else [w])]
        return self("run", source, *words)

    def run(self, source, *words, out="out"):
        """The result.json of a run that must succeed."""
        outcome = self.attempt(source, *words, "--out", out)
        assert outcome.status == 0, outcome.err
        return self.result(out)

    def refuses(self, source, *words):
        """The one line of a run that must fail before it writes anything."""
        before = set(Path().rglob("*"))
        outcome = self.attempt(source, *words)
        assert outcome.status == 1
        assert outcome.out == ""
        assert outcome.err.count("\n") == 1
        assert set(Path().rglob("*")) == before
        return outcome.err

    def result(self, folder):
        return json.loads(Path(folder, "result.json").read_text())

    def metrics(self, folder):
        """The rows of metrics.csv, without their times."""
        rows = csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines())
        return [{key: cell for key, cell in row.items() if key != "seconds"} for row in rows]


@pytest.fixture
def plotting(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Command(capsys)


@pytest.fixture
def cli(plotting, monkeypatch):
    """The command without its plots, which take longer than most runs."""
    monkeypatch.setattr(_commands, "_plot_if_possible", lambda folder: None)
    return plotting


@pytest.fixture
def noisy(tmp_path):
    """The name of a config for `NOISY`."""
    (tmp_path / "noisy.py").write_text(NOISY)
    (tmp_path / "noisy.toml").write_text(
        '[problem]\nname = "noisy.py:build"\n[optimizer]\nname = "StiefelSGD"\nsteps = 30\n'
    )
    return "noisy.toml"
