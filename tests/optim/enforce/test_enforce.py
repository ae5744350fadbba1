"""`enforce`: other people's optimizers keep the constraints."""

import copy
import io
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
import pytorch_optimizer
import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import stiefel
from stiefel import enforce
from tests.helpers import dense_cayley, exact, guarantee, orthogonality_error

REFUSED = {"LBFGS": "minimize", "SparseAdam": "dense"}
TORCH = [name for name in torch.optim.__all__ if name[0].isupper() and name != "Optimizer"]
OPTIMIZERS = {name: getattr(torch.optim, name) for name in TORCH if name not in REFUSED}
OPTIMIZERS |= {name: getattr(pytorch_optimizer, name) for name in ("Lion", "Lamb", "SOAP")}
each_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)


def network(device="cpu", dtype=torch.float32, seed=0, bias=True):
    torch.manual_seed(seed)
    sizes = [(6, 6), (6, 6), (6, 10), (10, 3), (3, 3)]
    model = nn.Sequential(*(nn.Linear(*size, bias, device, dtype) for size in sizes))
    stiefel.constrain(model, ["0.weight", "1.weight", "3.weight"])
    return stiefel.constrain(model, "2.weight", blocks=2)


def loss_of(model):
    weight = model[0].weight
    inputs = torch.linspace(-1, 2, 48).view(8, 6).square().sin().to(weight)
    return (model(inputs) - inputs[:, :3]).abs().square().mean()


def train(model, opt, steps):
    for _ in range(steps):
        opt.zero_grad()
        loss_of(model).backward()
        opt.step()


def build(name, model, **options):
    return enforce(OPTIMIZERS[name](model.parameters(), lr=0.02, **options), model)


def everything(model, opt):
    return copy.deepcopy([[[p, p.grad] for p in model.parameters()], opt.state_dict()["state"]])


@each_optimizer
def test_every_optimizer_descends_on_the_manifold(device, name):
    model = network(device, bias=name != "Muon")
    opt, start, first = build(name, model), copy.deepcopy(model), loss_of(model).item()
    for _ in range(20):
        train(model, opt, 1)
        assert max(orthogonality_error(model[i].weight) for i in (0, 1, 3)) <= 1e-5
    assert orthogonality_error(model[2].weight.view(2, 5, 6)) <= 1e-5
    assert loss_of(model) < first
    assert not any(map(torch.equal, model.parameters(), start.parameters()))
    assert len(opt.param_groups) == 1
    assert set(opt.state) <= set(model.parameters())


@pytest.mark.parametrize(("name", "advice"), REFUSED.items())
def test_those_that_cant_work_are_refused_by_name(name, advice):
    model = network()
    with pytest.raises(TypeError, match=f"{name} can't keep.*{advice}"):
        enforce(getattr(torch.optim, name)(model.parameters()), model)


def test_so_are_wrappers_that_move_the_weights_themselves():
    model = network()
    for opt in (
        pytorch_optimizer.Lookahead(torch.optim.SGD(model.parameters())),
        pytorch_optimizer.SAM(model.parameters(), torch.optim.SGD, lr=0.1),
        pytorch_optimizer.ScheduleFreeAdamW(model.parameters()),
    ):
        with pytest.raises(TypeError, match=f"{type(opt).__name__} can't keep"):
            enforce(opt, model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128])
def test_plain_sgd_is_the_cayley_step(path, device, dtype):
    model = network(device, dtype)
    other = copy.deepcopy(model)
    opt = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.3)
    assert enforce(enforce(opt, model), model) is opt
    loss_of(model).backward()
    expected = dense_cayley(exact(model[3].weight), exact(model[3].weight.grad), 0.1)
    opt.step()
    torch.testing.assert_close(exact(model[3].weight), expected, rtol=0, atol=guarantee(dtype))
    train(model, opt, 4)
    train(other, stiefel.StiefelSGD(other, 0.1, weight_decay=0.3), 5)
    torch.testing.assert_close(
        model.state_dict(), other.state_dict(), rtol=0, atol=guarantee(dtype)
    )


@pytest.mark.parametrize(
    "manifold",
    [
        stiefel.Grassmann(),
        stiefel.Sphere(),
        stiefel.Stiefel("qr", "euclidean"),
        stiefel.GeneralizedStiefel(torch.linspace(1, 2, 12).diag()),
        stiefel.SparseSupport(torch.ones(4, 3, 2, 2).tril()),
    ],
    ids=repr,
)
def test_other_manifolds_and_a_kernel_in_channels_last(device, manifold):
    conv = nn.Conv2d(3, 4, 2, device=device).to(memory_format=torch.channels_last)
    other = copy.deepcopy(stiefel.constrain(conv, manifold=manifold))
    opt = enforce(torch.optim.SGD(conv.parameters(), 0.1, fused=True), conv)
    reference = stiefel.RiemannianSGD(other, 0.1)
    for _ in range(3):
        for p, twin in zip(conv.parameters(), other.parameters(), strict=True):
            p.grad = twin.grad = torch.randn_like(p)
        opt.step(), reference.step()
    torch.testing.assert_close(conv.state_dict(), other.state_dict())


@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop", "Adafactor"])
def test_weight_decay_leaves_constrained_weights_alone(device, name):
    models = network(device), network(device)
    grads = [torch.randn_like(p) for p in models[0].parameters()]
    for model, decay in zip(models, (0, 0.5), strict=True):
        for p, g in zip(model.parameters(), grads, strict=True):
            p.grad = g
        opt = build(name, model, weight_decay=decay)
        opt.step()
        assert all(p.grad is g for p, g in zip(model.parameters(), grads, strict=True))
        assert opt.param_groups[0]["weight_decay"] == decay
    assert [torch.equal(a.weight, b.weight) for a, b in zip(*models, strict=True)] == [
        1,
        1,
        1,
        1,
        0,
    ]


@pytest.mark.parametrize("fault", ["0.weight", "4.bias", "off"])
def test_a_fault_changes_nothing(device, fault):
    model = network(device)
    opt = build("AdamW", model)
    train(model, opt, 2)
    if fault == "off":
        model[1].weight.detach().mul_(2)
        expected = pytest.raises(ValueError, match=r"1\.weight is not on Stiefel")
    else:
        model.get_parameter(fault).grad.view(-1)[1] = torch.nan
        expected = pytest.raises(FloatingPointError, match=f"gradient of {fault}")

    before = everything(model, opt)
    with expected:
        opt.step()
    torch.testing.assert_close(everything(model, opt), before, rtol=0, atol=0, equal_nan=True)


def reloaded(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adagrad", "NAdam", "Lion"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("loads_first", [False, True])
def test_a_resumed_run_is_bit_identical(device, name, dtype, loads_first):
    model, other = (network(device, dtype, seed, bias=False)[:4] for seed in range(2))
    opt, resumed = build(name, model), OPTIMIZERS[name](other.parameters())
    train(model, opt, 3)
    weights, state = reloaded((model.state_dict(), opt.state_dict()))
    other.load_state_dict(weights)
    if not loads_first:
        enforce(resumed, other)
    resumed.load_state_dict(state)
    enforce(resumed, other).load_state_dict(reloaded(resumed.state_dict()))
    train(model, opt, 3), train(other, resumed, 3)
    found, wanted = (
        [m.state_dict(), o.state_dict()["state"]] for m, o in [(other, resumed), (model, opt)]
    )
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_a_saved_half_precision_state_of_format_1_resumes():
    saved = torch.load(Path(__file__).parents[2] / "fixtures" / "enforced-v1.pt", weights_only=True)
    layer = stiefel.constrain(nn.Linear(3, 5, False, dtype=torch.bfloat16))
    layer.load_state_dict(saved["model"])
    opt = enforce(torch.optim.Adam(layer.parameters()), layer)
    opt.load_state_dict(saved["optimizer"])
    layer.weight.grad = saved["grad"]
    opt.step()
    torch.testing.assert_close(
        opt.state[layer.weight]["stiefel_master"], saved["later"], rtol=0, atol=1e-6
    )


def test_steps_too_small_for_half_precision_add_up_in_the_master(device):
    half = stiefel.constrain(nn.Linear(8, 20, False, device, torch.bfloat16))
    full = stiefel.project_(copy.deepcopy(half).float())
    start, g = full.weight.detach().clone(), torch.randn_like(half.weight)
    half.weight.grad, full.weight.grad = g, g.float()
    optimizers = [enforce(torch.optim.SGD(m.parameters(), 1e-4), m) for m in (half, full)]
    for opt in optimizers * 200:
        opt.step()
    master = optimizers[0].state[half.weight]["stiefel_master"]
    assert orthogonality_error(master) <= 1e-5
    assert torch.equal(master.bfloat16(), half.weight)
    assert (master - full.weight).norm() < 0.05 * (full.weight - start).norm()


def test_closures_schedulers_and_new_groups(device):
    model, other = network(device), network(device)
    optimizers = [enforce(torch.optim.Adam(m[0].parameters(), 0.01), m) for m in (model, other)]
    schedules = [torch.optim.lr_scheduler.OneCycleLR(optimizers[0], 0.05, total_steps=9)]
    schedules.append(torch.optim.lr_scheduler.OneCycleLR(optimizers[1], 0.05, total_steps=9))
    losses = []

    def closure():
        model.zero_grad()
        losses.append(loss_of(model))
        losses[-1].backward()
        return losses[-1]

    for step in range(4):
        found = optimizers[0].step(closure) if step % 2 else optimizers[0].step(closure=closure)
        assert found is losses[-1]
        other.zero_grad()
        train(other, optimizers[1], 1)
        for schedule in schedules:
            schedule.step()
    assert len(losses) == 4
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)
    optimizers[0].add_param_group({"params": [model[1].weight, model[4].weight]})
    stiefel.constrain(model[4])
    train(model, optimizers[0], 3)
    assert not torch.equal(model[1].weight, other[1].weight)
    assert max(stiefel.residuals(model).values()) <= 1e-5


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale", [False, True])
def test_a_grad_scaler_notices_nothing(device, fused, unscale):
    model, other = network(device), network(device)
    opt, scaler = build("AdamW", model, fused=fused), torch.amp.GradScaler(device.type, 1024.0)
    for factor in (torch.inf, 1, torch.inf, 1):
        opt.zero_grad()
        scaler.scale(loss_of(model) * factor).backward()
        if unscale:
            scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update()
    train(other, build("AdamW", other, fused=fused), 2)
    assert scaler.get_scale() == 256
    torch.testing.assert_close(model.state_dict(), other.state_dict())


class Doubling(torch.optim.SGD):
    """Calls its parent's step, which runs the hooks again, and can be interrupted."""

    interrupt = False

    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                p.grad = 2 * p.grad
        if self.interrupt:
            raise KeyboardInterrupt
        super().step()


def test_nested_and_interrupted_steps(device):
    model, other = network(device), network(device)
    reference = enforce(torch.optim.SGD(other.parameters(), 0.2), other)
    opt = enforce(Doubling(model.parameters(), 0.1), model)
    for saves in (False, True):
        opt.interrupt = True
        with pytest.raises(KeyboardInterrupt):
            train(model, opt, 1)
        assert not saves or len(opt.state_dict()["param_groups"]) == 1
        opt.interrupt = False
        train(model, opt, 2), train(other, reference, 2)
    torch.testing.assert_close(model.state_dict(), other.state_dict())


@pytest.mark.parametrize("kind", [torch.optim.SGD, Doubling])
@pytest.mark.parametrize("hooks", ["earlier", "later", "global"])
def test_hooks_see_the_real_weights_and_gradients_once(device, kind, hooks):
    model, other, seen, wanted = network(device), network(device), [], []
    torch.optim.SGD(model.parameters())  # which gives a subclass's parent its hooks too
    opt, reference = (kind(m.parameters(), 0.1, 0.9) for m in (model, other))
    enforce(reference, other)
    for _ in range(2):
        other.zero_grad()
        loss_of(other).backward()
        nn.utils.clip_grad_norm_(other.parameters(), 0.01)
        reference.step()
        wanted.append(everything(other, reference))

    def clip(optimizer, *_):
        (group,) = optimizer.param_groups
        nn.utils.clip_grad_norm_(group["params"], 0.01)

    def look(optimizer, *_):
        seen.append(everything(model, optimizer))

    if hooks != "earlier":
        enforce(opt, model)
    with ExitStack() as handles:
        if hooks == "global":
            handles.enter_context(register_optimizer_step_pre_hook(clip))
            handles.enter_context(register_optimizer_step_post_hook(look))
        else:
            opt.register_step_pre_hook(clip), opt.register_step_post_hook(look)
        train(model, enforce(opt, model), 2)
    torch.testing.assert_close(seen, wanted, rtol=0, atol=0)


def test_every_way_to_the_step_is_enforced_and_no_other_optimizer_is(device):
    class Fresh(torch.optim.SGD):  # whose step no earlier test has enforced
        def step(self):
            super().step()

    model, other, free = (network(device) for _ in range(3))
    opt = Fresh(model.parameters(), 0.1)
    ways = [opt.step, torch.compile(opt.step, backend="eager")]
    schedule = torch.optim.lr_scheduler.StepLR(opt, 100)
    enforce(opt, model)
    for step in [*ways, opt.step, torch.compile(opt.step, backend="eager")]:
        opt.zero_grad()
        loss_of(model).backward()
        step()
    schedule.step()
    train(other, stiefel.StiefelSGD(other, 0.1), 4)
    torch.testing.assert_close(model.state_dict(), other.state_dict())
    start = free[0].weight.detach().clone()
    train(free, Fresh(free.parameters(), 0.1), 1)
    torch.testing.assert_close(free[0].weight, start - 0.1 * free[0].weight.grad)


@pytest.mark.parametrize("whole", [True, False])
def test_ctrl_c_leaves_a_whole_step_and_an_error_none(device, whole):
    class Stopped(torch.optim.AdamW):
        def step(self):
            if not whole:
                raise KeyboardInterrupt
            super().step()
            signal.raise_signal(signal.SIGINT)

    model, other = network(device), network(device)
    opt, reference = enforce(Stopped(model.parameters(), 0.02), model), build("AdamW", other)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        train(model, opt, 1)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert len(opt.param_groups) == 1
    loss_of(other).backward()
    if whole:
        reference.step()
    torch.testing.assert_close(everything(model, opt), everything(other, reference), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", ["attached", "tied", "constrained", "resized", "swapped"])
def test_a_layer_that_changes_later_is_kept(device, dtype, change):
    model = network(device, dtype)
    layer, spare = stiefel.constrain(nn.Linear(3, 5, False, device, dtype)), copy.deepcopy(model[3])
    if change == "constrained":
        layer = model[4]
    elif change in ("resized", "swapped"):
        layer = model[3]
    loose = nn.Parameter(spare.weight.detach().clone())
    params = [*model.parameters(), *{"attached": [layer.weight], "tied": [loose]}.get(change, [])]
    opt = enforce(torch.optim.SGD(params, 0.1), model)
    train(model, opt, 2)
    if change == "attached":
        model.append(layer)
    elif change == "tied":
        layer = model[3]
        layer.weight = loose
    elif change == "constrained":
        stiefel.constrain(layer)
    elif change == "resized":
        layer.weight.grad = None
        layer.weight.data = stiefel.Stiefel().random(5, 10, device=device).to(dtype)
    else:
        layer.weight = nn.Parameter(layer.weight.detach().clone())
        opt.param_groups[0]["params"][:] = model.parameters()
    opt.zero_grad()
    opt.step()  # with no gradient at all
    start, layer.weight.grad = exact(layer.weight).clone(), torch.randn_like(layer.weight)
    opt.step()
    g, found = exact(layer.weight.grad), exact(layer.weight)
    if len(start) < len(start.T):
        start, g, found = start.T, g.T, found.T
    atol = 2 * torch.finfo(dtype).eps + 1e-5
    torch.testing.assert_close(found, dense_cayley(start, g, 0.1), rtol=0, atol=atol)


def test_a_frozen_weight_stays_and_a_freed_one_steps_as_in_torch(device):
    model = network(device, torch.bfloat16)
    opt = build("AdamW", model, fused=True)
    train(model, opt, 2)
    frozen = model[0].weight.requires_grad_(False).clone()  # with its last gradient
    stiefel.unconstrain(model[1])
    twin = model[1].weight.detach().clone()
    reference, twin.grad = torch.optim.AdamW([twin], 0.02, fused=True), model[1].weight.grad
    state = copy.deepcopy(opt.state[model[1].weight])
    reference.state[twin] = {k: t if k == "step" else t.bfloat16() for k, t in state.items()}
    opt.step(), reference.step()
    assert torch.equal(model[0].weight, frozen)
    assert torch.equal(model[1].weight, twin)


def test_float16_overflows_are_skipped_by_a_fused_optimizer(device):
    model, other = (network(device, torch.float16) for _ in range(2))
    opt, reference = (build("Adam", m, fused=True) for m in (model, other))
    scaler = torch.amp.GradScaler(device.type, 2.0**14)
    scaler.scale(torch.ones((), device=device))
    for overflows in (True, False, True, False):
        for p, twin in zip(model.parameters(), other.parameters(), strict=True):
            twin.grad = torch.randn_like(p).clamp(-1, 1) * (60_000 / scaler.get_scale())
            p.grad = twin.grad * scaler.get_scale()  # whose norm float16 can't hold
        if overflows:
            model[4].bias.grad[0] = torch.inf
        scaler.step(opt)
        scaler.update()
        if not overflows:
            reference.step()
            torch.testing.assert_close(everything(model, opt), everything(other, reference))


def test_deepspeed_is_refused_by_name_though_it_is_no_torch_optimizer():
    base = type("DeepSpeedOptimizer", (), {})
    with pytest.raises(TypeError, match=r"BF16_Optimizer can't.*DeepSpeed.*fully_shard"):
        enforce(type("BF16_Optimizer", (base,), {})(), network())


def test_mistakes_are_named():
    model = network()
    with pytest.warns(UserWarning, match="no constrained parameter of that Sequential"):
        enforce(torch.optim.SGD(network().parameters()), model)
    with pytest.raises(TypeError, match="takes the module"):
        enforce(torch.optim.SGD(model.parameters()), model.parameters())
    with pytest.raises(TypeError, match="expected a torch optimizer, not a Sequential"):
        enforce(model, model)
    with pytest.raises(ValueError, match=r"without the constraint of 0\.weight.*module="):
        enforce(stiefel.StiefelSGD(model.parameters(), 0.1, manifold=stiefel.Euclidean()), model)


@pytest.mark.parametrize("kind", [stiefel.StiefelSGD, stiefel.StiefelAdamW, stiefel.StiefelMuon])
def test_our_optimizers_take_a_trainers_groups(device, kind):
    def groups(model):
        weights = [layer.weight for layer in model]
        return [{"params": weights}, {"params": [layer.bias for layer in model], "lr": 0.0}]

    model, other = network(device), network(device)
    opt = enforce(kind(groups(model), 0.05, module=model, fused=True, foreach=False), model)
    opt.load_state_dict(reloaded(opt.state_dict()))
    for layer in other:
        layer.bias.requires_grad_(False)
    train(model, opt, 3), train(other, kind(other, 0.05), 3)
    torch.testing.assert_close(model.state_dict(), other.state_dict())
    with pytest.raises(ValueError, match="module=model"):
        kind(groups(model), 0.05)
    with pytest.raises(ValueError, match="parameter 0 is no parameter of that Sequential"):
        kind(groups(model), 0.05, module=other)


@pytest.mark.parametrize("name", ["LoRARite", "AdaBound"])
def test_an_optimizer_that_relies_on_its_groups_trains(name):
    model = torch.nn.Sequential(*(torch.nn.Linear(*n, bias=False) for n in ((6, 2), (2, 6))))
    start = stiefel.constrain(model, "0.weight")[0].weight.detach().clone()
    kind = getattr(pytest.importorskip("pytorch_optimizer"), name)
    optimizer = enforce(kind(model.parameters(), lr=1e-2), model)
    for _ in range(10):  # LoRARite skips the step of a large gradient
        (1e-3 * model(torch.randn(8, 6)).sin().sum()).backward()
        optimizer.step()
    assert (model[0].weight - start).abs().max() > 1e-3
    assert stiefel.residuals(model)["0.weight"] <= 1e-5


def test_an_optimizer_that_chooses_half_precision_for_its_momentum():
    model = stiefel.constrain(nn.Linear(4, 6).bfloat16())
    start = model.weight.detach().clone()
    optimizer = enforce(pytorch_optimizer.AdaFactor(model.parameters(), lr=0.1), model)
    for _ in range(20):
        model(torch.randn(8, 4).bfloat16()).sin().sum().backward()
        optimizer.step()
    assert orthogonality_error(optimizer.state[model.weight]["stiefel_master"]) <= 1e-5
    assert not torch.equal(model.weight, start)


def test_a_wrapper_without_torchs_hooks_is_refused():
    model = network()
    wrapper = pytest.importorskip("pytorch_optimizer").OrthoGrad(
        torch.optim.Adam(model.parameters())
    )
    with pytest.raises(TypeError, match=r"OrthoGrad can't keep.*enforce that one"):
        enforce(wrapper, model)
