"""The lower end of the spectrum of Ax = λBx, by SciPy.

It gives eigenproblems their reference values, their condition number and a preconditioner.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh, splu

from ._inputs import Array, dense, require_size

Solve = Callable[[np.ndarray], np.ndarray]

DENSE_LIMIT = 2500  # the largest size at which LAPACK's dense eigenvalues take about a second
_MAX_FLOPS = 1e12  # of a banded factorization, which bounds the work of a sparse one


def factor(m: Array) -> Solve | None:
    """The function V ↦ M⁻¹V, or None unless the Hermitian M is positive definite."""
    diagonal = m.diagonal().real
    if (diagonal <= 0).any():
        return None
    try:
        if isinstance(m, np.ndarray):
            cholesky = scipy.linalg.cho_factor(m)
            pivots, solve = (
                abs(cholesky[0].diagonal()) ** 2,
                partial(scipy.linalg.cho_solve, cholesky),
            )
        else:  # without row exchanges, LU is LDLᴴ, and D has the signs of the eigenvalues
            lu = splu(m.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
            if (lu.perm_r != lu.perm_c).any():
                return None
            pivots, solve = lu.U.diagonal().real[lu.perm_c], lu.solve
    except (np.linalg.LinAlgError, RuntimeError):
        return None
    return solve if (pivots > 1e-14 * diagonal).all() else None


class Spectrum:
    """The `count` smallest eigenvalues of (A, B), for a positive definite B or None for I.

    Attributes:
        values: those eigenvalues or more, ascending, or None if they are not cheap to find.
        bottom, top: the smallest and largest eigenvalues, roughly.
        radius: the largest size of an eigenvalue, roughly.
    """

    values: np.ndarray | None

    def __init__(self, a: Array, b: Array | None, count: int) -> None:
        n = a.shape[0]
        self._a, self._b, self._count = a, b, count
        if n <= DENSE_LIMIT or 3 * count > n or not abs(a).max():
            if not abs(a).max():
                everything = np.zeros(n)
            else:
                pair = dense(a, "matrix"), None if b is None else dense(b, "mass")
                everything = scipy.linalg.eigvalsh(*pair)
            self.values, self.bottom, self.top = everything, everything[0], everything[-1]
            self.radius = float(max(-self.bottom, self.top))
            return
        size = min(n, 2 * count + 30)
        require_size("the Lanczos basis", n, size)
        self.values = None
        self._first = np.random.default_rng(0).standard_normal([n]).astype(a.dtype)
        mass = {} if b is None else {"M": b, "Minv": self._operator(factor(b))}
        self.radius = float(abs(self._lanczos(a, 1, which="LM", tol=1e-2, **mass)[0]))
        # ARPACK's tolerance is relative, so it would never be met at an eigenvalue near zero.
        lift = 2 * self.radius
        lifted = self._shifted(-lift)
        self.top = self._lanczos(lifted, 1, which="LA", tol=1e-3, **mass)[0] - lift
        self.bottom = self._lanczos(lifted, 1, which="SA", tol=1e-3, **mass)[0] - lift
        with suppress(ArpackError):
            self.values = (
                self._lanczos(lifted, count, which="SA", ncv=size, maxiter=30, **mass) - lift
            )
            return
        with suppress(ArpackError):
            shift, solve = self._below(self._guesses())
            if solve is not None:
                inverse = self._operator(solve)
                self.values = self._lanczos(a, count, M=b, sigma=shift, OPinv=inverse, maxiter=30)

    @cached_property
    def inverse(self) -> tuple[float, Solve]:
        """A shift σ just below the spectrum, and V ↦ (A − σB)⁻¹V or a cheap likeness of it."""
        if self.values is None:
            shifts = self._guesses()
        else:
            room = max((self.values[self._count - 1] - self.values[0]) / 10, 1e-15 * self.radius)
            shifts = [self.values[0] - room * 10**k for k in range(16)]
        shift, solve = self._below(shifts)
        if solve is not None:
            return shift, solve
        shift = self.bottom - 1e-2 * self.radius
        diagonal = abs(self._shifted(shift).diagonal())[:, None]
        return shift, lambda v: v / diagonal

    def _guesses(self) -> list[float]:
        """Shifts that may lie below the spectrum, closest first."""
        shifts = [self.bottom - self.radius * 10.0**k for k in range(-4, 1)]
        shifts.append(-1e-13 * self.radius)  # A is often positive semidefinite
        if self._b is None:
            diagonal = self._a.diagonal().real
            gershgorin = (diagonal + abs(diagonal) - abs(self._a).sum(1)).min()
            shifts.append(gershgorin - 1e-13 * self.radius)
        return sorted((shift for shift in shifts if shift < self.bottom), reverse=True)

    def _below(self, shifts: Iterable[float]) -> tuple[float, Solve | None]:
        """The first shift at which A − σB is positive definite, with its factorization."""
        if _affordable(self._shifted(self.radius)):
            for shift in shifts:
                if (solve := factor(self._shifted(shift))) is not None:
                    return shift, solve
        return 0.0, None

    def _shifted(self, shift: float) -> Array:
        b = scipy.sparse.eye_array(self._a.shape[0], format="csr") if self._b is None else self._b
        return self._a - shift * b

    def _operator(self, solve: Solve | None) -> LinearOperator:
        return LinearOperator(self._a.shape, solve, dtype=self._a.dtype)

    def _lanczos(self, a: Array, count: int, **options: object) -> np.ndarray:
        return np.sort(eigsh(a, count, v0=self._first, return_eigenvectors=False, **options).real)


def _affordable(m: Array) -> bool:
    if isinstance(m, np.ndarray):
        return len(m) ** 3 / 3 <= _MAX_FLOPS
    order = reverse_cuthill_mckee(m, symmetric_mode=True)
    rows, columns = m[order][:, order].tocoo().coords
    widths = np.zeros(m.shape[0])
    np.maximum.at(widths, rows, rows - columns)
    return (widths**2).sum() <= _MAX_FLOPS
