"""The forms that the arguments may take, and the errors for the rest."""

import numpy as np
import pytest
import torch

import stiefel
from stiefel import L1, Euclidean, SparseSupport, Sphere, Stiefel, minimize

from .cases import SMOOTH, brockett, hermitian, smooth, svd


@pytest.mark.parametrize("method", [*SMOOTH, "proximal"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_x0_and_gradients_are_left_alone(method, mode, device):
    weight = hermitian(5, device=device).requires_grad_()
    a = weight * weight  # a part of the graph that every call shares
    x0 = torch.nn.Parameter(torch.randn(2, 5, device=device).T)
    before = x0.detach().clone()
    with mode():
        result = minimize(lambda x: (x * (a @ x)).sum(), x0, method=method)
    assert result.fun == pytest.approx(torch.linalg.eigvalsh(a)[:2].sum().item(), rel=1e-5)
    assert torch.equal(x0, before)
    assert x0.grad is None and weight.grad is None
    assert (result.x.requires_grad, result.x.device, result.x.dtype) == (False, x0.device, x0.dtype)


def test_the_result_never_shares_memory_with_x0(device):
    x0 = torch.eye(3, device=device)
    minimize(torch.sum, x0, max_iter=0).x.zero_()
    assert x0.trace() == 3


def test_autocast_does_not_reach_the_objective(device):
    fun, x0, _, minimum = brockett(dtype=torch.float32, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert minimize(fun, x0).fun == pytest.approx(minimum.item(), rel=1e-5)


@smooth
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128, torch.float32], ids=str)
def test_numpy_in_and_out(method, dtype):
    a = hermitian(6, dtype=dtype).numpy()
    x0 = Stiefel().random(6, 2, dtype=dtype).numpy()[::-1]
    x0.flags.writeable = False
    buffer = np.empty_like(x0)

    def fun(x):
        assert type(x) is np.ndarray
        value = np.vdot(x, a @ x).real
        x[:] = 0
        return value

    result = minimize(fun, x0, method=method, jac=lambda x: np.matmul(2 * a, x, out=buffer))
    assert result.success
    assert (type(result.x), result.x.dtype) == (np.ndarray, x0.dtype)
    assert result.fun == pytest.approx(np.linalg.eigvalsh(a)[:2].sum(), rel=1e-5)


def test_numpy_tuples_with_every_function():
    a, seen = np.random.default_rng(0).normal(size=(6, 4)), set()

    def hessp(x, v):
        seen.update(map(type, (*x, *v)))
        return -a @ v[1], -a.T @ v[0]

    result = minimize(
        lambda u, v: (-np.vdot(u, a @ v), (-a @ v, -a.T @ u)),
        (np.eye(6, 2), np.eye(4, 2)),
        jac=True,
        hessp=hessp,
        precondition=lambda u, v, du, dv: (du, 2 * dv),
        callback=lambda state: seen.update(map(type, state.x)),
    )
    assert result.fun == pytest.approx(-np.linalg.svd(a)[1][:2].sum())
    assert seen == set(map(type, result.x)) == {np.ndarray}


def test_a_function_may_take_the_parts_or_their_tuple(device):
    fun, x0, _, minimum = svd(dtype=torch.float64, device=device)

    class Loss(torch.nn.Module):
        def forward(self, pair):
            return fun(*pair)

    for form in (lambda *x: fun(*x), lambda x: fun(*x), lambda x, f=fun: f(*x), Loss()):
        assert minimize(form, list(x0)).fun == pytest.approx(minimum.item())


@pytest.mark.parametrize("method", [*SMOOTH, "proximal"])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_sparse_x0_keeps_its_support(method, layout, device):
    mask = torch.ones(4, 4, dtype=torch.float64, device=device).tril()
    target, eye = torch.randn_like(mask), mask.diag().diag()

    def fun(x):
        return (stiefel.sparse.mm(x, eye) - target).square().sum()

    result = minimize(fun, mask.to_sparse(layout=layout), SparseSupport(), method=method)
    assert (result.success, result.x.layout) == (True, layout)
    torch.testing.assert_close(result.x.to_dense(), target * mask)


X = torch.eye(3, 2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fun": lambda x: x}, ValueError, r"real scalar, not shape \(3, 2\)"),
        ({"fun": lambda x: x.sum() * 1j}, TypeError, "real scalar, not a complex"),
        ({"fun": lambda x: None}, TypeError, "real scalar, not NoneType"),
        ({"fun": lambda x: (x.sum(), x)}, TypeError, "jac=True"),
        ({"fun": lambda x: x.sum().half()}, TypeError, "float32 or float64"),
        ({"fun": lambda x: x.sum().item()}, ValueError, "detached from x0"),
        ({"fun": lambda x: x.detach().sum()}, ValueError, "detached from x0"),
        ({"fun": lambda x: torch.ones((), requires_grad=True)}, ValueError, "detached from x0"),
        ({"fun": lambda u, v: u.sum(), "x0": (X, X)}, ValueError, r"detached from x0\[1\]"),
        ({"fun": 3}, TypeError, "fun must be a function"),
        ({"method": "newton"}, ValueError, "unknown method 'newton'.*lbfgs"),
        ({"method": "subgradient", "penalty": L1(1)}, ValueError, "can't use penalty=.*'proximal'"),
        ({"method": "bb", "precondition": max}, ValueError, "can't use precondition="),
        ({"method": "cg", "hessp": max}, ValueError, "can't use hessp=.*'trust-region'"),
        ({"precondition": lambda x, v: -v}, ValueError, "not positive definite"),
        ({"jac": lambda x: x.T}, ValueError, r"jac returned shape \(2, 3\)"),
        ({"jac": lambda x: x * 1j}, TypeError, "complex numbers for a real x0"),
        ({"jac": lambda x: None}, TypeError, "jac must return a tensor"),
        ({"jac": True}, TypeError, r"pair \(value, gradient\)"),
        ({"jac": "2-point"}, TypeError, "jac must be a function"),
        ({"x0": X.numpy()}, TypeError, "NumPy array.*jac="),
        ({"x0": X.long()}, TypeError, "dtype torch.int64"),
        ({"x0": X.half()}, TypeError, "single or double precision"),
        ({"x0": X * torch.nan}, ValueError, "NaN"),
        ({"x0": X.tolist()}, TypeError, "tensor or a NumPy array"),
        ({"x0": X.to_sparse()}, ValueError, "sparse"),
        ({"x0": X[:, 0]}, ValueError, "Sphere"),
        ({"x0": ()}, ValueError, "x0 is empty"),
        ({"x0": X[:0], "manifold": Euclidean()}, ValueError, "no entries"),
        ({"x0": (X, X.double())}, TypeError, "differ in type, precision or device"),
        ({"x0": (X, X), "manifold": (Sphere(),)}, ValueError, "make them match"),
        ({"manifold": (Sphere(), Sphere())}, ValueError, "x0 is not a tuple"),
        ({"manifold": Stiefel}, TypeError, "an instance"),
        ({"gtol": -1}, ValueError, "gtol must be at least 0"),
        ({"max_time": float("nan")}, ValueError, "max_time must be at least 0"),
        ({"max_iter": 1.5}, TypeError, "max_iter must be a whole number"),
        ({"restarts": None}, TypeError, "restarts must be a whole number"),
        ({"callback": 1}, TypeError, "callback must be a function"),
    ],
)
def test_bad_arguments_get_a_clear_error(arguments, error, message):
    with pytest.raises(error, match=message):
        minimize(**{"fun": torch.sum, "x0": X} | arguments)
