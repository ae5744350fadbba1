"""SparseSupport under the optimizers, against torch.optim on the vector of values."""

import copy
import json

import pytest
import torch
from torch import nn

import stiefel
from stiefel import RiemannianAdam, RiemannianSGD, SparseSupport
from tests.helpers import orthogonality_error

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

RULES = [
    (RiemannianSGD, torch.optim.SGD, {}),
    (RiemannianSGD, torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
    (RiemannianAdam, torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True}),
]


def doubled(g):
    """An uncoalesced tensor equal to `g`."""
    g = g.to_sparse()
    indices, values = g.indices().flip(1).repeat(1, 2), g.values().flip(0).repeat(2) / 2
    return torch.sparse_coo_tensor(indices, values, g.shape, check_invariants=True)


FORMS = {
    "dense": torch.clone,
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "uncoalesced": doubled,
}


@pytest.mark.parametrize(("ours", "theirs", "options"), RULES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("capturable", [False, True])
def test_equals_torch_on_the_values(device, ours, theirs, options, form, dtype, capturable):
    mask = torch.rand(7, 5, device=device) < 0.4
    start = torch.randn(7, 5, dtype=dtype, device=device) * mask
    x, values = FORMS[form](start).requires_grad_(), start[mask]
    manifold = SparseSupport(mask if form == "dense" else None)
    opt = ours([x], 0.1, manifold=manifold, capturable=capturable, **options)
    reference = theirs([values], 0.1, **options)
    for convert in FORMS.values():
        for pattern in (mask, torch.rand(7, 5, device=device) < 0.5, torch.zeros_like(mask)):
            g = torch.randn_like(start) * pattern
            values.grad = g[mask]
            opt.step(grads=[convert(g)])
            reference.step()
    torch.testing.assert_close(x.detach().to_dense(), start.masked_scatter(mask, values))
    if form != "dense":
        assert x._nnz() == len(values)
        assert all(
            t.numel() in (1, len(values)) for t in opt.state[x].values() if torch.is_tensor(t)
        )


@pytest.mark.parametrize("form", ["coo", "csr"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_value_passes_through_zero_and_a_run_resumes(device, form, dtype):
    x = FORMS[form](torch.eye(3, dtype=dtype, device=device)).requires_grad_()
    ones, state = torch.ones(3, 3, dtype=dtype, device=device), None
    for expected in (0.0, -1.5):
        opt = RiemannianSGD([x], 1.0, 0.5, manifold=SparseSupport())
        if state:
            opt.load_state_dict(state)
        opt.step(grads=[ones])
        assert x.detach().values().tolist() == [expected] * 3
        state = copy.deepcopy(opt.state_dict())


def test_only_the_support_of_a_gradient_must_be_finite(device):
    x = torch.eye(2, device=device).to_sparse().requires_grad_()
    opt = RiemannianSGD([("w", x)], 1.0, manifold=SparseSupport())
    g = torch.tensor([[0.5, torch.nan], [torch.inf, 0.25]], device=device)
    opt.step(grads=[g.to_sparse()])
    with pytest.raises(FloatingPointError, match="gradient of w"):
        opt.step(grads=[g.flip(0)])
    assert x.detach().values().tolist() == [0.5, 0.75]


def test_sparse_masked_orthogonal_and_free_share_an_optimizer(path, device):
    mask = torch.rand(4, 6) < 0.5
    model = nn.Sequential(nn.Linear(3, 6), nn.Linear(6, 4))
    stiefel.constrain(model[0])
    stiefel.constrain(model[1], manifold=SparseSupport(mask)).to(device)
    model.to(device).mixer = nn.Parameter(torch.eye(4, device=device).to_sparse())
    opt, inputs = RiemannianAdam(model, 0.02), torch.randn(8, 3, device=device)
    losses = []
    for _ in range(100):
        opt.zero_grad()
        losses.append((torch.sparse.mm(model.mixer, model(inputs).T) - 1).square().mean())
        losses[-1].backward()
        stiefel.clip_grad_norm_(model, 1.0)
        opt.step()
    assert losses[-1] < losses[0] / 20
    assert model.mixer._nnz() == 4
    assert torch.equal(model[1].weight.cpu() != 0, mask)
    assert orthogonality_error(model[0].weight) <= 1e-5
    model[1].weight.data.add_(1e-6)
    with pytest.raises(ValueError, match=r"1\.weight is not on SparseSupport.*project_"):
        opt.step()


@pytest.mark.parametrize("form", ["coo", "csr", "uncoalesced"])
def test_the_geometry_of_a_sparse_point(device, form):
    dense = torch.tensor([[1.0, 0, 2], [0, 3, 0]], device=device)
    x, v, manifold = FORMS[form](dense), torch.randn_like(dense), SparseSupport()
    on_support = v * (dense != 0)
    torch.testing.assert_close(manifold.tangent(x, v).to_dense(), on_support)
    torch.testing.assert_close(manifold.retract(x, doubled(v)).to_dense(), dense + on_support)
    torch.testing.assert_close(manifold.inner(x, v, v), on_support.square().sum())
    torch.testing.assert_close(manifold.project(x).to_dense(), dense)
    assert manifold.residual(x) == 0


@pytest.mark.parametrize(
    ("x", "mask", "message"),
    [
        (lambda: torch.eye(3), None, "mask="),
        (lambda: torch.eye(3).to_sparse(), torch.eye(3), "leave out mask"),
        (lambda: torch.eye(3), torch.eye(2), "the tensor's shape"),
        (lambda: torch.eye(3), torch.eye(3) / 2, "other than 0 and 1"),
        (lambda: torch.eye(3).to_sparse_csc(), None, "to_sparse_coo"),
        (lambda: torch.ones(3, 3), torch.eye(3), "not on SparseSupport"),
    ],
)
def test_bad_input(x, mask, message):
    with pytest.raises(ValueError, match=message):
        RiemannianAdam([x()], manifold=SparseSupport(mask))


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_out_of_range(index):
    x = torch.sparse_coo_tensor([[0, 1], [0, index]], [1.0, 2.0], (3, 3), check_invariants=False)
    with pytest.raises(ValueError, match="index out of range"):
        RiemannianAdam([x], manifold=SparseSupport())
    with pytest.raises(ValueError, match="gradient has an index out of range"):
        RiemannianAdam([torch.eye(3).to_sparse()], manifold=SparseSupport()).step(grads=[x])


@pytest.mark.parametrize("capturable", [False, True])
def test_no_state_moves_a_weight_off_its_mask(device, capturable):
    x, ones = torch.eye(3, device=device), torch.ones(3, 3, device=device)
    wider = RiemannianAdam([x], eps=0, manifold=SparseSupport(ones.tril()), capturable=capturable)
    wider.step(grads=[ones])
    x.copy_(torch.eye(3))
    opt = RiemannianAdam([x], manifold=SparseSupport(torch.eye(3)))
    with pytest.warns(UserWarning, match="saved under another SparseSupport mask"):
        opt.load_state_dict(wider.state_dict())
    opt.step(grads=[ones])
    torch.testing.assert_close(x.cpu(), 0.999 * torch.eye(3))


def masked(manifold, device):
    model = stiefel.constrain(torch.nn.Linear(3, 3, bias=False, device=device), manifold=manifold)
    opt = RiemannianAdam(model, lr=0.1)
    opt.step(grads=[torch.ones_like(model.weight)])
    return model, opt


@pytest.mark.filterwarnings("error")
def test_a_state_loads_in_silence_under_an_equal_mask_or_with_none_recorded(device):
    lower = torch.ones(3, 3).tril()
    saved = masked(SparseSupport(lower), device)[1].state_dict()
    masked(SparseSupport(lower.T.contiguous().T), device)[1].load_state_dict(saved)
    _, other = masked(SparseSupport(lower.T), device)
    with pytest.raises(UserWarning, match="state of weight was saved under another"):
        other.load_state_dict(saved)
    (row,) = json.loads(saved["param_groups"][0]["constraints"])
    saved["param_groups"][0]["constraints"] = json.dumps([[*row[:3], None]])
    other.load_state_dict(saved)
    assert other.state_dict()["state"][0]["exp_avg"].bool().tolist() == lower.bool().tolist()


@pytest.mark.filterwarnings("error")
def test_an_edited_mask_is_followed_or_told(device):
    given = torch.eye(3)
    manifold = SparseSupport(given)
    model, opt = masked(manifold, device)
    grads = [torch.ones_like(model.weight)]
    given.copy_(torch.eye(3))  # as loading a buffer does
    opt.step(grads=grads)
    given.fill_(1)
    with pytest.warns(UserWarning, match="edited after SparseSupport copied it"):
        opt.step(grads=grads)
    assert model.weight.count_nonzero() == 3
    manifold.mask[0] = torch.tensor([False, True, True])
    stiefel.project_(model)
    opt.step(grads=grads)
    assert model.weight.bool().tolist() == manifold.mask.tolist()
