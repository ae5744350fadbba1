"""The guard: what it tells of, and what it leaves alone."""

import copy
import gc
import io
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import stiefel
from stiefel.constraints import _looks, _marks
from tests.constraints.guarded import OPTIMIZERS, network, told, train

pytestmark = pytest.mark.filterwarnings("error")


def test_it_warns_once_at_the_users_line():
    model = network()
    with told(r"0\.weight is not on Stiefel .* SGD .* stiefel.enforce") as caught:
        train(model, torch.optim.SGD(model.parameters(), 0.1), steps=20)
        train(model, torch.optim.Adam(model.parameters()))
    assert [warning.filename for warning in caught] == [train.__code__.co_filename]


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_fault_that_comes_back_after_it_was_mended_is_told_of_again(make):
    model = network()
    for _ in range(2):
        with told(r"0\.weight is not on Stiefel"):
            train(model, torch.optim.SGD(model.parameters(), 0.1))
        train(model, make(stiefel.project_(model)))


def test_many_weights_share_one_warning():
    model = stiefel.constrain(network(), "*.weight")
    with told(r"0\.weight \(like 1 more, such as 2\.weight\)") as caught:
        train(model, torch.optim.SGD(model.parameters(), 0.1))
    assert len(caught) == 1


@pytest.mark.parametrize("change", ["unfrozen", "added", "constrained", "warmed up"])
def test_a_weight_that_begins_to_train_late_is_told_of_in_two_steps(change):
    model = network()
    weight = model[0].weight.requires_grad_(change not in ("unfrozen", "added"))
    if change == "constrained":
        stiefel.unconstrain(model)
    params = (model[2] if change == "added" else model).parameters()
    optimizer = torch.optim.SGD(params, 0 if change == "warmed up" else 0.1)
    train(model, optimizer, steps=37)
    weight.requires_grad_()
    optimizer.param_groups[0]["lr"] = 0.1
    if change == "added":
        optimizer.add_param_group({"params": [weight]})
    stiefel.constrain(model, "0.weight")
    with told(r"0\.weight is not on Stiefel"):
        train(model, optimizer)


def test_a_weight_that_is_trained_through_a_master_copy():
    model = network()
    masters = [p.detach().clone() for p in model.parameters()]
    optimizer = torch.optim.SGD(masters, 0.1)
    with told("the weight itself and not a copy"):
        for _ in range(2):
            model(torch.randn(8, 4)).sum().backward()
            for master, p in zip(masters, model.parameters(), strict=True):
                master.grad = p.grad
            optimizer.step()
            for master, p in zip(masters, model.parameters(), strict=True):
                p.data.copy_(master)


def test_an_optimizer_that_evaluates_the_loss_itself():
    model, x = network(), torch.randn(8, 4)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)

    def closure():
        (loss := model(x).square().mean()).backward()
        return loss

    with told("LBFGS trains it without"):
        for _ in range(2):
            optimizer.zero_grad()
            optimizer.step(closure)


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("enforced", [False, True])
def test_a_weight_that_was_replaced_under_its_optimizer(steps, enforced):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = stiefel.enforce(optimizer, model) if enforced else optimizer
    train(model, optimizer, steps=steps, after=lambda: stiefel.project_(model))
    model.load_state_dict(network().state_dict(), assign=True)
    with told(r"0\.weight is not being trained, since it was replaced"):
        train(model, optimizer)


def test_pruning_in_the_middle_of_training_with_our_optimizer():
    model = network()
    optimizer = stiefel.StiefelAdamW(model)
    train(model, optimizer, steps=5)
    prune.l1_unstructured(model[0], "weight", 0.5)
    with told(r"0\.weight is constrained and no longer a parameter"):
        train(model, optimizer)


@pytest.mark.parametrize(
    "wrap", [parametrizations.weight_norm, lambda m: prune.identity(m, "weight")]
)
def test_a_weight_that_is_no_longer_a_parameter(wrap):
    model, other = network(), nn.Linear(4, 3)
    wrap(model[0])
    train(other, torch.optim.SGD(other.parameters(), 0.1))
    with told(r"0\.weight is constrained and no longer a parameter"):
        train(model, torch.optim.SGD(model.parameters(), 0.1))


@pytest.mark.parametrize("ours", [False, True])
def test_a_weight_that_has_outlived_its_module(ours):
    model = torch.fx.symbolic_trace(nn.Sequential(stiefel.nn.OrthogonalLinear(4, 3), nn.Tanh()))
    gc.collect()
    optimizer = (
        stiefel.RiemannianSGD(model, 0.1) if ours else torch.optim.SGD(model.parameters(), 0.1)
    )
    with told(r"0\.weight is not on Stiefel .* call stiefel.constrain on the new model"):
        train(model, optimizer)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_constrained_layer_that_is_replaced_by_a_plain_one(make):
    model = stiefel.constrain(network(), "2.weight")
    model[2] = nn.Linear(6, 3)
    with told(r"2\.weight is not on Stiefel .* module that has been replaced"):
        train(model, make(model))
    model = stiefel.constrain(network(), "2.weight")
    stiefel.unconstrain(model, "2.weight")[2] = nn.Linear(6, 5)
    train(model, make(model), steps=4)
    stiefel.constrain(model, "2.weight")[2] = nn.Linear(6, 5)
    train(model, make(stiefel.unconstrain(model, "2.weight")), steps=4)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_layer_that_comes_after_the_optimizer(make):
    model = network()
    optimizer = make(model)
    model.append(stiefel.nn.OrthogonalLinear(3, 2))
    with told(r"3\.weight is not being trained, since neither"):
        train(model, optimizer)
    model.append(stiefel.nn.OrthogonalLinear(2, 2))
    train(model, optimizer, stiefel.StiefelSGD(model[4], 0.1), steps=3)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_late_layer_that_is_frozen_at_first(make):
    model = network()
    optimizer = make(model)
    model.append(stiefel.nn.OrthogonalLinear(3, 2).requires_grad_(False))
    train(model, optimizer, steps=5)
    model.requires_grad_()
    with told(r"3\.weight is not being trained"):
        train(model, optimizer)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_model_that_was_reloaded_under_its_optimizer(make):
    model = network()
    train(model, optimizer := make(model))
    optimizer.zero_grad()
    with told(r"0\.weight is not being trained"):
        train(copy.deepcopy(model), optimizer)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_reloaded_model_whose_old_weights_still_have_gradients(make):
    model = network()
    train(model, optimizer := make(model))
    model = copy.deepcopy(model)
    with told(r"0\.weight is not being trained"):
        train(model, optimizer)


def test_an_optimizer_that_was_stale_before_the_constraint():
    gc.collect()  # the models of other tests
    model = stiefel.unconstrain(network())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    with told(r"0\.weight is not being trained"):
        train(stiefel.constrain(model, "0.weight"), optimizer)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_an_optimizer_that_was_pickled_apart_from_its_model(make):
    model = network()
    model, optimizer = map(copy.deepcopy, (model, make(model)))
    with told("is not being trained"):
        train(model, optimizer)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_layer_that_waits_before_it_is_attached(make):
    model = network()
    optimizer, layer = make(model), stiefel.nn.OrthogonalLinear(3, 3)
    train(model, optimizer, steps=5)
    with told(r"3\.weight is not being trained"):
        train(model.append(layer), optimizer)


@pytest.mark.parametrize("ours", [False, True])
def test_a_weight_that_was_left_out_while_it_was_frozen(ours):
    model = stiefel.constrain(network(), "2.weight")
    model[0].requires_grad_(False)
    params = list(model[2].parameters())
    optimizer = stiefel.StiefelAdamW(params, module=model) if ours else torch.optim.SGD(params)
    train(model, stiefel.enforce(optimizer, model), steps=5)
    with told(r"^0\.weight is not being trained"):
        train(model.requires_grad_(True), optimizer)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_trained_teacher_and_a_round_trip_in_half_precision_are_no_faults(make):
    model = network()
    optimizer, teacher = make(model), copy.deepcopy(model)
    train(teacher, make(teacher))
    teacher.eval()
    with warnings.catch_warnings(action="error"):
        for _ in range(10):
            teacher(torch.ones(4)).sum().backward()
            train(model.half().float(), optimizer, steps=1)
    assert stiefel.residuals(model)["0.weight"] <= 1e-5


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_going_on_from_an_old_snapshot(make):
    model = network()
    optimizer, best = make(model), copy.deepcopy(model)
    train(model, optimizer, steps=5)
    with told(r"0\.weight is not being trained"):
        train(best, optimizer)


def test_a_weight_that_is_trained_through_a_detached_view():
    model = network()
    views = {name: p.detach().requires_grad_() for name, p in model.named_parameters()}
    optimizer = torch.optim.Adam(views.values(), 0.1)
    with told(r"0\.weight is not on Stiefel.*not a copy"):
        for _ in range(2):
            torch.func.functional_call(model, views, torch.randn(8, 4)).square().sum().backward()
            optimizer.step()


def test_a_branch_that_gets_its_first_gradient_late():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(70):
        model[2](torch.randn(6)).sum().backward()
        optimizer.step()
    with told(r"0\.weight is not on Stiefel"):
        train(model, optimizer)


def test_a_new_head_of_another_shape_is_free_and_a_resized_one_is_told_of():
    model = stiefel.constrain(network(), "2.weight")
    resized, fresh = copy.deepcopy(model), nn.Linear(6, 5)
    model[2] = copy.deepcopy(fresh)
    train(model, stiefel.StiefelAdamW(model))
    old, resized[2] = resized[2], fresh
    fresh.weight.data[:3] = old.weight
    with told(r"2\.weight is not on Stiefel"):
        train(resized, stiefel.StiefelAdamW(resized))


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_copy_of_a_model_whose_layer_was_replaced(make):
    model = stiefel.constrain(network(), "2.weight")
    other_head = copy.deepcopy(model)
    model[2], other_head[2] = nn.Linear(6, 3), nn.Linear(6, 5)
    twin, other_head = copy.deepcopy((copy.deepcopy(model), other_head))
    with told(r"2\.weight is not on Stiefel .* module that has been replaced"):
        train(twin, make(twin))
    train(other_head, make(other_head), steps=4)
    assert b"stiefel." not in pickle.dumps(twin[2])


def test_pickling_a_model_whose_layer_was_replaced():
    model = stiefel.constrain(network(), "2.weight")
    other_head = copy.deepcopy(model)
    model[2], other_head[2] = nn.Linear(6, 3), nn.Linear(6, 5)
    with told(r"^2\.weight is being saved free.*stiefel.constrain"):
        pickle.dumps(model)
    pickle.dumps((stiefel.constrain(model, "2.weight"), other_head))


def test_tying_a_constrained_weight_to_a_free_one_constrains_that():
    model = stiefel.constrain(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), "0.weight")
    train(model, optimizer := stiefel.enforce(torch.optim.SGD(model.parameters(), 0.1), model))
    model[0].weight = model[1].weight
    train(stiefel.project_(model), optimizer, steps=4)
    assert stiefel.residuals(model)["0.weight"] < 1e-5


def test_a_copy_of_a_layer_that_was_handed_a_constrained_weight():
    model, heir = network(), nn.Linear(4, 6)
    heir.weight = model[0].weight
    model._modules["0"] = heir  # as prepare_qat does
    twin = copy.deepcopy(model)
    with told(r"0\.weight is not on Stiefel .* module that has been replaced"):
        train(twin, torch.optim.SGD(twin.parameters(), 0.1))


@pytest.mark.parametrize("places", [(0, 1), (1, 0)])
def test_a_copy_of_a_weight_that_was_tied_later_is_kept(places):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    owner, other = (model[place] for place in places)
    other.weight = stiefel.constrain(owner).weight
    twin = copy.deepcopy(model)
    train(twin, stiefel.StiefelAdamW(twin), steps=4)
    assert max(stiefel.residuals(twin).values()) < 1e-5


def test_an_average_that_takes_the_state_at_every_step_is_told_of_once():
    model = network()
    average, optimizer = (
        copy.deepcopy(model).requires_grad_(False),
        stiefel.StiefelAdamW(model, 0.1),
    )

    def update():
        for mean, now in zip(average.state_dict().values(), model.parameters(), strict=True):
            mean.lerp_(now.detach(), 0.1)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        train(model, optimizer, steps=30, after=update)
    assert len(caught) == 1
    assert "0.weight is not on Stiefel" in str(caught[0].message)


def test_a_master_copy_that_takes_the_gradient_away():
    model = network()
    master = model[0].weight.detach().clone()
    optimizer = torch.optim.Adam([master], 0.1)
    with told(r"0\.weight is not on Stiefel.*not a copy"):
        for _ in range(2):
            model(torch.randn(8, 4)).square().sum().backward()
            master.grad, model[0].weight.grad = model[0].weight.grad, None
            optimizer.step()
            model[0].weight.data.copy_(master)


def test_a_weight_that_is_frozen_for_a_second_stage_is_no_fault():
    model = network()
    train(model, stiefel.StiefelAdamW(model))
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model[2].parameters())
    for _ in range(4):
        model(torch.randn(8, 4)).square().sum().backward()
        optimizer.step()
    assert model[0].weight.grad is not None  # from the first stage


def test_slicing_a_model_in_its_forward_pass_starts_no_search():
    model, before = network(), _marks.changes()
    for _ in range(3):
        model[:2](torch.ones(4))
    assert _marks.changes() == before


@pytest.mark.parametrize("enforced", [False, True])
def test_a_rotation_that_is_added_before_the_first_step_of_torchs_optimizer(enforced):
    model = network()
    optimizer = torch.optim.SGD(model[2].parameters())
    model[0].requires_grad_(False)
    stiefel.nn.rotate(model, "2")
    if enforced:
        optimizer.add_param_group({"params": model[0].weight})
        stiefel.enforce(optimizer, model)
    with told(r"^2\..* is not being trained.*freeze it"):
        train(model, optimizer)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_constrained_layer_that_is_replaced_under_its_optimizer(make):
    model = stiefel.constrain(network(), "2.weight")
    train(model, optimizer := make(model))
    model[2] = nn.Linear(6, 3)
    with told(r"^2\.weight is not being trained, since it was replaced"):
        train(model, optimizer)


def test_a_probe_on_the_features_of_a_trained_model_is_no_fault():
    model = network()
    train(model, stiefel.StiefelAdamW(model))
    features, optimizer = (
        model[0](torch.randn(8, 4)).detach(),
        torch.optim.Adam(model[2].parameters()),
    )
    for _ in range(4):
        model[2](features).square().sum().backward()
        optimizer.step()
    assert model[0].weight.grad is not None  # from its own training


@pytest.mark.parametrize("scale", [2, 1.002])
@pytest.mark.parametrize(
    "make", [*OPTIMIZERS, lambda model: torch.optim.SGD(model[2].parameters())]
)
def test_a_frozen_weight_that_is_off_its_manifold(make, scale):
    model = stiefel.constrain(network(), "2.weight")
    model[0].requires_grad_(False).bfloat16().float()
    train(model, make(model), steps=1)  # rounding is no fault
    stiefel.project_(model)[0].weight.mul_(scale)
    with told(r"^0\.weight is frozen and not on Stiefel.*project_"):
        train(model, make(model), steps=1)


def test_our_step_stops_asking_about_an_average():
    model = network()
    optimizer = stiefel.StiefelAdamW(model)
    average = torch.optim.swa_utils.AveragedModel(model)
    train(model, optimizer, steps=3, after=lambda: average.update_parameters(model))
    assert optimizer._guarded is not None


def test_tying_a_weight_to_one_that_is_trained_is_no_fault():
    model = stiefel.constrain(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), "*.weight")
    optimizer = stiefel.enforce(torch.optim.SGD(model.parameters(), 0.1), model)
    model[1].weight, start = model[0].weight, model[0].weight.detach().clone()
    train(model, optimizer, steps=3)
    assert not torch.equal(model[1].weight, start)


def test_an_optimizer_that_was_built_on_the_meta_device():
    with torch.device("meta"):
        model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.load_state_dict(network().state_dict(), assign=True)
    with told(r"0\.weight is not being trained"):
        train(model, optimizer)


def test_a_new_optimizer_for_each_step():
    model = network()
    for _ in range(3):
        train(model, torch.optim.SGD(model.parameters(), 0.1), steps=1)
        stiefel.project_(model)
    with told(r"0\.weight is not on Stiefel"):
        for _ in range(2):
            train(model, torch.optim.SGD(model.parameters(), 0.1), steps=1)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_scripted_layer_beside_a_constrained_one_trains(make):
    with warnings.catch_warnings(action="ignore"):  # scripting is deprecated
        model = network().append(torch.jit.script(nn.Linear(3, 2)))
    before = model[3].weight.detach().clone()
    train(model, make(model))
    assert not torch.equal(model[3].weight, before)


def test_enforce_says_nothing_of_an_optimizer_for_the_free_parameters():
    model = network()
    parts = [model[0].weight], [model[0].bias]
    train(model, *(stiefel.enforce(torch.optim.Adam(part), model) for part in parts))
    assert stiefel.residuals(model)["0.weight"] < 1e-5


def test_a_guarded_weight_can_be_swapped_and_saved():
    model = network()
    train(model, torch.optim.SGD(model.parameters(), 0))
    torch.save(model[0].weight, file := io.BytesIO())
    assert b"stiefel.constraints" not in file.getvalue()
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True), model[0].weight)
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.eye(6, 4)))
    assert torch.equal(model[0].weight, torch.eye(6, 4))


def test_it_is_silent_where_the_constraint_is_kept_in_another_way():
    model = network()
    average = torch.optim.swa_utils.AveragedModel(model)  # which leaves the manifold, untrained
    first, second = (torch.optim.Adam(model[i].parameters(), 0.05) for i in (0, 2))

    def by_hand():
        model[0].weight.data.copy_(torch.linalg.qr(model[0].weight.data).Q)
        average.update_parameters(model)

    train(model, second, first, second, steps=20, after=by_hand)
    train(model, stiefel.StiefelSGD([model[0].weight], 0.1), second, steps=20)
    train(stiefel.unconstrain(model), first, steps=5)
    assert stiefel.residuals(average)["module.0.weight"] > 1e-3


def test_it_takes_no_residual_in_our_own_step_or_in_a_loop_that_projects(monkeypatch):
    looks, residual_of = [], _looks.residual_of
    monkeypatch.setattr(_looks, "residual_of", lambda *a: looks.append(a) or residual_of(*a))
    model = network()
    train(model, stiefel.StiefelAdamW(model), steps=10)
    assert looks == []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    train(model, optimizer, steps=30, after=lambda: stiefel.project_(model))
    assert looks == []
    with told("is not on Stiefel"):
        train(model, optimizer)
    assert len(looks) == 1


def test_it_keeps_no_model_and_no_optimizer_alive():
    torch.optim.SGD(network().parameters(), 0.1)  # whose first call leaves torch's own garbage
    gc.disable()
    try:
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0)
        train(model, optimizer)
        references = list(map(weakref.ref, (model[0], model[0].weight, optimizer)))
        del model, optimizer
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()
