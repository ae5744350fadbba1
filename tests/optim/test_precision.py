"""Half-precision parameters, autocast, loss scaling and lowered float32 products."""

import copy
import sys

import pytest
import torch
from torch import nn

import stiefel
from stiefel import StiefelAdam, StiefelMuon, StiefelSGD
from stiefel._base.precision import full_precision, is_lowered
from tests.helpers import orthogonality_error, point

each_optimizer = pytest.mark.parametrize("optimizer", [StiefelSGD, StiefelAdam, StiefelMuon])
each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@each_optimizer
@each_half
def test_steps_below_half_precision_add_up(path, device, optimizer, dtype):
    half = stiefel.constrain(nn.Linear(6, 20, device=device)).to(dtype)
    full = copy.deepcopy(half).float()
    grads = [torch.randn_like(p) for p in half.parameters()]
    start = half.weight.detach().clone()
    opts = [optimizer(model, 1e-4) for model in (half, full)]
    stiefel.project_(full)
    for _ in range(200):
        opts[0].step(grads=grads)
        opts[1].step(grads=[g.float() for g in grads])
    master = opts[0].state[half.weight]["master"]
    assert master.dtype == torch.float32
    assert orthogonality_error(master) <= 1e-5
    assert torch.equal(half.weight, master.to(dtype))
    assert (half.weight - start).abs().max() > 5e-3
    torch.testing.assert_close(master, full.weight, rtol=0, atol=2e-3)
    torch.testing.assert_close(opts[0].state[half.bias]["master"], full.bias)


@each_half
def test_the_master_follows_an_overwritten_weight(path, device, dtype):
    layer = stiefel.constrain(nn.Linear(6, 20, device=device, dtype=dtype))
    opt = StiefelSGD(layer, 1e-5)
    grads = [torch.randn_like(p) for p in layer.parameters()]
    opt.step(grads=grads)
    new = point((20, 6), dtype, device).detach()
    layer.weight.data.copy_(new)
    layer.bias.data.fill_(3)
    opt.step(grads=grads)
    torch.testing.assert_close(layer.weight, new, rtol=0, atol=1e-2)
    assert (layer.bias == 3).all()
    layer.weight.data.mul_(2)
    with pytest.raises(ValueError, match="weight is not on Stiefel"):
        opt.step(grads=grads)


def step_twice(optimizer, start, g):
    x = start.detach().clone()
    opt = optimizer([x], 0.01)
    for _ in range(2):
        opt.step(grads=[g])
    return x


@each_optimizer
def test_a_step_inside_autocast_keeps_full_precision(path, device, optimizer):
    start = point((90, 70), torch.float32, device)
    g = torch.randn_like(start)
    with torch.autocast(device.type, torch.bfloat16):
        x = step_twice(optimizer, start, g)
        assert stiefel.Stiefel().residual(x) <= 1e-5
        assert (x.T @ x).dtype == torch.bfloat16
    assert torch.equal(x, step_twice(optimizer, start, g))


@each_optimizer
@pytest.mark.parametrize("switch", ["high", "medium", "allow_tf32", "fp32_precision"])
def test_lowered_products_are_suspended_for_the_step(path, device, optimizer, switch):
    start = point((200, 140), torch.float32, device)
    g = torch.randn_like(start)
    expected = step_twice(optimizer, start, g)
    cuda, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    try:
        if switch in ("high", "medium"):
            torch.set_float32_matmul_precision(switch)
        else:
            setattr(cuda, switch, switch == "allow_tf32" or "tf32")
        settings = cuda.fp32_precision, cpu.fp32_precision
        assert torch.equal(step_twice(optimizer, start, g), expected)
        assert (cuda.fp32_precision, cpu.fp32_precision) == settings
        if switch in ("high", "medium"):
            assert torch.get_float32_matmul_precision() == switch
    finally:
        torch.set_float32_matmul_precision("highest")


def test_an_inherited_precision_stays_inherited():
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    for backend in backends:
        backend.fp32_precision = "none"
    with torch.backends.flags(fp32_precision="tf32"):
        stiefel.Stiefel().random(4, 2)
    assert [backend.fp32_precision for backend in backends] == ["none", "none"]


def test_autocast_is_suspended_on_mps_too():
    torch.set_autocast_enabled("mps", True)
    try:
        with full_precision():
            assert not torch.is_autocast_enabled("mps")
        assert torch.is_autocast_enabled("mps")
    finally:
        torch.set_autocast_enabled("mps", False)


def test_another_thread_may_read_or_set_the_switch_at_any_moment():
    readings = set()

    def read(*_):  # between any two lines, as another thread might
        readings.add(torch.backends.cuda.matmul.allow_tf32)
        return read

    tracer = sys.gettrace()
    torch.set_float32_matmul_precision("high")
    try:
        sys.settrace(read)
        with full_precision():
            assert is_lowered()  # so that a step that is compiled now gets exact products
        sys.settrace(tracer)
        assert readings == {True, False}
        with full_precision():
            torch.set_float32_matmul_precision("medium")
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        sys.settrace(tracer)
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(("dtype", "scale"), [(torch.cfloat, 1e-42), (torch.cdouble, 1e-320)])
@pytest.mark.parametrize("shape", [(6, 3), (4, 4)])
@pytest.mark.parametrize("capturable", [False, True])
def test_complex_muon_takes_a_tiny_gradient_like_any(device, dtype, scale, shape, capturable):
    x = point(shape, dtype, device).detach()
    y, g = x.clone(), torch.randn_like(x)
    stiefel.StiefelMuon([x], 0.1, capturable=capturable).step(grads=[g * scale])
    stiefel.StiefelMuon([y], 0.1).step(grads=[g])
    torch.testing.assert_close(x, y, rtol=0, atol=5e-3)  # such numbers have three digits


@each_optimizer
def test_grad_scaler_unscales_and_skips(path, device, optimizer):
    layer = stiefel.constrain(nn.Linear(3, 6, device=device))
    plain = copy.deepcopy(layer)
    opt, scaler = optimizer(layer, 0.1), torch.amp.GradScaler(device.type)
    inputs = torch.randn(5, 3, device=device)
    for factor in (torch.inf, 1.0):
        opt.zero_grad()
        scaler.scale(factor * layer(inputs).sin().sum()).backward()
        scaler.step(opt)
        scaler.update()
    optimizer(plain, 0.1).step(loss=plain(inputs).sin().sum())
    torch.testing.assert_close(layer.state_dict(), plain.state_dict())
