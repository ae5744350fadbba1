"""Stopping, history, callbacks and restarts."""

import itertools
import json
import math
import time

import pytest
import torch

from stiefel import (
    L1,
    Euclidean,
    GeneralizedStiefel,
    SpecialOrthogonal,
    Sphere,
    Status,
    Stiefel,
    minimize,
)

from .cases import SMOOTH, brockett, smooth

every = pytest.mark.parametrize("method", [*SMOOTH, "proximal"])


@pytest.fixture
def case(device):
    return brockett(dtype=torch.float64, device=device)


def assert_ended(result, status, fun):
    assert (result.status, result.success) == (status, False)
    assert result.fun <= min(result.history["fun"]) + 1e-13
    assert result.fun == pytest.approx(fun(result.x).item(), rel=1e-14)
    assert result.residual < 1e-14


@every
def test_history_and_counts(case, method):
    calls = []
    result = minimize(lambda x: calls.append(x) or case.fun(x), case.x0, method=method)
    assert list(result.history) == ["fun", "grad_norm", "residual", "seconds", "start"]
    assert {len(column) for column in result.history.values()} == {result.nit + 1}
    assert result.history["fun"][0] == case.fun(case.x0).item()
    assert result.history["grad_norm"][-1] == result.grad_norm
    assert result.history["seconds"] == sorted(result.history["seconds"])
    assert result.nfev == len(calls)
    assert json.loads(json.dumps([result.status, result.history]))[0] == "converged"


@every
@pytest.mark.parametrize("limit", [0, 1, 7])
def test_the_iteration_limit(case, method, limit):
    result = minimize(case.fun, case.x0, method=method, max_iter=limit)
    assert_ended(result, Status.MAX_ITER, case.fun)
    assert result.nit == limit


def test_a_method_that_climbs_returns_its_lowest_point(case):
    values = minimize(case.fun, case.x0, method="bb").history["fun"]
    climb = next(k for k in range(1, len(values)) if values[k] > values[k - 1] + 1e-9)
    assert minimize(case.fun, case.x0, method="bb", max_iter=climb).fun == values[climb - 1]


@every
def test_the_time_limit_covers_all_starts(case, method, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(time, "perf_counter", lambda: float(next(clock)))
    result = minimize(case.fun, case.x0, method=method, max_time=8, restarts=3)
    assert_ended(result, Status.MAX_TIME, case.fun)
    assert 0 < result.nit < 8


@every
def test_a_tolerance_below_rounding_is_a_stall(case, method):
    result = minimize(case.fun, case.x0, method=method, gtol=0)
    assert_ended(result, Status.STALLED, case.fun)
    assert result.fun == pytest.approx(case.minimum.item(), rel=1e-14)
    assert result.nit < 1000


@every
def test_a_wrong_gradient_is_no_success(case, method):
    def jac(x):
        return -torch.autograd.grad(case.fun(x.requires_grad_()), x)[0]

    result = minimize(case.fun, case.x0, method=method, jac=jac)
    assert_ended(result, Status.STALLED, case.fun)
    assert result.nfev < 1000


@every
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_start_that_is_not_finite(case, method, value):
    result = minimize(lambda x: case.fun(x) + value, case.x0, method=method)
    assert (result.status, result.nit) == (Status.NON_FINITE, 0)
    assert torch.equal(result.x, case.x0)


@every
@pytest.mark.parametrize("fault", [lambda f: f * math.nan, lambda f: (f - f).sqrt() + f])
def test_an_objective_that_breaks_for_good(case, method, fault):
    calls = itertools.count()
    result = minimize(
        lambda x: case.fun(x) if next(calls) < 6 else fault(case.fun(x)), case.x0, method=method
    )
    assert_ended(result, Status.NON_FINITE, case.fun)
    assert result.fun < case.fun(case.x0)


@every
@pytest.mark.parametrize("outside", [math.nan, math.inf, -math.inf])
def test_a_search_steps_back_from_outside_the_domain(method, outside, device):
    strays = []

    def fun(x):
        return (100 * x - x.log()).sum() if (x > 0).all() else strays.append(x) or outside

    x0 = torch.tensor([0.05, 9.0], dtype=torch.float64, device=device)
    result = minimize(fun, x0, Euclidean(), method=method)
    assert strays
    assert result.success
    assert result.x.tolist() == pytest.approx([0.01, 0.01])


@every
def test_an_objective_with_no_minimum(method, device):
    result = minimize(torch.sum, torch.ones(3, device=device), Euclidean(), method=method)
    assert result.status is Status.NON_FINITE
    assert result.x.isfinite().all()


def halt(state):
    if state.nit == 3:
        raise StopIteration


@every
@pytest.mark.parametrize("stop", [lambda s: s.nit == 3, lambda s: torch.tensor(s.nit) == 3, halt])
def test_a_callback_ends_the_run(case, method, stop):
    result = minimize(case.fun, case.x0, method=method, callback=stop, restarts=2)
    assert_ended(result, Status.CALLBACK, case.fun)
    assert result.nit == 3


def test_a_callback_sees_each_iterate_and_cannot_harm_it(case):
    states = []

    def callback(state):
        assert state.fun == case.fun(state.x).item()
        states.append(state)
        state.x.zero_()
        return len(states)  # as file.write would

    result = minimize(case.fun, case.x0, callback=callback)
    assert result.success
    assert [state.nit for state in states] == list(range(1, result.nit + 1))
    assert [state.grad_norm for state in states] == result.history["grad_norm"][1:]


def test_progress_is_shown_only_on_request(case, capsys):
    minimize(case.fun, case.x0)
    assert tuple(capsys.readouterr()) == ("", "")
    result = minimize(case.fun, case.x0, progress=True)
    assert f"{result.nit}it" in capsys.readouterr().err


@smooth
@pytest.mark.parametrize("manifold", [Stiefel(), GeneralizedStiefel(torch.eye(3))], ids=repr)
@pytest.mark.parametrize("batch", [(), (4,)])
def test_one_restart_reaches_the_other_determinant(manifold, batch, method, device):
    target = Stiefel().random(*batch, 3, 3, dtype=torch.float64, device=device)
    x0 = Stiefel().random(*batch, 3, 3, dtype=torch.float64, device=device, det=-target.det())

    def fun(x):
        return (x - target).square().sum()

    stuck = minimize(fun, x0, manifold, method=method)
    assert stuck.fun == pytest.approx(4 * math.prod(batch))
    result = minimize(fun, x0, manifold, method=method, restarts=1)
    assert (result.success, result.start) == (True, 1)
    assert result.fun < 1e-20


def test_restarts_count_through_the_signs_of_several_matrices(device):
    eye, signs = torch.eye(2, device=device), []

    def fun(a, b, c):
        signs.append(tuple(round(x.det().item()) for x in (a, b, c)))
        return (a + b + c).sum()

    manifolds = Stiefel(), SpecialOrthogonal(), Stiefel()
    minimize(fun, (eye, eye, eye), manifolds, restarts=3, max_iter=0)
    assert set(signs) == {(a, 1, c) for a in (1, -1) for c in (1, -1)}


def test_restarts_return_the_best_and_follow_the_generator(device):
    def run():
        generator = torch.Generator().manual_seed(3)
        x0 = torch.tensor([0.0, 1.0], dtype=torch.float64, device=device)
        return minimize(
            lambda x: (9 * x[0]).cos() + x[1], x0, Sphere(), restarts=6, generator=generator
        )

    state = torch.get_rng_state()
    result = run()
    ends = dict(zip(result.history["start"], result.history["fun"], strict=True))
    assert list(ends) == list(range(7))
    assert result.fun == pytest.approx(min(ends.values()), abs=1e-12)
    assert result.fun < ends[0] - 0.1
    assert run().history["fun"] == result.history["fun"]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_restart_rescues_a_start_that_is_not_finite(device):
    x0 = torch.ones(3, 2, device=device)
    result = minimize(lambda x: (1 / torch.pdist(x)).sum(), x0, Sphere(), restarts=1)
    assert result.success
    assert result.fun == pytest.approx(3**0.5)


def test_the_default_method_follows_the_arguments(case):
    def method(**given):
        return minimize(case.fun, case.x0, max_iter=0, **given).method

    assert method() == "lbfgs"
    assert method(penalty=L1(1)) == "proximal"
    assert method(hessp=lambda x, v: v) == "trust-region"
