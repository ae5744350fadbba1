import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import stiefel
from stiefel.constraints._layout import Constraint
from stiefel.optim._sharded.schedule import buckets


def run(job, folder):
    """The output of a job, whose ranks talk on the loopback interface."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name(job), folder],
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_two_and_three_ranks_match_one_process_and_load_each_others_checkpoints(tmp_path):
    assert run("distributed_job.py", tmp_path).count("agrees") == 2 + 3


@pytest.mark.skipif(
    not all(map(find_spec, ["accelerate", "lightning", "transformers"])),
    reason="needs the extras transformers and lightning",
)
def test_accelerate_and_both_callbacks_match_one_process_on_two_ranks(tmp_path):
    assert run("trainers_job.py", tmp_path).count("agrees") == 2


class Batch:
    constraint, capturable = Constraint(stiefel.Stiefel()), False
    geometry = constraint.geometry

    def __init__(self, count, *shape):
        self.matrices = torch.empty(shape, device="meta")
        self.params = [self.matrices] * count


@pytest.mark.parametrize("ranks", [1, 3, 8, 64])
def test_the_owners_share_the_work_in_bounded_buckets(ranks):
    batches = [Batch(128, 4096, 4096), Batch(96, 11008, 4096), Batch(2, 100, 1024, 512)]
    found = buckets(batches, ranks)
    pieces = [piece for bucket in found for piece in bucket]
    assert sum(p.size for p in pieces) == sum(p.numel() for b in batches for p in b.params)
    work = [sum(p.cost for p in pieces if p.owner == rank) for rank in range(ranks)]
    assert max(work) <= sum(work) / ranks + max(p.cost for p in pieces)
    for bucket in found:
        for rank in range(ranks):
            sizes = [p.size for p in bucket if p.owner == rank]
            assert len(sizes) <= 1 or sum(sizes) <= 1 << 23
