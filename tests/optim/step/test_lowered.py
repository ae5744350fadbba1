"""`matmul_precision`, on products that round their inputs as the switch tells the hardware to."""

import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import stiefel
from stiefel import Grassmann, Stiefel
from stiefel._base import devices
from stiefel._base.precision import full_precision, usable_precision
from tests.helpers import orthogonality_error

OPTIMIZERS = {
    "plain": lambda xs, lr, **options: stiefel.StiefelSGD(xs, lr, **options),
    "momentum": lambda xs, lr, **options: stiefel.StiefelSGD(xs, lr / 9, 0.9, **options),
    "nesterov": lambda xs, lr, **options: stiefel.StiefelSGD(
        xs, lr / 9, 0.9, 0, 0, True, **options
    ),
    "adam": stiefel.StiefelAdamW,
    "muon": stiefel.StiefelMuon,
}
each_precision = pytest.mark.parametrize("precision", ["high", "medium"])


class Hardware(TorchDispatchMode):
    """Cuts a product's inputs to TF32, or rounds them to bfloat16, and counts the products."""

    def __init__(self):
        super().__init__()
        self.lowered = self.exact = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__.rstrip("_")
        if name not in ("mm", "bmm", "addmm", "baddbmm") or args[0].dtype != torch.float32:
            return function(*args, **(kwargs or {}))
        precision = torch.get_float32_matmul_precision()
        self.exact += precision == "highest"
        self.lowered += precision != "highest"
        inputs = args[-2:]
        if precision == "high":
            inputs = [(a.view(torch.int32) & -8192).view(torch.float32) for a in inputs]
        elif precision == "medium":
            inputs = [a.bfloat16().float() for a in inputs]
        torch.set_float32_matmul_precision("highest")
        try:
            return function(*args[:-2], *inputs, **(kwargs or {}))
        finally:
            torch.set_float32_matmul_precision(precision)


@pytest.fixture
def emulated(monkeypatch):
    monkeypatch.setattr(devices, "emulated", True)
    monkeypatch.setattr(stiefel._kernel.library, "module", None)


def compare(name, start, gradients, lr, precision, **options):
    """Step beside a run in float64. Gives the whole move's relative error, and the `Hardware`."""
    x, reference, hardware = start.clone(), Stiefel().project(start.double()), Hardware()
    origin = reference.clone()
    lowered = OPTIMIZERS[name]([x], lr, matmul_precision=precision, **options)
    exact = OPTIMIZERS[name]([reference], lr, **options)
    for g in gradients:
        with hardware:
            lowered.step(grads=[g])
        exact.step(grads=[g.double()])
        assert orthogonality_error(x) <= 1e-5
    assert torch.get_float32_matmul_precision() == "highest"
    return ((x - reference).norm() / (reference - origin).norm()).item(), hardware


@each_precision
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("shape", [(48, 48), (90, 20), (2, 12, 40)])
@pytest.mark.parametrize("capturable", [False, True])
def test_the_move_is_within_a_hundredth(emulated, precision, name, shape, capturable):
    start, gradients = Stiefel().random(shape), torch.randn(6, *shape) / max(shape) ** 0.5
    error, hardware = compare(name, start, gradients, 0.01, precision, capturable=capturable)
    assert error < 0.01 and hardware.lowered >= 6 * 3
    if name != "muon" and not capturable:
        assert hardware.exact <= 2  # the first step's look at the start


@given(
    seed=st.integers(0, 10_000),
    precision=st.sampled_from(["high", "medium"]),
    name=st.sampled_from(["plain", "momentum", "nesterov", "adam"]),
    manifold=st.sampled_from([Stiefel(), Stiefel(metric="euclidean"), Grassmann()]),
    shape=st.sampled_from([(3, 2), (32, 31), (200, 5), (16, 16)]),
    lr=st.sampled_from([1e-3, 0.1, 1.0]),
    normal=st.sampled_from([0, 3, 100]),
)
def test_so_it_is_for_long_steps_and_nearly_normal_gradients(
    emulated, seed, precision, name, manifold, shape, lr, normal
):
    torch.manual_seed(seed)
    manifold = Stiefel() if shape[0] == shape[1] else manifold
    start, s = Stiefel().random(shape), torch.randn(shape[1], shape[1])
    g = (torch.randn(shape) + normal * start @ (s + s.T)) / shape[0] ** 0.5
    assert compare(name, start, [g], lr, precision, manifold=manifold)[0] < 0.01


@each_precision
@pytest.mark.parametrize("shape", [(12, 12), (20, 6)])
def test_a_long_momentum_gathers_no_error_over_tiny_steps(emulated, monkeypatch, precision, shape):
    """X then rounds the same way at each step, and so does a steady gradient."""
    long = lambda xs, lr, **options: stiefel.StiefelSGD(xs, lr, 0.99, **options)  # noqa: E731
    monkeypatch.setitem(OPTIMIZERS, "long", long)
    start, s = Stiefel().random(shape), torch.randn(shape[1], shape[1])
    g = (torch.randn(shape) + 5 * start @ (s + s.T)) / shape[0] ** 0.5
    error, hardware = compare("long", start, [g] * 300, 3e-8, precision)
    assert error < 0.01 and hardware.lowered > 5 * hardware.exact


@each_precision
def test_the_bound_holds_for_few_large_entries(emulated, precision):
    angles = torch.rand(64) * 6
    start = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], 1).view(-1, 2, 2)
    assert compare("adam", start, torch.randn(40, 64, 2, 2), 1e-3, precision)[0] < 0.01
    assert compare("adam", torch.eye(24), torch.randn(40, 24, 24), 1e-3, precision)[0] < 0.01


@each_precision
def test_enforce_takes_it_and_a_second_call_keeps_it(emulated, precision):
    model = stiefel.nn.OrthogonalLinear(16, 24, bias=False)
    x, g = model.weight.detach().clone(), torch.randn(24, 16)
    start, optimizer = x.clone(), torch.optim.SGD(model.parameters(), 1e-3)
    stiefel.enforce(stiefel.enforce(optimizer, model, matmul_precision=precision), model)
    model.weight.grad = g
    with Hardware() as hardware:
        optimizer.step()
    stiefel.StiefelSGD([x], 1e-3).step(grads=[g])
    assert hardware.lowered and (model.weight - x).norm() < 0.01 * (x - start).norm()


@each_precision
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_changes_nothing_where_no_product_is_quicker(precision, name):
    start, g = Stiefel().random(40, 20), torch.randn(40, 20)
    ends = [start.clone(), start.clone()]
    for x, setting in zip(ends, ("highest", precision), strict=True):
        OPTIMIZERS[name]([x], 0.01, matmul_precision=setting).step(grads=[g])
    assert torch.equal(*ends)


@pytest.mark.parametrize(
    ("capability", "size", "expected"),
    [
        ((9, 0), 1024, "high"),
        ((8, 0), 1024, "high"),
        ((7, 5), 1024, "highest"),
        ((9, 0), 64, "highest"),
    ],
)
def test_which_cards_get_it(monkeypatch, capability, size, expected):
    monkeypatch.setattr(torch.version, "cuda", "12")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    with FakeTensorMode():
        assert usable_precision(torch.empty(size, size, device="cuda"), "medium") == expected


def test_it_never_reaches_the_checks_of_another_thread(emulated):
    inside, done = threading.Event(), threading.Event()

    def wait_inside():
        with full_precision():
            inside.set()
            done.wait(30)

    other = threading.Thread(target=wait_inside)
    other.start()
    inside.wait(30)
    hardware = compare("plain", Stiefel().random(8, 8), torch.randn(1, 8, 8), 0.01, "high")[1]
    done.set()
    other.join()
    assert hardware.exact and not hardware.lowered


def test_it_is_checked_and_saved_and_an_older_state_has_none():
    x = Stiefel().random(4, 2)
    with pytest.raises(ValueError, match="unknown matmul_precision 'tf32': choose from"):
        stiefel.StiefelMuon([x], 0.1, matmul_precision="tf32")
    plain, quick = (stiefel.StiefelAdamW([x], matmul_precision=p) for p in ("highest", "high"))
    old, new = plain.state_dict(), quick.state_dict()
    assert "matmul_precision" not in old["param_groups"][0]
    plain.load_state_dict(new)
    quick.load_state_dict(old)
    assert [o.param_groups[0]["matmul_precision"] for o in (plain, quick)] == ["high", "highest"]
