"""Sparse weights from end to end, as three kinds of user meet them."""

import gc

import pytest
import scipy.io
import scipy.sparse
import torch
from torch.testing import assert_close

import stiefel
from stiefel.nn import OrthogonalLinear, SparseLinear

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def scattered(n, nnz, device):
    """A COO matrix whose indices are out of order and repeat."""
    indices = torch.randint(n, (2, nnz), device=device).repeat(1, 2)
    return torch.sparse_coo_tensor(indices, torch.randn(2 * nnz, device=device), (n, n))


@pytest.mark.parametrize("layout", ["coo", "csr"])
@pytest.mark.parametrize(
    ("ours", "torchs", "options"),
    [
        (stiefel.RiemannianAdam, torch.optim.Adam, {"lr": 0.1}),
        (stiefel.RiemannianSGD, torch.optim.SGD, {"lr": 0.01, "momentum": 0.9}),
    ],
)
def test_only_the_stored_entries_of_a_large_weight_train(layout, ours, torchs, options, device):
    n = 10_000
    weight = scattered(n, 20_000, device)
    (i, j), values = weight.coalesce().indices(), weight.coalesce().values().requires_grad_()
    weight = (weight if layout == "coo" else weight.to_sparse_csr()).requires_grad_()
    x, y = torch.randn(2, n, 4, device=device)
    stiefel.sparse.mm(weight, x)  # the optimizer will coalesce what is now cached
    optimizer = ours([weight], manifold=stiefel.SparseSupport(), **options)
    reference = torchs([values], **options)
    for _ in range(5):
        for opt, product in (
            (optimizer, stiefel.sparse.mm(weight, x)),
            (reference, torch.zeros_like(y).index_add(0, i, values[:, None] * x[j])),
        ):
            opt.zero_grad()
            (product - y).square().sum().backward()
            opt.step()
    trained = weight.detach().to_sparse_coo()
    assert torch.equal(trained.indices(), torch.stack([i, j]))
    assert_close(trained.values(), values, atol=1e-4, rtol=0)


def test_a_fixed_matrix_from_a_file_serves_every_batch(tmp_path, device):
    terms_by_classes = scipy.sparse.random_array((300, 20), density=0.05, rng=0)
    scipy.io.mmwrite(tmp_path / "terms.mtx", terms_by_classes)
    matrix = stiefel.io.read_matrix(tmp_path / "terms.mtx")
    layer = SparseLinear(matrix.T, bias=False, trainable=False, device=device)
    dense = torch.tensor(terms_by_classes.toarray(), dtype=torch.float32, device=device)
    for size in (8, 8, 3):
        x = torch.randn(size, 300, device=device, requires_grad=True)
        layer(x).square().sum().backward()
        assert_close(x.grad, 2 * x @ dense @ dense.T)
    assert layer.values.grad is None


def test_moving_after_requires_grad_keeps_the_gradient(device):
    # Like a change of device, a change of dtype makes a tensor that is no longer a leaf.
    move = {"device": device, "dtype": torch.float64}
    weight, x = torch.tensor([[0.0, 2], [3, 0]]).to_sparse().requires_grad_(), torch.ones(2, **move)
    stiefel.sparse.mm(weight.to(**move), x).sum().backward()
    assert weight.grad.to_dense().tolist() == [[0, 1], [1, 0]]
    with pytest.raises(ValueError, match="leaf"):
        stiefel.RiemannianAdam([weight.to(**move)], manifold=stiefel.SparseSupport())
    layer = SparseLinear(weight).to(**move)
    layer(x).sum().backward()
    assert layer.values.grad.tolist() == [1, 1]


def test_sparse_orthogonal_and_free_weights_share_an_optimizer(device):
    model = torch.nn.Sequential(OrthogonalLinear(4, 12), SparseLinear.random(12, 3, 0.6)).to(device)
    x = torch.randn(32, 4, device=device)
    optimizer = stiefel.RiemannianAdam(model, lr=0.03)
    losses = [optimizer.step(loss=(model(x) - x[:, :3]).square().mean()) for _ in range(100)]
    assert losses[-1] < losses[0] / 100
    assert stiefel.residuals(model)["0.weight"] < 1e-5


def live_tensors():
    return sum(type(thing) is torch.Tensor for thing in gc.get_objects())


@pytest.mark.parametrize("kind", ["leaf", "layer", "a new matrix each batch"])
def test_memory_is_flat_over_a_thousand_batches(kind, device):
    weight = scattered(30, 60, device).requires_grad_()
    layer = SparseLinear(weight)
    optimizer = stiefel.RiemannianSGD(
        [{"params": [weight], "manifold": stiefel.SparseSupport()}, *stiefel.param_groups(layer)],
        lr=1e-3,
    )
    forward = {
        "leaf": lambda x: stiefel.sparse.mm(weight, x),
        "layer": lambda x: layer(x.T),
    }.get(kind, lambda x: stiefel.sparse.mm(scattered(30, 60, device), x))
    counts = []
    gc.collect()
    gc.disable()  # on a GPU, memory that waits for the cycle collector is as good as leaked
    try:
        for batch in range(1000):
            optimizer.zero_grad()
            forward(
                torch.randn(30, 4, device=device, requires_grad=True)
            ).square().mean().backward()
            optimizer.step()
            if batch in (9, 999):
                counts.append(live_tensors())
    finally:
        gc.enable()
    assert counts[1] == counts[0]
