import copy
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import stiefel
from stiefel.nn import OrthogonalConv2d, OrthogonalLinear, OrthogonalRNN

FIXTURES = Path(__file__).parents[1] / "fixtures"

# How to build each layer, the shape of an input, and its constrained weights with their blocks.
CASES = {
    "tall": (lambda **k: OrthogonalLinear(4, 9, **k), (5, 4), {"weight": 1}),
    "wide": (lambda **k: OrthogonalLinear(9, 4, False, **k), (5, 9), {"weight": 1}),
    "conv": (lambda **k: OrthogonalConv2d(2, 6, 3, padding=1, **k), (5, 2, 4, 4), {"weight": 1}),
    "groups": (lambda **k: OrthogonalConv2d(4, 6, 2, groups=2, **k), (5, 4, 3, 3), {"weight": 2}),
    "rnn": (
        lambda **k: OrthogonalRNN(3, 6, 2, **k),
        (7, 5, 3),
        {"weight_hh_l0": 1, "weight_hh_l1": 1},
    ),
}
cases = pytest.mark.parametrize("case", CASES)


def output(layer, x):
    y = layer(x)
    return y[0] if isinstance(y, tuple) else y


def defect(layer, case):
    """How far the singular values of the constrained matrices are from one."""
    worst = 0.0
    for name, blocks in CASES[case][2].items():
        w = layer.get_parameter(name).detach().flatten(1).unflatten(0, (blocks, -1))
        worst = max(worst, (torch.linalg.svdvals(w.cpu().to(torch.complex128)) - 1).abs().max())
    return worst


def train(layer, case, steps=5):
    """The losses of some large steps."""
    like = next(layer.parameters())
    x = torch.randn(CASES[case][1], dtype=like.dtype, device=like.device)
    optimizer = stiefel.RiemannianAdam(layer, lr=0.02, weight_decay=0.01)
    losses = [
        optimizer.step(loss=(output(layer, x) - 1).abs().square().mean()) for _ in range(steps)
    ]
    assert losses[-1] < losses[0]


@cases
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128, torch.bfloat16], ids=str)
def test_starts_and_stays_orthogonal(case, dtype, device):
    layer = CASES[case][0](device=device, dtype=dtype)
    limit = {torch.float32: 1e-5, torch.complex128: 1e-12, torch.bfloat16: 2**-7}[dtype]
    assert set(stiefel.residuals(layer)) == set(CASES[case][2])
    assert defect(layer, case) < limit
    train(layer, case)
    assert defect(layer, case) < limit


def through_safetensors(layer, build):
    other = build()
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(layer.state_dict())))
    return other


def through_assign(layer, build):
    other = build(device="meta")
    other.load_state_dict(copy.deepcopy(layer.state_dict()), assign=True)
    return other


ROUTES = {
    "deepcopy": lambda layer, build: copy.deepcopy(layer),
    "pickle": lambda layer, build: pickle.loads(pickle.dumps(layer)),
    "double": lambda layer, build: copy.deepcopy(layer).double().float(),
    "channels_last": lambda layer, build: layer.to(memory_format=torch.channels_last),
    "safetensors": through_safetensors,
    "assign": through_assign,
}


@cases
@pytest.mark.parametrize("route", ROUTES)
def test_copies_compute_the_same_and_keep_the_constraint(case, route, device):
    build, shape, _ = CASES[case]
    layer, x = build(device=device), torch.randn(shape, device=device)
    expected = output(layer, x)
    other = ROUTES[route](layer, build).to(device)
    assert_close(output(other, x), expected)
    train(other, case)
    assert defect(other, case) < 1e-5


@cases
def test_deferred_initialisation(case, device):
    with torch.device("meta"):
        layer = CASES[case][0]()
    layer.to_empty(device=device)
    for param in layer.parameters():
        param.detach().fill_(torch.nan)
    layer.reset_parameters()
    assert defect(layer, case) < 1e-5
    train(layer, case)
    assert defect(layer, case) < 1e-5


@cases
def test_training_inside_autocast(case, device):
    layer = CASES[case][0](device=device)
    with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
        train(layer, case)
    assert defect(layer, case) < 1e-5


@pytest.mark.parametrize(
    ("ours", "torchs", "args", "shape"),
    [
        (OrthogonalLinear, nn.Linear, (4, 6), (2, 3, 4)),
        (OrthogonalConv2d, nn.Conv2d, (4, 6, (3, 2), 2, 1, 1, 2, True, "circular"), (2, 4, 7, 7)),
    ],
)
def test_is_torchs_layer_with_the_same_keys(ours, torchs, args, shape):
    layer, plain, x = ours(*args), torchs(*args), torch.randn(shape)
    plain.load_state_dict(layer.state_dict())
    assert torch.equal(layer(x), plain(x))


def test_the_weights_are_uniform():
    weights = torch.stack([OrthogonalLinear(2, 2).weight.detach() for _ in range(300)])
    assert weights.mean(0).abs().max() < 0.15  # plain QR would fix the first entry's sign
    assert weights.det().mean().abs() < 0.2


def test_reset_keeps_a_manifold_that_the_user_chose():
    layer = stiefel.constrain(OrthogonalLinear(5, 5), manifold=stiefel.SpecialOrthogonal())
    for _ in range(8):
        layer.reset_parameters()
        assert layer.weight.det().item() == pytest.approx(1, abs=1e-5)


def test_a_tall_layer_never_forms_a_square_matrix():
    weight = OrthogonalLinear(50, 200_000, bias=False).weight.detach().double()
    assert_close(weight.T @ weight, torch.eye(50).double(), atol=1e-5, rtol=0)


def test_models_pickled_by_the_first_release_load():
    saved = torch.load(FIXTURES / "layers_v1.pt", weights_only=False)
    for layer, x, y in saved:
        assert_close(output(layer, x), y)
    assert [len(stiefel.residuals(layer)) for layer, _, _ in saved] == [1, 1, 2, 0]
