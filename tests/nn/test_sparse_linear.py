import copy
import gzip
import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import scipy.io
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import swa_utils
from torch.testing import assert_close

from stiefel.nn import SparseLinear

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

A = [[0.0, 2, 0, -1], [0, 0, 0, 0], [3, 0, 0, 4]]
FIXTURES = Path(__file__).parents[1] / "fixtures"


def dense(layer):
    return layer.matrix().to_dense()


SOURCES = {
    "list": lambda: A,
    "numpy": lambda: np.array(A),
    "big-endian": lambda: np.array(A, ">f8"),
    "integers": lambda: torch.tensor(A).long(),
    "dense": lambda: torch.tensor(A),
    "coo": lambda: torch.tensor(A).to_sparse(),
    "csr": lambda: torch.tensor(A).to_sparse_csr(),
    "csc": lambda: torch.tensor(A).to_sparse_csc(),
    "duplicates": lambda: torch.sparse_coo_tensor(
        [[2, 0, 0, 2, 2], [3, 3, 1, 0, 3]], [1.0, -1, 2, 3, 3]
    ),
    **{
        f"scipy {kind}": lambda kind=kind: scipy.sparse.coo_array(A).asformat(kind)
        for kind in ("coo", "csr", "csc", "lil", "dok", "dia")
    },
    "scipy matrix": lambda: scipy.sparse.csr_matrix(A),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_kind_of_input(source, device):
    layer = SparseLinear(SOURCES[source](), device=device)
    assert (layer.out_features, layer.in_features) == (3, 4)
    assert layer.values.tolist() == [2, -1, 3, 4]
    assert layer.values.dtype == torch.float32
    assert layer(torch.eye(4, device=device)).T.tolist() == A


def test_the_matrix_is_copied_both_ways():
    source = torch.tensor(A).to_sparse_csr()
    layer = SparseLinear(source)
    source.values().zero_()
    layer.matrix().col_indices().zero_()
    assert dense(layer).tolist() == A
    assert layer(torch.eye(4)).T.tolist() == A


@given(
    st.lists(st.integers(0, 5), max_size=3),
    st.integers(0, 6),
    st.integers(0, 6),
    st.sampled_from([0, 0.3, 1]),
    st.sampled_from([torch.float32, torch.complex128]),
)
def test_equals_a_masked_linear_layer(device, batch, n_in, n_out, density, dtype):
    layer = SparseLinear.random(n_in, n_out, density, device=device, dtype=dtype)
    torch.nn.init.normal_(layer.bias)
    weight = dense(layer).requires_grad_()
    x = torch.randn(*batch, n_in, device=device, dtype=dtype, requires_grad=True)
    y, expected = layer(x), x @ weight.T + layer.bias
    assert_close(y, expected)
    assert y.is_contiguous()
    g = torch.randn_like(y)
    found = torch.autograd.grad(y, (x, layer.bias, layer.values), g)
    d_x, d_bias, d_weight = torch.autograd.grad(expected, (x, layer.bias, weight), g)
    assert_close(found, (d_x, d_bias, d_weight[weight != 0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_a_large_batch(dtype, device):
    layer = SparseLinear.random(173, 131, 0.05, bias=False, device=device, dtype=dtype)
    layer.values.data[layer.values == 0] = 0.1  # bfloat16 draws exact zeros, which hide the pattern
    weight = dense(layer).double().requires_grad_()
    x = torch.randn(152, 173, device=device, dtype=dtype)[3:].requires_grad_()
    y, expected = layer(x).relu_(), (x.double() @ weight.T).relu()
    g = torch.randn_like(y)
    d_x, d_weight = torch.autograd.grad(expected, (x, weight), g.double())
    found = y, *torch.autograd.grad(y, (x, layer.values), g)
    for ours, exact in zip(found, (expected, d_x, d_weight[weight != 0]), strict=True):
        assert (ours - exact).norm() < 10 * torch.finfo(dtype).eps * exact.norm()


def test_second_derivatives(device):
    layer = SparseLinear(A, device=device, dtype=torch.complex128)
    x = torch.randn(2, 4, device=device, dtype=torch.complex128, requires_grad=True)

    def apply(values, x):
        return torch.func.functional_call(layer, {"values": values}, x)

    assert torch.autograd.gradgradcheck(apply, (layer.values, x), nondet_tol=1e-12)


def test_random_patterns():
    layer = SparseLinear.random(10**6, 2 * 10**5, 1e-8)
    assert layer.matrix().shape == (2 * 10**5, 10**6)
    assert len(layer.values) == 2000
    a, b, c = (
        dense(SparseLinear.random(50, 40, 0.3, generator=torch.Generator().manual_seed(seed)))
        for seed in (1, 1, 2)
    )
    assert a.count_nonzero() == 600
    assert torch.equal(a, b)
    assert not torch.equal(a != 0, c != 0)
    assert 0.9 < a.abs().max() * 15**0.5 <= 1


def test_a_frozen_matrix_gets_no_gradient(device):
    layer = SparseLinear(A, trainable=False, device=device)
    x = torch.ones(4, device=device, requires_grad=True)
    layer(x).sum().backward()
    assert layer.values.grad is None
    assert x.grad.tolist() == [3, 2, 0, 3]
    assert layer.bias.grad.tolist() == [1, 1, 1]


def test_trains_as_a_masked_weight_under_torch_optim(device):
    layer = SparseLinear.random(8, 6, 0.4, bias=False, device=device)
    weight = torch.nn.Parameter(dense(layer))
    mask, x = weight != 0, torch.randn(20, 8, device=device)
    for forward, p in ((layer, layer.values), (lambda x: x @ (weight * mask).T, weight)):
        optimizer = torch.optim.AdamW([p], lr=0.05)
        for _ in range(10):
            optimizer.zero_grad()
            (forward(x) - 1).square().sum().backward()
            torch.nn.utils.clip_grad_norm_([p], 1.0)
            optimizer.step()
    assert_close(dense(layer), weight)


def through_safetensors(layer):
    other = SparseLinear.random(4, 3, 1 / 3, device=layer.values.device)
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(layer.state_dict())))
    return other


def through_meta(layer):
    with torch.device("meta"):
        other = SparseLinear.random(4, 3, 1 / 3)
        assert other(torch.ones(5, 4)).shape == (5, 3)
    other.to_empty(device=layer.values.device).load_state_dict(layer.state_dict())
    return other


@pytest.mark.parametrize(
    "route",
    [
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
        lambda layer: layer.double().half().float(),
        lambda layer: torch.compile(layer, backend="eager"),
        through_safetensors,
        through_meta,
    ],
)
def test_copies_compute_the_same(route, device):
    layer, x = SparseLinear(A, device=device), torch.eye(4, device=device)
    layer(x).sum().backward()
    assert route(layer)(x).T.tolist() == A


@pytest.mark.parametrize(
    "average",
    [
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9999)},
        {"avg_fn": swa_utils.get_ema_avg_fn(0.9999)},
    ],
)
def test_an_average_of_the_buffers_keeps_the_pattern(average, device):
    wide = 2**26  # with columns that float32 can't hold
    layer = SparseLinear.random(wide, 256, 2e-7, device=device)
    ema = swa_utils.AveragedModel(layer, use_buffers=True, **average)
    for _ in range(3):
        ema.update_parameters(layer)
    states = ema.module.state_dict().values(), layer.state_dict().values()
    for mean, new in zip(*states, strict=True):  # as timm averages
        mean.copy_(0.9999 * mean + (1 - 0.9999) * new)
    assert_close(ema.module.state_dict(), layer.state_dict())
    assert torch.equal(ema.module.col_indices, layer.col_indices)


def test_an_average_of_two_patterns_is_refused():
    layer, other = SparseLinear(A), SparseLinear(torch.tensor(A).flip(1))
    with pytest.raises(ValueError, match="two different patterns"):
        layer.col_indices.copy_(0.9 * layer.col_indices + 0.1 * other.col_indices)
    assert dense(layer).tolist() == A
    layer.col_indices.copy_(other.col_indices.float())
    assert torch.equal(layer.col_indices, other.col_indices)


def assigned(layer):
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    layer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), assign=True)
    return layer


@pytest.mark.parametrize(
    "route",
    [
        lambda layer: layer,
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
        through_meta,
        assigned,
    ],
)
def test_writes_through_data_change_the_pattern(route, device):
    layer, x = route(SparseLinear(A, device=device)), torch.eye(4, device=device)
    layer(x)
    flipped = torch.tensor(A).flip(1)
    for name, new in SparseLinear(flipped).state_dict().items():
        getattr(layer, name).data.copy_(new)
    assert layer(x).T.tolist() == flipped.tolist()
    layer.crow_indices.data = layer.crow_indices.new_tensor([0, 2, 4, 4])
    assert layer(x).T.tolist() == flipped[[0, 2, 1]].tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_export_with_any_batch(dtype, device):
    layer = SparseLinear.random(6, 5, 0.4, device=device, dtype=dtype)
    torch.nn.init.normal_(layer.bias)
    x = torch.randn(7, 2, 6, device=device, dtype=dtype)
    program = torch.export.export(layer, (x[:3],), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert_close(program.module()(x), x @ dense(layer).T + layer.bias)


def test_autocast(device):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), SparseLinear(A)).to(device)
    x = torch.randn(32, 4, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        y = model(x)
    y.sum().backward()
    assert (y.dtype, model[1].values.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_close(y.float(), model(x), atol=0.1, rtol=0.02)


def test_loading_another_pattern(device):
    layer, x = SparseLinear(A, device=device), torch.eye(4, device=device)
    layer(x)
    flipped, full = torch.tensor(A).flip(1), torch.ones(3, 4)
    layer.load_state_dict(SparseLinear(flipped).state_dict())
    assert layer(x).T.tolist() == flipped.tolist()
    layer.load_state_dict(SparseLinear(full, device=device).state_dict(), assign=True)
    assert layer(x).T.tolist() == full.tolist()
    assert layer.values.requires_grad


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.update(SparseLinear(np.ones((3, 4))).state_dict()), "assign=True"),
        (lambda s: s.update(shape=torch.tensor([3, 5])), r"matrix is \[3, 5\]"),
        (lambda s: s.pop("col_indices"), "lacks col_indices"),
        (lambda s: s.pop("values"), "lacks values"),
        (lambda s: s["col_indices"].add_(1), "out of range"),
        (lambda s: s.update(values=torch.ones(3)), "3 values for 4 places"),
        (lambda s: s._metadata[""].update(version=2), "later release"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    layer = SparseLinear(A)
    state = SparseLinear(torch.tensor(A).flip(1)).state_dict()
    change(state)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    assert dense(layer).tolist() == A


def test_the_first_state_format_loads():
    layer = SparseLinear.random(4, 3, 1 / 3)
    layer.load_state_dict(torch.load(FIXTURES / "sparse_linear_v1.pt", weights_only=True))
    assert layer(torch.eye(4)).T.tolist() == A


def test_from_file(tmp_path):
    matrix = scipy.sparse.csr_array(A)
    scipy.io.mmwrite(tmp_path / "a.mtx", matrix)
    (tmp_path / "a.mtx.gz").write_bytes(gzip.compress((tmp_path / "a.mtx").read_bytes()))
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix)
    for path in tmp_path.iterdir():
        layer = SparseLinear.from_file(path, bias=False, trainable=False)
        assert dense(layer).tolist() == A
        assert [p.requires_grad for p in layer.parameters()] == [False]


def broken_scipy():
    matrix = scipy.sparse.csr_array(A)
    matrix.indices[0] = 10**9
    return matrix


def overwritten():
    layer = SparseLinear(A)
    layer(torch.ones(4))
    layer.col_indices[0] = 9
    return layer


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: SparseLinear([[1, float("nan")]]), r"entry \[0, 1\] .* is nan"),
        (lambda: SparseLinear([[1e300]]), "is inf in torch.float32"),
        (lambda: SparseLinear([1.0, 2.0]), r"shape \(2,\)"),
        (lambda: SparseLinear(4, 3), "SparseLinear.random"),
        (lambda: SparseLinear("a.mtx"), "from_file"),
        (lambda: SparseLinear([[1j]], dtype=torch.float32), "can't hold"),
        (lambda: SparseLinear(broken_scipy()), "must be < 4"),
        (lambda: SparseLinear(scipy.sparse.coo_array((10**12, 3))), "each from 0 to"),
        (lambda: SparseLinear(torch.sparse_coo_tensor([[5], [0]], [1.0], (2, 2))), "row index 5"),
        (lambda: SparseLinear.random(4, 3, 1.5), "fraction"),
        (lambda: SparseLinear(A)(torch.ones(2, 3)), r"takes \(..., 4\)"),
        (lambda: SparseLinear(A)(torch.ones(4, device="meta")), "input is on meta"),
        (lambda: overwritten()(torch.ones(4)), "column index 9"),
    ],
)
def test_bad_input(act, message):
    with pytest.raises((ValueError, TypeError), match=message):
        act()


DDP_WORKER = """
import sys, torch, torch.distributed as dist
from stiefel.nn import SparseLinear

rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
x = torch.randn(8, 6, generator=torch.Generator().manual_seed(0))

def layer(seed):
    result = SparseLinear.random(6, 5, 0.4, generator=torch.Generator().manual_seed(seed))
    result(x)
    return result

def train(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (model(batch) - 1).square().mean().backward()
        optimizer.step()
    return model(x)

together = train(torch.nn.parallel.DistributedDataParallel(layer(rank)), x.chunk(2)[rank])
torch.testing.assert_close(together, train(layer(0), x))
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_ddp_matches_one_process_even_from_different_patterns(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = (tmp_path / "store").as_uri()
    workers = [subprocess.Popen([sys.executable, "-c", DDP_WORKER, rank, store]) for rank in "01"]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


def test_type_leaves_the_indices_whole():
    matrix = torch.zeros(1, 3000)
    matrix[0, 2051] = 3  # an index that half precision would round
    model = torch.nn.Sequential(SparseLinear(matrix)).type(torch.float16).type(torch.float64)
    assert model(torch.arange(3000.0).double()).tolist() == [3 * 2051]
