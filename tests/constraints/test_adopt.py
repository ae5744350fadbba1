import copy
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import stiefel

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


def trained(model, x, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        output = model(x)
        (output[0] if isinstance(output, tuple) else output).sin().real.sum().backward()
        optimizer.step()
    return model


def assert_adopted(model, plain, x, constraints):
    """It has its function, and is `plain` but for its values and constraints."""
    original = copy.deepcopy(model)
    assert stiefel.adopt(model) is model
    torch.testing.assert_close(model(x), original(x))
    assert list(map(type, model.modules())) == list(map(type, plain.modules()))
    assert list(model.state_dict()) == list(plain.state_dict())
    assert all(type(p) is nn.Parameter and p.is_contiguous() for p in model.parameters())
    entries = stiefel.get_constraints(model)["constraints"]
    assert {name: entry["manifold"] for name, entry in entries.items()} == constraints
    before = copy.deepcopy(model.state_dict())
    trained(model, x, stiefel.RiemannianAdam(model, 0.01))
    assert all(not torch.equal(model.state_dict()[name], before[name]) for name in constraints)
    assert max(stiefel.residuals(model).values()) <= 1e-5


@pytest.mark.parametrize("method", ["matrix_exp", "cayley", "householder"])
@pytest.mark.parametrize("sizes", [(5, 5), (3, 7), (7, 3)])
def test_torchs_parametrization(device, method, sizes):
    plain, x = nn.Linear(*sizes, device=device), torch.randn(4, sizes[0], device=device)
    model = trained(parametrizations.orthogonal(copy.deepcopy(plain), orthogonal_map=method), x)
    assert_adopted(model, plain, x, {"weight": "Stiefel"})


@pytest.mark.parametrize(
    ("make", "name", "shape"),
    [
        (lambda: nn.RNN(3, 4, 2), "weight_hh_l1", (5, 3)),
        (lambda: nn.Conv2d(2, 4, 3), "weight", (2, 5, 5)),
        (lambda: nn.Linear(4, 4, dtype=torch.complex128), "weight", (3, 4)),
    ],
)
def test_other_layers(make, name, shape):
    x = torch.randn(shape, dtype=next(make().parameters()).dtype)
    assert_adopted(parametrizations.orthogonal(make(), name), make(), x, {name: "Stiefel"})


def three_layers():
    return nn.Sequential(nn.Linear(3, 6), nn.Linear(6, 4), nn.Linear(4, 2))


def test_geotorch():
    geotorch, model, x = pytest.importorskip("geotorch"), three_layers(), torch.randn(5, 3)
    geotorch.orthogonal(model[0])
    geotorch.grassmannian(model[1])
    geotorch.sphere(model[2], "bias", radius=2.0)
    geotorch.sphere(model[2], "weight", embedded=True)
    kinds = {"0.weight": "Stiefel", "1.weight": "Grassmann"}
    kinds |= {"2.weight": "Sphere", "2.bias": "Sphere"}
    assert_adopted(trained(model, x), three_layers(), x, kinds)
    assert model[2].bias.norm().item() == pytest.approx(2)


def test_geoopt():
    geoopt, model, x = pytest.importorskip("geoopt"), three_layers(), torch.randn(5, 3)
    manifolds = geoopt.EuclideanStiefelExact(), geoopt.Sphere(), geoopt.Euclidean()
    for layer, manifold in zip(model, manifolds, strict=True):
        layer.weight = geoopt.ManifoldParameter(manifold.projx(layer.weight.data), manifold)
    assert_adopted(model, three_layers(), x, {"0.weight": "Stiefel", "1.weight": "Sphere"})
    options = stiefel.get_constraints(model)["constraints"]["0.weight"]["options"]
    assert options == {"retraction": "exp", "metric": "euclidean"}

    tied = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    tied[0].weight = tied[1].weight = geoopt.ManifoldParameter(
        torch.eye(3), geoopt.Stiefel(), False
    )
    assert stiefel.adopt(tied)[0].weight is tied[1].weight and not tied[0].weight.requires_grad


def test_what_cannot_be_converted_is_named_and_nothing_changes():
    geoopt, geotorch = pytest.importorskip("geoopt"), pytest.importorskip("geotorch")
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(5)))
    parametrizations.orthogonal(model[0])
    geotorch.positive_definite(model[1])
    model[2].bias = geoopt.ManifoldParameter(torch.zeros(3), geoopt.PoincareBall())
    model[3].weight = geoopt.ManifoldParameter(2 * torch.eye(3), geoopt.Stiefel())
    parametrize.register_parametrization(parametrizations.orthogonal(model[4]), "weight", nn.Tanh())
    keys = list(model.state_dict())
    named = r"1.weight is on PSD.*2.bias is on Poinc.*3.weight is not on Stiefel.*4.weight chains"
    with pytest.raises(ValueError, match=named):
        stiefel.adopt(model)
    assert list(model.state_dict()) == keys and not stiefel.residuals(model)


def test_other_parametrizations_stay_and_no_peer_is_imported():
    layer = parametrizations.weight_norm(nn.Linear(3, 3))
    with pytest.warns(UserWarning, match="adopt has done nothing"):
        assert parametrize.is_parametrized(stiefel.adopt(layer))
    sources = Path(stiefel.__file__).parent.rglob("*.py")
    assert not any(re.search(r"(?m)^ *(import|from) geo", p.read_text()) for p in sources)
