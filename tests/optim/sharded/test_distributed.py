from pathlib import Path

import pytest
import torch

import stiefel
from stiefel.constraints._layout import Constraint
from stiefel.optim._sharded.schedule import buckets
from tests.helpers import torchrun


def test_two_and_three_ranks_match_one_process_and_load_each_others_checkpoints(tmp_path):
    for ranks in (2, 3):
        output = torchrun(Path(__file__).with_name("distributed_job.py"), tmp_path, processes=ranks)
        assert all(f"rank {rank} agrees" in output for rank in range(ranks))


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
