import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import stiefel
from tests.helpers import orthogonality_error

OPTIMIZERS = {
    "sgd": lambda m: stiefel.StiefelSGD(m, 0.02, 0.9),
    "adam": lambda m: stiefel.StiefelAdamW(stiefel.param_groups(m), 0.05),
    "muon": lambda m: stiefel.StiefelMuon(m, 0.05),
    "capturable": lambda m: stiefel.StiefelAdam(m, 0.01, capturable=True),
    "enforced adam": lambda m: stiefel.enforce(torch.optim.AdamW(m.parameters(), 0.05), m),
    "enforced sgd": lambda m: stiefel.enforce(torch.optim.SGD(m.parameters(), 0.02), m),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("gain", "blocks"), [(2**0.5, 1), (0.01, 2)])
def test_the_steps_are_those_of_a_model_that_multiplies_by_it(path, device, name, gain, blocks):
    unit = stiefel.constrain(nn.Linear(3, 8, False, device, torch.float64), blocks=blocks)
    scaled = stiefel.constrain(copy.deepcopy(unit), blocks=blocks, gain=gain)
    optimizers = [OPTIMIZERS[name](model) for model in (unit, scaled)]
    for x in torch.randn(5, 4, 3, dtype=torch.float64, device=device):
        for optimizer, y in zip(optimizers, (gain * unit(x), scaled(x)), strict=True):
            optimizer.zero_grad()
            y.sin().sum().backward()
            optimizer.step()
        torch.testing.assert_close(scaled.weight / gain, unit.weight, rtol=0, atol=1e-12)
    assert stiefel.residuals(scaled)["weight"] <= 1e-12


@pytest.mark.parametrize("name", ["sgd", "enforced sgd"])
def test_half_precision_keeps_a_master(name):
    layer = stiefel.constrain(nn.Linear(4, 8, False), gain=3.0)
    half = copy.deepcopy(layer).bfloat16()
    layer.load_state_dict(half.state_dict())  # off by that rounding, which the first step repairs
    start, g = layer.weight.detach().clone(), 0.003 * torch.randn(8, 4).bfloat16()
    for model in (layer, half):
        optimizer = OPTIMIZERS[name](model)
        for _ in range(150):
            model.weight.grad = g.to(model.weight.dtype)
            optimizer.step()
    assert orthogonality_error(layer.weight / 3) <= 1e-5
    assert (half.weight - layer.weight).norm() < 0.1 * (layer.weight - start).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_keep_takes_the_mean_singular_value(device, dtype):
    layer = nn.Conv2d(2, 5, 3, device=device, dtype=dtype)
    u, s, vh = torch.linalg.svd(layer.weight.detach().flatten(1), full_matrices=False)
    stiefel.constrain(layer, gain="keep")
    torch.testing.assert_close(layer.weight.flatten(1), s.mean() * u @ vh)
    kept = layer.weight.detach().clone()
    assert torch.equal(stiefel.constrain(layer, gain="keep").weight, kept)
    layer.weight.data.mul_(1.1)
    assert stiefel.residuals(layer)["weight"] == pytest.approx(0.21, rel=1e-4)
    torch.testing.assert_close(stiefel.project_(layer).weight, kept)


def two_layers():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4))
    model[1].weight.data = 0.5 * torch.eye(4)
    return stiefel.constrain(stiefel.constrain(model, "0.weight", gain=2), "1.weight", gain="keep")


@pytest.mark.filterwarnings("error")
def test_it_is_saved_with_the_constraints():
    saved = json.loads((Path(__file__).parents[1] / "fixtures/constraints-v2.json").read_text())
    model, fresh = two_layers(), nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4))
    fresh.load_state_dict(model.state_dict())
    for twin in (model, stiefel.set_constraints(fresh, saved), pickle.loads(pickle.dumps(model))):
        assert stiefel.get_constraints(twin) == saved
        assert torch.equal(twin[0].weight, model[0].weight)


def test_a_weight_that_was_saved_with_another_gain_is_refused():
    layer, other = (stiefel.constrain(nn.Linear(4, 4), gain=gain) for gain in (2, 3))
    optimizer, old = (stiefel.StiefelAdam(stiefel.param_groups(m)) for m in (layer, other))
    old.step(loss=other(torch.randn(4)).sin().sum())
    optimizer.load_state_dict(old.state_dict())  # which is relative to the gain
    optimizer.step(loss=layer(torch.randn(4)).sin().sum())
    assert orthogonality_error(layer.weight / 2) <= 1e-5
    layer.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match=r'Its gain is 2: .*gain="keep" after loading'):
        optimizer.step(loss=layer(torch.randn(4)).sum())


def test_clipping_counts_the_tangent_part():
    layer = stiefel.constrain(nn.Linear(3, 5, False), gain=4)
    tangent = stiefel.Stiefel().tangent(layer.weight.detach() / 4, torch.randn(5, 3))
    layer.weight.grad = tangent + layer.weight.detach()
    torch.testing.assert_close(stiefel.clip_grad_norm_(layer, 100), tangent.norm())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"gain": gain}, "positive number") for gain in (0, -1, "relu", None, float("nan"))),
        ({"gain": 2, "manifold": stiefel.Euclidean()}, "no scale to hold"),
        ({"gain": "keep", "name": ["weight", "bias"], "manifold": stiefel.Sphere()}, "is zero"),
    ],
)
def test_mistakes_change_nothing(options, message):
    layer = nn.Linear(3, 3)
    layer.bias.data.zero_()
    before = layer.weight.detach().clone()
    with pytest.raises(ValueError, match=message):
        stiefel.constrain(layer, **options)
    assert torch.equal(layer.weight, before) and not stiefel.residuals(layer)
