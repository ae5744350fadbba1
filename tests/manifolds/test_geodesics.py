"""exp, log, dist, geodesic and mean, against SciPy and dense formulas."""

import math

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation, Slerp
from torch.testing import assert_close

from stiefel import (
    Euclidean,
    GeneralizedStiefel,
    Grassmann,
    Manifold,
    SpecialOrthogonal,
    Sphere,
    Stiefel,
)
from stiefel.testing import check_manifold
from tests.helpers import UnitNorm

REAL, COMPLEX = torch.float64, torch.complex128
SO, FLAT = SpecialOrthogonal(), Stiefel(metric="euclidean")
B = torch.diag(torch.arange(1.0, 7)).double() + 0.3
each_manifold = pytest.mark.parametrize(
    ("m", "shape"),
    [
        (Stiefel(), (7, 3)),
        (Stiefel(), (3, 4)),
        (FLAT, (2, 6)),
        (FLAT, (3, 3)),
        (SO, (3, 3)),
        (SO, (6, 6)),
        (Grassmann(), (7, 3)),
        (Grassmann(), (4, 6)),
        (GeneralizedStiefel(B), (6, 2)),
        (Sphere(), (2, 5)),
        (Sphere(-2), (4, 2)),
        (Euclidean(), (3, 2)),
    ],
    ids=str,
)


def vector(m, x, length):
    v = m.tangent(x, torch.randn_like(x))
    scale = length / m.inner(x, v, v).sqrt()
    return v * scale[(..., *[None] * min(x.ndim, 2))]


def near(found, wanted, tolerance):
    assert_close(
        found,
        torch.as_tensor(wanted, dtype=found.dtype, device=found.device),
        rtol=0,
        atol=tolerance,
    )


def turn(angles, size):
    """A skew matrix with those angles, in random planes."""
    a = torch.zeros(size, size, dtype=REAL)
    for i, angle in enumerate(angles):
        a[2 * i + 1, 2 * i] = angle
    q = SO.random(size, size, dtype=REAL)
    return q @ (a - a.T) @ q.T


@each_manifold
@pytest.mark.parametrize("dtype", [torch.float32, REAL, COMPLEX])
@pytest.mark.parametrize("length", [0, 0.3, 1.4])
def test_log_undoes_exp(device, m, shape, dtype, length):
    dtype = dtype.to_real() if m is SO else dtype
    x = m.random(2, 3, *shape, dtype=dtype, device=device)
    v, tolerance = vector(m, x, length), 200 * torch.finfo(dtype).eps
    y = m.exp(x, v)
    assert m.residual(y).max() < tolerance
    near(m.log(x, y), v, tolerance)
    near(m.dist(x, y), torch.full((2, 3), length, dtype=REAL), tolerance)
    near(m.dist(y, x), m.dist(x, y), tolerance)
    near(m.geodesic(x, y, 0.25), m.exp(x, v / 4), tolerance)


@given(n=st.integers(1, 9), p=st.integers(1, 9), dtype=st.sampled_from([REAL, COMPLEX]))
@pytest.mark.parametrize("length", [0.5, 30, 3000])
def test_exp_against_the_dense_formulas(n, p, dtype, length):
    x = Stiefel().random(max(n, p), min(n, p), dtype=dtype)
    v = Stiefel().tangent(x, torch.randn_like(x)) * length
    a, expm = x.mH @ v, lambda t: torch.from_numpy(scipy.linalg.expm(t.numpy()))
    generator = v @ x.mH - x @ v.mH
    near(Stiefel().exp(x, v), expm(generator - x @ a @ x.mH) @ x, 1e-12 * (1 + length))
    near(FLAT.exp(x, v), expm(generator) @ x @ expm(-a), 1e-12 * (1 + length))


def test_zimmermanns_test():
    m = Stiefel()
    x = m.random(5, 50, 25, dtype=REAL)
    v = vector(m, x, 0.7 * math.pi)
    assert torch.linalg.matrix_norm(m.log(x, m.exp(x, v)) - v, 2).max() < 1e-11


@settings(max_examples=40)
@given(size=st.integers(2, 12), dtype=st.sampled_from([REAL, COMPLEX]), seed=st.integers(0, 99))
def test_log_of_unitary_matrices_against_logm(size, dtype, seed):
    torch.manual_seed(seed)
    x, y = (Stiefel() if dtype.is_complex else SO).random(2, size, size, dtype=dtype)
    wanted = scipy.linalg.logm((x.mH @ y).numpy())
    near(x.mH @ Stiefel().log(x, y), wanted if dtype.is_complex else wanted.real, 1e-11)


@pytest.mark.parametrize("gap", [1e-3, 1e-9, 1e-13, 0])
@pytest.mark.parametrize(("size", "others"), [(2, []), (3, []), (5, [3.0]), (8, [0.1, 2.2, 2.8])])
def test_near_a_half_turn(gap, size, others):
    a, x = turn([math.pi - gap, *others], size), SO.random(size, size, dtype=REAL)
    y = x @ torch.from_numpy(scipy.linalg.expm(a.numpy()))
    v = SO.log(x, y)
    near(SO.exp(x, v), y, 1e-13)
    near(SO.dist(x, y), math.hypot(math.pi - gap, *others), 1e-13)
    if gap:
        near(x.T @ v, a, 1e-12)


@pytest.mark.parametrize("signs", [[-1, -1], [1, -1, -1], [-1] * 4, [-1, 1, -1, -1, 1, -1]])
@pytest.mark.parametrize("dtype", [torch.float32, REAL, COMPLEX])
def test_exact_half_turns(signs, dtype):
    x, y, m = torch.eye(len(signs), dtype=dtype), torch.tensor(signs, dtype=dtype).diag(), FLAT
    near(m.exp(x, m.log(x, y)), y, 50 * torch.finfo(dtype).eps)
    assert m.dist(x, y).item() == pytest.approx(math.pi * signs.count(-1) ** 0.5)


@pytest.mark.parametrize("m", [Sphere(-2), Stiefel(), FLAT], ids=repr)
@pytest.mark.parametrize("gap", [1e-9, 0])
@pytest.mark.parametrize("n", [2, 5])
def test_opposite_vectors(m, gap, n):
    x = m.random(n, 1, dtype=REAL)
    y = -m.exp(x, vector(m, x, gap)) if gap else -x
    near(m.dist(x, y), math.pi - gap, 1e-14)
    near(m.exp(x, m.log(x, y)), y, 1e-14)


@each_manifold
def test_points_that_are_close(m, shape):
    x = m.random(20, *shape, dtype=REAL)
    v = vector(m, x, 1e-9)
    near(m.log(x, x + v), v, 1e-15)
    near(m.dist(x, x + v), torch.full((20,), 1e-9, dtype=REAL), 1e-15)
    assert not m.dist(x, x).any() and not m.log(x, x).any()


@each_manifold
def test_points_that_were_stored_with_few_digits(m, shape):
    x = m.random(4, *shape, dtype=REAL)
    x, y = (t.float().double() for t in (x, m.exp(x, vector(m, x, 0.5))))
    near(m.log(x, y), m.log(m.project(x), m.project(y)), 1e-12)


@pytest.mark.parametrize("size", [3, 5])
def test_a_small_turn_from_the_identity_keeps_all_its_digits(size):
    a = turn([1e-9], size)
    a = (a - a.T) / 2
    near(SO.log(torch.eye(size).double(), torch.eye(size) + a) * 1e9, a * 1e9, 1e-14)


@given(n=st.integers(2, 12), p=st.integers(1, 6), dtype=st.sampled_from([REAL, COMPLEX]))
def test_distances_of_subspaces_against_their_angles(n, p, dtype):
    m = Grassmann()
    x, y = m.random(2, n + p, p, dtype=dtype)
    near(m.dist(x, y), np.linalg.norm(scipy.linalg.subspace_angles(x.numpy(), y.numpy())), 1e-12)
    end, same = m.exp(x, m.log(x, y)), x @ Stiefel().random(p, p, dtype=dtype)
    near(end @ end.mH, y @ y.mH, 1e-13)
    assert m.dist(x, same) < 1e-14
    near(m.dist(*torch.eye(2 * p, dtype=dtype).split(p, 1)), math.pi / 2 * p**0.5, 1e-14)


def test_rotations_against_scipy():
    ends, times = Rotation.random(2, random_state=0), np.linspace(0, 1, 7)
    path = SO.geodesic(*ends.as_matrix(), times)
    np.testing.assert_allclose(path, Slerp([0, 1], ends)(times).as_matrix(), atol=1e-14)
    many = Rotation.random(2000, random_state=1)
    np.testing.assert_allclose(SO.dist(np.eye(3), many.as_matrix()), many.magnitude(), atol=1e-14)


@pytest.mark.parametrize("dtype", [torch.float32, REAL])
@pytest.mark.parametrize("m", [SO, Stiefel()], ids=repr)
def test_many_small_projections_against_the_svd(device, dtype, m):
    u, v = Stiefel().random(2, 3000, 3, 3, dtype=REAL)
    sigma = 10 ** (torch.rand(3000, 1, 3, dtype=REAL) * -9).sort().values
    sigma[:500], sigma[500:600, :, 0], sigma[600:700, :, :2], sigma[700] = 1, 0, 0, 0
    z = torch.cat([u * sigma @ v, torch.randn_like(u), torch.eye(3)[None]])
    z = (z * 10.0 ** torch.randint(-25, 25, (len(z), 1, 1))).to(dtype)
    y, eps = m.project(z.to(device)).cpu(), torch.finfo(dtype).eps
    assert m.residual(y).max() < 10 * eps
    best = torch.linalg.svdvals(z := z.double())
    best[:, 2] *= (z / best[:, :1, None]).det().nan_to_num().sign() if m is SO else 1
    assert ((y * z).sum((1, 2)) - best.sum(1)).abs().le(50 * eps * best[:, 0]).all()
    near(y[3000:3900], m.project(z[3000:3900]), 3e3 * eps)


@each_manifold
def test_all_pairs_and_many_times(m, shape):
    x = m.random(shape, dtype=REAL).expand(4, *shape)
    points = m.exp(x, vector(m, x, 0.4))
    table = m.dist(points[:, None], points[:3])
    near(table, [[m.dist(a, b).item() for b in points[:3]] for a in points], 1e-13)
    path = m.geodesic(points[0], points[1], torch.tensor([0, 0.5, -1]))
    near(m.dist(points[0], path), table[0, 1] * table.new_tensor([0, 0.5, 1]), 1e-12)
    assert m.log(points[:0], points[0]).shape == (0, *shape)
    assert m.dist(points[:0], points[0]).shape == (0,)
    assert m.mean(points[:, None][:, :0]).shape == (0, *shape)


@each_manifold
@pytest.mark.parametrize("dtype", [torch.float32, REAL, COMPLEX])
def test_the_mean_balances_the_logarithms(device, m, shape, dtype):
    dtype = dtype.to_real() if m is SO else dtype
    x = m.random(2, *shape, dtype=dtype, device=device).expand(6, 2, *shape)
    points, tolerance = m.exp(x, vector(m, x, 0.6)), 500 * torch.finfo(dtype).eps
    weights = torch.rand(6, 2, dtype=dtype.to_real(), device=device)
    center = m.mean(points, weights)
    near((m.log(center, points) * weights[..., None, None]).sum(0), 0 * center, tolerance)
    near(center[1], m.mean(points[:, 1], weights[:, 1].tolist()), tolerance)
    assert m.dist(m.mean(points[:2], [3, 1]), m.geodesic(*points[:2], 0.25)).max() < tolerance
    near(m.mean(list(points[:1])), points[0], tolerance)


def test_means_with_a_known_answer():
    angles = np.array([0.1, 0.5, 2.0])
    rotations = Rotation.from_rotvec(angles[:, None] * [0, 0, 1]).as_matrix()
    wanted = Rotation.from_rotvec([0, 0, angles.mean()]).as_matrix()
    np.testing.assert_allclose(SO.mean(rotations), wanted, atol=1e-14)
    np.testing.assert_allclose(Sphere().mean(rotations[:, 0]), wanted[0], atol=1e-14)
    np.testing.assert_allclose(Sphere(0).mean(rotations), Sphere(-2).mean(rotations), atol=1e-14)
    spread = SO.random(500, 3, 3, dtype=REAL)
    assert SO.log(SO.mean(spread), spread).mean(0).abs().max() < 1e-13


class Globe(UnitNorm):
    def exp(self, x, v):
        return x * v.norm().cos() + v * (v.norm() / math.pi).sinc()

    def log(self, x, y):
        k = self.tangent(x, y)
        return k / (k.norm().atan2((x * y).sum()) / math.pi).sinc()


@pytest.mark.parametrize("m", [Sphere(-2), Stiefel(), FLAT, Globe()], ids=repr)
@pytest.mark.parametrize("dtype", [torch.float32, REAL])
@pytest.mark.parametrize("count", [3, 5])
def test_the_mean_of_points_around_the_equator_is_a_pole(m, dtype, count):
    angles = torch.arange(count, dtype=dtype) * (2 * math.pi / count)
    points = torch.stack([angles.cos(), angles.sin(), 0 * angles], 1)[..., None]
    near(m.mean(points).abs(), [[0], [0], [1]], 200 * torch.finfo(dtype).eps)


def test_a_manifold_for_one_point_gets_one_at_a_time():
    m, reference = Globe(), Sphere(-2)
    x = reference.project(torch.rand(3, 2, 4, 1, dtype=REAL))
    times = torch.tensor([[0.2], [0.7]])
    assert_close(m.dist(x[:, :1], x[0]), reference.dist(x[:, :1], x[0]))
    assert_close(m.geodesic(x[0], x[1], times), reference.geodesic(x[0], x[1], times))
    assert_close(m.mean(x), reference.mean(x))
    a, b = x[0, :, :, 0]
    assert_close(m.geodesic(a, b, times), Sphere().geodesic(a, b, times))
    x[2, 1] *= 2
    with pytest.raises(ValueError, match=r"y \(item \[2, 1\]\) is not on Globe"):
        m.dist(x[0], x)


@pytest.mark.parametrize("unit", [1e-300, 1e308])
def test_weights_of_any_size(unit):
    points = SO.random(2, 3, 3)
    for weights in ([unit, unit], torch.tensor([unit, unit], dtype=REAL)):
        near(SO.mean(points, weights), SO.geodesic(*points, 0.5), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, REAL])
@pytest.mark.parametrize("shape", [(3, 3), (50, 3, 3), (4, 4)])
def test_a_point_has_no_gradient_towards_its_copy(dtype, shape):
    x = SO.random(shape, dtype=dtype).requires_grad_()
    distance = SO.dist(x, x.detach())
    assert distance.max() < 2e-12 and not torch.autograd.grad(distance.sum(), x)[0].any()


def test_square_matrices_are_all_one_subspace():
    x, y = Grassmann().random(2, 3, 3, dtype=REAL).requires_grad_()
    assert Grassmann().dist(x.detach(), y.detach()) == 0
    assert not torch.autograd.grad(Grassmann().dist(x, y), x)[0].any()
    check_manifold(Grassmann(), 3, 3)


@each_manifold
def test_a_vector_of_another_precision(m, shape):
    x = m.random(shape, dtype=REAL)
    v = vector(m, x, 0.3).float()
    for method in (m.retract, m.tangent, m.gradient, m.exp):
        near(method(x, v), method(x, v.double()), 1e-7)
        near(method(x.float(), v.double()), method(x, v.double()), 1e-5)


def test_a_complex_vector_at_a_real_point_is_refused():
    with pytest.raises(TypeError, match="real x and a complex vector"):
        Sphere().retract(torch.eye(2), torch.eye(2) * 1j)
    with pytest.raises(TypeError, match="a real number, not 'a'"):
        Sphere().geodesic(torch.eye(2), torch.eye(2), "a")


@each_manifold
def test_arrays_go_in_and_come_out(m, shape):
    x = m.random(shape, dtype=REAL)
    v = vector(m, x, 0.3)
    y = m.exp(x, v)
    calls = {"geodesic": (x, y, x.new_tensor([0.5])), "mean": (torch.stack([x, y]),)}
    calls |= dict.fromkeys(["project", "residual", "equations"], (x,))
    calls |= dict.fromkeys(["tangent", "retract", "gradient", "exp"], (x, v))
    calls |= dict.fromkeys(["log", "dist"], (x, y))
    calls |= {"inner": (x, v, v), "weingarten": (x, v, x), "transport": (x, y, v)}
    for name, arguments in calls.items():
        found = getattr(m, name)(*(np.asfortranarray(a.numpy()) for a in arguments))
        assert isinstance(found, np.ndarray | np.floating), name
        np.testing.assert_allclose(found, getattr(m, name)(*arguments).numpy(), atol=1e-14)
    assert isinstance(m.log(x.numpy(), y=y), torch.Tensor)


def test_arrays_of_other_kinds():
    eye = np.eye(3, dtype=int)
    assert SO.dist(eye, eye[[1, 2, 0]].astype(">f4")) == pytest.approx(2 * math.pi / 3)
    assert Stiefel().project(np.eye(3, dtype=np.complex64)[::-1]).dtype == np.complex64
    np.testing.assert_allclose(SO.mean([eye, eye], np.array([1, 2])), eye, atol=1e-15)


@pytest.mark.parametrize("size", [1, 3, 4])
def test_opposite_determinants_name_the_item(size):
    y = SO.random(2, 3, size, size)
    y[1, 2, 0] *= -1
    for method in (Stiefel().log, Stiefel().dist):
        with pytest.raises(ValueError, match=r"no logarithm \(item \[1, 2\]\).*opposite signs"):
            method(torch.eye(size), y)
    with pytest.raises(ValueError, match=r"y \(item \[1, 2\]\) is not on SpecialOrthogonal"):
        SO.log(torch.eye(size), y)


def test_a_failed_iteration_names_the_item(monkeypatch):
    monkeypatch.setattr("stiefel._maps.logarithms._ITERATIONS", 2)
    x = Stiefel().random(8, 3, dtype=REAL)
    with pytest.raises(ValueError, match=r"log \(item \[1\]\) has not converged"):
        Stiefel().log(x, torch.stack([x, Stiefel().exp(x, vector(Stiefel(), x, 2))]))


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda m, x: m.log(x, 2 * x), r"y \(item \[0\] and 3 more\) is not on Stiefel"),
        (lambda m, x: m.dist(x[0] * torch.nan, x), "x is not on Stiefel"),
        (lambda m, x: m.dist(x, x[:3]), "don't broadcast"),
        (lambda m, x: m.log(x, x.mT), "must agree"),
        (lambda m, x: m.geodesic(x, x, [0, 1]), "don't broadcast"),
        (lambda m, x: m.mean(x[:0]), "at least one"),
        (lambda m, x: m.mean(x[0]), "1-D"),
        (lambda m, x: m.mean(x, [1, 1]), "a real number for each point"),
        (lambda m, x: m.mean(x, [1, 1, 1, -1]), "not negative"),
        (lambda m, x: m.mean(x, [0, 0, 0, 0]), "not all zero"),
        (lambda m, x: Sphere().log(torch.ones(1), -torch.ones(1)), "no geodesic"),
    ],
)
def test_bad_input(attempt, words):
    with pytest.raises(ValueError, match=words):
        attempt(Stiefel(), Stiefel().random(4, 5, 2))


class Positive(Manifold):
    """Positive numbers in the metric u·v/x², whose mean is the geometric one."""

    def project(self, x):
        return x.abs()

    def residual(self, x):
        return (-x).clamp_min(0).max()

    def tangent(self, x, v):
        return v

    def retract(self, x, v):
        return x * (v / x).exp()

    def inner(self, x, u, v):
        return (u * v / x**2).sum()

    def gradient(self, x, egrad):
        return egrad * x**2


class WithGeodesics(Positive):
    exp = Positive.retract

    def log(self, x, y):
        return x * (y / x).log()


def test_a_users_manifold_gets_the_rest_from_exp_and_log():
    points, m = (torch.rand(4, 3, dtype=REAL) + 0.5).requires_grad_(), WithGeodesics()
    x, y = points[:2]
    assert_close(m.dist(x, y), (x / y).log().norm())
    assert_close(m.geodesic(x, y, 0.5), (x * y).sqrt())
    found, wanted = m.mean(points), points.log().mean(0).exp()
    assert_close(found, wanted)
    assert_close(*(torch.autograd.grad(center.sum(), points) for center in (found, wanted)))
    assert_close(torch.vmap(m.mean)(points.view(2, 2, 3)), points.view(2, 2, 3).prod(1).sqrt())
    with pytest.raises(NotImplementedError, match="has no log"):
        Positive().dist(x, y)
    with pytest.raises(NotImplementedError, match="to_dense"):
        GeneralizedStiefel(B.to_sparse()).mean(GeneralizedStiefel(B).random(2, 6, 2))


@pytest.mark.parametrize("shape", [(3, 2), (5, 3), (10, 3)])
@pytest.mark.parametrize("m", [Stiefel(), FLAT], ids=repr)
def test_points_that_are_far_apart(m, shape):
    x = m.random(10, *shape, dtype=REAL)
    v = vector(m, x, 2.7)
    with torch.inference_mode():
        near(m.log(x, m.exp(x, v)), v, 1e-11)


@pytest.mark.parametrize("dtype", [torch.float32, REAL])
def test_the_kernel_and_torch_agree_on_rotations(monkeypatch, dtype):
    x, y = SO.random(2, 300, 3, 3, dtype=dtype)

    def results():
        pairs = (x, y), (x[0], y.mT), (x[:5, None], y[:7]), (x[0], y[0])
        return [SO.project(x + y / 2), Stiefel().project(x - y / 2), *(SO.log(*p) for p in pairs)]

    compiled = results()
    monkeypatch.setattr("stiefel._kernel.library.module", None)
    for found, wanted in zip(compiled, results(), strict=True):
        near(found, wanted, 50 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("manifold", "shape"),
    [
        (Stiefel(), (6, 2)),
        (SpecialOrthogonal(), (3, 3)),
        (Grassmann(), (2, 6)),
        (Sphere(), (4,)),
        (GeneralizedStiefel(torch.linspace(1, 2, 6).double().diag()), (6, 2)),
    ],
    ids=repr,
)
def test_points_that_were_once_in_half_precision_are_points(manifold, shape, dtype, half):
    x = manifold.random(shape, dtype=dtype)
    ends = [manifold.retract(x, 0.2 * manifold.tangent(x, torch.randn_like(x))) for _ in range(20)]
    rounded = torch.stack(ends).to(half).to(dtype)
    near = {"rtol": 0, "atol": 4 * torch.finfo(half).eps}
    torch.testing.assert_close(manifold.mean(rounded), manifold.mean(torch.stack(ends)), **near)
    for exact, point in zip(ends, rounded, strict=True):
        torch.testing.assert_close(manifold.log(x, point), manifold.log(x, exact), **near)
    torch.testing.assert_close(manifold.dist(rounded[0], x), manifold.dist(ends[0], x), **near)
    with pytest.raises(ValueError, match="y is not on"):  # as far off, and not by rounding
        manifold.log(x, ends[0] * 1.002)


@pytest.mark.parametrize(("dtype", "length"), [(torch.float32, 2.0**67), (torch.float64, 2.0**700)])
def test_a_sphere_is_circled_by_a_vector_whose_square_overflows(dtype, length):
    x, v = torch.eye(2, 3, dtype=dtype)
    expected = math.cos(length) * x + math.sin(length) * v
    torch.testing.assert_close(Sphere().exp(x, length * v), expected)
    torch.testing.assert_close(Sphere().exp(x, length * x), x)
