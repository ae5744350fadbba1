"""What an accelerator needs. Fake CUDA tensors raise on any read and on any stray CPU tensor."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import stiefel
from stiefel import Euclidean, Grassmann, SpecialOrthogonal, Stiefel
from stiefel._base import devices
from stiefel._numerics import linalg
from stiefel.optim._step import guard
from stiefel.optim._step.accelerated import Accelerated
from tests.helpers import DTYPES, dense_cayley, exact, guarantee, orthogonality_error, point

OPTIMIZERS = {
    "sgd": lambda params, lr=0.1, **options: stiefel.StiefelSGD(params, lr, 0.9, **options),
    "nesterov": lambda params, **options: stiefel.StiefelSGD(
        params, 0.1, 0.9, 0, 0, True, **options
    ),
    "adam": lambda params, lr=0.1, **options: stiefel.StiefelAdamW(params, lr, **options),
    "muon": lambda params, lr=0.1, **options: stiefel.StiefelMuon(params, lr, **options),
}
MOST_CALLS = {"sgd": 30, "nesterov": 30, "adam": 42, "muon": 70}
each_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)
each_mode = pytest.mark.parametrize("capturable", [False, True])
# These wait for the device or loop over a batch inside torch, where fake tensors can't show it.
SLOW = ("svd", "eig", "inv", "lu_", "_solve_ex", "_qr", "matrix_exp", "logdet")


class Calls(TorchDispatchMode):
    """The names of the operations that aren't views, and the dtypes of their results."""

    def __init__(self):
        super().__init__()
        self.names, self.dtypes, self.multiplications = [], set(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not (
            function.is_view or function.namespace != "aten" or "_unsafe_view" in str(function)
        ):
            self.names.append(function.overloadpacket.__name__)
            self.dtypes |= {t.dtype.to_real() for t in tree_leaves(result) if torch.is_tensor(t)}
            if self.names[-1].rstrip("_") in ("mm", "bmm", "addmm", "baddbmm"):
                self.multiplications += args[-2].numel() * args[-1].shape[-1]
        return result

    def require_quick(self):
        assert not [name for name in self.names if any(part in name for part in SLOW)]
        assert torch.float64 not in self.dtypes


@pytest.fixture
def reads(monkeypatch):
    """The device of each read."""
    found, read = [], guard.read

    def counted(probes):
        found.extend({probe.device.type for probe in probes})
        return read(probes)

    monkeypatch.setattr(guard, "read", counted)
    return found


def second_step(name, shapes, dtype=torch.float32, device="cuda", tensor_lr=False, **options):
    with FakeTensorMode():
        xs = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
        grads = [torch.empty_like(x) for x in xs]
        rate = {"lr": torch.empty((), device=device)} if tensor_lr else {}
        opt = OPTIMIZERS[name](xs, **rate, **options)
        opt.step(grads=grads)
        with Calls() as calls:
            opt.step(grads=grads)
    tensors = [t for state in opt.state.values() for t in state.values() if torch.is_tensor(t)]
    assert {t.device.type for t in tensors} == {device}
    return calls


@each_optimizer
@each_mode
@pytest.mark.parametrize(
    ("count", "shape"),
    [
        (1, (1024, 64)),
        (1, (4096, 4096)),
        (1, (50_257, 768)),
        (1, (512, 4608)),
        (1, (65_536, 3, 3)),
        (32, (64, 64)),
        (3, (12, 333, 64)),
    ],
)
def test_a_step_is_a_few_quick_calls_and_one_read(reads, name, capturable, count, shape):
    calls = second_step(name, [shape] * count, capturable=capturable)
    calls.require_quick()
    assert reads == ([] if capturable else ["cuda"] * 2)
    assert len(calls.names) + len(reads) // 2 <= MOST_CALLS[name] * (1 + capturable), calls.names


@pytest.mark.parametrize("name", ["sgd", "adam", "muon"])
@each_mode
@pytest.mark.parametrize(
    "options",
    [
        {"manifold": Grassmann()},
        {"manifold": SpecialOrthogonal()},
        {"manifold": Stiefel(metric="euclidean")},
        {"dtype": torch.float64},
        {"tensor_lr": True},
    ],
    ids=str,
)
def test_so_it_is_with_other_settings(name, capturable, options):
    shape = (300, 300) if options.get("manifold") == SpecialOrthogonal() else (1000, 300)
    calls = second_step(name, [shape] * 2, capturable=capturable, **options)
    if "dtype" not in options:
        calls.require_quick()
    assert len(calls.names) + (not capturable) <= MOST_CALLS[name] * (1 + capturable), calls.names


@pytest.mark.parametrize("name", ["sgd", "muon"])
@each_mode
@pytest.mark.parametrize("retraction", ["qr", "polar", "exp"])
def test_no_retraction_needs_a_slow_call(name, capturable, retraction):
    options = {"manifold": Stiefel(retraction), "capturable": capturable}
    second_step(name, [(200, 40)] * 2, torch.complex64, **options).require_quick()


@each_optimizer
@each_mode
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_free_parameters_step_together(name, capturable, dtype):
    shapes = [(1 + i, 1000) for i in range(150)]
    calls = second_step(name, shapes, dtype, manifold=Euclidean(), capturable=capturable)
    assert len(calls.names) + 1 <= 40 * (1 + capturable), calls.names


@each_optimizer
@pytest.mark.parametrize("retraction", ["cayley", "qr", "polar", "exp"])
def test_the_stable_form_stays_on_the_device(monkeypatch, reads, name, retraction):
    monkeypatch.setattr(Accelerated, "accepts", lambda *_: False)
    second_step(name, [(6, 3)] * 2, manifold=Stiefel(retraction))
    assert reads == ["cuda"] * 3  # the first step has read the health up front


@pytest.mark.parametrize("kind", [Stiefel, Grassmann, SpecialOrthogonal])
@pytest.mark.parametrize("retraction", ["cayley", "qr", "polar", "exp"])
def test_retract_needs_no_slow_call(kind, retraction):
    with FakeTensorMode():
        x = torch.empty(32, 200, 200 if kind is SpecialOrthogonal else 64, device="cuda")
        with Calls() as calls:
            kind(retraction).retract(x, x)
    calls.require_quick()


@pytest.fixture
def emulated(monkeypatch):
    monkeypatch.setattr(devices, "emulated", True)
    monkeypatch.setattr(stiefel._kernel.library, "module", None)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(40, 40), (70, 20)])
@pytest.mark.parametrize(("angle", "count"), [(0.1, 1), (1.0, 2), (3.0, 2)])
def test_a_longer_step_reads_again(emulated, reads, device, dtype, shape, angle, count):
    x = point(shape, dtype, device).detach()
    start, g = exact(x), torch.randn_like(x)
    skew = exact(g) @ start.mH - start @ exact(g).mH
    lr = 2 * torch.tensor(angle / 2).tan().item() / torch.linalg.matrix_norm(skew, 2).item()
    expected = dense_cayley(start, exact(g), lr)
    retracted = Stiefel().retract(x, Stiefel().gradient(x, g) * -lr)
    stiefel.StiefelSGD([x], lr).step(grads=[g])
    for y in (x, retracted):
        torch.testing.assert_close(exact(y), expected, rtol=0, atol=guarantee(dtype) / 4)
    assert len(reads) == count or (angle == 3 and len(reads) == 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("shape", [(20_001, 3), (3000, 260), (20_001, 260)])
def test_the_defect_of_flat_columns_needs_no_double_precision(device, dtype, shape):
    """Each column is constant in two parts, so that a plain sum's roundings all fall one way."""
    n, p = shape
    cuts = torch.linspace(0, 0.9 * n, p).long()
    steps = (torch.arange(n)[:, None] >= cuts).double()
    x = torch.linalg.qr(steps).Q.to(device, dtype) * (1j**0.5 if dtype.is_complex else 1)
    with Calls() as calls:
        found = linalg.narrow_defect(x)
    calls.require_quick()
    torch.testing.assert_close(
        exact(found), exact(x).mH @ exact(x) - torch.eye(p), rtol=0, atol=2e-6
    )


@pytest.mark.parametrize("rank", [1, 5, 48])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_muon_needs_no_factorization_at_any_rank(monkeypatch, device, rank, dtype):
    start = point((150, 48), dtype, device).detach()
    scales = torch.logspace(0, -1.5, rank, device=device)
    g = torch.randn_like(start[:, :rank]) * scales @ torch.randn_like(start[:rank])
    monkeypatch.setattr(devices, "emulated", True)
    monkeypatch.setattr(stiefel._kernel.library, "module", None)
    x = start.clone()
    stiefel.StiefelMuon([x], 1e-2).step(grads=[g])
    skew = exact(g) @ exact(start).mH - exact(start) @ exact(g).mH
    values = torch.linalg.svdvals(skew)
    direction = (exact(start) - exact(x)) / 1e-2
    assert torch.linalg.matrix_norm(direction, 2) <= 1.1
    assert (direction.conj() * exact(g)).sum().real >= 0.9 * values.sum() / 2
    assert orthogonality_error(x) <= 1e-5


class LikeMps(Calls):
    """Refuses what MPS lacks."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(function, types, args, kwargs)
        made = [t for t in tree_leaves(result) if torch.is_tensor(t) and t.device.type == "meta"]
        assert not any(t.dtype.to_real() == torch.float64 for t in made), function
        assert not (made and any(part in str(function) for part in SLOW)), function
        return result


@each_optimizer
@pytest.mark.parametrize("mode", ["trusted", "refused", "capturable"])
def test_mps_gets_only_what_it_has(monkeypatch, name, mode):
    monkeypatch.setattr(devices, "_MPS", "meta")  # torch can't fake MPS where it isn't built in
    monkeypatch.setattr(guard, "_require", lambda *_: None)  # which reads values
    if mode == "refused":
        monkeypatch.setattr(Accelerated, "accepts", lambda *_: False)
    with FakeTensorMode(), LikeMps():
        for manifold, shape in [(Stiefel(), (300, 7)), (SpecialOrthogonal(), (2, 90, 90))]:
            x = manifold.project(manifold.random(shape, device="meta"))
            opt = OPTIMIZERS[name]([x], manifold=manifold, capturable=mode == "capturable")
            for _ in range(2):
                opt.step(grads=[x.clone()])
            assert (x.device.type, x.dtype) == ("meta", torch.float32)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_double_precision_on_mps_names_dtype(dtype):
    with pytest.raises(ValueError, match=r"MPS has no torch.*set dtype to"):
        Stiefel().random(4, 2, dtype=dtype, device="mps")


@pytest.mark.parametrize(
    ("name", "lr", "capturable", "square", "tall"),
    [
        ("sgd", 0.1, False, 6, 5.75),
        ("adam", 5e-4, False, 6, 7.5),
        ("adam", 0.1, False, 7, 7.75),
        ("sgd", 0.1, True, 14, 10.5),
    ],
)
def test_the_arithmetic_of_a_step_in_products_like_its_gram_matrix(
    name, lr, capturable, square, tall
):
    for rows, expected in ((512, square), (2048, tall)):
        calls = second_step(name, [(rows, 512)], lr=lr, capturable=capturable)
        assert calls.multiplications == expected * rows * 512**2


@pytest.mark.parametrize("angle", [1e-3, 0.05, 0.14, 0.28, 0.6])
@pytest.mark.parametrize("rank", [1, 256])
def test_the_shorter_series_of_a_large_matrix_is_exact(emulated, device, rank, angle):
    x = point((256, 256), torch.float32, device).detach()
    start, g = exact(x), torch.randn_like(x[:, :rank]) @ torch.randn_like(x[:rank])
    skew = exact(g) @ start.mH - start @ exact(g).mH
    lr = angle / torch.linalg.matrix_norm(skew, 2).item()
    stiefel.StiefelSGD([x], lr).step(grads=[g])
    torch.testing.assert_close(exact(x), dense_cayley(start, exact(g), lr), rtol=0, atol=1e-6)
