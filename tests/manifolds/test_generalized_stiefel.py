import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import torch

import stiefel
from stiefel import GeneralizedStiefel
from stiefel.testing import check_manifold

FORMS = {
    "dense": lambda b: b,
    "coo": lambda b: b.to_sparse(),
    "csr": lambda b: b.to_sparse_csr(),
    "numpy": lambda b: b.numpy(),
    "scipy": lambda b: scipy.sparse.csr_array(b.numpy()),
}
forms = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
layouts = pytest.mark.parametrize("form", list(FORMS.values())[:2], ids=list(FORMS)[:2])


def spectrum(values, dtype=torch.float64):
    q = torch.linalg.qr(torch.randn(len(values), len(values), dtype=dtype)).Q
    return q * torch.as_tensor(values, dtype=torch.float64) @ q.mH


@forms
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_project_is_the_polar_factor_in_b(form, dtype, device):
    b, z = spectrum(range(1, 7), dtype), torch.randn(6, 3, dtype=dtype)
    m = GeneralizedStiefel(form(b))
    expected = z @ torch.from_numpy(scipy.linalg.sqrtm((z.mH @ b @ z).numpy())).inverse()
    torch.testing.assert_close(m.project(z.to(device)).cpu(), expected)
    torch.testing.assert_close(m.project(z.mH.to(device)).cpu(), expected.mH)


@layouts
@pytest.mark.parametrize("shape", [(6, 2), (2, 6)])
def test_a_complex_b(form, shape, device):
    m = GeneralizedStiefel(form(spectrum(range(1, 7), torch.complex128)))
    check_manifold(m, shape, dtype=torch.complex128, device=device)
    with pytest.raises(TypeError, match="is real and B is complex"):
        m.residual(torch.ones(shape))


@forms
@pytest.mark.parametrize(
    "b",
    [
        torch.diag(torch.tensor([1.0, 0, 1])),
        torch.tensor([[1.0, 2], [2, 1]]),
        torch.tensor([[1.0, -1, 0], [-1, 2, -1], [0, -1, 1]]),
        torch.tensor([[2.0, 1], [0, 2]]),
        torch.tensor([[1.0, 0], [0, torch.nan]]),
        torch.tensor([[2, 1j], [1j, 2]]),
        "barely",
    ],
    ids=["zero", "indefinite", "laplacian", "asymmetric", "nan", "not-hermitian", "barely"],
)
def test_b_must_be_positive_definite(form, b):
    b = spectrum([-1e-6, *np.linspace(0.1, 10, 40)]) if isinstance(b, str) else b
    with pytest.raises(ValueError, match="positive definite"):
        GeneralizedStiefel(form(b))


def test_shapes_must_fit():
    with pytest.raises(ValueError, match="one square matrix"):
        GeneralizedStiefel(torch.ones(3, 2))
    with pytest.raises(ValueError, match="B is 3 × 3"):
        GeneralizedStiefel(torch.eye(3)).random(4, 2)


@layouts
def test_b_is_copied(form):
    b = form(torch.eye(3, dtype=torch.float64))
    m = GeneralizedStiefel(b)
    b.mul_(4)
    assert m.residual(torch.eye(3, 2)) == 0


@layouts
def test_the_units_of_the_rows_do_not_matter(form, device):
    units = torch.logspace(-4, 4, 8, dtype=torch.float64)
    a, b = spectrum(range(1, 9)), spectrum(np.linspace(1, 2, 8))
    expected = scipy.linalg.eigvalsh(a, b)[:2].sum()
    a, m = (
        (units[:, None] * a * units).to(device),
        GeneralizedStiefel(form(units[:, None] * b * units)),
    )
    result = stiefel.minimize(lambda x: (x * (a @ x)).sum(), m.random(8, 2, device=device), m)
    assert result.success
    assert result.nit < 100
    assert result.fun == pytest.approx(expected, rel=1e-12)


@layouts
@pytest.mark.parametrize("name", ["StiefelSGD", "StiefelAdam", "StiefelMuon"])
def test_an_optimizers_step_does_not_depend_on_the_units(form, name, device):
    b = spectrum(np.linspace(1, 2, 6))
    x, g = GeneralizedStiefel(b).random(6, 2), torch.randn(6, 2, dtype=torch.float64)

    def step(units):
        y = (x / units).to(device).requires_grad_()
        m = GeneralizedStiefel(form(units * b * units.T))
        getattr(stiefel, name)([y], lr=0.1, manifold=m).step(grads=[(g * units).to(device)])
        return y.detach().cpu() * units

    torch.testing.assert_close(
        step(torch.logspace(-3, 3, 6).double()[:, None]), step(x[:, :1] ** 0)
    )


def test_a_large_sparse_b_is_never_dense(device):
    n = 100_000
    m = GeneralizedStiefel(scipy.sparse.diags([1.0, 4.0, 1.0], [-1, 0, 1], shape=(n, n)))
    x = m.random(n, 2, device=device)
    assert m.residual(m.retract(x, m.gradient(x, torch.randn_like(x)))) < 1e-13


def test_real_mass_and_stiffness_matrices(data):
    GeneralizedStiefel(stiefel.io.read_matrix(data / "matrices" / "bcsstk01.mtx"))
    with pytest.raises(ValueError, match="diagonal holds 0"):
        GeneralizedStiefel(stiefel.io.read_matrix(data / "matrices" / "bcsstm01.mtx"))
