import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence, unpack_sequence
from torch.testing import assert_close

from stiefel.nn import OrthogonalRNN


def rnn(*args, **kwargs):
    """A layer whose biases and thresholds aren't zero."""
    layer = OrthogonalRNN(*args, **kwargs)
    for name, param in layer.named_parameters():
        if not name.startswith("weight"):
            param.detach().normal_(std=0.3)
    return layer


def reference(layer, x, hx):
    """One sequence, a step at a time, in NumPy."""
    p = {name: value.cpu().numpy() for name, value in layer.state_dict().items()}
    x, starts, finals = x.cpu().numpy(), iter(hx.cpu().numpy()), []
    for k in range(layer.num_layers):
        sides = []
        for cell, way in [(f"l{k}", 1), (f"l{k}_reverse", -1)][: 1 + layer.bidirectional]:
            h, states = next(starts), []
            for step in x[::way]:
                z = p[f"weight_ih_{cell}"] @ step + p[f"weight_hh_{cell}"] @ h
                z = z + p.get(f"bias_ih_{cell}", 0)
                h = z / abs(z) * np.maximum(abs(z) + p[f"threshold_{cell}"], 0)
                states.append(h)
            sides.append(states[::way])
            finals.append(h)
        x = np.concatenate(sides, 1)
    return torch.tensor(x), torch.tensor(np.array(finals))


@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=4),
    st.integers(1, 3),
    st.booleans(),
    st.booleans(),
    st.sampled_from([torch.float64, torch.complex128]),
)
def test_follows_its_formula_packed_batched_and_alone(device, lengths, layers, both, bias, dtype):
    like = {"device": device, "dtype": dtype}
    layer = rnn(3, 4, layers, bidirectional=both, bias=bias, **like)
    xs = [torch.randn(length, 3, **like) for length in lengths]
    hx = torch.randn(layers * (1 + both), len(xs), 4, **like)
    packed, finals = layer(pack_sequence(xs, enforce_sorted=False), hx)
    for i, (x, y) in enumerate(zip(xs, unpack_sequence(packed), strict=True)):
        expected = reference(layer, x, hx[:, i])
        assert_close((y, finals[:, i]), expected, check_device=False)
        assert_close(layer(x, hx[:, i]), expected, check_device=False)
        y, final = layer(torch.stack([-x, x], 1), hx[:, [0, i]])
        assert_close((y[:, 1], final[:, 1]), expected, check_device=False)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("shape", [(5, 2, 3), (5, 3)])
def test_where_it_is_linear_it_equals_torchs_rnn(batch_first, shape):
    options = {"batch_first": batch_first, "bidirectional": True, "bias": False}
    ours = OrthogonalRNN(3, 4, 2, **options).double()
    torchs = torch.nn.RNN(3, 4, 2, **options).double()
    torchs.load_state_dict({k: v for k, v in ours.state_dict().items() if "threshold" not in k})
    x = 1e-6 * torch.randn(shape).double()  # tanh is the identity this close to zero
    assert_close(ours(x), torchs(x), atol=1e-15, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_gradients(dtype, device):
    layer = rnn(2, 3, dtype=dtype, device=device)
    x = torch.randn(4, 2, 2, dtype=dtype, device=device, requires_grad=True)
    names, params = zip(*layer.state_dict().items(), strict=True)
    params = [param.requires_grad_() for param in params]  # plain tensors, as minimize passes

    def apply(x, *params):
        return torch.func.functional_call(layer, dict(zip(names, params, strict=True)), x)

    assert torch.autograd.gradcheck(apply, (x, *params), fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_state_and_gradient_keep_their_length_even_under_autocast(dtype, device):
    layer = OrthogonalRNN(1, 16, dtype=dtype, device=device)
    hx = torch.randn(1, 16, dtype=dtype, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        _, final = layer(torch.zeros(500, 1, dtype=torch.bfloat16, device=device), hx)
    g = torch.randn_like(final)
    (back,) = torch.autograd.grad(final, hx, g)
    assert_close((final.norm(), back.norm()), (hx.norm(), g.norm()), rtol=2e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_zero_inputs_give_finite_gradients(dtype, device):
    layer = rnn(2, 4, bias=False, dtype=dtype, device=device)
    x = torch.zeros(30, 2, device=device)
    x[-1] = 1
    layer(x)[0].abs().sum().backward()
    assert all(param.grad.isfinite().all() for param in layer.parameters())


@pytest.mark.filterwarnings("ignore:Complex modules")
def test_a_unitary_layer_saves_and_converts():
    layer, other = (rnn(2, 4, dtype=torch.complex64) for _ in range(2))
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(layer.state_dict())))
    x = torch.randn(5, 3, 2)
    assert_close(other.to(torch.complex128)(x)[0].to(torch.complex64), layer(x)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_dropout_acts_between_layers_in_training(dtype):
    x, layer = torch.randn(5, 2, 3), OrthogonalRNN(3, 4, 2, dropout=1.0, dtype=dtype)
    output, final = layer(x)
    assert output.count_nonzero() == 0
    assert final[0].all()
    assert layer.eval()(x)[0].all()


def test_an_empty_batch():
    output, final = OrthogonalRNN(3, 4)(torch.ones(5, 0, 3))
    assert (output.shape, final.shape) == ((5, 0, 4), (1, 0, 4))


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: OrthogonalRNN(3, 0), "hidden_size is 0"),
        (lambda: OrthogonalRNN(3, 4, dropout=2), "probability"),
        (lambda: OrthogonalRNN(3, 4)(torch.ones(3)), r"shape \(3,\)"),
        (lambda: OrthogonalRNN(3, 4)(torch.ones(0, 2, 3)), "steps > 0"),
        (lambda: OrthogonalRNN(3, 4)(torch.ones(5, 2)), "2 features, not 3"),
        (lambda: OrthogonalRNN(3, 4)(torch.ones(5, 2, 3), torch.ones(2, 4)), r"\(1, 2, 4\)"),
        (lambda: OrthogonalRNN(3, 4)(torch.ones(5, 3) * 1j), "complex64 and the layer"),
        (lambda: OrthogonalRNN(3, 4)(torch.ones(5, 3).long()), "int64"),
    ],
)
def test_bad_input(act, message):
    with pytest.raises(ValueError, match=message):
        act()
