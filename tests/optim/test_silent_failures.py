"""Ways in which a step could go wrong with no error."""

import copy
import faulthandler
import io
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import stiefel
from stiefel import Euclidean, SparseSupport, Stiefel, StiefelAdam, StiefelSGD
from stiefel.optim._step.batch import Batch
from tests.helpers import orthogonality_error, point

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def autoencoder(device):
    model = nn.Sequential(nn.Linear(6, 3, bias=False), nn.Linear(3, 6, bias=False)).to(device)
    return stiefel.constrain(stiefel.constrain(model, "0.weight"), "1.weight")


def test_a_transposed_twin_is_refused(path, device):
    model = autoencoder(device)
    model[1].weight = nn.Parameter(model[0].weight.t())
    before = model[0].weight.detach().clone()
    with pytest.raises(ValueError, match=r"0.weight and 1.weight share memory"):
        StiefelSGD(model, 0.1).step(loss=model(torch.ones(6, device=device)).sum())
    assert torch.equal(model[0].weight, before)


def test_a_tie_that_assign_has_broken_is_refused(device):
    model = nn.Sequential(*(stiefel.constrain(nn.Linear(4, 4, device=device)) for _ in range(2)))
    model[1].weight = model[0].weight
    model.load_state_dict(model.state_dict(), assign=True)
    with pytest.raises(ValueError, match=r"0.weight and 1.weight share memory"):
        StiefelAdam(model).step(loss=model(torch.ones(4, device=device)).sum())


@pytest.mark.parametrize("options", [{"capturable": True}, {"dtype": torch.bfloat16}, {}])
def test_free_twins_both_step_or_are_refused(device, options):
    x = torch.zeros(4, device=device, dtype=options.get("dtype"))
    opt = StiefelSGD([x, x[2:]], 1, manifold=Euclidean(), capturable="capturable" in options)
    grads = [torch.ones_like(x), torch.ones_like(x[2:])]
    if options or device.type != "cpu":
        with pytest.raises(ValueError, match="share memory"):
            opt.step(grads=grads)
    else:
        opt.step(grads=grads)
        assert x.tolist() == [-1, -1, -2, -2]


def test_separate_columns_of_one_buffer_step(path, device):
    buffer = point((8, 6), device=device).detach()
    halves, copies = buffer.chunk(2, 1), [half.clone() for half in buffer.chunk(2, 1)]
    grads = [torch.randn_like(half) for half in halves]
    for xs in (halves, copies):
        StiefelSGD(xs, 0.1).step(grads=grads)
    torch.testing.assert_close(buffer, torch.cat(copies, 1))
    buffer.copy_(torch.eye(8, 6))
    with pytest.raises(ValueError, match="share memory"):
        StiefelSGD([buffer[:, :3], buffer[:, 2:5]], 0.1).step(grads=grads)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("full", [torch.float32, torch.float64])
@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("manifold", [Stiefel(), stiefel.Sphere()], ids=repr)
def test_a_weight_that_was_stored_in_half_precision_is_mended(
    path, device, half, full, capturable, manifold
):
    layer = stiefel.constrain(nn.Linear(32, 32), manifold=manifold).to(half).to(device, full)
    before = layer.weight.detach().clone()
    StiefelSGD([layer.weight], 1e-6, manifold=manifold, capturable=capturable).step(
        grads=[torch.randn_like(before)]
    )
    assert stiefel.residuals(layer)["weight"] <= (1e-5 if full == torch.float32 else 1e-12)
    assert (layer.weight - before).abs().max() < 5e-3


def test_the_same_residual_from_drift_is_still_refused(device):
    x = point((32, 32), torch.float32, device).detach() * 1.001
    with pytest.raises(ValueError, match="is not on Stiefel"):
        StiefelSGD([x], 0.1)


@pytest.mark.parametrize("rank", [0, 1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_projecting_a_low_rank_weight_warns(device, rank, dtype):
    layer = nn.Linear(4, 9, device=device, dtype=dtype)
    low = torch.randn(9, rank, dtype=dtype) @ torch.randn(rank, 4, dtype=dtype)
    for project in (stiefel.constrain, stiefel.project_):
        layer.weight.data.copy_(low)
        with pytest.warns(UserWarning, match=f"weight has rank {rank} of 4") as caught:
            project(layer)
        assert caught[0].filename == __file__
        assert orthogonality_error(layer.weight) <= 1e-5


def test_a_zero_row_on_a_sphere_warns():
    embedding = nn.Embedding(5, 3, padding_idx=0)
    with pytest.warns(UserWarning, match="1 zero vectors of 5"):
        stiefel.constrain(embedding, manifold=stiefel.Sphere())


@pytest.mark.filterwarnings("error")
def test_ordinary_weights_and_grouped_blocks_do_not_warn():
    for dtype in (torch.float32, torch.bfloat16):
        assert stiefel.residuals(stiefel.constrain(nn.Linear(200, 200, dtype=dtype)))
    stiefel.constrain(nn.Conv2d(8, 8, 3, groups=2), blocks=4)
    stiefel.constrain(nn.Conv2d(8, 8, 3, groups=2), manifold=stiefel.Sphere())
    with pytest.warns(UserWarning, match="pass blocks=2"):
        stiefel.constrain(nn.Conv2d(8, 8, 3, groups=2))


@pytest.mark.parametrize("edit", [lambda g: g, lambda g: {**g, "lr": 0.5}])
@pytest.mark.parametrize("early", [False, True])
def test_groups_notice_a_replaced_parameter(edit, early):
    model = stiefel.constrain(nn.Linear(3, 5))
    groups = list(map(edit, stiefel.param_groups(model)))
    opt = None if early else StiefelSGD(groups, 0.1)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    opt = opt or StiefelSGD(groups, 0.1)
    model(torch.ones(3)).sum().backward()
    with pytest.raises(RuntimeError, match="weight was replaced"):
        opt.step()


def test_groups_watch_only_their_own_parameters():
    model = stiefel.constrain(nn.Linear(3, 5))
    opt = StiefelSGD(stiefel.param_groups(model)[:1], 0.1)
    model.bias = nn.Parameter(torch.zeros(5))
    opt.step(loss=model(torch.ones(3)).sum())
    stiefel.constrain(model, manifold=stiefel.Sphere())
    with pytest.raises(RuntimeError, match="weight was constrained after"):
        opt.step(loss=model(torch.ones(3)).sum())


def test_a_free_group_suits_torchs_optimizers_and_ours():
    model = stiefel.constrain(nn.Linear(3, 5))
    _, free = stiefel.param_groups(model)
    assert free["manifold"] == Euclidean() == free["manifold"]
    assert isinstance(free["manifold"], Euclidean)
    opt, file = torch.optim.AdamW([{**free, "lr": 0.1}]), io.BytesIO()
    model(torch.ones(3)).sum().backward()
    opt.step()
    torch.save(copy.deepcopy(opt.state_dict()), file)
    assert b"stiefel" not in file.getvalue()
    opt.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert opt.state[model.bias]["step"] == 1
    for group in (free, copy.deepcopy(free), pickle.loads(pickle.dumps(free))):
        saved = stiefel.RiemannianAdam([group]).state_dict()["param_groups"][0]
        assert saved["manifold"] == '{"name": "Euclidean"}'


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_state_for_another_pattern_is_refused(device, layout):
    def optimizer(matrix):
        x = matrix.to(device).to_sparse(layout=layout).requires_grad_()
        return stiefel.RiemannianAdam([x], manifold=SparseSupport())

    first = optimizer(torch.eye(3))
    first.step(grads=[torch.ones(3, 3, device=device)])
    optimizer(2 * torch.eye(3)).load_state_dict(first.state_dict())
    other = optimizer(torch.eye(3).flip(0))
    with pytest.raises(ValueError, match="another sparse pattern"):
        other.load_state_dict(first.state_dict())
    assert not other.state


def test_a_layers_pattern_may_load_after_the_state_but_must_match(device):
    first, second = (stiefel.nn.SparseLinear.random(6, 6, 0.3, device=device) for _ in range(2))
    opts = [stiefel.RiemannianAdam(layer) for layer in (first, second)]
    x = torch.ones(6, device=device)
    opts[0].step(loss=first(x).sum())
    opts[1].load_state_dict(opts[0].state_dict())
    with pytest.raises(ValueError, match="values was saved for another sparse pattern"):
        opts[1].step(loss=second(x).sum())
    second.load_state_dict(first.state_dict())
    for opt, layer in zip(opts, (first, second), strict=True):
        opt.step(loss=layer(x).square().sum())
    assert torch.equal(first.values, second.values)


LEAK = """
import torch, stiefel
from stiefel.sparse import mm
def megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * 4096 / 1e6
a = (torch.rand(600, 600) * (torch.rand(600, 600) < 0.05)).to_sparse_csr().requires_grad_()
opt, x = stiefel.RiemannianAdam([a], manifold=stiefel.SparseSupport()), torch.randn(600, 2)
for k in range(120):
    if k == 20:
        before = megabytes()
    opt.step(loss=mm(a.t(), mm(a, mm(a, x))).sum())
    opt.zero_grad(set_to_none=k % 2)
    for _ in range(2):
        mm(a, x).sum().backward()
    opt.step()
print(megabytes() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_csr_weight_with_several_gradients_leaks_nothing():
    assert float(subprocess.check_output([sys.executable, "-W", "ignore", "-c", LEAK])) < 4


def test_several_gradients_of_a_csr_weight_add_up(device):
    dense = (torch.randn(5, 5) * (torch.rand(5, 5) < 0.5)).to(device, torch.complex128)
    a, x, seen = dense.to_sparse_csr().requires_grad_(), torch.randn_like(dense), []
    a.register_post_accumulate_grad_hook(seen.append)
    dense.requires_grad_()
    for w, mm in ((a, stiefel.sparse.mm), (dense, torch.mm)):
        for k in range(3):
            mm(w.t(), mm(w, mm(w, x + k))).abs().sum().backward()
        torch.autograd.grad(mm(w, x).abs().sum(), w)  # which must leave .grad alone
    torch.testing.assert_close(a.grad.to_dense(), dense.grad * (dense != 0))
    assert len(seen) == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_the_writes_waits_for_them(path, device, monkeypatch, number):
    model = stiefel.constrain(nn.Linear(3, 5, device=device))
    twin, x, store = copy.deepcopy(model), torch.ones(3, device=device), Batch.store
    StiefelAdam(twin).step(loss=twin(x).sum())
    monkeypatch.setattr(Batch, "store", lambda *a: signal.raise_signal(number) or store(*a))
    opt, before = StiefelAdam(model), signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            opt.step(loss=model(x).sum())
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert [state["step"] for state in opt.state.values()] == [1, 1]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_faulthandler_still_dumps_during_a_step_and_after_it(monkeypatch, tmp_path, number):
    x, store, seen = Stiefel().random(5, 3), Batch.store, []
    opt = StiefelAdam([x])

    def signalled(*arguments):  # by another thread, which a signal mask would not stop
        thread = threading.Thread(target=signal.raise_signal, args=(number,))
        thread.start(), thread.join()
        store(*arguments)

    monkeypatch.setattr(Batch, "store", signalled)
    before = signal.signal(number, lambda *_: seen.append(opt.state[x].get("step")))
    with (tmp_path / "dump").open("w") as file:
        faulthandler.register(number, file, all_threads=False, chain=True)
        try:
            opt.step(grads=[torch.randn_like(x)])
            signal.raise_signal(number)
        finally:
            faulthandler.unregister(number)
            signal.signal(number, before)
    assert (tmp_path / "dump").read_text().count("most recent call first") == 2
    assert seen == [1, 1]


@pytest.fixture
def matmul():
    yield torch.backends.cuda.matmul
    torch.set_float32_matmul_precision("highest")


def test_tf32_stays_off_until_the_last_thread_has_stepped(matmul):
    inside, other_done, seen = threading.Event(), threading.Event(), []
    first_inside = threading.Event()

    class Waiting(Stiefel):
        def retract(self, x, v):
            if first_inside.is_set():
                inside.set()
                assert other_done.wait(30)
                seen.append(matmul.fp32_precision)
            else:
                first_inside.set()
                assert inside.wait(30)
            return super().retract(x, v)

    opts = [StiefelSGD([point((4, 2))], 0.1, manifold=Waiting()) for _ in range(2)]
    torch.set_float32_matmul_precision("high")
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(opts[0].step, grads=[torch.ones(4, 2).double()])
        assert first_inside.wait(30)
        second = pool.submit(opts[1].step, grads=[torch.ones(4, 2).double()])
        first.result()
        other_done.set()
        second.result()
    assert seen == ["ieee"]
    assert torch.get_float32_matmul_precision() == "high"


@pytest.mark.parametrize("overall", ["highest", "high", "medium"])
@pytest.mark.parametrize("allowed", [False, True])
def test_mixed_switches_stay_readable(matmul, overall, allowed):
    torch.set_float32_matmul_precision(overall)
    matmul.allow_tf32 = allowed
    before = matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision
    x = point((4, 2))
    StiefelSGD([x], 0.1).step(loss=x.sum())
    assert matmul.allow_tf32 is allowed
    assert (matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision) == before


@pytest.mark.parametrize("steps_too", [False, True])
def test_losses_from_successive_threads_are_not_stale(steps_too):
    x = point((4, 2))
    opt = StiefelSGD([x], 0.01)

    def work(length):
        loss = sum(x.sum() for _ in range(length))
        [x + 1 for _ in range(20)]
        return opt.step(loss=loss) if steps_too else loss

    [x + 1 for _ in range(50)]
    for length in range(1, 6):
        with ThreadPoolExecutor(1) as pool:
            loss = pool.submit(work, length).result()
        if not steps_too:
            opt.step(loss=loss)
    assert opt.state[x]["step"] == 5


@pytest.mark.parametrize("retraction", ["cayley", "qr", "polar", "exp"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 1, 1), (2, 1), (2, 2)])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_gradient_is_caught_at_the_smallest_sizes(path, device, retraction, shape, bad):
    x = point(shape, torch.float32, device)
    opt, g = StiefelSGD([x], 0.1, manifold=Stiefel(retraction)), torch.ones_like(x)
    opt.step(grads=[g])
    g.view(-1)[-1] = bad
    with pytest.raises(FloatingPointError, match="gradient of parameter 0"):
        opt.step(grads=[g])
