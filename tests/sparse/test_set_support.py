import copy

import pytest
import scipy.sparse
import torch
from torch import nn

import stiefel
from stiefel import SparseSupport, set_support
from stiefel.nn import SparseLinear

SHAPE = 5, 6


class Stored(nn.Module):
    def __init__(self, matrix):
        super().__init__()
        self.weight = nn.Parameter(matrix)

    def forward(self, x):
        return stiefel.sparse.mm(self.weight, x.T).T


def masked(weight):
    layer = nn.Linear(*SHAPE[::-1], False, weight.device, weight.dtype)
    layer.weight.data = weight.clone()
    return stiefel.constrain(layer, manifold=SparseSupport(weight != 0))


LAYERS = {
    "SparseLinear": lambda w: SparseLinear(w, bias=False),
    "mask": masked,
    "COO": lambda w: Stored(w.to_sparse()),
    "CSR": lambda w: Stored(w.to_sparse_csr()),
}
OPTIMIZERS = {
    "ours": lambda m: stiefel.RiemannianAdam(m, 0.1, amsgrad=True),
    "groups": lambda m: stiefel.RiemannianAdam(stiefel.param_groups(m), 0.1, amsgrad=True),
    "torch's": lambda m: stiefel.enforce(torch.optim.Adam(m.parameters(), 0.1, amsgrad=True), m),
}


def random_mask(count):
    return (torch.randperm(30) < count).view(SHAPE)


def name_of(layer):
    return "values" if isinstance(layer, SparseLinear) else "weight"


def train(function, optimizer, x):
    for _ in range(3):
        optimizer.zero_grad()
        function(x).sin().sum().backward()
        optimizer.step()


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("passed", [True, False])
@pytest.mark.filterwarnings("error", "ignore:this Adam has no", "ignore:Sparse CSR")
def test_training_is_that_of_a_masked_dense_weight(device, kind, name, passed):
    if name == "torch's" and kind in ("COO", "CSR"):
        pytest.skip("torch's optimizers can't train a sparse tensor")
    mask, x = random_mask(12).to(device), torch.randn(7, 6, dtype=torch.float64, device=device)
    dense = (torch.randn(SHAPE).double().to(device) * mask).requires_grad_()
    layer = LAYERS[kind](dense.detach())
    optimizer, reference = OPTIMIZERS[name](layer), torch.optim.Adam([dense], 0.1, amsgrad=True)
    for count in (12, 20, 5)[: 3 if passed else 2]:
        train(layer, optimizer, x)
        train(lambda x, mask=mask: x @ (dense * mask).T, reference, x)
        torch.testing.assert_close(layer(x), x @ dense.T)
        mask = random_mask(count).to(device)
        assert set_support(layer, name_of(layer), mask, optimizer if passed else None) is layer
        for t in (dense.data, *reference.state[dense].values()):
            if t.ndim:
                t.mul_(mask)
    train(layer, optimizer, x)
    train(lambda x: x @ (dense * mask).T, reference, x)
    torch.testing.assert_close(layer(x), x @ dense.T)


@pytest.mark.parametrize("kind", ["SparseLinear", "mask"])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("count", "dtype"), [(12, torch.bfloat16), (9, torch.float32)])
@pytest.mark.filterwarnings("error", "ignore:this Adam has no")
def test_a_resume_is_exact(kind, name, count, dtype):
    weight, x = (torch.randn(SHAPE) * random_mask(12)).to(dtype), torch.randn(7, 6, dtype=dtype)
    layer, resumed = LAYERS[kind](weight), LAYERS[kind](weight)
    train(layer, optimizer := OPTIMIZERS[name](layer), x)
    set_support(layer, name_of(layer), random_mask(count), optimizer)
    resumed.load_state_dict(copy.deepcopy(layer.state_dict()), assign=count != 12)
    stiefel.set_constraints(resumed, stiefel.get_constraints(layer))
    (other := OPTIMIZERS[name](resumed)).load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(layer, optimizer, x)
    train(resumed, other, x)
    assert torch.equal(resumed(x), layer(x))


@pytest.mark.parametrize("kind", ["SparseLinear", "mask"])
def test_the_forms_of_a_mask(kind):
    mask, weight = random_mask(9), torch.randn(SHAPE)
    with_false = torch.ones(SHAPE, dtype=torch.bool).to_sparse()
    with_false.values().copy_(mask.flatten())
    forms = [mask.int(), mask.numpy(), mask.tolist(), mask.to_sparse(), with_false]
    for form in [*forms, (mask * weight).to_sparse_csr(), scipy.sparse.coo_array(mask.numpy())]:
        model = nn.Sequential(LAYERS[kind](weight))
        set_support(model, "0" if kind == "SparseLinear" else "0.weight", form)
        assert torch.equal(model(torch.eye(6)).T, weight * mask)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_mask_that_weights_share_changes_for_one(name):
    old, new = torch.eye(4, dtype=torch.bool), torch.ones(4, 4).tril().bool()
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = OPTIMIZERS[name](stiefel.constrain(model, "*.weight", SparseSupport(old)))
    train(model, optimizer, torch.randn(5, 4))
    set_support(model, "0.weight", new, optimizer)
    train(model, optimizer, torch.randn(5, 4))
    assert torch.equal(model[0].weight != 0, new) and torch.equal(model[1].weight != 0, old)


@pytest.mark.filterwarnings("error")
def test_an_average_that_keeps_the_old_pattern_is_told_of():
    layer, mask = SparseLinear(torch.randn(SHAPE) * random_mask(12)), random_mask(12)
    follows, stays = (torch.optim.swa_utils.AveragedModel(layer) for _ in range(2))
    loaded = copy.deepcopy(layer)
    set_support(layer, "values", mask)
    loaded.load_state_dict(layer.state_dict())
    set_support(follows.module, "values", mask)
    follows.update_parameters(layer)
    with pytest.warns(UserWarning, match="call set_support on it too"):
        stays.update_parameters(layer)


@pytest.mark.parametrize("kind", ["SparseLinear", "mask"])
def test_mistakes_change_nothing(kind):
    weight = torch.randn(SHAPE) * random_mask(12)
    model = nn.Sequential(layer := LAYERS[kind](weight), nn.Linear(5, 2))
    name, stranger = f"0.{name_of(layer)}", torch.optim.SGD(model[1].parameters())
    for arguments, message in [
        ((name, torch.ones(6, 5)), "give the mask the"),
        ((name, torch.rand(SHAPE)), "other than 0 and 1"),
        (("1.weight", torch.ones(2, 5)), f"no SparseLinear or weight.*choose from {name}"),
        ((name, random_mask(3), stranger), f"this SGD doesn't train {name}"),
    ]:
        with pytest.raises(ValueError, match=message):
            set_support(model, *arguments)
    assert torch.equal(layer(torch.eye(6)).T, weight)
