import copy
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import stiefel
from stiefel.nn import Factored, factor, merge
from tests.helpers import Conv1D, orthogonality_error


@given(
    kind=st.sampled_from(
        [(nn.Linear, torch.float64), (nn.Linear, torch.complex128), (Conv1D, None)]
    ),
    sizes=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    rank=st.one_of(st.none(), st.integers(1, 9)),
    spectrum=st.sampled_from(["free", "fixed"]),
)
def test_it_is_the_truncated_svd(device, kind, sizes, rank, spectrum):
    cls, dtype = kind
    plain = (cls(*sizes, dtype=dtype) if dtype else cls(*sizes[::-1]).double()).to(device)
    rank = rank and min(rank, *sizes)
    layer, x = Factored(plain, rank, spectrum), torch.randn(3, sizes[0], dtype=plain.bias.dtype)
    u, s, vh = torch.linalg.svd(plain.weight.detach(), full_matrices=False)
    best = copy.deepcopy(plain)
    best.weight.data = (u[:, :rank] * s[:rank]) @ vh[:rank]
    torch.testing.assert_close(layer(x.to(device)), best(x.to(device)))
    torch.testing.assert_close(layer.singular_values, s[:rank])
    assert stiefel.residuals(layer).keys() == {"u", "v"}
    assert layer.requires_grad_().s.requires_grad == (spectrum == "free")
    merged = merge(layer)
    assert type(merged) is cls
    torch.testing.assert_close(merged.state_dict(), best.state_dict())


def test_a_forward_pass_builds_no_weight_and_compiles_whole():
    layer, x = Factored(nn.Linear(50, 60), 4), torch.randn(1, 50)
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert counter.get_total_flops() == 2 * 4 * (50 + 60)
    torch.testing.assert_close(torch.compile(layer, backend="eager", fullgraph=True)(x), layer(x))


def test_a_fixed_spectrum_stays(device):
    layer = Factored(nn.Linear(6, 5, device=device), spectrum="fixed")
    before, optimizer = layer.weight.detach(), stiefel.StiefelAdamW(layer, 0.1)
    for _ in range(5):
        optimizer.step(loss=layer(torch.randn(4, 6, device=device)).sin().sum())
    assert (layer.weight - before).abs().max() > 0.01
    torch.testing.assert_close(*map(torch.linalg.svdvals, (layer.weight.detach(), before)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("enforced", [False, True])
@pytest.mark.filterwarnings("error")
def test_training_goes_on_after_truncating(device, dtype, enforced):
    def build():
        layer = Factored(nn.Linear(8, 6, device=device, dtype=dtype))
        if enforced:
            return layer, stiefel.enforce(torch.optim.Adam(layer.parameters(), 0.01), layer)
        return layer, stiefel.StiefelAdam(layer, 0.01)

    def train(layer, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            layer(x).sin().sum().backward()
            optimizer.step()

    (layer, optimizer), x = build(), torch.randn(4, 8, device=device, dtype=dtype)
    train(layer, optimizer)
    layer.s.data = torch.tensor([1, 2, -5, 0.1, 4, 0]).to(layer.s)
    u, moment = layer.u.detach(), optimizer.state[layer.u]["exp_avg"]
    assert layer.truncate(3).singular_values.tolist() == [5, 4, 2]
    assert torch.equal(layer.u, u[:, [2, 4, 1]])
    assert torch.equal(optimizer.state[layer.u]["exp_avg"], moment[:, [2, 4, 1]])

    resumed, other = build()  # at full rank
    resumed.load_state_dict(layer.state_dict())
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(layer, optimizer)
    train(resumed, other)
    assert torch.equal(resumed.weight, layer.weight) and not torch.equal(layer.u, u[:, [2, 4, 1]])
    assert orthogonality_error(layer.u) <= max(1e-5, 2 * torch.finfo(dtype).eps)


def test_a_state_from_before_truncating_loads():
    layer = Factored(nn.Linear(6, 5))
    state, weight = copy.deepcopy(layer.state_dict()), layer.weight
    layer.truncate(2).load_state_dict(state)
    assert layer.rank == 5 and torch.equal(layer.weight, weight)


def test_a_model_keeps_its_function_its_shared_layers_and_its_keys():
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    model, x = nn.Sequential(block, block).requires_grad_(False), torch.randn(2, 5, 8)
    expected, keys = model(x), list(model.state_dict())
    factor(model, ["*.linear?", "*.out_proj"])
    torch.testing.assert_close(model(x), expected)
    model(x).sin().sum().backward()
    assert block.self_attn.out_proj.u.grad.abs().max() > 0  # attention reads that layer's weight
    assert list(merge(model).state_dict()) == keys and not block.linear1.weight.requires_grad
    torch.testing.assert_close(model(x), expected)


def test_ties_hooks_and_other_layers_are_named():
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    model[1].register_forward_hook(print)
    with warnings.catch_warnings(record=True, action="always") as caught:
        factor(model, "*")
    tied, hooked, others = (str(warning.message) for warning in caught)
    assert "of 1 is tied" in tied and "1 has hooks" in hooked and "0 (Embedding)" in others


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: factor(m, "*", 5), ValueError, "1 has rank 4 at most"),
        (lambda m: factor(m, "*", 0.5), ValueError, "rank must be an integer"),
        (lambda m: factor(m, "*", spectrum="frozen"), ValueError, "unknown spectrum"),
        (lambda m: factor(m, "fc"), ValueError, "no linear layer 'fc'"),
        (lambda m: factor(stiefel.constrain(m, "1.weight"), "*"), ValueError, "1 is constrained"),
        (lambda m: factor(stiefel.nn.rotate(m, "1"), "*"), ValueError, "1.layer is rotated"),
        (lambda m: Factored(m), TypeError, "not Sequential"),
        (lambda m: Factored(m[0], 2).truncate(3), ValueError, "rank 2 at most"),
    ],
)
def test_mistakes_change_nothing(call, error, message):
    model = nn.Sequential(nn.Linear(10, 7), nn.Linear(7, 4))
    with pytest.raises(error, match=message):
        call(model)
    assert type(model[0]) is nn.Linear
