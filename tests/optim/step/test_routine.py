"""Steps that repeat the last one must miss no change, and keep nothing alive."""

import weakref

import pytest
import torch
from torch import nn

import stiefel
from stiefel.optim._step.routine import Routine

OPTIMIZERS = {
    "sgd": lambda model: stiefel.StiefelSGD(model, 0.05, 0.9),
    "adam": lambda model: stiefel.StiefelAdamW(model, 0.05),
    "muon": lambda model: stiefel.StiefelMuon(model, 0.05),
}


def set_in_group(**settings):
    return lambda model, optimizer: optimizer.param_groups[0].update(settings)


def give_other_memory(model, optimizer):
    model[0].weight.data = model[0].weight.data.flip(0)


def store_by_columns(model, optimizer):
    model[0].weight.data = model[0].weight.data.T.contiguous().T


def replace_the_state(model, optimizer):
    state = optimizer.state[model[0].weight]
    state.update({key: value * 2 for key, value in state.items() if torch.is_tensor(value)})


def add_a_group(model, optimizer):
    model.append(stiefel.nn.OrthogonalLinear(3, 3, bias=False))
    optimizer.add_param_group({"params": [model[-1].weight], "manifold": stiefel.Stiefel()})


def constrain_otherwise(model, optimizer):
    constraints = optimizer.param_groups[0]["constraints"]
    constraints[0] = constraints[0]._replace(manifold=stiefel.Stiefel("qr"))


CHANGES = {
    "nothing": lambda model, optimizer: None,
    "rate": set_in_group(lr=0.01, weight_decay=0.1, maximize=True),
    "rule": set_in_group(momentum=0, amsgrad=True, nesterov=False),
    "direction": set_in_group(direction="gram", nesterov=True),
    "capturable": set_in_group(capturable=True),
    "dtype": lambda model, optimizer: model.double(),
    "half": lambda model, optimizer: model.bfloat16(),
    "thawed": lambda model, optimizer: model.requires_grad_(),
    "frozen": lambda model, optimizer: model[0].requires_grad_(False),
    "cleared": lambda model, optimizer: optimizer.state.clear(),
    "counted": lambda model, optimizer: optimizer.state[model[1].weight].update(step=40),
    "loaded": lambda model, optimizer: optimizer.load_state_dict(optimizer.state_dict()),
    **{
        change.__name__: change
        for change in (give_other_memory, store_by_columns, replace_the_state)
    },
    **{change.__name__: change for change in (add_a_group, constrain_otherwise)},
}


def network(device):
    model = nn.Sequential(*(nn.Linear(4, 6) for _ in range(3)), nn.Conv1d(2, 3, 2))
    model[2].requires_grad_(False)
    return stiefel.constrain(model.to(device), "*.weight")


def steps(model, optimizer, count, form=lambda g: g):
    for _ in range(count):
        optimizer.step(grads=[form(torch.randn_like(p)) for p in model.parameters()])


def both_ways(monkeypatch, run):
    """The ends of a run with routines and without them."""
    ends = []
    for _ in range(2):
        torch.manual_seed(0)
        model, optimizer = run()
        ends.append((model.state_dict(), optimizer.state_dict()["state"]))
        monkeypatch.setattr(Routine, "suits", lambda *_: False)
    return ends


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_acts_as_without_routines(monkeypatch, path, device, name, change):
    def run():
        optimizer = OPTIMIZERS[name](model := network(device))
        steps(model, optimizer, 3)
        CHANGES[change](model, optimizer)
        steps(model, optimizer, 3)
        return model, optimizer

    torch.testing.assert_close(*both_ways(monkeypatch, run), rtol=0, atol=0)


@pytest.mark.parametrize(
    "form",
    [
        lambda g: g.transpose(0, -1).contiguous().transpose(0, -1),
        lambda g: torch.complex(g, g).conj().imag,
        lambda g: g.double(),
        lambda g: g * 1e4,
        lambda g: g.to_sparse() if g.ndim == 2 else None,
    ],
)
def test_so_does_another_kind_of_gradient(monkeypatch, path, device, form):
    def run():
        optimizer = OPTIMIZERS["sgd"](model := network(device))
        steps(model, optimizer, 3)
        steps(model, optimizer, 4, form)
        return model, optimizer

    torch.testing.assert_close(*both_ways(monkeypatch, run), rtol=0, atol=0)


def test_faults_still_raise_and_change_nothing(path, device):
    optimizer = OPTIMIZERS["adam"](model := network(device))
    steps(model, optimizer, 3)
    before = [p.detach().clone() for p in model.parameters()]
    with pytest.raises(FloatingPointError, match=r"0\.bias"):
        steps(model, optimizer, 1, lambda g: g / (g.ndim > 1))
    assert all(map(torch.equal, model.parameters(), before))
    assert {state["step"] for state in optimizer.state.values()} == {3}
    model[1].weight.data = model[0].weight.data
    with pytest.raises(ValueError, match="share memory"):
        steps(model, optimizer, 1)


def test_it_is_taken_and_holds_neither_gradients_nor_state(path, device):
    optimizer = OPTIMIZERS["adam"](model := network(device))
    steps(model, optimizer, 2)
    routine, grads = optimizer._stepper.routine, list(map(torch.randn_like, model.parameters()))
    loss = model[0](torch.ones(4, device=device, requires_grad=True)).sum()
    optimizer.step(grads=grads)
    assert routine is optimizer._stepper.routine is not None
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    references = [weakref.ref(t) for t in (*grads, optimizer.state[model[0].weight]["exp_avg"])]
    grads.clear()
    optimizer.state.clear()
    assert all(reference() is None for reference in references)


@pytest.mark.parametrize(
    ("make", "key"),
    [
        (stiefel.StiefelSGD, "matmul_precision"),
        (stiefel.StiefelAdam, "scale"),
        (stiefel.StiefelMuon, "direction"),
    ],
)
def test_a_group_may_become_a_plain_dict_and_a_misspelt_choice_is_refused(make, key):
    x, g = stiefel.Stiefel().random(6, 3), torch.randn(6, 3)
    edited, reference = make([x], 0.1), make([y := x.clone()], 0.05)
    edited.param_groups[0] = dict(edited.param_groups[0], lr=0.05)
    for optimizer in (edited, reference) * 3:
        optimizer.step(grads=[g])
    edited.param_groups[0][key] = "Best"
    with pytest.raises(ValueError, match=f"unknown {key} 'Best'"):
        edited.step(grads=[g])
    assert torch.equal(x, y)
