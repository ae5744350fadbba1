"""Known minima, with the default settings."""

import numpy as np
import pytest
import torch

import stiefel
from stiefel import L1, Sphere, Stiefel, minimize


@pytest.fixture
def like(device):
    return {"dtype": torch.float64, "device": device}


def second_difference(n, periodic, **like):
    shift = torch.eye(n, **like).roll(1, 0)
    shift[0, -1] = periodic
    return 2 * torch.eye(n, **like) - shift - shift.T


@pytest.mark.parametrize(
    ("n", "p", "alpha", "value"), [(10, 2, 0.6, 0.84952436), (100, 20, 1, 210.70857052)]
)
def test_total_energy(n, p, alpha, value, like):
    laplacian = second_difference(n, False, **like)
    inverse = laplacian.inverse()

    def energy(x):
        density = x.square().sum(1)
        return (x * (laplacian @ x)).sum() / 2 + alpha / 4 * density @ inverse @ density

    result = minimize(energy, Stiefel().random(n, p, **like))
    assert result.success
    assert result.fun == pytest.approx(value, abs=5e-9)


@pytest.mark.parametrize(
    ("n", "restarts", "value"),
    [(12, 0, 49.165253058), (32, 1, 412.261274651), (100, 8, 4448.350634331)],
)
def test_thomson(n, restarts, value, like):
    x0 = Sphere().random(n, 3, **like)
    result = minimize(lambda x: (1 / torch.pdist(x)).sum(), x0, Sphere(), restarts=restarts)
    assert result.success
    assert result.fun == pytest.approx(value, abs=1e-9)


@pytest.mark.parametrize(
    ("name", "rank", "value"),
    [("G11.txt", 8, 629.1648), ("G1.txt", 16, 12083.1977), ("G51.mtx", 20, 4006.2555)],
)
def test_max_cut(name, rank, value, data, like):
    w = torch.tensor(stiefel.io.read_graph(data / "graphs" / name).toarray(), **like)
    laplacian = (w.sum(1).diag() - w).to_sparse()
    x0 = Sphere().random(len(w), rank, **like)
    result = minimize(lambda v: -(v * stiefel.sparse.mm(laplacian, v)).sum() / 4, x0, Sphere())
    assert result.success
    assert -result.fun == pytest.approx(value, abs=5e-5)


def test_the_smallest_eigenvalues_of_a_badly_conditioned_matrix(data, like):
    a = torch.tensor(stiefel.io.read_matrix(data / "matrices" / "494_bus.mtx").toarray(), **like)
    sparse = a.to_sparse()
    result = minimize(
        lambda x: (x * stiefel.sparse.mm(sparse, x)).sum(), Stiefel().random(494, 3, **like)
    )
    assert result.success
    assert result.nit < 3000
    assert result.fun == pytest.approx(torch.linalg.eigvalsh(a)[:3].sum().item(), rel=1e-9)


def test_compressed_modes(like):
    h = second_difference(128, True, **like) / (2 * (50 / 128) ** 2)
    result = minimize(
        lambda x: (x * (h @ x)).sum(), Stiefel().random(128, 4, **like), penalty=L1(0.1)
    )
    assert result.success
    # The local minima differ in the fifth digit, by where each mode sits between the grid's points.
    assert 1.8846 < result.fun < 1.88473 + 5e-6
    assert (result.x == 0).double().mean() > 0.8
    assert result.residual < 1e-14


def test_pitprops(data, like):
    r = torch.tensor(
        np.loadtxt(data / "tables" / "pitprops.csv", delimiter=",", skiprows=1), **like
    )
    support = [0, 1, 6, 8, 9]
    x0 = torch.linalg.eigh(r).eigenvectors[:, -1]
    sparse = minimize(lambda x: -x @ r @ x, x0, Sphere(), penalty=L1(1.87))
    assert sparse.x.nonzero().flatten().tolist() == support
    block = r[support][:, support]
    result = minimize(lambda x: -x @ block @ x, sparse.x[support], Sphere())
    assert -result.fun == pytest.approx(3.406155, abs=5e-7)
