"""The scripts in experiments/, run small."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.helpers import torchrun

DIGITS = str(Path(__file__).parents[1] / "experiments" / "digits.py")


def assert_trained(output):
    accuracy, residual = re.search(r"accuracy (\S+), largest residual (\S+)", output).groups()
    assert float(accuracy) > 0.9
    assert float(residual) <= 1e-5


@pytest.mark.parametrize(
    ("optimizer", "lr"), [("StiefelSGD", "0.3"), ("StiefelAdam", "0.02"), ("StiefelMuon", "0.1")]
)
def test_digits(device, monkeypatch, capsys, optimizer, lr):
    options = ["--epochs", "5", "--optimizer", optimizer, "--lr", lr, "--device", str(device)]
    monkeypatch.setattr(sys, "argv", [DIGITS, *options])
    runpy.run_path(DIGITS)
    assert_trained(capsys.readouterr().out)


def test_a_certified_network(monkeypatch, capsys):
    options = ["--epochs", "3", "--seeds", "1", "--rates", "0.1", "--only", "stiefel"]
    script = str(Path(DIGITS).with_name("certified.py"))
    monkeypatch.setattr(sys, "argv", [script, *options])
    runpy.run_path(script, run_name="__main__")
    *_, certified, _, error, _, _ = capsys.readouterr().out.split("|")
    assert float(certified.strip(" %")) > 40 and float(error) <= 1e-5


@pytest.mark.parametrize("options", [[], ["--fsdp"]])
def test_digits_under_torchrun(options):
    assert_trained(torchrun(DIGITS, "--epochs", "3", *options))
