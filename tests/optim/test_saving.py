import copy
import io
import pickle
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn

import stiefel
from stiefel import Stiefel, StiefelAdam, StiefelMuon, StiefelSGD
from stiefel._maps import spectral
from stiefel._maps.spectral import matrix_sign
from tests.helpers import point, stable_form

FIXTURES = Path(__file__).parents[1] / "fixtures"
OPTIMIZERS = {
    "sgd": lambda params, **options: StiefelSGD(params, 0.05, 0.9, 0.1, **options),
    "adam": lambda params, **options: StiefelAdam(params, 0.05, amsgrad=True, **options),
    "muon": lambda params, **options: StiefelMuon(params, 0.05, **options),
}


def network(dtype=torch.float32, device="cpu"):
    model = nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 4), nn.Linear(4, 2)).to(device, dtype)
    stiefel.constrain(model[0], blocks=2)
    stiefel.constrain(model[1], manifold=Stiefel("qr", "euclidean"))
    mask = torch.tensor([[1, 0, 1, 0], [0, 1, 1, 1]])
    return stiefel.constrain(model, "2.weight", stiefel.SparseSupport(mask))


def train(model, opt, steps):
    inputs = torch.linspace(-1, 1, 12).view(4, 3).to(model[0].weight)
    for _ in range(steps):
        opt.step(loss=(model(inputs) - 1).abs().square().sum())


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex128])
@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.filterwarnings("ignore:Complex modules")
def test_a_resumed_run_is_bit_identical(path, device, name, dtype, capturable):
    model = network(dtype, device)
    opt = OPTIMIZERS[name](model, capturable=capturable)
    train(model, opt, 4)
    saved = through_a_file({"model": model.state_dict(), "opt": opt.state_dict()})
    train(model, opt, 4)
    for params in (lambda m: m, lambda m: m, lambda m: stiefel.param_groups(m)):
        other = network(dtype, device)
        resumed = OPTIMIZERS[name](params(other))
        other.load_state_dict(saved["model"])
        if len(resumed.param_groups) > 1:
            with pytest.raises(ValueError, match="parameter groups"):
                resumed.load_state_dict(saved["opt"])
            continue
        resumed.load_state_dict(saved["opt"])  # twice over, so loading must have copied it
        train(other, resumed, 4)
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_of_model_and_optimizer_trains_alike(path, device, clone):
    model = network(device=device)
    opt = OPTIMIZERS["adam"](model)
    train(model, opt, 2)
    other = clone((model, opt))
    train(model, opt, 2)
    train(*other, 2)
    torch.testing.assert_close(other[0].state_dict(), model.state_dict(), rtol=0, atol=0)


def test_loading_restores_the_retraction_and_runs_the_users_hooks():
    x = point((5, 2))
    opt = StiefelSGD([x], 0.3, 0.5, manifold=Stiefel("polar", "euclidean"))
    opt.step(loss=x.sum())
    other, seen = StiefelSGD([x], 0.1), []
    other.register_load_state_dict_post_hook(lambda o: seen.append(o.state[x]["step"]))
    other.load_state_dict(through_a_file(opt.state_dict()))
    assert other.param_groups[0]["manifold"] == Stiefel("polar", "euclidean")
    assert (other.param_groups[0]["lr"], seen) == (0.3, [1])


def test_a_state_that_does_not_fit_changes_nothing():
    def stepped(opt):
        opt.step(loss=opt.param_groups[0]["params"][0].sum())
        return opt.state_dict()

    opt = StiefelSGD([point((5, 2))], 0.1, 0.9)
    own = copy.deepcopy(stepped(opt))
    future = {**own, "param_groups": [{**own["param_groups"][0], "format": 99}]}
    for state, message in [
        (future, "upgrade stiefel"),
        (stepped(StiefelAdam([point((5, 2))])), "another kind of optimizer"),
        (torch.optim.SGD([point((5, 2))]).state_dict(), "not saved by"),
        (stepped(StiefelSGD([point((6, 2))], 0.5, 0.9)), "other parameters"),
        (stepped(StiefelSGD([point((5, 2))], 0.5, manifold=stiefel.Euclidean())), "on Euclidean"),
    ]:
        with pytest.raises(ValueError, match=message):
            opt.load_state_dict(state)
        assert opt.state_dict()["param_groups"] == own["param_groups"]
        torch.testing.assert_close(opt.state_dict()["state"], own["state"])


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("careful", [False, True])
def test_format_1_resumes(path, monkeypatch, name, careful):
    """The fixture holds a state after 3 steps, and the weights that 3 more led to.

    The careful step transports momentum as that release did, and Muon gets its exact sign back.
    """
    monkeypatch.setattr(spectral, "skew_sign", lambda s, products: matrix_sign(s))
    monkeypatch.setattr(spectral, "_SHIFT", 0)
    monkeypatch.setattr(spectral, "_LEAST_SHIFT", 2e-15)
    careful |= name == "muon"
    saved = torch.load(FIXTURES / "optimizer-v1.pt", weights_only=True)[name]
    model = network(torch.float64)
    opt = OPTIMIZERS[name](model)
    model.load_state_dict(saved["model"])
    opt.load_state_dict(saved["opt"])
    with stable_form() if careful else nullcontext():
        train(model, opt, 3)
    for key, found in model.state_dict().items():
        moved = (saved["later"][key] - saved["model"][key]).norm()
        allowed = 1e-10 if careful else moved.item() / 100
        torch.testing.assert_close(found, saved["later"][key], rtol=0, atol=allowed)


def test_a_pickled_module_of_format_1_keeps_its_constraints():
    model = torch.load(FIXTURES / "module-v1.pt", weights_only=False)
    train(model, OPTIMIZERS["sgd"](model), 2)
    found = stiefel.residuals(model)
    assert found.keys() == {"0.weight", "1.weight", "2.weight"}
    assert max(found.values()) < 1e-5
