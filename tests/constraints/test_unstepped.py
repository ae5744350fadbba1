"""The guard, for a constrained weight that no optimizer steps."""

import copy
import pickle
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import stiefel
from stiefel.constraints import _listener
from stiefel.constraints._marks import mark_of
from tests.constraints.guarded import OPTIMIZERS, loss_of, network, told, train
from tests.helpers import orthogonality_error

# Loading the compiler, in whichever test comes first, warns of torch's own use of scripting.
pytestmark = pytest.mark.filterwarnings("error", "ignore:.*torch.jit.script:DeprecationWarning")


def descend(model, how, steps, after=lambda: None):
    params = list(model.parameters())
    for _ in range(steps):
        if how == "autograd.grad":
            grads = torch.autograd.grad(loss_of(model), params)
        else:
            model.zero_grad()
            loss_of(model).backward()
            grads = [p.grad for p in params]
        with torch.no_grad():
            for p, grad in zip(params, grads, strict=True):
                (p.data if how == ".data" else p).sub_(grad, alpha=0.1)
        after()


def assigned(model):
    model.load_state_dict(network().state_dict(), assign=True)
    return model


def initialised_anew(model):
    for param in model.to_empty(device="cpu").parameters():
        nn.init.normal_(param)
    return stiefel.project_(model)


@pytest.mark.parametrize("how", ["in place", ".data", "autograd.grad"])
@pytest.mark.parametrize(
    "prepare",
    [
        lambda model: model,
        copy.deepcopy,
        assigned,
        initialised_anew,
        lambda model: stiefel.project_(model.double()),
        lambda model: copy.deepcopy(model.requires_grad_(False)).requires_grad_(),
        lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    ],
)
def test_updates_by_hand(how, prepare):
    model = prepare(network())
    descend(model, how, 5, after=lambda: stiefel.project_(model))
    with told(r"^0\.weight is not on Stiefel .* by hand.*project_") as caught:
        descend(model, how, 2)
        loss_of(model).backward()
    assert [warning.filename for warning in caught] == [__file__]
    descend(model, how, 3)


def test_a_retraction_by_hand_beside_an_optimizer_of_the_free_parameters():
    model, manifold = network(), stiefel.Stiefel()
    weight, start = model[0].weight, model[0].weight.detach().clone()

    def retract():
        weight.data = manifold.project(weight.data - 0.1 * weight.grad)

    train(model, torch.optim.SGD(model[2].parameters()), steps=10, after=retract)
    assert orthogonality_error(weight) < 1e-5 < (weight - start).abs().max()


def test_a_gradient_off_the_manifold_as_sam_takes_it():
    model = network()
    optimizer, weight = stiefel.StiefelAdamW(model), model[0].weight
    for _ in range(3):
        (ascent,) = torch.autograd.grad(loss_of(model), weight)
        start = weight.detach().clone()
        weight.data += ascent
        loss_of(model).backward()
        weight.data.copy_(start)
        optimizer.step()
    assert orthogonality_error(weight) < 1e-5


@pytest.mark.parametrize(("has_stepped", "capturable"), [(0, False), (1, False), (0, True)])
def test_an_optimizer_that_is_left_out_of_the_loop(has_stepped, capturable):
    model = network()
    forgotten = stiefel.StiefelSGD([model[0].weight], 0.1, capturable=capturable)
    train(model, forgotten, steps=3 * has_stepped)
    optimizer = torch.optim.Adam(model[2].parameters())
    train(model, optimizer, steps=127)  # it may only be waiting for its turn
    with told(r"^0\.weight is not being trained.* step the optimizer that has it"):
        train(model, optimizer, steps=1)


def test_a_generator_that_waits_for_five_steps_of_its_critic():
    model = network()
    critic, generator = (torch.optim.Adam(model[i].parameters(), 0.05) for i in (2, 0))
    train(model, critic, steps=5)
    with told(r"^0\.weight is not on Stiefel.* Adam") as caught:
        for _ in range(2):
            train(model, generator, steps=1)
            train(model, critic, steps=5)
    assert len(caught) == 1


def test_a_weight_that_was_missed_is_told_of_again_when_it_trains_free():
    model = network()
    with told("is not being trained.* add_param_group"):
        train(model, optimizer := torch.optim.Adam(model[2].parameters()))
    train(model, optimizer, steps=5)
    optimizer.add_param_group({"params": model[0].weight})
    with told(r"^0\.weight is not on Stiefel"):
        train(model, optimizer)


@pytest.mark.parametrize("make", [*OPTIMIZERS, lambda model: torch.optim.SGD(model.parameters())])
@pytest.mark.parametrize("to_none", [True, False])
def test_gradients_that_are_cleared_before_the_step(make, to_none):
    model = network()
    optimizer = make(model)
    with told(r"^0\.weight is not being trained, since its gradient is gone"):
        for _ in range(2):
            loss_of(model).backward()
            model[0].zero_grad(to_none)
            optimizer.step()


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize(("how", "steps"), [("in place", 3), ("autograd.grad", 3), (".data", 35)])
def test_updates_by_hand_after_an_optimizer(make, how, steps):
    model = network()
    train(model, optimizer := make(model))
    descend(model, how, 70, after=lambda: stiefel.project_(model))
    train(model, optimizer)
    with told(r"^0\.weight is not on Stiefel .* by hand"):
        descend(model, how, steps)


def test_accumulating_gradients_seldom_reads_the_weight(monkeypatch):
    model, sums, checksum = network(), [], _listener.checksum
    train(model, optimizer := stiefel.StiefelAdamW(model))
    monkeypatch.setattr(_listener, "checksum", lambda w: sums.append(1) or checksum(w))
    for batches, reads in [(1, 0), (31, 0), (100, 8), (100, 0), (4, 0), (100, 0)]:
        sums.clear()
        train(model, steps=batches)
        optimizer.step()
        assert len(sums) == reads


def test_a_new_optimizer_of_the_input_in_each_step_reads_no_weight(monkeypatch):
    model = network()
    train(model, optimizer := stiefel.StiefelAdamW(model))
    monkeypatch.setattr(_listener, "checksum", lambda weight: pytest.fail("it was read"))
    for _ in range(4):
        attack = torch.optim.Adam([x := torch.randn(8, 4, requires_grad=True)])
        for _ in range(5):
            model(x).sum().backward()
            attack.step()
        train(model, optimizer, steps=1)


@pytest.mark.parametrize("order", [1, -1])
def test_an_unrelated_optimizer_does_not_take_the_warning_away(order):
    model, other = network(), torch.zeros(3)
    train(model.eval(), stiefel.StiefelAdamW(model))
    other.grad = torch.ones(3)
    optimizers = [torch.optim.SGD([other]), torch.optim.SGD(model[2].parameters())]
    with told(r"^0\.weight is not being trained"):
        train(model, *optimizers[::order])


def test_an_average_is_not_blamed_on_the_optimizer_of_a_weight_of_its_shape():
    model, critic = network(), nn.Linear(4, 6)
    average = torch.optim.swa_utils.AveragedModel(model)
    optimizers = stiefel.StiefelAdamW(model, 0.1), torch.optim.Adam(critic.parameters())
    train(model, *optimizers, steps=6, after=lambda: average.update_parameters(model))
    assert stiefel.residuals(average)["module.0.weight"] > 1e-3


@pytest.mark.parametrize("frozen", [False, True])
def test_a_model_in_eight_bits_beside_another_that_trains(frozen):
    small = network().to(torch.float8_e4m3fn).requires_grad_(not frozen)
    model = stiefel.unconstrain(network())
    train(model, torch.optim.SGD(model.parameters()), steps=3)
    assert small[0].weight.grad is None


@pytest.fixture
def swapping():
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize("then", ["nothing", "step", "unconstrain"])
def test_a_users_own_hook_runs_after_the_weight_was_swapped(swapping, then):
    model = network().double()
    if then == "step":
        train(stiefel.project_(model), stiefel.StiefelAdamW(model))
    elif then == "unconstrain":
        stiefel.unconstrain(model)
    handle = model[0].weight.register_hook(torch.zeros_like)
    train(model, steps=1)
    assert not model[0].weight.grad.any() and model[0].bias.grad.any()
    assert b"stiefel" not in pickle.dumps(handle)


def test_updates_by_hand_after_a_load_that_swaps(swapping):
    model = network()
    model.load_state_dict(network().state_dict())
    with told("by hand"):
        descend(model, ".data", 3)


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize("early", [False, True])
def test_freezing_a_model_between_its_phases_as_stylegan_does(make, early):
    model = network()
    optimizer, start = make(model), model[0].weight.detach().clone()
    model.requires_grad_(False)
    with told(r"^0\.weight is not being trained.* after the step") if early else nullcontext():
        for _ in range(2):
            optimizer.zero_grad()
            loss_of(model.requires_grad_(True)).backward()
            model.requires_grad_(not early)
            optimizer.step()
            model.requires_grad_(False)
    assert torch.equal(model[0].weight, start) == early


def test_a_weight_that_is_left_out_of_a_training_step_that_is_compiled_whole():
    model = network()
    optimizer = torch.optim.SGD(model[2].parameters())

    @torch.compile(backend="eager")
    def step():
        loss_of(model).backward()
        optimizer.step()

    with told(r"^0\.weight is not being trained"):
        step(), step()


def test_a_weight_that_is_left_out_of_a_new_optimizer_in_each_step():
    model = network()
    with told(r"^0\.weight is not being trained"):
        for _ in range(2):
            train(model, torch.optim.SGD(model[2].parameters()), steps=1)


def test_a_weight_that_a_given_loss_depends_on_and_its_optimizer_lacks():
    model = stiefel.constrain(network(), "2.weight")
    optimizer = stiefel.StiefelAdamW(model[2])
    with told(r"^0\.weight is not being trained"):
        for _ in range(2):
            optimizer.step(loss=loss_of(model))


@pytest.mark.parametrize("order", [1, -1])
def test_optimizers_that_take_turns_with_a_backward_pass_each(order):
    model = network()
    optimizers = [torch.optim.SGD([p]) for p in model.parameters() if p is not model[0].weight]
    optimizers.append(stiefel.StiefelSGD([model[0].weight], 0.1))
    for optimizer in optimizers[::order] * 4:
        train(model, optimizer, steps=1)
        copy.deepcopy(model)  # after which each guard searches again
    assert model[0].weight.grad is not None


@pytest.mark.parametrize(
    "make", [*OPTIMIZERS, lambda model: torch.optim.SGD(model[2].parameters())]
)
def test_a_head_in_a_module_of_its_own_that_was_forgotten(make):
    body, head = stiefel.constrain(network(), "0.weight"), stiefel.nn.OrthogonalLinear(3, 2)
    body[0].requires_grad_(make in OPTIMIZERS)
    optimizer = make(body)
    with told("OrthogonalLinear's weight is not being trained"):
        for _ in range(2):
            head(body(torch.randn(8, 4))).square().sum().backward()
            optimizer.step()


def test_a_backbone_that_was_loaded_in_eval_mode_under_a_head_of_its_own():
    backbone, head = network().eval(), nn.Linear(3, 1)
    optimizer = torch.optim.Adam(head.parameters())
    with told(r"^0\.weight is not being trained"):
        for _ in range(2):
            head(backbone(torch.randn(8, 4))).sum().backward()
            optimizer.step()


def test_a_reloaded_model_that_is_in_eval_mode():
    model = network()
    train(model, optimizer := stiefel.StiefelAdamW(model))
    optimizer.zero_grad()
    with told(r"^0\.weight is not being trained"):
        train(copy.deepcopy(model).eval(), optimizer)


def test_an_input_that_is_optimized_for_a_trained_model_in_eval_mode():
    model, x = network(), torch.randn(8, 4, requires_grad=True)
    train(model.eval(), stiefel.StiefelAdamW(model))
    optimizer = torch.optim.Adam([x])
    for _ in range(5):
        model(x).sum().backward()
        optimizer.step()
    assert mark_of(model[0].weight).listener is None


@pytest.mark.parametrize("given", ["loss", "grads"])
def test_a_late_layer_when_the_step_is_given_its_gradients(given):
    model = network()
    optimizer, params = stiefel.StiefelAdamW(model), list(model.parameters())
    model.append(stiefel.nn.OrthogonalLinear(3, 2))
    with told(r"^3\.weight is not being trained"):
        for _ in range(2):
            loss = loss_of(model)
            optimizer.step(
                **{given: loss if given == "loss" else torch.autograd.grad(loss, params)}
            )


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_weight_has_one_hook_which_rests_while_it_is_stepped(make):
    model = network()
    for _ in range(3):
        stiefel.constrain(model, "0.weight", gain=1 + torch.rand(()))
    assert len(model[0].weight._backward_hooks) == 1
    train(model, make(model), torch.optim.SGD([torch.zeros(1)]))
    assert mark_of(model[0].weight).listener is None
    assert not stiefel.unconstrain(model)[0].weight._backward_hooks


def test_a_step_that_is_all_in_a_graph_counts_as_a_step():
    model = network()
    optimizer = stiefel.StiefelSGD([model[0].weight], 0.1, capturable=True)
    step = torch.compile(optimizer.step, backend="eager", fullgraph=True)
    for _ in range(2):
        train(model, torch.optim.SGD(model[2].parameters()), steps=3, after=step)
    assert not model[0].weight._backward_hooks


def test_the_hook_allows_every_kind_of_derivative():
    layer = stiefel.constrain(nn.Linear(3, 4, bias=False).double())
    x = torch.randn(2, 3, dtype=torch.float64)
    rows = torch.eye(8, dtype=torch.float64).view(8, 2, 4)
    for _ in range(2):
        (jacobian,) = torch.autograd.grad(layer(x), layer.weight, rows, is_grads_batched=True)
        (first,) = torch.autograd.grad(layer(x).square().sum(), layer.weight, create_graph=True)
        (second,) = torch.autograd.grad(first.sum(), layer.weight)
    torch.testing.assert_close(jacobian, rows.mT @ x)
    torch.testing.assert_close(second, 2 * torch.ones(4, 3).double() @ x.T @ x)


def test_the_hook_does_not_break_compiled_autograd():
    model = network()
    compiler = torch.compile(backend="eager", fullgraph=True)
    loss = loss_of(model)
    (expected,) = torch.autograd.grad(loss, model[0].weight, retain_graph=True)
    with (
        warnings.catch_warnings(action="ignore"),
        torch._dynamo.compiled_autograd._enable(compiler),
    ):
        loss.backward()
    torch.testing.assert_close(model[0].weight.grad, expected)
