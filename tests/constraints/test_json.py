"""Patterns, `unconstrain`, and constraints as data."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import stiefel
from stiefel import constrain, get_constraints, residuals, set_constraints, unconstrain

FIXTURE = Path(__file__).parents[1] / "fixtures" / "constraints-v1.json"


def network():
    torch.manual_seed(0)
    blocks = [nn.ModuleDict({"q": nn.Linear(4, 4), "k": nn.Linear(4, 6)}) for _ in range(3)]
    return nn.Sequential(*blocks, nn.Conv2d(2, 4, 2))


class OwnStiefel(stiefel.Stiefel):
    pass


def varied():
    model = network()
    constrain(model, "0.q.weight", stiefel.SpecialOrthogonal("exp"))
    constrain(model, "0.k.weight", stiefel.Grassmann(), blocks=2)
    constrain(model, "1.q.weight", stiefel.GeneralizedStiefel(torch.eye(4) + 0.1))
    constrain(model, "1.k.weight", stiefel.GeneralizedStiefel((3 * torch.eye(6)).to_sparse()))
    constrain(model, "2.q.weight", stiefel.SparseSupport(torch.ones(4, 4).tril()))
    constrain(model, "2.k.weight", OwnStiefel(metric="euclidean"))
    constrain(model, "2.k.bias", stiefel.Sphere(0))
    return constrain(model, "3.weight")


def test_patterns_and_lists():
    model = constrain(network(), ["*.q.weight", "[03]*weight"])
    assert sorted(residuals(model)) == [
        "0.k.weight",
        "0.q.weight",
        "1.q.weight",
        "2.q.weight",
        "3.weight",
    ]
    assert max(residuals(model).values()) <= 1e-5
    assert list(residuals(unconstrain(model, "*.q.*"))) == ["0.k.weight", "3.weight"]
    assert residuals(unconstrain(unconstrain(model))) == {}
    with pytest.raises(ValueError, match=r"no constrained parameter '3\.weight'"):
        unconstrain(model, "3.weight")


@pytest.mark.parametrize(
    ("name", "message"),
    [(["*.q.weight", "*.v.*"], r"no parameter '\*\.v\.\*': choose"), ("*.q.*", "0.q.bias is 1-D")],
)
def test_a_pattern_that_fails_changes_nothing(name, message):
    model = network()
    with pytest.raises(ValueError, match=message):
        constrain(model, name)
    assert residuals(model) == {}
    torch.testing.assert_close(model.state_dict(), network().state_dict(), rtol=0, atol=0)


def test_an_optimizer_notices_a_freed_weight():
    model = constrain(network(), "*.q.weight")
    opt = stiefel.StiefelSGD(model, 0.1)
    unconstrain(model, "1.*")
    with pytest.raises(RuntimeError, match=r"1\.q\.weight was freed after"):
        opt.step()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stored", [False, True])
def test_constraints_travel_as_json(stored):
    model, other = varied(), network()
    other.load_state_dict(model.state_dict())
    text = FIXTURE.read_text() if stored else json.dumps(get_constraints(model))
    assert get_constraints(set_constraints(other, json.loads(text))) == get_constraints(model)
    grads = [torch.randn_like(p) for p in model.parameters()]
    for m in (model, other):
        stiefel.StiefelSGD(m, 0.1).step(grads=grads)
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


WRAPPERS = {
    "_orig_mod": lambda m: torch.compile(m, backend="eager"),
    "_checkpoint_wrapped_module": checkpoint_wrapper,
    "module": nn.DataParallel,
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("part", WRAPPERS)
def test_names_survive_wrappers(part):
    plain, inner = constrain(network(), "?.q.weight"), network()
    inner[1]["q"] = WRAPPERS[part](inner[1]["q"])
    model, spec = WRAPPERS[part](inner), get_constraints(plain)
    assert get_constraints(stiefel.project_(constrain(model, "?.q.weight"))) == spec
    assert len(residuals(unconstrain(model, "1.q.weight"))) == 2
    assert get_constraints(set_constraints(unconstrain(model), spec)) == spec

    # With the wrappers' parts, as the release wrote and took them.
    name = list(dict(model.named_parameters()))[4]
    assert list(get_constraints(constrain(unconstrain(model), name))["constraints"]) == [
        "1.q.weight"
    ]
    old = {
        "format": 1,
        "constraints": {f"{part}.1.q.{part}.weight": spec["constraints"]["1.q.weight"]},
    }
    for target in [model] if part == "module" else [model, plain]:
        set_constraints(unconstrain(target), old)
        assert list(get_constraints(target)["constraints"]) == ["1.q.weight"]


def test_a_layer_that_is_called_module_keeps_its_name():
    model = constrain(nn.ModuleDict({"module": nn.Linear(2, 2)}), "module.weight")
    assert list(get_constraints(model)["constraints"]) == ["module.weight"]


def test_a_factor_that_is_cut_to_rank_zero_is_left_out():
    model = constrain(nn.ParameterDict({"a": torch.randn(2, 5), "b": torch.randn(2, 5)}), "*")
    model["a"] = nn.Parameter(torch.empty(0, 5))
    sum(p.sum() for p in model.values()).backward()
    stiefel.StiefelAdamW(model, 0.1).step()
    stiefel.enforce(torch.optim.AdamW(model.parameters(), 0.1), model).step()
    assert list(residuals(model)) == ["b"] and residuals(model)["b"] <= 1e-5


def test_a_complex_matrix_travels_too():
    b = torch.tensor([[2, 1j], [-1j, 3]])
    layer = constrain(nn.Linear(1, 2, dtype=b.dtype), manifold=stiefel.GeneralizedStiefel(b))
    other = set_constraints(unconstrain(copy.deepcopy(layer)), get_constraints(layer))
    assert torch.equal(stiefel.param_groups(other)[0]["manifold"].B, b)


def test_setting_warns_when_it_changes_the_model():
    with pytest.warns(UserWarning, match="weight is not on Stiefel.*has been projected"):
        layer = set_constraints(nn.Linear(3, 3), get_constraints(constrain(nn.Linear(3, 3))))
    assert residuals(layer)["weight"] <= 1e-5


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda s: s.update(format=3), "upgrade stiefel"),
        (lambda s: s.pop("constraints"), "as get_constraints gives"),
        (
            lambda s: s["constraints"].update(other=s["constraints"]["3.weight"]),
            "no parameter 'other'",
        ),
        (lambda s: s["constraints"]["3.weight"].update(manifold="Torus"), "named 'Torus'"),
        (
            lambda s: s["constraints"]["3.weight"].update(options={"x": 1}),
            "3.weight can't be built",
        ),
        (lambda s: s["constraints"]["3.weight"].update(blocks=3), "don't split"),
        (lambda s: s["constraints"]["3.weight"].pop("flatten"), "lacks 'flatten'"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_bad_data_changes_nothing(edit, message):
    spec, model = get_constraints(varied()), network()
    edit(spec)
    with pytest.raises(ValueError, match=message):
        set_constraints(model, spec)
    assert residuals(model) == {}
    torch.testing.assert_close(model.state_dict(), network().state_dict(), rtol=0, atol=0)
