import runpy
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "experiments" / "copying.py"


@pytest.fixture
def script():
    yield runpy.run_path(str(SCRIPT))
    torch.set_flush_denormal(False)


def test_the_task(script):
    inputs, targets = script["sample"](3, 5, "cpu")
    assert inputs[10:, 0].tolist() == [8] * 4 + [9] + [8] * 10
    assert (targets[:15] == 8).all()
    assert torch.equal(targets[15:], inputs[:10])


def test_only_the_orthogonal_rnn_remembers(script, capsys, device):
    small = "--delay 10 --hidden 64 --steps 300 --transition-lr 2e-3"
    script["main"]([*small.split(), "--device", str(device)])
    rows = map(str.split, capsys.readouterr().out.splitlines()[2:])
    share = {row[0]: float(row[2]) for row in rows}
    assert share["orthogonal"] < 0.1
    assert min(share["rnn"], share["lstm"]) > 0.5
