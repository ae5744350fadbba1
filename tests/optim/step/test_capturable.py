"""`capturable=True`: steps that read nothing, in eager mode, in a CUDA graph and compiled."""

import copy
import math
import warnings

import pytest
import torch
from torch import nn

import stiefel
from stiefel import Stiefel, StiefelAdam, StiefelMuon, StiefelSGD
from stiefel.optim._step.skips import SkipWatch
from tests.helpers import DTYPES, dense_cayley, exact, guarantee, orthogonality_error, point

OPTIMIZERS = {
    "sgd": lambda params, lr=0.1, **options: StiefelSGD(params, lr, 0.9, 0.1, 0.1, **options),
    "adam": lambda params, lr=0.1, **options: StiefelAdam(params, lr, amsgrad=True, **options),
    "muon": lambda params, lr=0.1, **options: StiefelMuon(params, lr, weight_decay=0.1, **options),
}
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def network(device, dtype=torch.float32):
    layers = [stiefel.constrain(nn.Linear(4, 4, device=device, dtype=dtype)) for _ in range(2)]
    return nn.Sequential(*layers)


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_only_the_parameter_with_a_bad_gradient_is_skipped(device, make, dtype, value):
    model = network(device, dtype)
    other = copy.deepcopy(model)
    opt, reference = make(model, capturable=True), make(other, capturable=True)
    for bad in [(0, 3), (), (1, 2), ()]:
        grads = [torch.randn_like(p) for p in model.parameters()]
        reference.step(grads=[None if i in bad else g for i, g in enumerate(grads)])
        before = [p.detach().clone() for p in model.parameters()]
        for i in bad:
            grads[i].view(-1)[1] = value
        opt.step(grads=grads)
        for i, (p, old) in enumerate(zip(model.parameters(), before, strict=True)):
            assert torch.equal(p, old) == (i in bad)
    torch.testing.assert_close(model.state_dict(), other.state_dict())
    assert [int(opt.state[p]["step"]) for p in model.parameters()] == [3] * 4
    assert (opt.skipped_steps, reference.skipped_steps) == (4, 0)


@each_optimizer
def test_free_parameters_of_any_size_step_as_they_do_when_read(device, make):
    shapes = [(), (0, 3), (5,), (300, 300), (2, 3), (70_000,)]
    xs = [torch.randn(shape, device=device) for shape in shapes]
    ys = copy.deepcopy(xs)
    opt = make(xs, manifold=stiefel.Euclidean(), capturable=True)
    reference = make(ys, manifold=stiefel.Euclidean())
    for bad in (3, 2, None):
        grads = [torch.randn_like(x) for x in xs]
        reference.step(grads=[None if i == bad else g for i, g in enumerate(grads)])
        opt.step(grads=[g * math.nan if i == bad else g for i, g in enumerate(grads)])
    torch.testing.assert_close(xs, ys)


@pytest.mark.parametrize("manifold", [Stiefel(), stiefel.SpecialOrthogonal(), stiefel.Sphere()])
@pytest.mark.parametrize(("tracked", "factor"), [(True, 1.002), (False, 1.01), (False, 0.0)])
def test_a_weight_off_its_manifold_stays_and_is_counted(device, manifold, tracked, factor):
    xs = [manifold.random(5, 5, device=device) for _ in range(2)]
    opt = StiefelSGD(xs, 0.01, 0.9, manifold=manifold, capturable=True)
    opt.step(grads=[torch.randn_like(x) for x in xs])
    (xs[1] if tracked else xs[1].data).mul_(factor)
    before = copy.deepcopy(xs)
    for _ in range(3):
        opt.step(grads=[torch.randn_like(x) for x in xs])
    assert [torch.equal(*pair) for pair in zip(xs, before, strict=True)] == [False, True]
    assert opt.skipped_steps == 3
    xs[1].data.copy_(xs[0])
    opt.step(grads=[torch.randn_like(x) for x in xs])
    assert opt.skipped_steps == 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("lr", "sizes"), [(0.1, (2, 3, 1)), (1.0, (1, 8, 3))])
def test_muon_steps_from_a_rounded_weight(device, dtype, lr, sizes):
    conv = stiefel.constrain(nn.Conv2d(*sizes, bias=False, device=device))
    conv.to(torch.bfloat16 if dtype == torch.float32 else dtype).to(dtype)
    other = copy.deepcopy(conv)
    opt, reference = StiefelMuon(conv, lr, capturable=True), StiefelMuon(other, lr)
    g = torch.randn_like(conv.weight)
    opt.step(grads=[g]), reference.step(grads=[g])
    assert opt.skipped_steps == 0
    rounding = torch.finfo(torch.bfloat16).eps
    torch.testing.assert_close(conv.weight, other.weight, rtol=0, atol=2 * rounding)


@pytest.mark.parametrize(("start", "told_at"), [(1, 2), (30, 64)])
def test_a_run_of_skips_is_told_once_with_few_reads(monkeypatch, device, start, told_at):
    layer, reads, told, read = network(device)[0], [], {}, SkipWatch._send
    monkeypatch.setattr(SkipWatch, "_send", lambda *given: reads.append(None) or read(*given))
    opt = StiefelSGD(layer, 0.01, capturable=True)
    for step in range(1, 129):
        weight = torch.full_like(layer.weight, math.nan if step >= start else 1)
        bias = torch.full_like(layer.bias, 1 if step % 3 else math.nan)  # which is no run
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            opt.step(grads=[weight, bias])
            if device.type != "cpu":  # so that the counts have arrived by the next step
                torch.accelerator.synchronize()
        if caught:
            told[step] = str(caught[0].message)
    ((step, message),) = told.items()
    assert told_at <= step <= told_at + (device.type != "cpu")
    assert message.startswith("weight is not being trained")
    assert len(reads) == 7


def test_saving_tells_of_skips_that_no_look_has_seen(device):
    x = point((4, 2), torch.float32, device)
    opt = StiefelSGD([x], 0.1, capturable=True)
    for value in (1, 1, 1, math.nan, math.nan):
        opt.step(grads=[torch.full_like(x, value)])
    with pytest.warns(UserWarning, match="parameter 0 is not being trained"):
        opt.state_dict()


def test_a_reflection_stays_where_it_is(device):
    x = stiefel.SpecialOrthogonal().random(4, 4, device=device)
    opt = StiefelSGD([x], 0.1, manifold=stiefel.SpecialOrthogonal(), capturable=True)
    x[0].neg_()
    for _ in range(2):
        opt.step(grads=[torch.randn_like(x)])
    assert opt.skipped_steps == 2


def test_a_huge_gradient_of_a_free_parameter_does_what_it_does_in_torch(device):
    x, y = torch.ones(3, device=device), torch.ones(3)  # on CUDA, torch's own square overflows
    ours, theirs = (
        StiefelAdam([x], manifold=stiefel.Euclidean(), capturable=True),
        torch.optim.Adam([y]),
    )
    for size in (1e20, 1, 1):
        x.grad, y.grad = torch.full_like(x, size), torch.full_like(y, size)
        ours.step(), theirs.step()
    torch.testing.assert_close(x.cpu(), y)


def rate_for(x, g, angle):
    skew = exact(g) @ exact(x).mH - exact(x) @ exact(g).mH
    return 2 * math.tan(angle / 2) / torch.linalg.matrix_norm(skew, 2).item()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(64, 64), (300, 40), (9, 1)])
@pytest.mark.parametrize("spectrum", ["random", "flat", "one"])
def test_a_radian_is_exact_and_a_longer_turn_is_shortened(device, dtype, shape, spectrum):
    start = point(shape, dtype, device).detach()
    g = point(shape, dtype, device).detach() if spectrum == "flat" else torch.randn_like(start)
    g = g[:, :1] * g[:1] if spectrum == "one" else g
    ends = []
    for angle in (0.999, 2.5, 3.1415):
        ends.append(start.clone())
        opt = StiefelSGD([ends[-1]], rate_for(start, g, angle), capturable=True)
        opt.step(grads=[g])
        assert (opt.skipped_steps, opt.shortened_steps) == (0, angle > 1)
        assert orthogonality_error(ends[-1]) <= guarantee(dtype)
    expected = [dense_cayley(exact(start), exact(g), rate_for(start, g, a)) for a in (0.999, 1.4)]
    torch.testing.assert_close(exact(ends[0]), expected[0], rtol=0, atol=guarantee(dtype) / 4)
    torch.testing.assert_close(ends[1], ends[2])
    least, found, most = (
        (y - exact(start)).norm() for y in (expected[0], exact(ends[1]), expected[1])
    )
    assert least <= found <= most


@each_optimizer
@pytest.mark.parametrize("retraction", ["cayley", "qr", "polar", "exp"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("shape", [(130, 33), (3, 9, 9), (4, 11)])
def test_the_bound_holds_at_any_rate(device, make, retraction, dtype, shape):
    x = point(shape, dtype, device)
    for lr in (1e-3, 0.3, 1e4):
        opt = make([x], lr, manifold=Stiefel(retraction), capturable=True)
        noise = torch.randn_like(x)
        for g in (0 * noise, noise[..., :1] * noise[..., :1, :], x.detach(), 1e10 * noise):
            opt.step(grads=[g])
            assert orthogonality_error(x) <= guarantee(dtype)
        assert opt.skipped_steps == 0


@pytest.mark.parametrize("retraction", ["qr", "polar", "exp"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_radian_is_exact_for_every_retraction(device, retraction, dtype):
    manifold = Stiefel(retraction)
    x = point((50, 20), dtype, device).detach()
    g = torch.randn_like(x)
    v = manifold.gradient(exact(x), exact(g))
    lr = 0.999 * (1 if retraction == "exp" else math.tan(1)) / torch.linalg.matrix_norm(v, 2).item()
    expected = manifold.retract(exact(x), -lr * v)
    StiefelSGD([x], lr, manifold=manifold, capturable=True).step(grads=[g])
    torch.testing.assert_close(exact(x), expected, rtol=0, atol=guarantee(dtype) / 4)


@each_optimizer
def test_the_state_stays_where_a_graph_expects_it(device, make):
    model = network(device, torch.bfloat16)
    opt, addresses = make(model, capturable=True), []
    for _ in range(2):
        opt.step(grads=[torch.randn_like(p) for p in model.parameters()])
        addresses.append([t.data_ptr() for state in opt.state.values() for t in state.values()])
    assert addresses[0] == addresses[1]


def groups(device, shapes, manifold):
    free = [torch.randn(shape, device=device) for shape in [(5,), (3, 4), (300, 300)]]
    xs = [manifold.random(shape, device=device) for shape in shapes]
    return [{"params": xs, "manifold": manifold}, {"params": free, "manifold": stiefel.Euclidean()}]


def parameters(opt):
    return [p for group in opt.param_groups for p in group["params"]]


@each_optimizer
@pytest.mark.parametrize(
    ("shapes", "manifold"),
    [
        ([(64, 64)] * 32, Stiefel()),
        ([(256, 256)] * 2, stiefel.SpecialOrthogonal()),
        ([(300, 70), (300, 70), (3, 40, 90)], stiefel.Grassmann()),
        *(([(100, 64)] * 32, Stiefel(retraction)) for retraction in ("qr", "polar", "exp")),
    ],
)
def test_a_cuda_graph_replays_the_step(device, make, shapes, manifold):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")
    given, lr = groups(device, shapes, manifold), torch.tensor(2e-3, device=device)
    reference, opt = make(copy.deepcopy(given), lr), make(given, lr, capturable=True)
    grads = [torch.randn_like(p) for p in parameters(opt)]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        opt.step(grads=grads)
    torch.cuda.current_stream().wait_stream(stream)
    reference.step(grads=grads)
    with torch.cuda.graph(graph):
        opt.step(grads=grads)
    for _ in range(3):
        lr.mul_(0.8)
        graph.replay()
        reference.step(grads=grads)
    torch.testing.assert_close(parameters(opt), parameters(reference), rtol=0, atol=2e-5)
    assert max(map(orthogonality_error, given[0]["params"])) <= 1e-5
    grads[0].fill_(math.nan)
    graph.replay()
    assert (opt.skipped_steps, opt.shortened_steps) == (1, 0)


@pytest.fixture
def compiler():
    torch.compiler.reset()
    with torch.compiler.set_stance("default"):
        yield
    torch.compiler.reset()


def compare_compiled(make, given, backend, device):
    lr = torch.tensor(0.01, device=device)
    reference, opt = (make(g, lr, capturable=True) for g in (copy.deepcopy(given), given))
    step = torch.compile(opt.step, fullgraph=True, backend=backend)
    for i, scale in enumerate([1, math.nan, 1e3, 1]):
        for p, twin in zip(parameters(opt), parameters(reference), strict=True):
            p.grad = twin.grad = torch.randn_like(p) * (scale if p.shape[0] in (5, 200) else 1)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            step()
        reference.step()
        lr.mul_(0.9)
    torch.testing.assert_close(parameters(opt), parameters(reference), rtol=1e-5, atol=2e-5)
    states = (o.state_dict()["state"] for o in (opt, reference))
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-2)
    assert max(map(orthogonality_error, given[0]["params"])) <= 1e-5
    assert opt.skipped_steps == reference.skipped_steps == 3
    assert opt.shortened_steps == reference.shortened_steps
    parameters(opt)[0].grad.fill_(math.nan)
    with pytest.warns(UserWarning, match="parameter 0 is not being trained"):
        for _ in range(20):
            step()


@each_optimizer
def test_the_step_compiles_with_no_graph_break(compiler, device, make):
    given = groups(device, [(200, 9), (200, 9), (2, 6, 6), (4, 7)], Stiefel())
    compare_compiled(make, given, "aot_eager", device)


def test_an_optimizer_built_from_a_module_compiles_whole(compiler, device):
    ends = []
    for compiles in (False, True):
        torch.manual_seed(0)
        layer = stiefel.constrain(torch.nn.Linear(4, 6, device=device), "weight")
        opt = stiefel.StiefelAdamW(layer, 1e-2, capturable=True)
        step = torch.compile(opt.step, fullgraph=True, backend="eager") if compiles else opt.step
        layer(torch.randn(3, 4, device=device)).sin().sum().backward()
        step()
        step()
        ends.append(layer.state_dict())
    torch.testing.assert_close(*ends)


def test_inductor_matches_the_eager_step(compiler, device):
    compare_compiled(
        OPTIMIZERS["adam"], groups(device, [(200, 9)] * 2, Stiefel()), "inductor", device
    )


def test_a_compiled_step_ignores_lowered_precision(compiler, device):
    x, graphs = point((200, 64), torch.float32, device), []
    x.grad = torch.randn_like(x)

    def backend(graph, inputs):
        return torch._dynamo.backends.common.aot_autograd(
            fw_compiler=lambda graph, _: graphs.append(graph.code) or graph
        )(graph, inputs)

    torch.set_float32_matmul_precision("medium")
    try:
        opt = StiefelSGD([x], 0.01, 0.9, capturable=True)
        torch.compile(opt.step, fullgraph=True, backend=backend)()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert "exact_product" in graphs[0]
    assert "mm" not in graphs[0]
    assert (opt.skipped_steps, int(opt.state[x]["step"])) == (0, 1)
    assert orthogonality_error(x) <= 1e-5


def test_a_step_that_may_read_runs_outside_the_graph(compiler, device):
    x = point((6, 3), torch.float32, device)
    x.grad = torch.full_like(x, math.nan)
    opt = StiefelSGD([x], 0.1)
    with pytest.raises(FloatingPointError, match="gradient of parameter 0"):
        torch.compile(opt.step, backend="eager")()
    assert not opt.param_groups[0]["capturable"]


@pytest.mark.parametrize("kind", ["complex", "mask", "generalized"])
def test_what_the_compiler_cant_take_runs_outside_the_graph(compiler, device, kind):
    manifold = {
        "complex": Stiefel(),
        "mask": stiefel.SparseSupport(torch.ones(6, 3).tril()),
        "generalized": stiefel.GeneralizedStiefel(2 * torch.eye(6)),
    }[kind]
    x = manifold.random(6, 3, dtype=torch.cfloat if kind == "complex" else None, device=device)
    y = x.clone()
    x.grad = y.grad = torch.randn_like(x)
    torch.compile(StiefelSGD([x], 0.1, manifold=manifold, capturable=True).step)()
    StiefelSGD([y], 0.1, manifold=manifold, capturable=True).step()
    assert torch.equal(x, y)
