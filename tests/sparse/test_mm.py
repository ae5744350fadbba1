import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import grad, gradcheck, gradgradcheck

from stiefel.sparse import _pattern, mm

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]
DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]
layouts = pytest.mark.parametrize("layout", LAYOUTS, ids=str)


def masked(m, n, density=0.4, **like):
    dense = torch.randn(m, n, **like)
    return dense * (torch.rand(m, n, device=dense.device) < density)


def assert_matches_dense(a, x):
    """The product and both gradients, against dense formulas in double precision."""
    a, x = a.detach().requires_grad_(), x.detach().requires_grad_()
    y = mm(a, x)
    g = torch.randn_like(y)
    d_a, d_x = grad(y, (a, x), g)
    wide = torch.promote_types(y.dtype, torch.float64)
    dense, xs, gs = (t.detach().to_dense().to(wide) for t in (a, x, g))
    tolerance = {"atol": 200 * torch.finfo(y.dtype).eps, "rtol": 0, "check_dtype": False}
    assert d_a.layout == a.layout
    torch.testing.assert_close(y, dense @ xs, **tolerance)
    torch.testing.assert_close(d_x, dense.mH @ gs, **tolerance)
    torch.testing.assert_close(d_a.to_dense(), (gs @ xs.mH) * (dense != 0), **tolerance)


@layouts
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 3, 20])
def test_product_and_gradients(layout, dtype, width, device):
    like = {"dtype": dtype, "device": device}
    assert_matches_dense(
        masked(9, 7, **like).to_sparse(layout=layout), torch.randn(7, width, **like)
    )


@given(
    st.integers(0, 8),
    st.integers(0, 8),
    st.sampled_from([0, 1, 2, 17]),
    st.sampled_from([0, 0.15, 1]),
    st.sampled_from(LAYOUTS),
    st.sampled_from(DTYPES),
)
def test_any_shape_with_empty_rows(device, m, n, width, density, layout, dtype):
    like = {"dtype": dtype, "device": device}
    a = masked(m, n, density, **like).to_sparse(layout=layout)
    assert_matches_dense(a, torch.randn(width, n, **like).mH)


def test_duplicates_add_up_and_get_one_gradient(device):
    a = torch.sparse_coo_tensor([[2, 0, 2, 1], [1, 1, 1, 0]], [1.0, 2, 3, 4], device=device)
    assert_matches_dense(a, torch.randn(2, 3, device=device))


def test_a_stored_zero_gets_a_gradient(device):
    a = torch.sparse_coo_tensor([[0], [1]], [0.0], (2, 2), device=device, requires_grad=True)
    mm(a, torch.tensor([3.0, 5.0], device=device)).sum().backward()
    assert a.grad.to_dense().tolist() == [[0, 5], [0, 0]]


@pytest.mark.parametrize("shape", [(7,), (2, 7, 3), (2, 3, 7, 1), (0, 7, 3)])
def test_vectors_and_batches(shape, device):
    a, x = masked(9, 7, device=device), torch.randn(shape, device=device)
    torch.testing.assert_close(mm(a.to_sparse_csr(), x), a @ x)


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        (torch.float64, torch.complex128, torch.complex128),
        (torch.int64, torch.float32, torch.float32),
        (torch.bfloat16, torch.bfloat16, torch.bfloat16),
        (torch.float32, torch.float16, torch.float32),
    ],
)
def test_dtypes_promote(left, right, result, device):
    a = (10 * masked(9, 7, device=device)).to(left)
    x = torch.randn(7, 3, dtype=right, device=device)
    expected = (a.to(torch.complex128) @ x.to(torch.complex128)).real.to(result)
    torch.testing.assert_close(mm(a.to_sparse(), x).real, expected.real)


@pytest.mark.parametrize("width", [1, 3, 20])
def test_autocast_keeps_the_precision(width, device):
    a, x = masked(9, 7, device=device).to_sparse_csr(), torch.randn(7, width, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert_matches_dense(a, x)


@layouts
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_gradcheck_and_gradgradcheck(layout, dtype, device):
    dense = masked(4, 3, 0.6, dtype=dtype, device=device)
    a = dense.to_sparse(layout=layout).requires_grad_()
    x = torch.randn(3, 2, dtype=dtype, device=device, requires_grad=True)
    assert gradcheck(mm, (a, x), masked=True, nondet_tol=1e-12)
    assert gradgradcheck(lambda x: mm(a, x), (x,), nondet_tol=1e-12)
    if layout == torch.sparse_coo:  # torch can check no other layout to second order
        assert torch.sparse.as_sparse_gradcheck(gradgradcheck)(mm, (a, x), nondet_tol=1e-12)


@layouts
@pytest.mark.parametrize("along", ["dense", "own pattern", "another pattern"])
def test_hessian_product_in_both_arguments(layout, along, device):
    like = {"dtype": torch.complex128, "device": device}
    dense = masked(5, 4, **like).requires_grad_()
    mask, x = dense != 0, torch.randn(4, 2, **like).requires_grad_()
    u, v = masked(5, 4, 0.7, **like), torch.randn(4, 2, **like)

    def hessian(product, a, u):
        first = grad(product(a, x).abs().pow(4).sum(), (a, x), create_graph=True)
        return [h.to_dense() for h in grad(first, (a, x), (u, v))]

    a = dense.detach().to_sparse(layout=layout).requires_grad_()
    u = dense.detach() * 1j if along == "own pattern" else u
    found = hessian(mm, a, u if along == "dense" else u.to_sparse(layout=layout))
    torch.testing.assert_close(found, hessian(lambda a, x: (a * mask) @ x, dense, u))


@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=str)
def test_gradients_accumulate_over_uses_and_batches(layout, device):
    dense = masked(6, 6, device=device).requires_grad_()
    a = dense.detach().to_sparse(layout=layout).requires_grad_()
    for x in torch.randn(3, 6, 2, device=device):
        mm(a, mm(a, x)).square().sum().backward()
        (dense @ (dense @ x)).square().sum().backward()
    torch.testing.assert_close(a.grad.to_dense(), dense.grad * (dense != 0))


@layouts
def test_nothing_is_dense(layout, device):
    n = 10**6  # a dense matrix would take 4 TB
    indices = torch.tensor([[0, 5, n - 1], [3, n - 1, 0]], device=device)
    a = torch.sparse_coo_tensor(indices, torch.ones(3, device=device), (n, n)).coalesce()
    a = a.to_sparse(layout=layout).requires_grad_()
    x = torch.ones(n, 1, device=device, requires_grad=True)
    first = grad(mm(a, x).square().sum() / 2, (a, x), create_graph=True)
    second = grad(first, (a, x), (a.detach(), x.detach()))
    assert second[0].to_sparse_coo().coalesce().values().tolist() == [3, 3, 3]
    assert second[1].sum() == 9


@pytest.fixture
def builds(monkeypatch):
    """Weak references to every pattern that gets built."""
    made, init = [], _pattern.Pattern.__init__

    def recording(self, *args):
        init(self, *args)
        made.append(weakref.ref(self))

    monkeypatch.setattr(_pattern.Pattern, "__init__", recording)
    return made


@layouts
def test_the_set_up_is_done_once_and_freed_with_the_tensor(layout, builds, device):
    a = masked(6, 5, device=device).to_sparse(layout=layout).requires_grad_()
    x = torch.randn(5, 2, device=device, requires_grad=True)
    gc.disable()  # it must not wait for the cycle collector
    try:
        for _ in range(3):
            grad(mm(a, x).sum(), (a, x))
            a.detach().values().mul_(2)
            torch.testing.assert_close(mm(a.detach(), x), a.detach().to_dense() @ x)
        assert len(builds) == 2  # the pattern and its transpose
        del a
        assert [pattern() for pattern in builds] == [None, None]
    finally:
        gc.enable()


@layouts
def test_a_new_pattern_written_in_place_is_seen(layout, device):
    dense, x = masked(6, 6, device=device), torch.randn(6, 2, device=device)
    a = dense.to_sparse(layout=layout)
    mm(a, x)
    a.copy_(dense.flip(0, 1).to_sparse(layout=layout))
    torch.testing.assert_close(mm(a, x), dense.flip(0, 1) @ x)


def test_coalescing_and_transposing_in_place_are_seen(device):
    a = torch.sparse_coo_tensor([[1, 0, 1], [0, 0, 0]], [1.0, 2, 3], (2, 2), device=device)
    x = torch.eye(2, device=device)
    assert mm(a, x).tolist() == [[2, 0], [4, 0]]
    assert mm(a.copy_(a.coalesce()), x).tolist() == [[2, 0], [4, 0]]
    assert mm(a.t_(), x).tolist() == [[2, 4], [0, 0]]


def test_index_memory_reused_for_another_matrix(device):
    indices, x = torch.tensor([[0], [1]], device=device), torch.eye(2, device=device)
    assert mm(torch.sparse_coo_tensor(indices, x[0, :1], (2, 2)), x).tolist() == [[0, 1], [0, 0]]
    indices[0] = 1
    assert mm(torch.sparse_coo_tensor(indices, x[0, :1], (2, 2)), x).tolist() == [[0, 0], [0, 1]]


def test_a_step_between_forward_and_backward_raises(device):
    a = masked(4, 4, device=device).to_sparse_csr().requires_grad_()
    y = mm(a, torch.randn(4, 2, device=device, requires_grad=True))
    a.detach().values().mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_inference_mode_then_training(device):
    a, x = masked(6, 5, device=device).to_sparse_csr(), torch.randn(5, 2, device=device)
    with torch.inference_mode():
        torch.testing.assert_close(mm(a, x), mm(a.to_dense().to_sparse(), x))
    assert_matches_dense(a, x)


def test_the_result_may_be_changed_in_place(device):
    dense = masked(6, 5, device=device)
    for width in (1, 3, 20):
        x = torch.randn(5, width, device=device, requires_grad=True)
        found = grad(mm(dense.to_sparse(), x).relu_().sum(), x)
        torch.testing.assert_close(found, grad((dense @ x).relu().sum(), x))


def test_under_torch_compile(device):
    dense, x = masked(6, 5, device=device), torch.randn(5, 2, device=device)
    a = dense.to_sparse_csr()
    compiled = torch.compile(lambda x: mm(a, x.sin()).cos(), backend="eager")
    torch.testing.assert_close(compiled(x), (dense @ x.sin()).cos())


def coo(rows, columns):
    return torch.sparse_coo_tensor([rows, columns], [1.0], (2, 3), check_invariants=False)


def csr(crow, col, values=(1.0,)):
    return torch.sparse_csr_tensor(crow, col, list(values), (2, 3), check_invariants=False)


@pytest.mark.parametrize(
    ("a", "x", "message"),
    [
        (lambda: coo([2], [0]), torch.ones(3), "row index 2 is out of range for 2 rows"),
        (lambda: coo([0], [-1]), torch.ones(3), "column index -1 is out of range"),
        (lambda: csr([0, 1, 1], [10**12]), torch.ones(3), "column index 1000000000000"),
        (lambda: csr([0, 7, 1], [0]), torch.ones(3), "rise from 0 to 1"),
        (lambda: csr([0, 1], [0]), torch.ones(3), "must be 3 integers"),
        (lambda: coo([0], [0]), torch.ones(2, 3), "x needs 3 rows"),
        (lambda: coo([0], [0]), torch.ones(3, device="meta"), "a is on cpu and x on meta"),
        (lambda: coo([0], [0]), torch.ones(3).to_sparse(), "to_dense"),
        (lambda: coo([0], [0]).long(), torch.ones(3).long(), "floating-point"),
        (lambda: torch.ones(2, 3), torch.ones(3), "to_sparse_csr"),
        (lambda: torch.ones(2, 3).to_sparse(1), torch.ones(3), "1 sparse dimensions"),
    ],
)
def test_bad_input(a, x, message):
    with pytest.raises(ValueError, match=message):
        mm(a(), x)


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc], ids=str)
def test_a_matrix_built_from_values_that_need_a_gradient(layout, device):
    dtype = torch.float64  # torch's constructor takes no complex values that need a gradient
    indices = [torch.tensor(i, device=device) for i in ([0, 2, 2, 3], [0, 2, 1])]
    v, x = (torch.randn(s, dtype=dtype, device=device, requires_grad=True) for s in (3, (3, 2)))

    def build(v):
        return torch.sparse_compressed_tensor(*indices, v * 2, (3, 3), layout=layout, device=device)

    assert gradcheck(lambda v, x: mm(build(v), x), (v, x), nondet_tol=1e-12)
    assert gradgradcheck(lambda v, x: mm(build(v), x), (v, x), nondet_tol=1e-12)
    a = build(v)
    (own,) = grad(mm(a, x).abs().sum(), a)
    torch.testing.assert_close(2 * own.values(), grad(mm(build(v), x).abs().sum(), v)[0])


def test_a_built_matrix_keeps_its_other_gradients(device):
    v, places = torch.ones(2, device=device, requires_grad=True), torch.arange(3, device=device)
    x = torch.tensor([2.0, 3.0], device=device)
    seen = []
    for watched in (False, True):
        a = torch.sparse_csr_tensor(places, places[:2], v, (2, 2), device=device)
        if watched:
            a.register_hook(seen.append)
        v.grad = None
        (mm(a, x).sum() + a.to_dense().sum()).backward()
        assert v.grad.tolist() == [3, 4]
    assert seen[0].to_dense().diagonal().tolist() == [3, 4]


def test_the_gradient_of_a_built_matrix_is_never_dense(device):
    n = 10**6  # 4 TB as a dense matrix
    v, places = torch.ones(n, device=device, requires_grad=True), torch.arange(n + 1, device=device)
    a = torch.sparse_csr_tensor(places, places[:n], v, (n, n), device=device)
    mm(a, torch.ones(n, 2, device=device)).sum().backward()
    assert (v.grad == 2).all()
