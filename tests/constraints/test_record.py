import copy
import pickle
import warnings

import pytest
import safetensors.torch
import scipy.linalg
import torch
from torch import nn

import stiefel
from stiefel import RiemannianAdam, StiefelAdam, StiefelMuon, StiefelSGD, constrain, residuals
from tests.helpers import orthogonality_error, point

each_optimizer = pytest.mark.parametrize("optimizer", [StiefelSGD, StiefelAdam, StiefelMuon])


def network(device="cpu"):
    model = nn.Sequential(nn.Linear(4, 9, device=device), nn.Linear(9, 2, device=device))
    return constrain(model, "0.weight")


def shake(model, opt, steps=3):
    for _ in range(steps):
        opt.step(grads=[torch.randn_like(p) for p in model.parameters()])


def assert_trains_orthogonal(model):
    before = model[0].weight.detach().clone()
    shake(model, RiemannianAdam(model, 0.05))
    assert type(model[0].weight) is nn.Parameter
    assert model[0].weight.is_contiguous()
    assert list(model.state_dict()) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert (model[0].weight - before).abs().max() > 0.01
    assert orthogonality_error(model[0].weight) <= 1e-5


def test_constrain_projects_a_weight_or_keeps_it(device):
    layer = nn.Linear(4, 9, device=device)
    weight = layer.weight
    nearest = scipy.linalg.polar(weight.detach().cpu().numpy())[0]
    assert constrain(layer) is layer
    assert layer.weight is weight
    torch.testing.assert_close(weight.detach().cpu(), torch.from_numpy(nearest))
    before = nn.init.orthogonal_(weight).detach().clone()
    assert torch.equal(constrain(layer).weight, before)


@pytest.mark.parametrize(
    "change",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), nn.Module.double],
)
def test_the_constraint_survives_copies(path, device, change):
    assert_trains_orthogonal(change(network(device)))


def test_the_constraint_survives_loading(path, device):
    saved = safetensors.torch.load(safetensors.torch.save(network().state_dict()))
    assigned = network("meta")
    assigned.load_state_dict(saved, assign=True)
    assert_trains_orthogonal(assigned.to(device))
    emptied = network("meta").to_empty(device=device)
    emptied.load_state_dict(saved)
    assert_trains_orthogonal(emptied)


def test_a_compiled_step_is_the_same_step(path, device):
    model = network(device)
    other = copy.deepcopy(model)
    compiled = torch.compile(StiefelAdam(model, 0.05).step, backend="aot_eager")
    eager = StiefelAdam(other, 0.05).step
    for _ in range(3):
        for p, q in zip(model.parameters(), other.parameters(), strict=True):
            p.grad = q.grad = torch.randn_like(p)
        compiled()
        eager()
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@each_optimizer
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_kernel_is_one_matrix(path, device, optimizer, memory_format):
    conv = constrain(nn.Conv2d(20, 40, 3, device=device).to(memory_format=memory_format))
    flat = conv.weight.detach().reshape(40, 180).clone()
    opts = optimizer(conv, 0.05), optimizer([flat], 0.05)
    for _ in range(3):
        g = torch.randn_like(conv.weight)
        opts[0].step(grads=[g, None])
        opts[1].step(grads=[g.reshape(40, 180)])
    torch.testing.assert_close(conv.weight.reshape(40, 180), flat)
    assert conv.weight.is_contiguous(memory_format=memory_format)
    assert orthogonality_error(flat) <= 1e-5


@each_optimizer
@pytest.mark.parametrize(("kind", "gates"), [(nn.GRU, 3), (nn.LSTM, 4)])
def test_each_gate_is_orthogonal(path, device, optimizer, kind, gates):
    rnn = constrain(kind(3, 5, device=device), "weight_hh_l0", blocks=gates)
    opt = optimizer(rnn, 0.1)
    before = rnn.weight_hh_l0.detach().clone()
    for _ in range(3):
        opt.step(loss=rnn(torch.randn(4, 2, 3, device=device))[0].sum())
    for gate, old in zip(rnn.weight_hh_l0.chunk(gates), before.chunk(gates), strict=True):
        assert orthogonality_error(gate) <= 1e-5
        assert not torch.equal(gate, old)


def test_weight_decay_leaves_orthogonal_weights_alone(path, device):
    model = network(device)
    weight, bias = (p.detach().clone() for p in model[0].parameters())
    opt = StiefelAdam(model, 0.1, weight_decay=2.0, decoupled_weight_decay=True)
    opt.step(grads=[torch.zeros_like(p) for p in model.parameters()])
    assert torch.equal(model[0].weight, weight)
    torch.testing.assert_close(model[0].bias, 0.8 * bias)


def test_tied_weights_step_once_and_frozen_ones_not_at_all(path, device):
    model = nn.Sequential(*(nn.Linear(4, 4, False, device=device) for _ in range(3)))
    model[1].weight = model[0].weight
    constrain(constrain(model, "1.weight"), "2.weight")
    alone, frozen = model[0].weight.detach().clone(), model[2].weight.detach().clone()
    model(torch.randn(4, device=device)).sum().backward()
    model[2].requires_grad_(False)
    StiefelSGD([alone], 0.1).step(grads=[model[0].weight.grad])
    StiefelSGD(model, 0.1).step()
    torch.testing.assert_close(model[0].weight, alone)
    assert torch.equal(model[2].weight, frozen)
    constrain(model[0], blocks=2)
    with pytest.raises(ValueError, match=r"0\.weight and 1\.weight are tied"):
        StiefelSGD(model, 0.1)


def test_accumulated_gradients_and_unused_parameters(path, device):
    model = network(device)
    other, inputs = copy.deepcopy(model), torch.randn(2, 5, 4, device=device)
    for batch in inputs:
        model[0](batch).sin().sum().backward()
    StiefelAdam(model, 0.1).step()
    StiefelAdam(other, 0.1).step(loss=other[0](inputs).sin().sum())
    torch.testing.assert_close(model.state_dict(), other.state_dict())


def test_loaded_weights_that_are_off_stop_the_next_step(path, device):
    model = network(device)
    opt = StiefelAdam(model)
    shake(model, opt)
    model.load_state_dict({"0.weight": torch.randn(9, 4)}, strict=False)
    for stepper in (opt, StiefelAdam(model), StiefelAdam(stiefel.param_groups(model))):
        with pytest.raises(ValueError, match=r"0\.weight is not on Stiefel.*project_\(model\)"):
            stepper.step(loss=model(torch.ones(4, device=device)).sum())
    shake(stiefel.project_(model), opt)
    assert residuals(model)["0.weight"] <= 1e-5


def test_saving_warns_after_a_plain_optimizer(device):
    model = copy.deepcopy(network(device))
    with warnings.catch_warnings(action="error"):
        model.state_dict()
    model(torch.ones(4, device=device)).sum().backward()
    torch.optim.Adam(model.parameters()).step()
    with pytest.warns(UserWarning, match=r"0\.weight is not on Stiefel"):
        model.state_dict()
    with pytest.warns(UserWarning, match="the Linear's weight is not on Stiefel"):
        pickle.dumps(model)


def test_an_optimizer_notices_that_its_module_has_moved_on():
    model = network()
    opt = StiefelAdam(model)
    constrain(model[1])
    with pytest.raises(RuntimeError, match=r"1\.weight was constrained after"):
        shake(model, opt)
    opt = StiefelAdam(model)
    with pytest.raises(ValueError, match="can't tell the manifold"):
        opt.add_param_group({"params": [torch.eye(2)]})
    opt.param_groups[0]["manifold"] = stiefel.Stiefel("qr")
    with pytest.raises(ValueError, match="manifolds from the module"):
        shake(model, opt)
    opt = StiefelAdam(constrain(model, "1.weight", stiefel.SparseSupport(torch.ones(2, 9))))
    constrain(model[1], manifold=stiefel.SparseSupport(torch.eye(2, 9)))
    with pytest.raises(RuntimeError, match=r"1\.weight was constrained after"):
        shake(model, opt)
    opt = StiefelAdam(model)
    model[0].load_state_dict(copy.deepcopy(model[0].state_dict()), assign=True)
    model(torch.ones(4)).sum().backward()
    with pytest.raises(RuntimeError, match=r"0\.weight was replaced after"):
        opt.step()
    with pytest.warns(UserWarning, match="no parameter of this Linear is constrained"):
        StiefelAdam(nn.Linear(2, 2))


def test_param_groups_give_a_rate_to_each_manifold(path, device):
    model = constrain(network(device), "1.weight", blocks=2)
    groups = stiefel.param_groups(model)
    assert [g["param_names"] for g in groups] == [["0.weight"], ["0.bias", "1.bias"], ["1.weight"]]
    before = copy.deepcopy(model.state_dict())
    groups[1]["lr"] = 0.0
    RiemannianAdam(groups, 0.1).step(loss=model(torch.ones(4, device=device)).sum())
    moved = [name for name, t in model.state_dict().items() if not torch.equal(t, before[name])]
    assert moved == ["0.weight", "1.weight"]
    assert max(residuals(model).values()) <= 1e-5


def test_clipping_measures_the_tangent_part(device):
    layer = constrain(nn.Linear(4, 9, device=device, dtype=torch.float64))
    x = layer.weight.detach()
    layer.weight.grad = 200 * x
    assert stiefel.clip_grad_norm_(layer, 1.0) < 1e-10
    assert torch.equal(layer.weight.grad, 200 * x)
    k = torch.randn_like(x)
    k -= x @ (x.T @ k)
    layer.weight.grad += 4 * k / k.norm()
    layer.bias.grad = torch.ones_like(layer.bias)
    assert stiefel.clip_grad_norm_(layer, 1.0).item() == pytest.approx(5)
    assert stiefel.clip_grad_norm_(layer, 2.0).item() == pytest.approx(1)


def test_clipping_shared_sparse_and_overflowing_gradients(device):
    tables = nn.ModuleList(nn.Embedding(5, 3, sparse=True, device=device) for _ in range(2))
    rows = torch.tensor([1, 3], device=device)
    (tables[0](rows) + tables[1](rows)).square().sum().backward()
    assert stiefel.clip_grad_norm_(tables, 1.0) > 2
    assert stiefel.clip_grad_norm_(tables, 1.0).item() == pytest.approx(1, abs=1e-5)
    tables[0].weight.grad = torch.full_like(tables[0].weight, 1e25)
    stiefel.clip_grad_norm_(tables, 1.0)
    assert tables[0].weight.grad.norm() <= 1


def test_each_holder_of_a_tied_weight_is_constrained():
    model = nn.Sequential(*(nn.Linear(4, 4, device="meta") for _ in range(2)))
    model[1].weight = model[0].weight
    constrain(model, "0.weight").to_empty(device="cpu")
    for layer in model:
        layer.reset_parameters()
    stiefel.project_(model)
    assert max(orthogonality_error(layer.weight) for layer in model) <= 1e-5


def test_bad_calls_change_nothing():
    layer = nn.Linear(4, 9)
    before = layer.weight.detach().clone()
    for arguments, error, message in [
        ({"name": "weigth"}, ValueError, "choose from weight, bias"),
        ({"name": "bias"}, ValueError, "1-D"),
        ({"blocks": 2}, ValueError, "9 rows"),
        ({"blocks": 0}, ValueError, "positive integer"),
        ({"manifold": "stiefel"}, TypeError, "instance"),
    ]:
        with pytest.raises(error, match=message):
            constrain(layer, **arguments)
    assert torch.equal(layer.weight, before)
    assert residuals(layer) == {}
    with pytest.raises(TypeError, match="takes the module"):
        stiefel.clip_grad_norm_(layer.parameters(), 1.0)
    with pytest.raises(ValueError, match="module holds its own"):
        StiefelSGD(layer, 0.1, manifold=stiefel.Stiefel())
    with pytest.raises(ValueError, match="run the lazy module"):
        constrain(nn.LazyLinear(3))
    layer.weight.data = point((9, 4)).detach() * torch.nan
    with pytest.raises(ValueError, match="weight has NaN"):
        constrain(layer)
