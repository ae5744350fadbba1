import dataclasses
import json

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from scipy.stats import special_ortho_group

import stiefel
from stiefel._numerics import factoring
from stiefel.problems import _certificate, maxcut, synchronization
from stiefel.problems._synchronization import graph as graph_module
from stiefel.problems._synchronization import start
from stiefel.runner import main


def measured(size, extra, noise, d=3, seed=0):
    """A chain with `extra` random edges: its edges, their noisy rotations, and the truth."""
    random = np.random.default_rng(seed)
    truth = special_ortho_group.rvs(d, size, random)
    chain = np.stack([np.arange(size - 1), np.arange(1, size)], 1)
    edges = np.concatenate([chain, random.integers(size, size=(extra, 2))])
    turns = truth[edges[:, 0]].swapaxes(1, 2) @ truth[edges[:, 1]]
    u, _, vt = np.linalg.svd(turns + noise * random.standard_normal(turns.shape))
    u[:, :, -1] *= np.linalg.det(u @ vt)[:, None]
    return edges, u @ vt, truth[0].T @ truth


def value(x, edges, turns, weights=1):
    return (weights * np.square(x[edges[:, 1]] - x[edges[:, 0]] @ turns).sum((1, 2))).sum()


def dense_laplacian(size, edges, turns, weights):
    d = turns.shape[-1]
    blocks = np.zeros((size, d, size, d))
    for (i, j), turn, w in zip(edges, turns, weights, strict=True):
        for a, b, block in ((i, i, np.eye(d)), (j, j, np.eye(d)), (i, j, -turn), (j, i, -turn.T)):
            blocks[a, :, b] += w * block
    return blocks.reshape(size * d, -1)


def dense_slack(c, y, d):
    blocks = (c @ y).reshape(-1, d, y.shape[1]) @ y.reshape(-1, d, y.shape[1]).swapaxes(1, 2)
    return c - scipy.linalg.block_diag(*(blocks + blocks.swapaxes(1, 2)) / 2)


@pytest.fixture(params=[True, False], ids=["factoring", "iterating"])
def route(request, monkeypatch):
    monkeypatch.setattr(graph_module, "is_worth_factoring", lambda *_: request.param)


@pytest.mark.parametrize(
    ("name", "minimum"),
    [("smallGrid3D", 38.79808581), ("intel", 0.02407153909), ("parking-garage", 0.002583677948)],
)
def test_the_public_graphs_from_the_command_line(data, tmp_path, name, minimum):
    file = data / "poses" / f"{name}.g2o"
    main(["run", "synchronization", "--set", f"problem.graph={file}", "--out", str(tmp_path / "a")])
    result = json.loads((tmp_path / "a/result.json").read_text())
    assert result["status"] == "converged" and result["certified"] is True
    assert result["objective"] == pytest.approx(minimum, rel=1e-8)
    assert minimum * (1 - 1e-6) <= result["lower_bound"] <= result["objective"]
    graph, x = stiefel.io.read_pose_graph(file), np.load(tmp_path / "a/solution.npy")
    assert value(x, graph.edges, graph.rotations) == pytest.approx(minimum, rel=1e-8)
    assert (tmp_path / "a/solution.png").exists()


@given(
    seed=st.integers(0, 10_000),
    d=st.sampled_from([2, 3, 4]),
    noise=st.sampled_from([0, 1e-5, 0.1, 0.5, 3]),
    extra=st.sampled_from([0, 3, 25]),
)
def test_it_is_certified_exactly_when_dense_eigenvalues_say_so(route, seed, d, noise, extra):
    edges, turns, _ = measured(12, extra, noise, d, seed)
    weights = np.random.default_rng(seed).uniform(0.2, 5, len(edges))
    result = synchronization((edges, turns, weights)).solve()
    x = result.x.numpy()
    assert result.success and np.array_equal(x[0], np.eye(d)) and np.allclose(np.linalg.det(x), 1)
    assert result.fun == pytest.approx(value(x, edges, turns, weights), rel=1e-9, abs=1e-18)
    y = x.swapaxes(1, 2).reshape(-1, d)
    lowest = np.linalg.eigvalsh(dense_slack(dense_laplacian(12, edges, turns, weights), y, d))[0]
    assert result.certified == (lowest > -1e-6)
    assert 0 <= result.lower_bound <= result.fun * (1 + 1e-12) + 1e-20


def test_a_relaxation_that_is_not_tight_gives_its_own_value_as_the_bound(route):
    edges, turns, _ = measured(10, 40, 10)
    problem = synchronization((edges, turns))
    result = problem.solve()
    assert result.success and not result.certified and "local minimum" in result.message
    laplacian = torch.from_numpy(dense_laplacian(10, edges, turns, np.ones(49)))
    relaxed = stiefel.minimize(
        lambda y: (y.view(30, 30) * (laplacian @ y.view(30, 30))).sum(),
        stiefel.Stiefel().random(10, 3, 30, dtype=torch.float64),
    )
    assert relaxed.fun * (1 - 1e-5) <= result.lower_bound <= relaxed.fun < 0.999 * result.fun
    assert problem.answer(result.x).values["certified"] is False


def twisted(size=30):
    """A ring whose measurements are all I, and a local minimum that winds round it once."""
    edges = np.stack([np.arange(size), np.arange(1, size + 1) % size], 1)
    angles = 2 * np.pi * np.arange(size) / size
    winding = Rotation.from_rotvec(angles[:, None] * [0, 0, 1]).as_matrix()[:, :2, :2]
    return edges, np.tile(np.eye(2), (size, 1, 1)), winding


def test_it_climbs_out_of_a_local_minimum_in_each_piece(route):
    edges, turns, winding = twisted()
    problem = synchronization((np.concatenate([edges, edges + 100]), np.tile(turns, (2, 1, 1))))
    stuck = torch.from_numpy(np.concatenate([winding, winding]))
    assert not problem.answer(stuck).values["certified"]
    result = dataclasses.replace(problem, x0=stuck).solve()
    assert result.certified and result.fun < 1e-12 and result.pieces == 2
    assert "2 pieces" in problem.notices[0]
    assert torch.equal(result.rotations[100], torch.eye(2).double())


@pytest.mark.parametrize(
    ("limit", "status"),
    [({"max_iter": 3}, "max_iter"), ({"callback": lambda s: s.nit > 1}, "callback")],
)
def test_limits_hold_while_it_climbs(limit, status):
    edges, turns, winding = twisted()
    problem = dataclasses.replace(synchronization((edges, turns)), x0=torch.from_numpy(winding))
    result = problem.solve(**limit)
    assert result.status == status and result.nit <= 3 and not result.certified


@given(seed=st.integers(0, 10_000), steps=st.sampled_from([0, 5, 20, 500]), exact=st.booleans())
def test_the_gap_is_proven_at_any_point(seed, steps, exact):
    """Against dense eigenvalues, for a cut's relaxation with weights of both signs."""
    torch.manual_seed(seed)
    weights = scipy.sparse.random_array((40, 40), density=0.1, rng=seed).toarray()
    weights = np.where(weights > 0, weights - 0.3, 0)
    weights = weights + weights.T
    y = maxcut(weights, rank=2 + seed % 8).solve(max_iter=steps).x.numpy()
    c = weights - np.diag(weights.sum(1))
    found = _certificate.certify(scipy.sparse.csr_array(c), y, 1, 1e-9, exact)
    sizes = abs(c).sum(1)
    sizes = np.where(sizes > 0, sizes, sizes[sizes > 0].min())
    slack = dense_slack(c, y, 1)
    gap = -scipy.linalg.eigvalsh(slack, np.diag(sizes))[0] * sizes.sum()
    assert gap <= found.gap
    assert not exact or found.gap <= 1.2 * gap + 2e-9
    assert found.descent is None or found.descent @ slack @ found.descent < 0


def test_a_polynomial_that_is_cut_short_proves_less_and_nothing_false(monkeypatch):
    edges, turns, winding = twisted(600)
    c = scipy.sparse.csr_array(dense_laplacian(600, edges, turns, np.ones(600)))
    monkeypatch.setattr(_certificate, "_MOST_WORK", 0)
    found = _certificate.certify(c, winding.swapaxes(1, 2).reshape(-1, 2), 2, 1e-9, False)
    assert found.gap >= value(winding, edges, turns)


def test_a_cut_of_a_large_graph_has_a_bound():
    ring = scipy.sparse.diags_array([np.ones(2999), [1]], offsets=[1, 2999], shape=(3000, 3000))
    problem = maxcut(ring + ring.T, rank=2)
    sides = torch.tensor([[1.0, 0], [-1, 0]]).double().repeat(1500, 1)
    assert problem.answer(sides).values == {"cut": 3000, "upper_bound": pytest.approx(3000, 1e-8)}


def test_a_deep_noisy_graph_starts_near_its_minimum(monkeypatch):
    monkeypatch.setattr(start, "_DEEPEST", 10)
    edges, turns, truth = measured(1500, 0, 0.2)
    skips = np.stack([np.arange(1498), np.arange(2, 1500)], 1)
    closing = truth[:-2].swapaxes(1, 2) @ truth[2:]
    graph = np.concatenate([edges, skips]), np.concatenate([turns, closing])
    problem = synchronization(graph)
    result = problem.solve()
    assert result.certified and value(problem.x0.numpy(), *graph) < 1.01 * result.fun


def test_which_graphs_are_factored():
    def graph(i, j):
        one_way = scipy.sparse.csr_array((np.ones(len(i)), (i, j)), (20_000, 20_000))
        return one_way + one_way.T

    random, nodes = np.random.default_rng(0), np.arange(1, 20_000)
    assert factoring.is_worth_factoring(graph(nodes, random.integers(nodes)), 3)  # a tree
    assert factoring.is_worth_factoring(graph(nodes, nodes - 1), 3)
    assert not factoring.is_worth_factoring(graph(*random.integers(20_000, size=(2, 80_000))))


@pytest.mark.parametrize("ids", [[2**64 + 1, 7, 2**64], ["b", "a", "c"], torch.tensor([9, -4, 30])])
def test_the_users_own_ids(device, ids):
    _, turns, truth = measured(3, 0, 0)
    edges = torch.stack([ids[:2], ids[1:]], 1) if torch.is_tensor(ids) else [ids[:2], ids[1:]]
    ids = ids.tolist() if torch.is_tensor(ids) else ids
    problem = synchronization((edges, torch.from_numpy(turns).float()), device=device)
    result = problem.solve()
    assert list(result.rotations) == sorted(ids) and result.certified
    for name, rotation in zip(ids, truth[1].T @ truth, strict=True):
        np.testing.assert_allclose(result.rotations[name].cpu(), rotation, atol=1e-6)
    assert [row[0] for row in problem.answer(result.x).tables["rotations"][1]] == sorted(ids)


def test_single_precision_and_weights_of_any_scale():
    edges, turns, _ = measured(40, 60, 0.1)
    minimum = synchronization((edges, turns)).solve().fun
    single = synchronization((edges, turns), dtype=torch.float32).solve()
    assert single.certified and single.x.dtype == torch.float32 and single.lower_bound <= minimum
    for scale in (1e-12, 1e12):
        result = synchronization((edges, turns, np.full(99, scale))).solve()
        assert result.certified and result.fun == pytest.approx(scale * minimum, rel=1e-9, abs=0)


@pytest.mark.parametrize("heavy", [1e4, 1e8, 1e13])
def test_heavy_edges_do_not_excuse_the_error_of_light_ones(heavy):
    ring, turns, winding = twisted(12)
    edges = np.concatenate([ring, np.transpose(np.triu_indices(7, 1)) + 11])
    turns = np.concatenate([winding[1:2], np.tile(np.eye(2), (32, 1, 1))])
    problem = synchronization((edges, turns, np.where(np.arange(33) < 12, 1, heavy)))
    result, minimum = problem.solve(), 48 * (1 - np.cos(np.pi / 72))
    assert result.lower_bound <= minimum
    assert not result.certified or result.fun == pytest.approx(minimum, rel=1e-5)
    assert not problem.answer(torch.eye(2).double().repeat(18, 1, 1)).values["certified"]


def test_the_robust_loss_ignores_outliers_and_claims_no_certificate():
    edges, turns, truth = measured(40, 300, 0)
    turns[::5] = special_ortho_group.rvs(3, len(turns[::5]), 1)
    plain, robust = (synchronization((edges, turns), robust=r).solve() for r in (False, True))
    assert abs(plain.x.numpy() - truth).max() > 0.05 and abs(robust.x.numpy() - truth).max() < 1e-6
    problem = synchronization((edges, turns), robust=True)
    early = problem.solve(max_iter=8)
    assert early.fun == pytest.approx(min(early.history["fun"])) and early.fun < max(
        early.history["fun"]
    )
    assert early.fun == pytest.approx(problem.penalty(early.x).item())
    assert robust.success and not robust.certified and robust.lower_bound is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda e, t: (e.T, t), "one pair of ids"),
        (lambda e, t: (e + 0.5, t), "fractions"),
        (lambda e, t: (e, t[1:]), r"as \(5, d, d\)"),
        (lambda e, t: (e, -t), "is a reflection"),
        (lambda e, t: (e, t * np.nan), "finite real"),
        (lambda e, t: (e, t, -np.ones(5)), "none negative"),
    ],
)
def test_bad_arrays(change, message):
    with pytest.raises(ValueError, match=message):
        synchronization(change(*measured(6, 0, 0)[:2]))
