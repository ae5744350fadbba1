"""A user's manifold, and a subclass of a built-in one, are first-class."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

import stiefel
from stiefel import L1, L21, GeneralizedStiefel, Grassmann, SpecialOrthogonal, Sphere, Stiefel
from stiefel.testing import check_hessian, check_manifold

METHODS = ["bb", "cg", "lbfgs", "trust-region"]
B = torch.linspace(1, 2, 6).double().diag()
PARENTS = {
    Stiefel: ((), (6, 2)),
    SpecialOrthogonal: ((), (6, 6)),
    Grassmann: ((), (6, 2)),
    Sphere: ((), (6, 2)),
    GeneralizedStiefel: ((B,), (6, 2)),
}


class Calls(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


class Scaled(stiefel.Manifold):
    """Orthogonal columns of length r, with every optional name."""

    supports_batches = True

    def __init__(self, r):
        self.r, self.unit = r, Stiefel(metric="euclidean")

    def project(self, x):
        return self.r * self.unit.project(x)

    def residual(self, x):
        return self.unit.residual(x / self.r)

    def tangent(self, x, v):
        return self.unit.tangent(x / self.r, v)

    def retract(self, x, v):
        return self.r * self.unit.retract(x / self.r, v / self.r)

    def saved_options(self):
        return {"r": self.r}

    def weingarten(self, x, v, normal):
        return self.tangent(x, -v @ (x.mH @ normal) / self.r**2)

    def equations(self, x):
        return x.mH @ x - self.r**2 * torch.eye(x.shape[-1], device=x.device)


def quadratic(device, n=6):
    a = torch.randn(n, n, dtype=torch.float64, device=device)
    a = a @ a.T
    return lambda x: -(x.conj() * (a.to(x.dtype) @ x)).real.sum()


@pytest.mark.parametrize("parent", PARENTS)
@pytest.mark.parametrize("method", [*METHODS, "proximal"])
def test_an_empty_subclass_does_its_parents_work(device, parent, method):
    arguments, shape = PARENTS[parent]
    x0, fun = (
        parent(*arguments).random(shape, dtype=torch.float64, device=device),
        quadratic(device),
    )
    options = {"method": method, "penalty": L21(0.3) if method == "proximal" else None}
    runs = []
    for kind in (parent, type("Sub", (parent,), {})):
        with Calls() as calls:
            result = stiefel.minimize(fun, x0, kind(*arguments), max_iter=8, **options)
        runs.append((calls.count, result.x.tolist()))
    assert runs[0] == runs[1]


@pytest.mark.parametrize("name", ["tangent", "gradient", "retract"])
def test_an_overridden_method_is_used_everywhere(path, device, name):
    calls = []

    def counted(self, *arguments):
        calls.append(name)
        return getattr(Stiefel, name)(self, *arguments)

    manifold, fun = type("Counted", (Stiefel,), {name: counted})(), quadratic(device)
    x = manifold.random(6, 2, dtype=torch.float64, device=device)
    result = stiefel.minimize(fun, x, manifold, method="cg")
    assert result.fun == pytest.approx(stiefel.minimize(fun, x).fun)
    assert len(calls) >= result.nit > 0
    y = x.clone()
    calls.clear()
    stiefel.StiefelSGD([x], 0.1, manifold=manifold).step(grads=[torch.ones_like(x)])
    stiefel.StiefelSGD([y], 0.1).step(grads=[torch.ones_like(x)])
    assert calls
    torch.testing.assert_close(x, y)


class FirstColumnHeld(Stiefel):
    """The bases that have the first column of the start."""

    def tangent(self, x, v):
        first, rest = x[..., :1], super().tangent(x, v)[..., 1:]
        return torch.cat([0 * first, rest - first @ (first.mH @ rest)], -1)


@pytest.mark.parametrize("metric", ["canonical", "euclidean"])
@pytest.mark.parametrize("rule", ["RiemannianSGD", "RiemannianAdam", "StiefelMuon", "enforce"])
def test_every_step_stays_in_a_subclasss_tangent_space(path, device, metric, rule):
    layer = torch.nn.Linear(3, 6, bias=False, device=device, dtype=torch.float64)
    stiefel.constrain(layer, "weight", FirstColumnHeld(metric=metric))
    start, target = layer.weight.detach().clone(), torch.randn_like(layer.weight)
    if rule == "enforce":
        optimizer = stiefel.enforce(torch.optim.Adam(layer.parameters(), 0.05), layer)
    else:
        options = {"momentum": 0.5} if rule == "RiemannianSGD" else {}
        optimizer = getattr(stiefel, rule)(layer, lr=0.05, **options)
    for _ in range(5):
        optimizer.zero_grad()
        (layer.weight * target).sum().backward()
        optimizer.step()
    torch.testing.assert_close(layer.weight[:, 0], start[:, 0], rtol=0, atol=1e-12)
    assert (layer.weight * target).sum() < (start * target).sum() - 0.1


def test_a_subclasss_gradient_vanishes_at_its_own_minimum(device):
    manifold = FirstColumnHeld()
    x0 = manifold.random(6, 3, dtype=torch.float64, device=device)
    target = torch.randn_like(x0)
    u, _, vh = torch.linalg.svd((target - x0[:, :1] @ (x0[:, :1].T @ target))[:, 1:], False)
    best = torch.cat([x0[:, :1], u @ vh], 1)
    assert manifold.gradient(best, -target).abs().max() < 1e-14
    torch.testing.assert_close(
        stiefel.minimize(lambda x: -(x * target).sum(), x0, manifold).x, best
    )


def test_a_subclasss_methods_may_call_each_other_and_their_parents():
    class ByGradient(Stiefel):
        def tangent(self, x, v):
            return super().gradient(x, v)

    class Doubled(Stiefel):
        def residual(self, x):
            return super().residual(x / 2)

        def tangent(self, x, v):
            raise AssertionError("its own gradient has no use for this")

        def gradient(self, x, egrad):
            return super().gradient(x / 2, egrad)

        def exp(self, x, v):
            return 2 * super().exp(x / 2, v / 2)

    x, v = Stiefel().random(5, 2), torch.randn(5, 2)
    torch.testing.assert_close(
        ByGradient(metric="euclidean").tangent(x, v), Stiefel().tangent(x, v)
    )
    torch.testing.assert_close(Doubled().exp(2 * x, 0 * v), 2 * x)
    torch.testing.assert_close(Doubled().gradient(2 * x, v), Stiefel().gradient(x, v))


def test_random_points_come_from_a_subclasss_projection():
    class Upright(Stiefel):
        def project(self, x):
            y = super().project(x)
            return y * y[..., :1, :].sign()

    assert (Upright().random(20, 5, 3)[:, 0] > 0).all()


def test_a_subclass_with_its_own_retraction_takes_a_penalty(device):
    class Nearest(Stiefel):
        def retract(self, x, v):
            return self.project(x + v)

    x0, fun = Stiefel().random(6, 2, dtype=torch.float64, device=device), quadratic(device)
    found, expected = (stiefel.minimize(fun, x0, m, penalty=L1(2)) for m in (Nearest(), Stiefel()))
    assert found.success
    assert found.fun == pytest.approx(expected.fun)
    assert torch.equal(found.x == 0, expected.x == 0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_equations_bring_penalties(device, dtype):
    x0, fun = Stiefel().random(6, 2, dtype=dtype, device=device), quadratic(device)
    found = stiefel.minimize(lambda x: fun(x / 3), 3 * x0, Scaled(3.0), penalty=L1(1))
    expected = stiefel.minimize(fun, found.x / 3, penalty=L1(3))
    assert found.success
    assert found.residual < 1e-13
    assert (found.x == 0).any()
    assert found.fun == pytest.approx(expected.fun)


def test_weingarten_is_the_hessians_curvature(device):
    class Flattened(Scaled):
        def weingarten(self, x, v, normal):
            return 0 * v

    x, fun = Scaled(3.0).random(6, 2, dtype=torch.float64, device=device), quadratic(device)
    assert check_hessian(fun, x, Scaled(3.0)).slopes["hessian"] == pytest.approx(3, abs=0.2)
    with pytest.raises(stiefel.testing.CheckError, match="Hessian is wrong"):
        check_hessian(fun, x, Flattened(3.0))


@pytest.mark.parametrize("manifold", [Stiefel(), Grassmann(), Sphere(), Scaled(2.0)], ids=repr)
def test_weingarten_is_the_derivative_of_the_projection(device, manifold):
    x = manifold.random(6, 2, dtype=torch.float64, device=device)
    v, normal = manifold.tangent(x, torch.randn_like(x)), torch.randn_like(x)
    normal = normal - manifold.tangent(x, normal)
    ahead, behind = (manifold.tangent(manifold.retract(x, h * v), normal) for h in (1e-5, -1e-5))
    expected = manifold.tangent(x, ahead - behind) / 2e-5
    torch.testing.assert_close(manifold.weingarten(x, v, normal), expected, rtol=0, atol=1e-7)


def test_supports_batches_steps_parameters_together(device):
    counts = []
    for number in (2, 30):
        xs = list(Scaled(2.0).random(number, 6, 2, device=device).clone())
        optimizer = stiefel.RiemannianSGD(xs, 0.01, manifold=(manifold := Scaled(2.0)))
        seen = []
        manifold.unit = type("Seen", (Stiefel,), {"tangent": record_into(seen)})()
        optimizer.step(grads=[torch.ones_like(x) for x in xs])
        counts.append(seen)
    assert counts == [[2], [30]]


def record_into(sizes):
    return lambda self, x, v: sizes.append(len(x)) or Stiefel.tangent(self, x, v)


def test_saved_options_keep_a_state_on_its_manifold():
    def optimizer(r):
        return stiefel.RiemannianAdam([Scaled(r).random(6, 2)], manifold=Scaled(r))

    saved = optimizer(3.0).state_dict()
    optimizer(3.0).load_state_dict(saved)
    with pytest.raises(ValueError, match=r"Scaled with r=3.0 and is now on Scaled\(r=5.0\)"):
        optimizer(5.0).load_state_dict(saved)
    # A state from before the manifold had any options.
    saved["param_groups"][0]["manifold"] = '{"name": "Scaled"}'
    optimizer(3.0).load_state_dict(saved)


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        ("weingarten", lambda self, x, v, normal: 5 * v, "weingarten is not"),
        ("equations", lambda self, x: x.square().sum() - 4, "not zero at a point"),
        ("retract", lambda self, x, v: self.project(x + v / (1 + v.norm() ** 2)), "mixes the"),
    ],
)
def test_check_manifold_tests_the_optional_names(name, method, message):
    assert "weingarten" in check_manifold(Scaled(3.0), 6, 2).errors
    with pytest.raises(stiefel.testing.CheckError, match=message):
        check_manifold(type("Wrong", (Scaled,), {name: method})(3.0), 6, 2)


def test_a_subclass_of_grassmann_may_have_its_own_metric():
    class Halved(Grassmann):
        def gradient(self, x, egrad):
            return 2 * super().gradient(x, egrad)

        def inner(self, x, u, v):
            return super().inner(x, u, v) / 2

    assert check_manifold(Halved(), 5, 2).errors["transport in place"] < 1e-14


def test_a_method_set_on_the_instance_is_used():
    manifold = Scaled(2.0)
    manifold.transport, manifold.supports_batches = lambda x, y, v: 0 * v, False
    x = manifold.random(5, 2)
    optimizer = stiefel.RiemannianSGD([x], 0.1, 0.9, manifold=manifold)
    optimizer.step(grads=[torch.randn_like(x)])
    assert not optimizer.state[x]["momentum_buffer"].any()


def test_the_careful_step_starts_from_a_subclasss_own_point():
    class Doubled(Sphere):
        def project(self, x):
            return 2 * super().project(x)

        def residual(self, x):
            return super().residual(x / 2)

        def tangent(self, x, v):
            return super().tangent(x / 2, v)

        def retract(self, x, v):
            return self.project(x + v)

    x, g = Doubled().random(3, 4), torch.randn(3, 4)
    expected = Doubled().retract(x, -0.1 * Doubled().tangent(x, g))
    stiefel.RiemannianSGD([x], 0.1, manifold=Doubled(), capturable=True).step(grads=[g])
    torch.testing.assert_close(x, expected)


def test_a_sphere_compiles_to_one_graph():
    def turn(x, v):
        return Sphere().retract(x, Sphere().tangent(x, v))

    x, v = Sphere().random(3, 4), torch.randn(3, 4)
    torch.testing.assert_close(
        torch.compile(turn, backend="eager", fullgraph=True)(x, v), turn(x, v)
    )


def test_the_warning_about_bases_looks_at_the_start():
    x0 = Grassmann().random(5, 2, dtype=torch.float64)
    with pytest.warns(UserWarning, match="depends on the basis") as caught:
        stiefel.minimize(lambda x: x[0, 0] ** 2, x0, Grassmann())
    assert caught[0].filename == __file__
