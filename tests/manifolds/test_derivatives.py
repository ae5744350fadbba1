"""Every method's derivatives against finite differences, and under torch.func's transforms."""

from functools import partial

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, vmap

from stiefel import (
    Euclidean,
    GeneralizedStiefel,
    Grassmann,
    SparseSupport,
    SpecialOrthogonal,
    Sphere,
    Stiefel,
)
from stiefel._numerics import roots

REAL, COMPLEX = torch.float64, torch.complex128
B = torch.diag(torch.arange(1.0, 5)).double() + 0.3
CASES = {
    "tall": (Stiefel(), (5, 2), REAL),
    "short, complex": (Stiefel("exp"), (3, 2), COMPLEX),
    "wide, euclidean": (Stiefel("exp", "euclidean"), (2, 4), REAL),
    "complex, euclidean": (Stiefel("polar", "euclidean"), (2, 1), COMPLEX),
    "unitary": (Stiefel("qr"), (2, 2), COMPLEX),
    "SO(3)": (SpecialOrthogonal("polar"), (3, 3), REAL),
    "SO(4)": (SpecialOrthogonal("exp"), (4, 4), REAL),
    "grassmann": (Grassmann("qr"), (5, 2), REAL),
    "grassmann, complex": (Grassmann(), (2, 3), COMPLEX),
    "generalized": (GeneralizedStiefel(B[:3, :3]), (3, 1), COMPLEX),
    "sparse B": (GeneralizedStiefel(B.to_sparse()), (2, 4), REAL),
    "sphere": (Sphere(), (4,), REAL),
    "oblique": (Sphere(0), (3, 2), COMPLEX),
    "euclidean": (Euclidean(), (2, 3), COMPLEX),
    "mask": (SparseSupport(torch.eye(2, 3)), (2, 3), REAL),
}
METHODS = "project residual tangent gradient inner retract transport weingarten equations".split()  # noqa: SIM905
GEODESIC = ["exp", "log", "dist", "geodesic", "mean"]
each_method = pytest.mark.parametrize(
    ("case", "name"),
    [(c, name) for c in CASES for name in METHODS + GEODESIC * (c != "sparse B")],
)


def call(case, name, length, device):
    """A method, and its arguments for a step of that length."""
    m, shape, dtype = CASES[case]
    x = m.random(shape, dtype=dtype, device=device)
    u, v = (m.tangent(x, torch.randn_like(x)) for _ in range(2))
    u, v = u * (length / u.norm()), v * (length / v.norm())
    y, g = m.retract(x, v), torch.randn_like(x)
    real = partial(torch.tensor, dtype=REAL, device=device)
    arguments = {
        "project": [x + length * g],
        "residual": [x + g],
        "equations": [x],
        "inner": [x, u, v],
        "retract": [x, 3 * v],
        "exp": [x, 3 * v],
        "transport": [x, y, u],
        "weingarten": [x, v, g],
        "log": [x, y],
        "dist": [x, y],
        "geodesic": [x, y, real(0.3)],
        "mean": [torch.stack([x, y, m.retract(x, u)]), real([1, 2, 0.5])],
    }.get(name, [x, g])
    return (lambda x, y: m.dist(x, y) ** 2) if name == "dist" else getattr(m, name), arguments


def of_one_vector(function, arguments):
    """As a real function of one real vector, which gradcheck probes once and not part by part."""

    def real(t):
        return torch.stack([t.real, t.imag]) if t.is_complex() else t

    def packed(numbers):
        parts = numbers.split([real(a).numel() for a in arguments])
        parts = [part.view(real(a).shape) for part, a in zip(parts, arguments, strict=True)]
        pairs = zip(parts, arguments, strict=True)
        return real(function(*(torch.complex(*p) if a.is_complex() else p for p, a in pairs)))

    return packed, torch.cat([real(a).flatten() for a in arguments]).requires_grad_()


@each_method
@pytest.mark.parametrize("length", [0, 0.6])
def test_first_and_second_derivatives(device, case, name, length):
    function, arguments = call(case, name, length, device)
    function, numbers = of_one_vector(function, arguments)
    if not function(numbers).requires_grad:
        assert (case, name) == ("euclidean", "residual") or name == "weingarten"
        return
    assert gradcheck(function, numbers, fast_mode=True, check_forward_ad=name != "mean")
    assert gradgradcheck(function, numbers, fast_mode=True)


@each_method
@pytest.mark.filterwarnings("error")
def test_vmap_and_grad(device, case, name):
    (function, first), (_, second) = (call(case, name, t, device) for t in (0, 0.5))
    stacks = list(map(torch.stack, zip(first, second, strict=True)))
    wanted = torch.stack([function(*first), function(*second)])
    torch.testing.assert_close(vmap(function)(*stacks), wanted)
    weights = torch.randn_like(wanted[0])

    def loss(*arguments):
        return (function(*arguments) * weights).real.sum() + 0 * arguments[0].real.sum()

    found = vmap(grad(loss))(*stacks)
    for row, (x, *others) in zip(found, (first, second), strict=True):
        (gradient,) = torch.autograd.grad(loss(x.requires_grad_(), *others), x)
        torch.testing.assert_close(row, gradient)


@pytest.mark.parametrize("dtype", [REAL, COMPLEX])
@pytest.mark.parametrize("columns", [[1, 0, 2], [1, 2, 2]], ids=["the same pattern", "another"])
@pytest.mark.parametrize(
    "name", ["project", "tangent", "gradient", "retract", "inner", "transport"]
)
def test_derivatives_through_sparse_tensors(name, columns, dtype):
    def function(*values):
        x, v = (
            torch.sparse_coo_tensor([[0, 1, 1], places], entries, (2, 3), check_invariants=True)
            for places, entries in zip(([1, 0, 2], columns), values, strict=True)
        )
        arguments = {"project": [x], "inner": [x, x, v], "transport": [x, x, v]}.get(name, [x, v])
        return getattr(SparseSupport(), name)(*arguments).to_dense()

    values = [torch.randn(3, dtype=dtype, requires_grad=True) for _ in range(2)]
    assert gradcheck(function, values)  # torch's own sparse constructor fails gradgradcheck


@pytest.mark.parametrize("m", [Stiefel(), SpecialOrthogonal()], ids=repr)
@pytest.mark.parametrize("values", [(1, 1, 1), (2, 2, 2), (1, 1, 3), (1, 1, 1, 3), (3, 1e-9, 2)])
def test_project_at_equal_singular_values(m, values):
    sigma = torch.tensor(values, dtype=REAL)
    w = torch.randn(len(sigma), len(sigma), dtype=REAL)
    found = grad(lambda z: (w * m.project(z)).sum())(sigma.diag())
    torch.testing.assert_close(found, (w - w.T) / (sigma[:, None] + sigma))


@pytest.mark.parametrize("values", [(3, 2, -1), (2, 1, 0), (3, 3, 2, -1), (1, 1, 1, 0)])
def test_the_nearest_rotation_to_a_reflection_or_a_singular_matrix(values):
    m, size = SpecialOrthogonal(), len(values)
    u, v = m.random(2, size, size, dtype=REAL)
    z = (u * torch.tensor(values) @ v).requires_grad_()
    assert gradcheck(m.project, z) and gradgradcheck(m.project, z)


@pytest.mark.parametrize("case", ["tall", "SO(3)", "SO(4)", "grassmann", "sphere"])
@pytest.mark.parametrize("dtype", [torch.float32, REAL])
def test_the_squared_distance_at_zero_has_the_metric_as_its_hessian(case, dtype):
    m, shape, _ = CASES[case]
    x = m.random(shape, dtype=dtype)
    v = m.tangent(x, torch.randn_like(x))
    assert m.dist(x, x) == 0
    assert (grad(lambda y: m.dist(x, y) ** 2)(x) == 0).all()
    second = hessian(lambda t: m.dist(x, m.retract(x, t * v)) ** 2)(x.new_zeros(()))
    torch.testing.assert_close(second, 2 * m.inner(x, v, v), rtol=1e-4, atol=0)


@pytest.mark.parametrize("case", ["tall", "complex, euclidean", "SO(4)", "grassmann"])
@pytest.mark.parametrize("name", ["log", "mean"])
def test_large_systems_are_solved_without_a_matrix(monkeypatch, case, name):
    function, (x, *others) = call(case, name, 0.6, "cpu")
    w = torch.randn_like(function(x, *others))
    gradient = grad(lambda x: (function(x, *others) * w).real.sum())
    wanted = gradient(x)
    monkeypatch.setattr(roots, "_FEW_UNKNOWNS", 0)
    torch.testing.assert_close(gradient(x), wanted, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("angle", [torch.pi / 2, 2 * torch.pi / 3, 3.1])
@pytest.mark.parametrize("size", [3, 4])
def test_log_at_the_angles_where_its_formula_changes(angle, size):
    eye, a = torch.eye(size).double(), torch.zeros(size, size, dtype=REAL)
    a[1, 0], a[0, 1] = angle, -angle
    pair = eye.requires_grad_(), a.matrix_exp().requires_grad_()
    assert gradcheck(SpecialOrthogonal().log, pair)
    assert gradgradcheck(SpecialOrthogonal().log, pair, fast_mode=True)


def test_a_third_derivative_and_what_is_refused():
    m, z = Stiefel(), torch.eye(3, 2).double()
    w, v = torch.randn(2, 3, 2, dtype=REAL)

    def along(t):
        return (m.project(z + t * v) * w).sum()

    assert gradgradcheck(grad(along), torch.zeros((), dtype=REAL, requires_grad=True))
    torch.testing.assert_close(jacfwd(m.project)(z), jacrev(m.project)(z))
    with pytest.raises(NotImplementedError, match="hessian"):
        jacfwd(jacfwd(m.project))(z)


def test_an_error_under_vmap_names_the_item():
    x = SpecialOrthogonal().random(4, 5, 5)
    x[2, 0] *= -1
    with pytest.raises(ValueError, match=r"item \[2\].*opposite signs"):
        vmap(Stiefel().log, (None, 0))(torch.eye(5), x)


def test_a_compiled_retraction_has_the_same_gradient():
    m = Stiefel("exp")
    x, v = m.random(5, 2, dtype=REAL), torch.zeros(5, 2, dtype=REAL, requires_grad=True)
    compiled = torch.compile(m.retract, backend="eager")
    (found,) = torch.autograd.grad(compiled(x, v).sum(), v)
    torch.testing.assert_close(found, m.tangent(x, torch.ones_like(x)))
