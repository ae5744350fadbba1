"""The positive definite matrix B of a generalized Stiefel manifold."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.internals import coo_indices, coo_values
from .._base.precision import double, widen
from .._numerics.conjugates import Conjugates
from .._numerics.derivatives import with_pullback
from .._numerics.vectors import dot, gaussian
from ..sparse import mm


class Definite:
    """B in one dtype on one device, with a stand-in M = LLᴴ that is cheap to invert.

    M is B itself if that is dense, and its diagonal if it is sparse.
    """

    def __init__(self, b: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        self.sparse = b.is_sparse
        self.root = _diagonal(b).sqrt().unsqueeze(-1).to(device, dtype.to_real())
        self.b = b.to(device, dtype)
        if not self.sparse:
            self.factor = torch.linalg.cholesky_ex(double(b)).L.to(device, dtype)

    def times(self, x: Tensor) -> Tensor:
        """BX."""
        if not self.sparse:
            return self.b @ x
        return with_pullback(partial(mm, self.b), lambda g, *_: [self.times(g)], x)

    def whiten(self, x: Tensor) -> Tensor:
        """LᴴX, which takes M-orthonormal columns to orthonormal ones."""
        return x * self.root if self.sparse else self.factor.mH @ x

    def color(self, x: Tensor) -> Tensor:
        """L⁻ᴴX, the inverse of `whiten`."""
        if self.sparse:
            return x / self.root
        return torch.linalg.solve_triangular(self.factor.mH, x, upper=True)

    def solve(self, x: Tensor) -> Tensor:
        """M⁻¹X."""
        if self.sparse:
            return x / self.root.square()
        return self.color(torch.linalg.solve_triangular(self.factor, x, upper=False))


def validated(matrix: Any) -> Tensor:
    """A private, exactly Hermitian copy of `matrix`, dense or COO. Raises unless it is definite."""
    b = _as_tensor(matrix)
    if b.ndim != 2 or b.shape[0] != b.shape[1] or len(b) == 0:
        raise ValueError(f"B has shape {tuple(b.shape)}: it must be one square matrix")
    if not _values(b).isfinite().all():
        raise ValueError("B has NaN or infinite entries: it must be positive definite")
    if not (smallest := _diagonal(b).min()) > 0:
        raise ValueError(_indefinite(f"its diagonal holds {smallest:.3g}"))
    adjoint = b.t().conj_physical()
    eps = torch.finfo(b.dtype).eps
    asymmetry = _values(b - adjoint).abs().max() / _values(b).abs().max()
    if asymmetry > eps**0.5:
        raise ValueError(
            f"B is not symmetric (Hermitian), so not positive definite: B − Bᴴ reaches "
            f"{asymmetry:.1e} of its largest entry. If that is rounding, pass (B + B.mH) / 2"
        )
    b = (b + adjoint) / 2
    b = b.coalesce() if b.is_sparse else b
    if not (_sparse_definite if b.is_sparse else _dense_definite)(b, 4 * eps):
        raise ValueError(_indefinite("it has an eigenvalue that is negative, or zero to rounding"))
    return b


def _indefinite(cause: str) -> str:
    return f"B is not positive definite: {cause}. If it is only singular, add a small multiple of I"


def _as_tensor(matrix: Any) -> Tensor:
    if hasattr(matrix, "tocoo"):  # SciPy's sparse types, without importing SciPy
        coo = matrix.tocoo()
        indices = torch.stack([torch.tensor(coo.row), torch.tensor(coo.col)]).long()
        values = torch.tensor(coo.data)
        matrix = torch.sparse_coo_tensor(indices, values, coo.shape, check_invariants=True)
    b = matrix.detach() if isinstance(matrix, Tensor) else torch.tensor(matrix)
    b = b if b.layout == torch.strided else b.to_sparse_coo()
    return widen(b) if b.is_floating_point() or b.is_complex() else double(b)


def _values(b: Tensor) -> Tensor:
    return b.coalesce().values() if b.is_sparse else b


def _diagonal(b: Tensor) -> Tensor:
    if not b.is_sparse:
        return b.diagonal().real
    (rows, columns), values = coo_indices(b), coo_values(b).real
    return values.new_zeros(len(b)).index_add_(0, rows, values * (rows == columns))


def _dense_definite(b: Tensor, margin: float) -> bool:
    """Whether B − margin·diag(B) has a Cholesky factor: a singular B may have one by luck."""
    b = double(b)
    return bool(torch.linalg.cholesky_ex(b - margin * b.diagonal().diag()).info == 0)


def _sparse_definite(b: Tensor, margin: float) -> bool:
    """Whether conjugate gradients on a random right-hand side meet only positive curvature.

    Until they meet another, the residual's part along an eigenvector with λ ≤ 0 can't shrink. So
    convergence shows that there is none, with no factorization and its fill-in.
    """
    matrix = Definite(double(b), double(b).dtype, b.device)
    noise = gaussian(matrix.root.to(matrix.b.dtype), torch.Generator().manual_seed(0))
    cg = Conjugates(lambda v: matrix.color(matrix.times(matrix.color(v))), noise)
    directions = cg.directions(lambda _, square: square < 1e-14, min(20 * len(b), 20_000))
    return all(cg.curvature > margin * dot(d, d) for d in directions)
