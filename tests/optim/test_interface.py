"""The optimizers as torch optimizers: forms of step, groups, schedulers and errors."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._pytree import tree_map_only

import stiefel
from stiefel import RiemannianAdam, RiemannianSGD, Stiefel, StiefelAdam, StiefelMuon, StiefelSGD
from tests.helpers import UnitNorm, dense_cayley, exact, orthogonality_error, point

each_optimizer = pytest.mark.parametrize("optimizer", [StiefelSGD, StiefelAdam, StiefelMuon])


@each_optimizer
def test_the_forms_of_step_agree_and_leave_grad_alone(path, device, optimizer):
    start, weights = point((7, 3), device=device), torch.randn(7, 3, device=device)
    xs = [start.detach().clone().requires_grad_() for _ in range(4)]
    opts = [optimizer([x], 0.1, maximize=True) for x in xs]

    def loss(i):
        return (weights * xs[i]).sin().sum()

    def closure():
        value = loss(3)
        value.backward()
        return value

    loss(0).backward()
    grad = xs[0].grad.clone()
    assert opts[0].step() is None
    assert torch.equal(xs[0].grad, grad)
    value = opts[1].step(loss=loss(1))
    opts[2].step(grads=torch.autograd.grad(loss(2), xs[2]))
    with torch.no_grad():
        assert opts[3].step(closure) == value
    assert not value.requires_grad
    assert xs[1].grad is None
    assert xs[2].grad is None
    assert all(torch.equal(x, xs[0]) and not torch.equal(x, start) for x in xs)


@each_optimizer
def test_no_graph_is_kept(path, device, optimizer):
    x = point((7, 3), device=device)
    opt = optimizer([x], 0.1)
    inner = x.sin()
    alive = weakref.ref(inner)
    grads = torch.autograd.grad(inner.square().sum(), x, create_graph=True)
    opt.step(grads=grads)
    del inner, grads
    gc.collect()
    assert alive() is None
    assert x.is_leaf
    assert not any(getattr(t, "requires_grad", False) for t in opt.state[x].values())


def test_groups_have_their_own_manifolds_and_settings(path, device):
    x, y = point((6, 3), device=device), point((6, 3), device=device)
    z = torch.ones(3, device=device)
    g = torch.randn_like(x)
    expected = dense_cayley(exact(x), exact(g), 0.1), dense_cayley(exact(y), exact(g), 0.3)
    opt = RiemannianSGD([{"params": x}, {"params": [y], "lr": 0.3}], 0.1, manifold=Stiefel())
    opt.add_param_group({"params": [z], "manifold": stiefel.Euclidean()})
    opt.step(grads=[g, g, torch.ones_like(z)])
    torch.testing.assert_close((exact(x), exact(y)), expected)
    torch.testing.assert_close(z, torch.full_like(z, 0.9))


@each_optimizer
def test_one_cycle_drives_the_rate_and_the_momentum(path, device, optimizer):
    x, target = point((8, 3), device=device), point((8, 3), device=device).detach()
    opt = optimizer([x], 1.0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=201)
    for _ in range(200):
        loss = opt.step(loss=(x - target).square().sum())
        schedule.step()
    assert loss < 1e-3
    assert opt.param_groups[0]["lr"] < 1e-5


@each_optimizer
@pytest.mark.parametrize("constrained", [False, True])
def test_sparse_gradients_step_as_dense_ones(path, device, optimizer, constrained):
    weights = []
    for sparse in (False, True):
        torch.manual_seed(0)
        table = nn.Embedding(30, 4, sparse=sparse, device=device, dtype=torch.float64)
        if constrained:
            opt = optimizer(stiefel.constrain(table), 0.1)
        else:
            opt = optimizer(table.parameters(), 0.1, manifold=stiefel.Euclidean())
        for _ in range(3):
            opt.zero_grad()
            table(torch.tensor([1, 5, 5, 7], device=device)).sin().sum().backward()
            opt.step()
        weights.append(table.weight)
    torch.testing.assert_close(*weights)


def test_a_loss_built_from_sparse_tensors(path, device):
    a = torch.diag(torch.arange(1.0, 9, device=device)).double().to_sparse()
    x = point((8, 2), device=device)
    opt = StiefelSGD([x], 0.02, 0.7, maximize=True)
    for _ in range(200):
        loss = opt.step(loss=(x * torch.sparse.mm(a, x)).sum())
    assert loss.item() == pytest.approx(15)


def test_a_subclass_of_stiefel_keeps_its_own_retraction(path, device):
    class ByProjection(Stiefel):
        def retract(self, x, v):
            return self.project(x + v)

    x, g = point((6, 3), device=device), torch.randn(6, 3, device=device).double()
    y = x.detach().clone()
    StiefelSGD([x], 0.5, manifold=ByProjection()).step(grads=[g])
    StiefelSGD([y], 0.5, manifold=Stiefel("polar")).step(grads=[g])
    torch.testing.assert_close(x, y)


@each_optimizer
def test_a_users_manifold_needs_no_batches(device, optimizer):
    xs = [UnitNorm().random(shape, device=device).requires_grad_() for shape in [4, (2, 2), (2, 2)]]
    opt = optimizer(xs, 0.05, manifold=UnitNorm())
    for _ in range(300):
        opt.step(loss=sum(x.sum() for x in xs))
    assert [x.sum().item() for x in xs] == pytest.approx([-2] * 3, abs=0.1)
    assert [x.norm().item() for x in xs] == pytest.approx([1] * 3, abs=1e-6)


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        (lambda: [point((4, 2)).float()], ValueError, r"x\.to\(device\)\.requires_grad_\(\)"),
        (lambda: [torch.ones(4, 2)], ValueError, r"not on Stiefel \(residual 4.0e\+00.*project"),
        (lambda: nn.Linear(2, 4, False).parameters(), ValueError, "not on Stiefel"),
        (lambda: [torch.ones(4)], ValueError, r"1-D.*\(n, 1\)"),
        (lambda: [torch.eye(3).expand(2, 3, 3)], ValueError, "expanded.*clone"),
        (lambda: [torch.eye(3).long()], TypeError, r"\.float\(\)"),
        (lambda: [torch.eye(3).to_sparse()], ValueError, "SparseSupport"),
        (lambda: [torch.eye(3).numpy()], TypeError, "must be a tensor"),
        (lambda: [{"params": [torch.eye(3)], "manifold": Stiefel}], TypeError, "instance"),
        (lambda: [{"params": [torch.eye(3)], "lr": -1}], ValueError, "lr must be at least 0"),
        (lambda: [{"params": nn.Linear(2, 2)}], TypeError, "param_groups"),
    ],
)
def test_bad_parameters(params, error, message):
    with pytest.raises(error, match=message):
        StiefelSGD(params(), 0.1)


@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        (StiefelSGD, {"lr": float("nan")}, "lr"),
        (StiefelSGD, {"momentum": -0.1}, "momentum"),
        (StiefelSGD, {"nesterov": True}, "nesterov"),
        (StiefelAdam, {"betas": (0.9, 1.0)}, r"betas\[1\]"),
        (StiefelAdam, {"betas": 0.9}, "pair"),
        (StiefelMuon, {"weight_decay": -1}, "weight_decay"),
        (RiemannianSGD, {}, r"pass the module itself"),
        (RiemannianAdam, {}, r"manifold="),
    ],
)
def test_bad_settings(optimizer, options, message):
    with pytest.raises(ValueError, match=message):
        optimizer([torch.eye(3)], **{"lr": 0.1, **options})


@pytest.mark.parametrize("function", [torch.sum, lambda x: x.sin().sum()])
def test_a_stale_loss(function):
    x = point((4, 2))
    opt = StiefelSGD([x], 0.1)
    loss = function(x)
    opt.step(loss=loss)
    with pytest.raises(RuntimeError, match=r"stale.*Compute the loss again"):
        opt.step(loss=loss)


def test_a_loss_that_was_differentiated_or_outdated():
    x = point((4, 2))
    opt = StiefelSGD([x], 0.1)
    used, old = x.sin().sum(), x.sin().sum()
    used.backward()
    with pytest.raises(RuntimeError, match="stale"):
        opt.step(loss=used)
    opt.step()
    with pytest.raises(RuntimeError, match="stale"):
        opt.step(loss=old)


def test_a_loss_from_before_the_last_step():
    x, y = point((4, 2)), point((4, 2))
    opt = StiefelSGD([x, y], 0.1)
    first, other, second = ((t - 1).square().sum() for t in (x, y, x))
    opt.step(loss=first)
    with pytest.raises(RuntimeError, match="stale"):
        opt.step(loss=second)
    assert opt.step(loss=other) == other  # y hasn't moved


@each_optimizer
def test_gradients_without_memory_of_their_own(path, optimizer):
    class Wrapper(torch.Tensor):
        @staticmethod
        def __new__(cls, inner):
            self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
            self.inner = inner
            return self

        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            return function(*tree_map_only(cls, lambda t: t.inner, args), **(kwargs or {}))

    x = point((6, 3))
    y, g = x.detach().clone(), torch.randn(6, 3).double()
    optimizer([x], 0.1).step(loss=x.sgn().sum())
    torch.testing.assert_close(x, y)
    optimizer([x], 0.1).step(grads=[Wrapper(g)])
    optimizer([y], 0.1).step(grads=[g])
    torch.testing.assert_close(x, y)


def test_state_made_in_inference_mode_works_outside_it(path):
    x = point((6, 3))
    opt = StiefelAdam([x])
    for inside in (lambda: opt.step(grads=[x + 1]), lambda: opt.load_state_dict(opt.state_dict())):
        with torch.inference_mode():
            inside()
        opt.step(loss=x.sum())
    assert opt.state[x]["step"] == 3


def test_a_group_whose_list_was_edited_steps_and_loads():
    opt, late = StiefelAdam([point((6, 3))]), point((4, 2))
    opt.param_groups[0]["params"].append(late)
    opt.step(loss=late.sum())
    opt.load_state_dict(opt.state_dict())
    assert opt.state[late]["step"] == 1


def test_bad_arguments_of_step():
    x = point((4, 2))
    before, opt = x.detach().clone(), StiefelSGD([x], 0.1)
    for arguments, error, message in [
        ({"loss": x.detach().sum()}, ValueError, "doesn't depend"),
        ({"loss": point((4, 2)).sum()}, ValueError, "doesn't depend"),
        ({"loss": x * 2}, ValueError, "one real number"),
        ({"loss": 1.0}, TypeError, r"\.item\(\)"),
        ({"closure": x.sum()}, TypeError, "loss="),
        ({"loss": x.sum(), "grads": [x]}, ValueError, "not several"),
        ({"grads": [x, x]}, ValueError, "2 gradients for 1"),
        ({"grads": [x.T]}, ValueError, r"shape \(2, 4\)"),
        ({"grads": [x * 1j]}, ValueError, "complex"),
    ]:
        with pytest.raises(error, match=message):
            opt.step(**arguments)
    assert torch.equal(x, before)
    assert not opt.state


@each_optimizer
def test_state_follows_a_model_that_changes_precision(path, device, optimizer):
    layer = stiefel.constrain(nn.Linear(3, 6, device=device))
    opt = optimizer(layer, 0.1, **({"momentum": 0.9} if optimizer is StiefelSGD else {}))
    for dtype in (torch.float32, torch.float64):
        layer.to(dtype)
        opt.step(loss=layer(torch.ones(3, dtype=dtype, device=device)).sin().sum())
    assert orthogonality_error(layer.weight) < 1e-12


def test_hooks_and_the_profiler_see_a_step():
    x, seen = point((4, 2)), []
    opt = stiefel.StiefelSGD([x], 0.1)
    registers = opt.register_step_pre_hook, opt.register_step_post_hook
    for register in (
        *registers,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(lambda optimizer, *_: seen.append(optimizer)):
            opt.step(loss=x.sum())
    assert seen == [opt] * 4
    with torch.autograd.profiler.profile() as profile:
        opt.step(loss=x.sum())
    assert "Optimizer.step#StiefelSGD.step" in {event.name for event in profile.function_events}
