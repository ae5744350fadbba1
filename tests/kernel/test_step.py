"""The C++ kernel, on every instruction set of this machine, against the torch path."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stiefel
from stiefel._kernel import library, step
from stiefel._kernel.products import BlockedProducts
from stiefel.optim._step import back_ends
from stiefel.optim._step.fused import Fused
from tests.helpers import DTYPES, guarantee, orthogonality_error, point

NATIVE = library.module
pytestmark = pytest.mark.skipif(NATIVE is None, reason="the kernel is not built, or is off")
LEVELS = range(len(NATIVE.instruction_sets())) if NATIVE else []

RULES = {
    "plain": (stiefel.StiefelSGD, {}),
    "momentum": (stiefel.StiefelSGD, {"momentum": 0.9, "dampening": 0.2}),
    "nesterov": (stiefel.StiefelSGD, {"momentum": 0.8, "nesterov": True, "maximize": True}),
    "adam": (stiefel.StiefelAdam, {"maximize": True}),
    "amsgrad": (stiefel.StiefelAdam, {"amsgrad": True, "betas": (0.8, 0.5)}),
    "muon": (stiefel.StiefelMuon, {"maximize": True}),
    "muon-plain": (stiefel.StiefelMuon, {"nesterov": False}),
}
STRIDES = {
    "contiguous": lambda t: t.clone(),
    "transposed": lambda t: t.mT.clone(memory_format=torch.contiguous_format).mT,
    "gaps": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "offset": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "conjugated": lambda t: t.conj().clone().conj(),
}


def with_the_kernels_products(plan, operands, products=None):
    assert isinstance(products, BlockedProducts)
    return Fused(plan, operands, products)


def compare(level, shape, dtype, rule, count=1, strides="contiguous", metric="canonical", drift=0):
    optimizer, options = RULES[rule]
    dtype = dtype.to_real() if "muon" in rule else dtype  # torch takes complex Muon
    starts = [point(shape, dtype).detach() * (1 + drift) for _ in range(count)]
    grads = [[STRIDES[strides](torch.randn_like(x)) / k for x in starts] for k in (1, 2, 4)]
    runs = []
    for native in (NATIVE, None):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(library, "module", native)
            patch.setattr(library, "level", level)
            if native:  # the kernel must do the work itself
                patch.setattr(back_ends, "Fused", with_the_kernels_products)
                patch.setattr(library, "has_blocks", True)
                patch.setattr(library, "beats_blas", True)
            xs = [STRIDES[strides](x) for x in starts]
            opt = optimizer(xs, 0.02, manifold=stiefel.Stiefel(metric=metric), **options)
            for gs in grads:
                opt.step(grads=gs)
            runs.append((xs, opt.state_dict()["state"]))
    tolerance = guarantee(dtype)
    torch.testing.assert_close(*runs, rtol=10 * tolerance, atol=tolerance)
    assert max(map(orthogonality_error, runs[0][0])) <= tolerance


@pytest.mark.parametrize("level", LEVELS)
@settings(max_examples=120)
@given(
    batch=st.sampled_from([(), (1,), (3,), (15,), (17,), (2, 5), (33,)]),
    rows=st.integers(1, 40),
    columns=st.integers(1, 20),
    square=st.booleans(),
    dtype=st.sampled_from(DTYPES),
    rule=st.sampled_from(list(RULES)),
    count=st.integers(1, 3),
    strides=st.sampled_from(list(STRIDES)),
    metric=st.sampled_from(["canonical", "euclidean"]),
)
def test_awkward_sizes_strides_and_remainders(
    level, batch, rows, columns, square, dtype, rule, count, strides, metric
):
    torch.manual_seed(rows * 100 + columns)
    shape = (*batch, columns if square else rows, columns)
    compare(level, shape, dtype, rule, count, strides, metric)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(
    "shape", [(128, 128), (1031, 37), (67, 300), (3, 81, 81), (9, 300, 5), (9, 2, 131), (999, 3, 3)]
)
def test_large_matrices_on_any_number_of_threads(level, threads, shape):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        compare(level, shape, torch.float32, "adam")
        compare(level, shape, torch.complex128, "nesterov")
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("shape", [(224, 224), (3, 260, 199), (320, 700)])
@pytest.mark.parametrize("rule", ["adam", "muon"])
def test_the_most_columns(level, shape, rule):
    compare(level, shape, torch.float32, rule)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("n", [2, 3, 4])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rule", RULES)
def test_the_sizes_with_code_of_their_own(level, n, dtype, rule):
    compare(level, (21, n, n), dtype, rule)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("shape", [(50, 35), (20, 4, 4)])
def test_the_kernel_repairs_drift(level, shape):
    compare(level, shape, torch.complex64, "momentum", drift=2e-5)
    compare(level, shape, torch.float64, "momentum", drift=2e-12)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("threads", [1, 2, 6])
@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((131, 131), "contiguous"),
        ((290, 261), "transposed"),
        ((137, 1100), "contiguous"),
        ((3, 300, 129), "gaps"),
        ((2, 1, 140, 140), "offset"),
    ],
)
def test_blocked_products(monkeypatch, level, threads, shape, strides):
    monkeypatch.setattr(step, "_MOST_SINGLE_COLUMNS", (128,) * 3)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        compare(level, shape, torch.float32, "adam", strides=strides)
        compare(
            level, shape, torch.float64, "muon" if threads == 2 else "momentum", strides=strides
        )
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("level", LEVELS)
@settings(max_examples=60)
@given(
    sizes=st.tuples(*[st.sampled_from([1, 5, 6, 17, 64, 150, 263, 1030])] * 3),
    batch=st.sampled_from([(), (), (3,)]),
    layouts=st.tuples(*[st.sampled_from(["contiguous", "transposed", "offset"])] * 3),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_a_packed_product_is_torchs(monkeypatch, level, sizes, batch, layouts, dtype):
    monkeypatch.setattr(library, "level", level)
    m, n, k = sizes
    shapes = (m, min(k, 263)), (min(k, 263), n), (m, n)
    a, b, c = (
        STRIDES[layout](torch.randint(-9, 9, (*batch, *shape)).to(dtype))
        for layout, shape in zip(layouts, shapes, strict=True)
    )
    products = BlockedProducts(dtype)
    assert torch.equal(products.product(a, b, 2, c, -3), 2 * a @ b - 3 * c)
    assert torch.equal(products.gram(b), b.mT @ b)
    assert torch.equal(products.add_(c.clone(), a, b), c + a @ b)


def test_autograd_sees_the_change():
    x = point((5, 3))
    old = x.square().sum()
    stiefel.StiefelSGD([x], 0.1).step(grads=[torch.randn_like(x)])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        old.backward()
