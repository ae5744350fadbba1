import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.sparse.linalg import LinearOperator, splu

import stiefel

N = 200
A = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(N, N)).tocsc()
DENSE = torch.from_numpy(A.toarray())
LOWEST = np.linalg.eigvalsh(A.toarray())[:3].sum()
FORMS = {
    "SciPy": A,
    "NumPy": A.toarray(),
    "integers": A.astype(int),
    "torch": DENSE.float(),
    "COO": DENSE.to_sparse(),
    "operator": LinearOperator(A.shape, splu(A).solve, dtype=float),
    "all entries": scipy.sparse.kron(A, np.eye(3)),
}


def trace(x):
    return (x.conj() * (DENSE.to(x) @ x)).real.sum()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_matrix_in_any_form(device, form, dtype):
    x0 = stiefel.Grassmann().random(N, 3, dtype=dtype, device=device)
    result = stiefel.minimize(trace, x0, stiefel.Grassmann(), precondition=FORMS[form])
    assert result.success and result.nit < 60 and result.fun == pytest.approx(LOWEST, rel=1e-9)


@pytest.mark.parametrize("method", ["cg", "lbfgs", "trust-region"])
def test_wide_numpy_and_several_unknowns(method):
    def both(x, y):
        return np.vdot(x, x @ A) + np.square(y - 1).sum(), (2 * x @ A, 2 * (y - 1))

    x0 = stiefel.Stiefel().random(3, N, dtype=torch.float64).numpy(), np.zeros(2)
    manifolds = stiefel.Stiefel(), stiefel.Euclidean()
    result = stiefel.minimize(both, x0, manifolds, jac=True, method=method, precondition=(A, None))
    assert result.success and result.nit < 100 and result.fun == pytest.approx(LOWEST, rel=1e-8)


def test_it_is_factored_once_and_an_operator_gets_vectors(monkeypatch):
    from stiefel.solvers import _preconditioner

    calls, factor = [], _preconditioner.factor
    monkeypatch.setattr(_preconditioner, "factor", lambda m: calls.append(m) or factor(m))
    x0 = stiefel.Stiefel().random(N, 3, dtype=torch.float64)
    assert stiefel.minimize(trace, x0, precondition=A, restarts=1).success and len(calls) == 1
    d = np.geomspace(1, 1e8, 50)
    result = stiefel.minimize(
        lambda x: (torch.from_numpy(d) * (x - 1) ** 2).sum(),
        torch.zeros(50, dtype=torch.float64),
        stiefel.Euclidean(),
        precondition=LinearOperator((50, 50), lambda v: v / d, dtype=float),
    )
    assert result.success and result.nit <= 5


LAPLACIAN = A - scipy.sparse.diags_array(A.sum(1))


@pytest.mark.parametrize(
    ("matrix", "error", "message"),
    [
        (LAPLACIAN, ValueError, "singular or indefinite"),
        (LAPLACIAN.toarray(), ValueError, "singular or indefinite"),
        (A - scipy.sparse.eye_array(N), ValueError, "singular or indefinite"),
        (-FORMS["operator"], ValueError, "not positive definite"),
        (scipy.sparse.triu(A), ValueError, "symmetric"),
        (A * np.nan, ValueError, "finite"),
        (A[:5, :5], ValueError, "of size 200 or 600 or 3"),
        (A * 1j, TypeError, "complex"),
        ("jacobi", TypeError, "must be a function"),
    ],
)
def test_what_is_refused(matrix, error, message):
    with pytest.raises(error, match=message):
        stiefel.minimize(trace, stiefel.Stiefel().random(N, 3), precondition=matrix)
