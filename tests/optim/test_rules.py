"""Each rule against a dense formula, or against torch.optim."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stiefel import (
    Euclidean,
    RiemannianAdam,
    RiemannianSGD,
    Stiefel,
    StiefelAdam,
    StiefelMuon,
    StiefelSGD,
)
from tests.helpers import dense_cayley, exact, orthogonality_error, point

SHAPES = [(9, 4), (5, 5), (3, 8), (4, 6, 2)]
DOUBLES = [torch.float64, torch.complex128]


def close(a, b, tolerance=1e-10):
    torch.testing.assert_close(a, b, rtol=0, atol=tolerance)


def tangent(x, g):
    return g - x @ (x.mH @ g + g.mH @ x) / 2


@given(
    n=st.integers(1, 20),
    p=st.integers(1, 20),
    batch=st.sampled_from([(), (3,), (2, 9)]),
    dtype=st.sampled_from(DOUBLES),
    lr=st.sampled_from([1e-4, 0.1, 10.0, 1e3]),
    capturable=st.booleans(),
)
def test_sgd_is_the_cayley_transform(path, device, n, p, batch, dtype, lr, capturable):
    x = point((*batch, n, p), dtype, device)
    g = torch.randn_like(x)
    expected = dense_cayley(exact(x), exact(g), lr)
    StiefelSGD([x], lr, capturable=capturable).step(grads=[g])
    close(exact(x), expected)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", DOUBLES)
@pytest.mark.parametrize("options", [{"dampening": 0.3}, {"nesterov": True}, {"maximize": True}])
@pytest.mark.parametrize("capturable", [False, True])
def test_momentum_is_projected_to_each_new_point(path, device, shape, dtype, options, capturable):
    x = point(shape, dtype, device)
    opt = StiefelSGD([x], 0.05, 0.8, weight_decay=0.5, capturable=capturable, **options)
    y, m = exact(x), None
    for _ in range(5):
        g = torch.randn_like(x)
        opt.step(grads=[g])
        g = exact(-g if options.get("maximize") else g)
        m = tangent(y, g if m is None else 0.8 * m + (1 - options.get("dampening", 0)) * g)
        y = dense_cayley(y, g + 0.8 * m if options.get("nesterov") else m, 0.05)
    close(exact(x), y)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", DOUBLES)
@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("capturable", [False, True])
def test_adam_has_one_second_moment_a_matrix(path, device, shape, dtype, amsgrad, capturable):
    x = point(shape, dtype, device)
    opt = StiefelAdam([x], 0.02, (0.8, 0.6), 1e-3, 0.5, amsgrad, capturable=capturable)
    y, m, v, peak = exact(x), 0, 0, torch.zeros(())
    for k in range(1, 6):
        g = torch.randn_like(x) / k**2
        opt.step(grads=[g])
        g = exact(g)
        m = tangent(y, 0.8 * m + 0.2 * g)
        v = 0.6 * v + 0.4 * (g - y @ g.mH @ y).abs().square().mean((-2, -1), keepdim=True)
        peak = torch.maximum(peak, v) if amsgrad else v
        y = dense_cayley(y, m / (1 - 0.8**k) / ((peak / (1 - 0.6**k)).sqrt() + 1e-3), 0.02)
    close(exact(x), y)


@pytest.mark.parametrize("shape", [(200, 10), (64, 64)])
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_adam_moves_entries_by_lr_as_it_does_free_ones(path, device, shape, scale):
    x = point(shape, device=device)
    before = x.detach().clone()
    StiefelAdam([x], 1e-3).step(grads=[scale * torch.randn_like(x)])
    assert (x - before).square().mean().sqrt().item() == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.parametrize("shape", [(12, 4), (6, 6), (5, 5), (3, 8), (4, 6, 2), (5, 4)])
@pytest.mark.parametrize("dtype", DOUBLES)
def test_muon_follows_the_matrix_sign(device, shape, dtype):
    x = point(shape, dtype, device)
    g = torch.randn_like(x)
    y, w = exact(x), exact(g) @ exact(x).mH
    u, s, vh = torch.linalg.svd(w - w.mH)
    v = (u * (s > 1e-9).unsqueeze(-2)) @ vh @ y
    StiefelMuon([x], 0.1).step(grads=[1e5 * g])
    close(exact(x), dense_cayley(y, v - y @ (y.mH @ v) / 2, 0.1), 1e-9)


def test_muon_ignores_a_normal_gradient(device):
    x = point((12, 4), torch.float32, device)
    before = x.detach().clone()
    StiefelMuon([x], 0.1).step(grads=[400 * before])
    close(x, before, 1e-6)


FREE = [
    (RiemannianSGD, torch.optim.SGD, {}),
    (RiemannianSGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    (RiemannianSGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "maximize": True}),
    (RiemannianAdam, torch.optim.Adam, {}),
    (RiemannianAdam, torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    (RiemannianAdam, torch.optim.Adam, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
]


@pytest.mark.parametrize(("ours", "theirs", "options"), FREE)
@pytest.mark.parametrize("dtype", DOUBLES)
@pytest.mark.parametrize("capturable", [False, True])
def test_free_parameters_step_as_in_torch(device, ours, theirs, options, dtype, capturable):
    xs = [torch.randn(shape, dtype=dtype, device=device) for shape in [(), (4,), (3, 5), (0, 2)]]
    ys = [x.clone() for x in xs]
    lr = torch.tensor(0.125, device=device) if capturable else 0.125
    opts = (
        ours(xs, lr, manifold=Euclidean(), capturable=capturable, **options),
        theirs(ys, 0.125, **options),
    )
    for k in range(6):
        for i, (x, y) in enumerate(zip(xs, ys, strict=True)):
            x.grad = torch.randn_like(x) if (i + k) % 3 else None
            y.grad = None if x.grad is None else x.grad.clone()
        for opt in opts:
            opt.step()
    close(xs, ys, 1e-13)


def test_muon_is_adamw_on_free_parameters(device):
    x = torch.randn(4, 3, dtype=torch.float64, device=device)
    y = x.clone()
    ours = StiefelMuon([x], 0.1, weight_decay=0.2, manifold=Euclidean())
    theirs = torch.optim.AdamW([y], 0.01, weight_decay=0.2)
    for _ in range(4):
        x.grad = y.grad = torch.randn_like(x)
        ours.step()
        theirs.step()
    close(x, y, 1e-13)


@pytest.mark.parametrize("optimizer", [StiefelSGD, StiefelAdam, StiefelMuon])
@pytest.mark.parametrize("retraction", ["cayley", "polar"])
def test_a_batch_of_parameters_steps_as_each_would_alone(path, device, optimizer, retraction):
    xs = [point(shape, device=device) for shape in [(6, 3)] * 5 + [(4, 4), (2, 6, 3), (2, 6, 3)]]
    ys = [x.detach().clone() for x in xs]
    options = {"manifold": Stiefel(retraction)}
    options |= {} if optimizer is StiefelAdam else {"momentum": 0.9}
    together, alone = optimizer(xs, 0.05, **options), [optimizer(y, 0.05, **options) for y in ys]
    for k in range(4):
        grads = [torch.randn_like(x) if (i + k) % 4 else None for i, x in enumerate(xs)]
        together.step(grads=grads)
        for opt, g in zip(alone, grads, strict=True):
            opt.step(grads=[g])
    close(xs, ys)


@pytest.mark.parametrize("seed", range(3))
def test_fitting_an_orthogonal_target_takes_five_lines(path, device, seed):
    torch.manual_seed(seed)
    target = point((100, 100), torch.float32, device).detach()
    x = Stiefel().random(100, 100, det=target.det(), device=device).requires_grad_()
    opt = StiefelSGD([x], lr=0.1, momentum=0.5)
    for _ in range(200):
        loss = opt.step(loss=(x - target).square().sum())
    assert loss < 1e-6
    assert orthogonality_error(x) <= 1e-5
