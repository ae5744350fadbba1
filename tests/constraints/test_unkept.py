"""The guard, for an optimizer that holds a constrained weight and doesn't keep it."""

import warnings

import pytest
import torch
from torch import nn

import stiefel
from tests.constraints.guarded import OPTIMIZERS, loss_of, network, told, train
from tests.helpers import orthogonality_error

pytestmark = pytest.mark.filterwarnings("error")


class SignDescent(torch.optim.Optimizer):
    """Another library's optimizer. With `retract`, it keeps its matrices orthonormal."""

    def __init__(self, params, lr, retract=False):
        super().__init__(params, {"lr": lr})
        self.retract = retract

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p -= self.param_groups[0]["lr"] * p.grad.sign()
            if self.retract and p.ndim == 2:
                project_by_hand(p)


def project_by_hand(weight):
    u, _, vh = torch.linalg.svd(weight.data.double(), full_matrices=False)
    weight.data.copy_(u @ vh)


FREE = {
    "AdamW": lambda model, lr: torch.optim.AdamW(model.parameters(), lr),
    "SGD": lambda model, lr: torch.optim.SGD(model.parameters(), lr),
    "as Euclidean": lambda model, lr: stiefel.RiemannianAdam(
        model.parameters(), lr, manifold=stiefel.Euclidean()
    ),
}
SMALL = [
    (torch.bfloat16, 1e-3),
    (torch.bfloat16, 1e-6),
    (torch.float16, 1e-4),
    (torch.float32, 1e-7),
    (torch.float64, 1e-13),
]


@pytest.mark.parametrize("name", ["SGD", "as Euclidean"])
@pytest.mark.parametrize(("dtype", "lr"), SMALL)
def test_steps_too_small_to_show_in_the_residual_are_told_of_at_once(name, dtype, lr):
    model = network(dtype)
    with told(r"^0\.weight is leaving Stiefel .* without its constraint") as caught:
        train(model, FREE[name](model, lr), steps=2)
    assert len(caught) == 1


def test_another_librarys_optimizer_in_half_precision():
    model = network(torch.bfloat16)
    with told(r"^0\.weight is leaving Stiefel .* SignDescent"):
        train(model, SignDescent(model.parameters(), 1e-4))


def test_a_slow_drift_is_told_of_in_the_step_after_it_shows():
    model = network()
    optimizer, steps = SignDescent(model.parameters(), 2e-7), 0
    while stiefel.residuals(model)["0.weight"] <= 2e-5:
        train(model, optimizer, steps=1)
        steps += 1
    assert steps > 10
    with told(r"^0\.weight is not on Stiefel"):
        train(model, optimizer, steps=1)


def test_an_optimizer_that_keeps_the_constraint_in_its_own_way():
    model = network()
    train(model, SignDescent(model.parameters(), 0.05, retract=True), steps=10)
    assert orthogonality_error(model[0].weight) < 1e-6


@pytest.mark.parametrize("name", FREE)
@pytest.mark.parametrize(("dtype", "lr"), [SMALL[0], SMALL[3]])
def test_a_loop_that_projects_is_left_alone_until_it_stops(name, dtype, lr):
    model = network(dtype)
    optimizer = FREE[name](model, lr)
    train(model, optimizer, steps=10, after=lambda: stiefel.project_(model))
    with told(r"^0\.weight is (leaving|not on) Stiefel"):
        train(model, optimizer, steps=3)  # the first of them is taken on trust


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("by_hand", [False, True])
def test_projecting_in_a_step_hook(dtype, by_hand):
    model = stiefel.constrain(nn.Sequential(nn.Linear(4, 64)).to(dtype), "0.weight")
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    optimizer.register_step_post_hook(
        lambda *_: project_by_hand(model[0].weight) if by_hand else stiefel.project_(model) and None
    )
    train(model, optimizer, steps=10)
    assert orthogonality_error(model[0].weight) < 0.016


@pytest.mark.parametrize("name", FREE)
def test_projecting_between_the_backward_pass_and_the_step(name):
    model = network()
    optimizer = FREE[name](model, 0.05)
    with told(r"^0\.weight is off Stiefel in each forward pass.* straight after the step"):
        for _ in range(2):
            loss_of(model).backward()
            stiefel.project_(model)
            optimizer.step()


def test_projecting_once_after_the_steps_of_a_generator_and_its_critic():
    model = network()
    optimizers = [torch.optim.Adam(model[i].parameters(), 0.05) for i in (0, 2)]
    for _ in range(4):
        for optimizer in optimizers:
            train(model, optimizer, steps=1)
        stiefel.project_(model)
    assert orthogonality_error(model[0].weight) < 1e-5


def test_a_subclass_that_projects_a_weight_which_began_off_its_manifold():
    class Projecting(torch.optim.SGD):
        def step(self):
            super().step()
            stiefel.project_(model)

    model = network(torch.bfloat16)
    torch.optim.SGD(model.parameters())  # from now on, torch runs the hooks in its step too
    nn.init.normal_(model[0].weight)
    train(model, Projecting(model.parameters(), 0.1), steps=5)
    assert orthogonality_error(model[0].weight) < 0.016


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize("order", [1, -1])
def test_a_weight_that_a_second_optimizer_moves_by_no_more_than_is_mended(make, order):
    model = network()
    optimizers = [make(model), torch.optim.Adam(model.parameters(), 1e-6)]
    with told(r"^0\.weight is .* since Adam trains it .* leave it out of this one"):
        train(model, *optimizers[::order])


@pytest.mark.parametrize("project", [False, True])
def test_one_long_step_of_lbfgs(project):
    model, x = network(), torch.randn(8, 4)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=20)

    def closure():
        optimizer.zero_grad()
        (loss := (model(x) - x[:, :3]).square().mean()).backward()
        return loss

    optimizer.step(closure)
    if project:
        stiefel.project_(model)
    else:
        with told(r"^0\.weight is not on Stiefel .*: LBFGS can't keep .*minimize.*project_"):
            model(x)
    assert not nn.modules.module._global_forward_pre_hooks
    model(x)


def test_a_retraction_that_has_nothing_to_do_after_a_gradient_of_zero():
    layer = nn.Linear(2, 2, bias=False)
    nn.init.eye_(layer.weight)
    optimizer = torch.optim.SGD(stiefel.constrain(layer).parameters(), 0.1)
    for scale in (0, 0, 1, 1):
        optimizer.zero_grad()
        (scale * layer(torch.randn(2)).sum()).backward()
        optimizer.step()
        project_by_hand(layer.weight)
    assert orthogonality_error(layer.weight) < 1e-6


@pytest.mark.parametrize("enforced", [False, True])
def test_a_wrapper_answers_for_the_optimizer_within_it(enforced):
    from pytorch_optimizer import Lookahead

    model = network()
    inner = torch.optim.AdamW(model.parameters(), 5e-3)
    optimizer = Lookahead(stiefel.enforce(inner, model) if enforced else inner, k=5)
    train(model, optimizer, steps=5 if enforced else 1)
    with told(r"^0\.weight is not on Stiefel .*: Lookahead can't keep a constraint"):
        train(model, optimizer, steps=1)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_wrapper_that_only_passes_the_step_on(make):
    class Wrapper(torch.optim.Optimizer):
        def step(self):
            inner.step()

    model = network(torch.bfloat16)
    inner = make(model)
    train(model, Wrapper(model.parameters(), {}), steps=6)
    assert orthogonality_error(model[0].weight) < 0.016


def test_tracing_a_model_straight_after_lbfgs():
    model, x = network(), torch.randn(8, 4)
    torch.optim.LBFGS(model.parameters(), 0).step(lambda: model(x).sum())
    with warnings.catch_warnings(action="ignore"):  # tracing is deprecated
        traced = torch.jit.trace(model, x)
    torch.testing.assert_close(traced(x), model(x))


def test_a_weight_that_is_frozen_with_its_old_gradient_still_moves():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    train(model, optimizer, after=lambda: stiefel.project_(model))
    model[0].requires_grad_(False)
    with told(r"^0\.weight is not on Stiefel"):
        optimizer.step()
        optimizer.step()
