"""A step's peak memory, by torch's own count of its allocations, against that of release 0.1."""

import gc
import threading
from itertools import accumulate

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from stiefel import Stiefel, StiefelAdam, StiefelMuon, StiefelSGD
from stiefel._kernel import library

RULES = {
    "plain": lambda xs: StiefelSGD(xs, 1e-3),
    "momentum": lambda xs: StiefelSGD(xs, 1e-3, 0.9),
    "nesterov": lambda xs: StiefelSGD(xs, 1e-3, 0.9, nesterov=True),
    "adam": StiefelAdam,
    "muon": lambda xs: StiefelMuon(xs, 1e-3),
}
# What `peak` gives for release 0.1 and each rule: the less of those with and without a kernel.
RELEASED = {
    (4096, 64): (2.09, 4.02, 4.09, 4.02, 6.17),
    (4096, 256): (2.38, 4.06, 4.38, 4.06, 6.69),
    (256, 4096): (2.38, 4.07, 4.38, 4.07, 6.69),
    (1536, 384): (3.5, 4.5, 5.5, 4.5, 9.75),
    (384, 384): (5.5, 6.5, 7.5, 6.5, 9.0),
    (12, 256, 256): (6.0, 7.0, 8.0, 7.0, 9.0),
    (200_000, 16): (2.0, 4.0, 4.0, 4.0, 6.0),
}


def peak(make, x, g):
    """In parameters, with the state: over a first step, an ordinary one, and one that repairs."""
    optimizer = make([x := x.clone()])
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        for drift in (0, 0, 4e-6):
            x.data.mul_(1 + drift)
            optimizer.step(grads=[g])
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns())
    untouched = min(8 * x.nbytes, 31 << 20)  # the block of `_keep_freed_memory`
    sizes = [e.nbytes() for e in events if e.name() == "[memory]" and abs(e.nbytes()) != untouched]
    return max(accumulate(sizes)) / x.nbytes


@pytest.mark.parametrize("kernel", [True, False])
@pytest.mark.parametrize("shape", RELEASED, ids=str)
def test_a_step_needs_no_more_than_it_did(monkeypatch, kernel, shape):
    if not kernel:
        monkeypatch.setattr(library, "module", None)
    x, g = Stiefel().random(shape), torch.randn(shape)
    for (name, make), released in zip(RULES.items(), RELEASED[shape], strict=True):
        make([x.clone()]).step(grads=[g])  # for the shared room
        assert 1 < round(peak(make, x, g), 2) <= released, name


def test_all_optimizers_share_one_bounded_room(monkeypatch):
    monkeypatch.setattr(library, "_local", threading.local())
    if library.module is None:
        pytest.skip("the kernel is not built")
    for shape in [(320, 320), (1024, 320), (768, 768), (100_000, 16)]:
        for make in RULES.values():
            make([Stiefel().random(shape)]).step(grads=[torch.randn(shape)])
    assert library.room(0).nbytes <= 9e6 * torch.get_num_threads()


def test_a_large_parameter_keeps_no_memory_between_steps():
    x = Stiefel().random(2048, 256)
    optimizer = StiefelSGD([x], 1e-3, 0.9)
    optimizer.step(grads=[torch.randn_like(x)])
    assert [memo.kernel_results for memo in optimizer._stepper.memos.values()] == [None]
