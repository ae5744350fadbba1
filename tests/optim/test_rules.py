"""Each rule against a dense formula, or against torch.optim."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stiefel import (
    Euclidean,
    RiemannianAdam,
    RiemannianSGD,
    Sphere,
    Stiefel,
    StiefelAdam,
    StiefelAdamW,
    StiefelMuon,
    StiefelSGD,
)
from stiefel._maps.spectral import _FEW_QUINTICS, _QUINTICS
from tests.helpers import dense_cayley, exact, orthogonality_error, point, stable_form

SHAPES = [(9, 4), (5, 5), (3, 8), (4, 6, 2)]
DOUBLES = [torch.float64, torch.complex128]


def close(a, b, tolerance=1e-10):
    torch.testing.assert_close(a, b, rtol=0, atol=tolerance)


def tangent(x, g):
    return g - x @ (x.mH @ g + g.mH @ x) / 2


def carried(x, y, m, tau):
    """The momentum after a quick step along m: its K, and the velocity's other part, halved."""
    k = m - x @ (x.mH @ m)
    return k + ((x - y) / tau - k) / 2


@given(
    n=st.integers(1, 20),
    p=st.integers(1, 20),
    batch=st.sampled_from([(), (3,), (2, 9)]),
    dtype=st.sampled_from(DOUBLES),
    lr=st.sampled_from([1e-4, 0.1, 10.0, 1e3]),
    capturable=st.booleans(),
)
def test_sgd_is_the_cayley_transform(path, device, n, p, batch, dtype, lr, capturable):
    lr = min(lr, 0.03) if capturable else lr  # which shortens a turn of over a radian
    x = point((*batch, n, p), dtype, device)
    g = torch.randn_like(x)
    expected = dense_cayley(exact(x), exact(g), lr)
    StiefelSGD([x], lr, capturable=capturable).step(grads=[g])
    close(exact(x), expected)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", DOUBLES)
@pytest.mark.parametrize("options", [{"dampening": 0.3}, {"nesterov": True}, {"maximize": True}])
@pytest.mark.parametrize("capturable", [False, True])
def test_momentum_is_carried_to_each_new_point(path, device, shape, dtype, options, capturable):
    x = point(shape, dtype, device)
    opt = StiefelSGD([x], 0.05, 0.8, weight_decay=0.5, capturable=capturable, **options)
    y, m = exact(x), None
    for _ in range(5):
        g = torch.randn_like(x)
        opt.step(grads=[g])
        g = exact(-g if options.get("maximize") else g)
        m = tangent(y, g if m is None else 0.8 * m + (1 - options.get("dampening", 0)) * g)
        old, y = y, dense_cayley(y, g + 0.8 * m if options.get("nesterov") else m, 0.05)
        m = m if options.get("nesterov") else carried(old, y, m, 0.05)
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
        tau = 0.02 / (1 - 0.8**k) / ((peak / (1 - 0.6**k)).sqrt() + 1e-3)
        old, y = y, dense_cayley(y, m * tau, 1)
        m = carried(old, y, m, tau)
    close(exact(x), y)


@pytest.mark.parametrize("shape", [(200, 10), (64, 64)])
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_adam_moves_entries_by_lr_as_it_does_free_ones(path, device, shape, scale):
    x = point(shape, device=device)
    before = x.detach().clone()
    StiefelAdam([x], 1e-3).step(grads=[scale * torch.randn_like(x)])
    assert (x - before).square().mean().sqrt().item() == pytest.approx(1e-3, rel=1e-3)


def muon_direction(x, g, **options):
    """The tangent vector that a step of Muon sets out along."""
    y, lr = x.detach().clone(), 1e-6 if x.dtype.to_real() == torch.float64 else 3e-3
    StiefelMuon([y], lr, **options).step(grads=[g])
    return exact(x - y) / lr


@pytest.mark.parametrize("shape", [(12, 4), (6, 6), (5, 5), (3, 8), (4, 6, 2), (5, 4), (150, 140)])
@pytest.mark.parametrize("dtype", DOUBLES)
@pytest.mark.parametrize("options", [{}, {"momentum": 0, "nesterov": False}, {"capturable": True}])
def test_muon_follows_the_matrix_sign_to_a_tenth(path, device, shape, dtype, options):
    x = point(shape, dtype, device)
    y, n = exact(x), max(shape[-2:])
    g = torch.randn_like(x)
    u, s, vh = torch.linalg.svd(exact(g) @ y.mH - y @ exact(g).mH)
    # The five quintics, on singular values over their 4-norm.
    raised = s / s.norm(4, -1, keepdim=True)
    for a, b, c in _QUINTICS:
        raised = a * raised + b * raised**3 + c * raised**5
    assert ((raised - 1).abs() < 0.1)[s > s.norm(dim=-1, keepdim=True) / 500].all()
    expected = (u * raised.unsqueeze(-2)) @ vh @ y
    error = torch.linalg.matrix_norm(muon_direction(x, 1e5 * g, **options) - expected, 2)
    assert error.max() < (1e-5 if shape[-2] == shape[-1] else 1e-3 * n**0.5)


@pytest.mark.parametrize("shape", [(30, 7), (9, 9), (5, 70), (40, 6, 3), (420, 340)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("rank", [1, 3, 1000])
def test_muons_gram_direction_is_the_tangent_part_of_a_rough_sign(path, device, shape, dtype, rank):
    x = point(shape, dtype, device)
    g = torch.randn_like(x)
    g = g[..., :rank] @ torch.randn_like(x)[..., :rank, :] if rank <= min(shape[-2:]) else g
    y, tall = exact(x), exact(g)
    u, s, vh = torch.linalg.svd(tall - y @ tall.mH @ y, full_matrices=False)
    raised = s / s.norm(4, -1, keepdim=True)
    for a, b, c in _FEW_QUINTICS:
        raised = a * raised + b * raised**3 + c * raised**5
    assert ((raised - 1).abs() < 0.1)[s > s.norm(dim=-1, keepdim=True) / 50].all()
    sign = (u * raised.unsqueeze(-2)) @ vh
    expected = sign - y @ (y.mH @ sign + sign.mH @ y) / 2
    there, back = (muon_direction(x, sense * g, direction="gram") for sense in (1, -1))
    assert torch.linalg.matrix_norm((there - back) / 2 - expected, 2).max() < 1e-3


@pytest.mark.parametrize("shape", [(200, 40), (60, 300), (400, 150), (9, 30, 4)])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_muon_raises_a_graded_spectrum_and_not_its_noise(path, device, shape, scale):
    x = point(shape, torch.float32, device)
    y, p = exact(x), min(shape[-2:])
    z = torch.randn_like(y)
    left = torch.linalg.qr(z - y @ (y.mH @ z)).Q[..., :3]
    right = point((*shape[:-2], p, 3)).detach()
    g = (left * torch.tensor([1, 0.1, 0.004])) @ right.mH
    found = muon_direction(x, (scale * (g.mT if shape[-2] < shape[-1] else g)).to(x))
    assert torch.linalg.matrix_norm(found - left @ right.mH, 2).max() < 0.1


@pytest.mark.parametrize("shape", [(9, 4), (5, 5)])
def test_the_transport_is_a_projection_to_second_order(path, device, shape):
    start, gaps = point(shape, device=device).detach(), []
    grads = [torch.randn_like(start) for _ in range(2)]
    for lr in (1e-3, 1e-4):
        ends = start.clone(), start.clone()
        for x, form in zip(ends, (nullcontext, stable_form), strict=True):  # the second projects
            opt = StiefelSGD([x], lr, 0.9)
            with form():
                for g in grads:
                    opt.step(grads=[g])
        gaps.append((ends[0] - ends[1]).norm().item())
    assert gaps[1] < gaps[0] / 95 < 1e-6


@pytest.mark.parametrize("shape", [(60, 7), (300, 140)])
def test_adams_mean_square_survives_a_nearly_normal_gradient(path, device, shape):
    x = point(shape, torch.float32, device)
    y, g = exact(x), 3000 * x.detach() + torch.randn_like(x)
    opt = StiefelAdam([x], betas=(0.9, 0))
    opt.step(grads=[g])
    expected = (exact(g) - y @ exact(g).T @ y).square().mean().item()
    assert opt.state[x]["exp_avg_sq"].item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("shape", [(50, 8), (8, 50), (3, 20, 20)])
@pytest.mark.parametrize("scale", ["entry", "column", "matrix"])
def test_scale_says_what_moves_by_lr(path, device, shape, scale):
    x = point(shape, device=device)
    before = exact(x)
    StiefelAdam([x], 1e-4, scale=scale).step(grads=[torch.randn_like(x)])
    dims = {"entry": (), "column": (-2,), "matrix": (-2, -1)}[scale]
    squares = (exact(x) - before).square()
    assert (squares.sum(dims) if dims else squares).mean().sqrt() == pytest.approx(1e-4, rel=1e-5)


def test_on_a_sphere_scale_counts_each_vector(device):
    x = Sphere(0).random(4, 30, dtype=torch.float64, device=device)
    before = x.clone()
    StiefelAdam([x], 1e-4, scale="matrix", manifold=Sphere(0)).step(grads=[torch.randn_like(x)])
    close((x - before).norm(dim=0), torch.full_like(x[0], 1e-4), 1e-9)


@pytest.mark.parametrize("optimizer", [StiefelSGD, StiefelAdam, StiefelAdamW, StiefelMuon])
@pytest.mark.parametrize("capturable", [False, True])
def test_constrained_lr_scale_is_a_rate_of_their_own(path, device, optimizer, capturable):
    start, grads, ends = point((6, 3), device=device).detach(), torch.randn(2, 6, 3).double(), []
    for lr, scale in ((0.1, 0.25), (0.025, 1)):
        xs = [start.clone(), start.clone()]
        groups = [{"params": xs[:1]}, {"params": xs[1:], "manifold": Euclidean(), "lr": 0.1}]
        opt = optimizer(groups, lr, constrained_lr_scale=scale, capturable=capturable)
        schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
        for _ in range(3):
            opt.step(grads=grads.to(device).unbind())
            schedule.step()
        ends.append(xs)
    close(*ends, 1e-14)


def test_added_settings_are_checked_saved_and_old_when_absent():
    x = point((6, 3))
    with pytest.raises(ValueError, match="unknown scale 'row'"):
        StiefelAdam([x], scale="row")
    with pytest.raises(ValueError, match="constrained_lr_scale must be at least 0"):
        StiefelSGD([{"params": [x], "constrained_lr_scale": -1}], 0.1)
    plain, scaled = StiefelAdam([x]), StiefelAdam([x], scale="matrix", constrained_lr_scale=2)
    states = plain.state_dict(), scaled.state_dict()
    for opt, state, expected in (
        (scaled, states[0], ("entry", 1)),
        (plain, states[1], ("matrix", 2)),
    ):
        opt.load_state_dict(state)
        assert (
            opt.param_groups[0]["scale"],
            opt.param_groups[0]["constrained_lr_scale"],
        ) == expected


def test_free_adam_serves_any_strides(device):
    xs = [torch.randn(6, 5, dtype=torch.float64, device=device).T, torch.randn(9).double()[::2]]
    xs = [x.to(device) for x in xs]
    ys = [x.contiguous() for x in xs]
    opts = RiemannianAdam(xs, 0.1, manifold=Euclidean()), torch.optim.Adam(ys, 0.1)
    for _ in range(3):
        for x, y in zip(xs, ys, strict=True):
            x.grad = y.grad = torch.randn_like(y)
        for opt in opts:
            opt.step()
    close(xs, ys, 1e-13)


def test_muon_ignores_a_normal_gradient(path, device):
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
    (StiefelAdamW, torch.optim.AdamW, {"betas": (0.8, 0.99), "weight_decay": 0.1}),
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
