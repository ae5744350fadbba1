"""A subclass of `Euclidean` or `SparseSupport` is stepped with its own methods."""

import copy

import pytest
import torch
from torch import nn

import stiefel
from stiefel import Euclidean, SparseSupport

METHODS = ["gradient", "tangent", "retract", "transport", "residual"]
MASK = torch.arange(12).view(4, 3) % 5 > 0
RULES = {
    "sgd": lambda m, **more: stiefel.RiemannianSGD(m, 0.1, 0.9, weight_decay=0.1, **more),
    "adam": lambda m, **more: stiefel.RiemannianAdam(m, 0.1, amsgrad=True, maximize=True, **more),
    "capturable": lambda m, **more: stiefel.RiemannianAdam(m, 0.1, capturable=True, **more),
    "enforce": lambda m: stiefel.enforce(torch.optim.AdamW(m.parameters(), 0.1), m),
}
each_rule = pytest.mark.parametrize("rule", RULES)


class Positive(Euclidean):
    """No negative entries, and a first row that stays as it is."""

    def project(self, x):
        return x.clamp_min(0)

    def residual(self, x):
        return (-x).clamp_min(0).max()

    def tangent(self, x, v):
        return torch.cat([0 * v[:1], v[1:]])

    def retract(self, x, v):
        return self.project(x + v)


def layer_on(manifold, device, dtype=torch.float64):
    torch.manual_seed(0)
    layer = nn.Linear(3, 4, bias=False, device=device, dtype=dtype)
    return stiefel.constrain(layer, "weight", manifold)


def train(layer, optimizer, steps=4):
    for k in range(steps):
        optimizer.zero_grad()
        (layer.weight - k + 1).square().sum().backward()
        optimizer.step()
    return layer.weight.detach(), optimizer.state_dict()["state"]


def counting(parent, name, calls):
    def method(self, *arguments):
        calls.append(name)
        return getattr(parent, name)(self, *arguments)

    return type("Counting", (parent,), {name: method})


@each_rule
@pytest.mark.filterwarnings("ignore:this AdamW has no constrained")
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(("parent", "arguments"), [(Euclidean, ()), (SparseSupport, (MASK,))])
def test_a_method_that_calls_its_parents_changes_nothing(
    device, rule, dtype, name, parent, arguments
):
    runs, calls = [], []
    for kind in (parent, counting(parent, name, calls)):
        layer = layer_on(kind(*arguments), device, dtype)
        optimizer = RULES[rule](layer)
        calls.clear()
        runs.append(train(layer, optimizer))
    # Another optimizer's momentum is its own, and is not carried.
    assert len(calls) >= 4 or (rule, name) == ("enforce", "transport")
    torch.testing.assert_close(*runs, rtol=0, atol=1e-14)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("rule", ["sgd", "adam", "capturable"])
def test_the_methods_get_sparse_tensors(device, layout, rule):
    class Halved(SparseSupport):
        def retract(self, x, v):
            assert x.layout == v.layout == layout
            return super().retract(x, v * 0.5)

    start, g = (torch.randn(4, 3) * MASK).to(device), torch.randn(4, 3, device=device)
    moves = []
    for manifold in (SparseSupport(), Halved()):
        x = start.to_sparse(layout=layout)
        RULES[rule]([x], manifold=manifold).step(grads=[g])
        moves.append(x.to_dense() - start)
    torch.testing.assert_close(moves[0], 2 * moves[1])


def test_sgd_is_the_formula_with_the_subclasss_methods(device):
    class Weighted(Positive):
        def gradient(self, x, egrad):
            return self.tangent(x, egrad) * (1 + x)

        def transport(self, x, y, v):
            return v * (y > 0)

    manifold, layer = Weighted(), layer_on(Weighted(), device)
    x, m = layer.weight.detach().clone(), 0
    for k in range(4):
        m = 0.9 * m + manifold.gradient(x, 2 * (x - k + 1) + 0.1 * x)
        x = (x - 0.1 * m).clamp_min(0)
        m = m * (x > 0)
    torch.testing.assert_close(train(layer, RULES["sgd"](layer))[0], x)


@each_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_step_keeps_the_subclasss_constraint(device, rule, dtype):
    layer = layer_on(Positive(), device, dtype)
    start = layer.weight.detach().clone()
    found, _ = train(layer, RULES[rule](layer), steps=2)
    assert torch.equal(found[0], start[0])
    assert found.min() >= 0
    assert not torch.equal(found, start)


@each_rule
@pytest.mark.parametrize("fault", ["start", "gradient", "retraction"])
def test_a_fault_changes_nothing(device, rule, fault):
    layer = layer_on(manifold := Positive(), device)
    optimizer = RULES[rule](layer)
    train(layer, optimizer, steps=1)
    with torch.no_grad():
        if fault == "retraction":
            vars(manifold)["retract"] = lambda x, v: x * torch.nan
        else:
            (layer.weight if fault == "start" else layer.weight.grad)[1, 1] = -torch.inf
    before = layer.weight.detach().clone(), copy.deepcopy(optimizer.state[layer.weight])
    if rule == "capturable":
        optimizer.step()
        assert optimizer.skipped_steps == 1
    else:
        with pytest.raises(ValueError if fault == "start" else FloatingPointError, match="weight"):
            optimizer.step()
    assert torch.equal(layer.weight, before[0])
    if (rule, fault) != ("enforce", "retraction"):  # where the other optimizer has stepped already
        torch.testing.assert_close(optimizer.state[layer.weight], before[1], rtol=0, atol=0)


def test_an_empty_subclass_is_as_free_as_its_parent():
    layer = layer_on(type("Empty", (Euclidean,), {})(), "cpu")
    with pytest.warns(UserWarning, match="no constrained parameter"):
        stiefel.enforce(torch.optim.SGD(layer.parameters()), layer)
