import copy
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import stiefel
from stiefel.nn import Rotated, merge, rotate, rotations
from tests.helpers import Conv1D


@torch.no_grad()
def turn(model):
    for p in rotations(model).values():
        p.copy_(stiefel.SpecialOrthogonal().random(p.shape, dtype=p.dtype))


def dense(rotation, size):
    if rotation is None:
        return torch.eye(size, dtype=torch.float64)
    return torch.block_diag(*rotation.blocks, *[rotation.rest] * (rotation.rest is not None)).cpu()


@given(
    kind=st.sampled_from([nn.Linear, Conv1D]),
    sizes=st.tuples(st.integers(1, 13), st.integers(1, 13)),
    block=st.sampled_from([None, 2, 4, 5, 20]),
    side=st.sampled_from(["input", "output", "both"]),
    batch=st.sampled_from([(), (0,), (3,), (2, 3)]),
)
def test_it_is_the_rotated_weight(device, kind, sizes, block, side, batch):
    plain = kind(*(sizes if kind is nn.Linear else sizes[::-1])).to(device, torch.float64)
    layer, x = Rotated(copy.deepcopy(plain), block, side), torch.randn(*batch, sizes[0]).double()
    torch.testing.assert_close(layer(x.to(device)), plain(x.to(device)))
    turn(layer)
    w = plain.weight.cpu() if kind is nn.Linear else plain.weight.T.cpu()
    w = dense(layer.output_rotation, sizes[1]) @ w @ dense(layer.input_rotation, sizes[0])
    expected, found = x @ w.T + plain.bias.cpu(), layer(x.to(device))
    torch.testing.assert_close(found.cpu(), expected)
    assert found.is_contiguous()
    trained = [p for p in layer.parameters() if p.requires_grad and p is not layer.bias]
    grads = (torch.autograd.grad(y.sin().sum(), trained) for y in (found, expected))
    torch.testing.assert_close(*grads)
    merged = merge(layer)
    assert type(merged) is kind and merged.weight.requires_grad
    torch.testing.assert_close(merged(x.to(device)).cpu(), expected)


@given(
    kind=st.sampled_from([nn.Conv1d, nn.Conv2d, nn.Conv3d]),
    options=st.sampled_from([{}, {"padding": 1, "padding_mode": "circular", "stride": 2}]),
    block=st.sampled_from([None, 2]),
    side=st.sampled_from(["input", "output", "both"]),
    batch=st.sampled_from([(), (2,)]),
)
def test_a_convolution_has_its_channels_turned(device, kind, options, block, side, batch):
    plain = kind(5, 3, 2, **options).to(device, torch.float64)
    x = torch.randn(*batch, 5, *[4] * len(plain.stride), dtype=torch.float64, device=device)
    layer = Rotated(copy.deepcopy(plain), block, side)
    torch.testing.assert_close(layer(x), plain(x))
    turn(layer)
    left, right = dense(layer.output_rotation, 3), dense(layer.input_rotation, 5)
    plain.weight.data = torch.einsum("ab,bc...,cd->ad...", left, plain.weight.cpu(), right).to(x)
    torch.testing.assert_close(layer(x), plain(x))
    torch.testing.assert_close(merge(layer).state_dict(), plain.state_dict())


def test_which_convolutions_a_pattern_wraps():
    def wrapped(*arguments, **options):
        model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1, groups=2), nn.Linear(4, 4))
        return [type(layer) is Rotated for layer in rotate(model, *arguments, **options)]

    assert wrapped(["0", "2"]) == [True, False, True]
    with pytest.warns(UserWarning, match=r"convolutions=True.*0 \(Conv2d, like 1 more"):
        assert wrapped("*") == [False, False, True]
    with pytest.warns(UserWarning, match=r"of one group.*1 \(Conv2d\)"):
        assert wrapped("*", convolutions=True) == [True, False, True]


def network(device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(10, 7), nn.Tanh(), nn.Linear(7, 4)).to(device, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fine_tune_save_the_rotations_and_merge(device, dtype):
    plain, x = network(device, dtype), torch.randn(64, 10, device=device, dtype=dtype)
    teacher, model, other = (
        rotate(network(device, dtype).requires_grad_(False), "*", 4) for _ in range(3)
    )
    torch.testing.assert_close(model(x), plain(x))
    turn(teacher)
    opt, losses = stiefel.StiefelAdamW(model, 0.1), []
    for _ in range(200):
        losses.append(opt.step(loss=(model(x) - teacher(x).detach()).float().square().mean()))
    assert losses[-1] < losses[0] / 5
    assert {p.dtype for p in rotations(model).values()} == {torch.float32}
    assert len(stiefel.residuals(model)) == 4 and max(stiefel.residuals(model).values()) <= 1e-5
    assert torch.equal(model[0].layer.weight, plain[0].weight)
    assert not other.load_state_dict(rotations(model), strict=False).unexpected_keys
    assert torch.equal(other(x), model(x))
    plain.load_state_dict(merge(model).state_dict())
    assert stiefel.residuals(model) == {}
    torch.testing.assert_close(plain(x), other(x), rtol=0, atol=8 * torch.finfo(dtype).eps)


def test_code_that_reads_the_weight_sees_the_rotation():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    turn(rotate(layer, ["linear?", "*.out_proj"], 4, "both"))
    x = torch.randn(2, 5, 8)
    layer(x).sin().sum().backward()
    assert layer.self_attn.out_proj.input_rotation.blocks.grad.abs().max() > 0
    with torch.no_grad():
        found = layer(x), layer.eval()(x)
        torch.testing.assert_close(found, (merge(layer)(x),) * 2)


def test_shared_layers_stay_shared_and_tied_weights_warn():
    shared, table = nn.Linear(4, 4), nn.Embedding(4, 4)
    shared.weight = table.weight
    other = nn.Linear(4, 4)
    other.weight = table.weight
    model = rotate(nn.Sequential(table, shared, shared, other), ["1", "3"])
    assert model[1] is model[2]
    turn(model)
    before = table.weight.clone()
    with pytest.warns(UserWarning, match="was tied to another"):
        assert list(merge(model)) == [table, shared, shared, other]
    assert torch.equal(table.weight, before)
    assert all(layer.weight.requires_grad for layer in model)


def test_merge_projects_averaged_rotations_and_says_so():
    plain, model = network(), rotate(network(), "*", 4)
    turn(model)
    for p in rotations(model).values():
        p.lerp_(torch.eye(p.shape[-1]), 0.1)
    projected, free, averaged = (rotate(network(), "*", 4) for _ in range(3))
    for other in (projected, free, averaged):
        other.load_state_dict(rotations(model), strict=False)
    with pytest.warns(UserWarning, match=r"input_rotation.* like 3 more, so merge proj") as told:
        merge(averaged)
    assert [warning.filename for warning in told] == [__file__]
    torch.testing.assert_close(*(torch.linalg.svdvals(m[0].weight) for m in (averaged, plain)))
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(merge(stiefel.project_(projected))[0].weight, averaged[0].weight)
        torch.testing.assert_close(merge(stiefel.unconstrain(free))[0].weight, model[0].weight)


@pytest.mark.parametrize("side", ["input", "output", "both"])
@pytest.mark.parametrize("hooked", [False, True])
def test_hooks_fx_and_jagged_inputs(side, hooked, device):
    plain, shapes = nn.Linear(5, 7, device=device), []
    if hooked:
        plain.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
        plain.register_forward_hook(lambda _, inputs, output: shapes.append(output.shape))
    layer, x = Rotated(plain, 2, side), torch.randn(2, 3, 5, device=device)
    turn(layer)
    expected = x @ layer.weight.T + layer.bias
    torch.testing.assert_close(layer(x), expected)
    assert shapes == [(2, 3, 5), (2, 3, 7)] * hooked

    traced = torch.fx.symbolic_trace(layer)
    torch.testing.assert_close(traced(x), expected)
    assert stiefel.residuals(traced) == stiefel.residuals(layer)

    jagged = torch.nested.nested_tensor([x[0], x[1, :1]], layout=torch.jagged)
    found, expected = layer(jagged), expected.flatten(0, 1)[:4]
    assert found.shape[1] == jagged.shape[1]
    torch.testing.assert_close(found.values(), expected)
    trained = [p for p in layer.parameters() if p.requires_grad]
    grads = (torch.autograd.grad(y.sin().sum(), trained) for y in (found.values(), expected))
    torch.testing.assert_close(*grads)
    heads = torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)
    with pytest.raises(ValueError, match="contiguous"):
        layer(heads.transpose(1, 2))


def test_a_large_bias_costs_the_other_outputs_no_digits():
    layer = Rotated(nn.Linear(16, 16, dtype=torch.bfloat16), side="output")
    turn(layer)
    layer.bias.data[0] = 300
    x = torch.randn(32, 16).bfloat16()
    found = layer(x).double()
    assert (found - layer.double()(x.double()))[:, 1:].abs().max() < 0.03


def test_rotate_names_the_layers_that_it_passes_over():
    def model():
        sparse = stiefel.nn.SparseLinear.random(4, 4, 0.5)
        block = nn.TransformerEncoderLayer(4, 2, 4)
        return nn.Sequential(nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1), sparse, block)

    named = r"of 0 \(Conv1d, like 1 more\), 2 \(SparseLinear\), 3.self_attn \(Multi\w+\) as"
    with pytest.warns(UserWarning, match=named):
        assert type(rotate(model(), "*")[3].linear1) is Rotated
    with warnings.catch_warnings(action="error"):
        rotate(model(), ["*.linear?", "*.out_proj"])
        rotate(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU()), "*")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: rotate(m, ["0", "*.q_proj"]), ValueError, "no linear layer.*choose from 0, 2"),
        (lambda m: rotate(m, "*", 0), ValueError, "block_size"),
        (lambda m: rotate(m, "*", side="left"), ValueError, "unknown side"),
        (lambda m: Rotated(m), TypeError, "not Sequential"),
        (lambda m: Rotated(nn.LazyLinear(3)), TypeError, "lazy"),
        (lambda m: rotate(stiefel.constrain(m, "2.weight"), "*"), ValueError, "2 is constrained"),
    ],
)
def test_mistakes_change_nothing(call, error, message):
    model = network()
    with pytest.raises(error, match=message):
        call(model)
    assert type(model[0]) is nn.Linear and model[0].weight.requires_grad
