import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import stiefel
from stiefel.nn import IsometricConv2d, merge


def singular_values(layer, size):
    """Those of the dense operator, which the layer gives column by column."""
    weight = next(layer.parameters())
    count = layer.in_channels * size[0] * size[1]
    basis = torch.eye(count, dtype=weight.dtype, device=weight.device).view(count, -1, *size)
    with torch.no_grad():
        operator = (layer(basis) - layer(0 * basis[:1])).flatten(1)
    return torch.linalg.svdvals(operator.to("cpu", torch.complex128))


def pairs(*choices):
    return st.tuples(st.sampled_from(choices), st.sampled_from(choices))


@settings(max_examples=120)
@given(
    widths=st.tuples(st.integers(1, 4), st.sampled_from([1, 2, 3, 5, 9, 19])),
    kernel=pairs(1, 2, 3, 4),
    stride=pairs(1, 1, 2, 3),
    dilation=pairs(1, 1, 2),
    groups=st.integers(1, 2),
    dtype=st.sampled_from([torch.float32, torch.complex128]),
    mode=st.sampled_from(["circular", "circular", "zeros"]),
)
@pytest.mark.filterwarnings("ignore:this IsometricConv2d works", "ignore:Using padding='same'")
def test_its_singular_values(device, widths, kernel, stride, dilation, groups, dtype, mode):
    channels = [width * groups for width in widths]
    arguments = *channels, kernel, stride, "same", dilation, groups, True, mode, device, dtype
    try:
        layer = IsometricConv2d(*arguments)
    except ValueError as error:  # then no kernel of that shape has full rank
        assert "skips pixels" in str(error)
        free = nn.Conv2d(*channels, kernel, stride, 0, dilation, groups, dtype=torch.float64)
        read = torch.autograd.functional.jacobian(
            lambda x: free(x).sum(), torch.zeros(channels[0], 18, 18, dtype=torch.float64)
        )
        assert (read[:, 6:12, 6:12] == 0).any()
        return
    size = (6, 6) if mode == "circular" else (7, 6)
    found = singular_values(layer, size)
    assert found.max() <= 1 + 1e-5
    if mode == "circular":
        assert found.min() >= 1 - (1e-5 if dtype == torch.float32 else 1e-12)
    x = torch.randn(2, channels[0], 6, 6, dtype=dtype, device=device)
    nn.init.normal_(layer.bias)
    assert layer(x).shape == (2, channels[1], 6 // stride[0], 6 // stride[1])
    assert layer.weight.shape == (channels[1], widths[0], *kernel)
    plain = merge(copy.deepcopy(layer))
    assert all(type(m).__module__.startswith("torch.") for m in plain.modules())
    torch.testing.assert_close(plain(x), layer(x))


@pytest.mark.parametrize("arguments", [(3, 8, 3), (8, 3, 4), (2, 17, 3, 2), (4, 6, (5, 2), 2)])
@pytest.mark.parametrize("enforced", [False, True])
def test_it_learns_and_stays_isometric(device, arguments, enforced):
    layer, teacher = (IsometricConv2d(*arguments, device=device) for _ in range(2))
    optimizer = stiefel.StiefelAdam(layer, 0.05)
    if enforced:
        optimizer = stiefel.enforce(torch.optim.Adam(layer.parameters(), 0.05), layer)
    x, losses = torch.randn(16, arguments[0], 6, 6, device=device), []
    for _ in range(60):
        optimizer.zero_grad()
        losses.append((layer(x) - teacher(x).detach()).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    assert (singular_values(layer, (6, 6)) - 1).abs().max() <= 1e-5
    assert (layer.weight.abs().amax((0, 1)) > 1e-4).all()  # it uses every tap
    assert type(merge(layer)) is nn.Conv2d


def called(layer, x):
    """The output, and how often the kernel was built for it."""
    calls, compose = [], layer._compose
    layer._compose = lambda factors: calls.append(1) or compose(factors)
    result = layer(x)
    del layer._compose
    return result, len(calls)


def test_eval_mode_builds_the_kernel_only_when_a_factor_has_changed(device):
    layer, x = IsometricConv2d(4, 6, 3, device=device).eval(), torch.randn(2, 4, 5, 5).to(device)
    with torch.inference_mode():
        assert [called(layer, x)[1] for _ in range(3)] == [1, 0, 0]
    assert called(layer, x)[1] == 0
    other = IsometricConv2d(4, 6, 3, device=device)
    for mine, theirs in zip(layer.parameters(), other.parameters(), strict=True):
        mine.data.copy_(theirs)  # which torch doesn't count
    layer.weight.zero_()
    assert torch.equal(layer(x), other(x))
    torch.testing.assert_close(layer.double()(x.double()).float(), other(x))
    assert pickle.loads(pickle.dumps(layer))._kept is None


def test_eval_mode_has_the_derivatives_of_training_mode():
    layer, x = IsometricConv2d(2, 9, 3, 2, dtype=torch.float64), torch.randn(2, 2, 4, 4).double()
    found = []
    for training in (True, False):
        inputs = [x.requires_grad_(), *layer.train(training).parameters()]
        first = torch.autograd.grad(layer(x).sin().sum(), inputs, create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in first), inputs)
        found.append([first, second, torch.vmap(layer)(x), torch.func.jacfwd(layer)(x[0])])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("training", [True, False])
def test_it_compiles_whole_and_autocast_does_not_round_its_products(training):
    layer, x = IsometricConv2d(4, 8, 3).train(training), torch.randn(2, 4, 6, 6)
    compiled, kernel = torch.compile(layer, backend="aot_eager", fullgraph=True), layer.weight
    torch.testing.assert_close(compiled(x), layer(x))
    with torch.autocast("cpu"):
        assert torch.equal(layer.weight, kernel)
        assert torch.equal(compiled(x), layer(x)) and layer(x).dtype == torch.bfloat16


def test_built_on_meta_or_loaded():
    layer = IsometricConv2d(4, 32, 3, 2, device="meta")
    assert layer.eval()(torch.empty(1, 4, 4, 4, device="meta")).shape == (1, 32, 2, 2)
    layer.to_empty(device="cpu").reset_parameters()
    assert (singular_values(layer, (4, 4)) - 1).abs().max() <= 1e-5
    other = IsometricConv2d(4, 32, 3, 2)
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other.weight, layer.weight) and len(stiefel.residuals(other)) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding_mode": "reflect"}, "padding_mode='reflect' can't be isometric"),
        ({"padding": 0}, "circular padding=0 drops or repeats"),
        ({"padding": 2}, "circular padding=2 drops or repeats"),
        ({"kernel_size": 1, "stride": 2}, "smaller kernel_size.*at most 4 out_channels"),
        ({"stride": 2, "dilation": 2}, "dilation=.*shares a factor"),
        ({"groups": 3}, "in_channels must be.*groups=3 divides"),
        ({"kernel_size": (3, 0)}, "kernel_size must be one or two integers"),
    ],
)
def test_what_cannot_be_isometric_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        IsometricConv2d(4, 8, **{"kernel_size": 3, **options})


def test_sizes_paddings_and_single_channels():
    with pytest.raises(ValueError, match="doesn't divide an input of 5 × 4"):
        IsometricConv2d(2, 2, 3, 2)(torch.randn(2, 5, 4))
    with pytest.raises(ValueError, match="smaller than its circular padding"):
        IsometricConv2d(2, 2, 5)(torch.randn(2, 1, 4))
    assert (singular_values(IsometricConv2d(2, 8, 3, 2, 1), (4, 4)) - 1).abs().max() <= 1e-5
    for padding in ("valid", 3):
        layer = IsometricConv2d(2, 3, 3, padding=padding, padding_mode="zeros")
        assert 0.9 < singular_values(layer, (5, 5)).max() <= 1 + 1e-5
    with pytest.warns(UserWarning, match="single channel a group.*1 × 1 of its kernel"):
        IsometricConv2d(4, 4, 3, groups=4)


def test_its_adjoint_inverts_it():
    conv, x = IsometricConv2d(2, 8, 3, 2), torch.randn(3, 2, 4, 4)
    nn.init.normal_(conv.bias)
    zeros = torch.zeros_like(x)
    torch.testing.assert_close(torch.func.vjp(conv, zeros)[1](conv(x) - conv(zeros))[0], x)
