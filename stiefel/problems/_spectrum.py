"""The lower end of the spectrum of Ax = λBx, by SciPy.

It gives eigenproblems their reference values, their condition number and a preconditioner.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, partial

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh, splu

from .._numerics.factoring import Solve, cost_of, factor, is_worth_factoring
from . import _setup
from ._inputs import Array, dense, require_size

DENSE_LIMIT = 2500  # the largest size at which LAPACK's dense eigenvalues take about a second
_MAX_FLOPS = 1e12  # of a factorization
# Rough speeds on one core, to judge a call that can't be stopped once it has begun.
_FACTOR_FLOPS = 3e10  # a second, counted as for _MAX_FLOPS
_DENSE_CUBES = 1e10  # n³ a second, for all eigenvalues
_NEVER = _setup.Deadline()


class Spectrum:
    """The `count` smallest eigenvalues of (A, B), for a positive definite B or None for I.

    Attributes:
        values: those eigenvalues or more, ascending, or None if they are not cheap to find.
        hurried: whether it was the run's deadline that left `values` None.
        bottom, top: the smallest and largest eigenvalues, roughly.
        radius: the largest size of an eigenvalue, roughly.
    """

    values: np.ndarray | None

    def __init__(self, a: Array, b: Array | None, count: int) -> None:
        n = a.shape[0]
        self._a, self._b, self._count = a, b, count
        self._setup = _setup.current()
        self.values, self.hurried = None, False
        deadline = self._setup.deadline.halved()
        if not abs(a).max():
            self._take_all(np.zeros(n))
        elif n <= DENSE_LIMIT or (3 * count > n and n**3 / _DENSE_CUBES < deadline.left()):
            if n > DENSE_LIMIT:
                self._setup.announce("finding the reference eigenvalues")
            pair = dense(a, "matrix"), None if b is None else dense(b, "mass")
            self._take_all(scipy.linalg.eigvalsh(*pair))
        else:
            try:
                self._iterate(deadline)
            except TimeoutError:
                self.hurried = True

    def _take_all(self, values: np.ndarray) -> None:
        self.values, self.bottom, self.top = values, values[0], values[-1]
        self.radius = float(max(-self.bottom, self.top))

    def _iterate(self, deadline: _setup.Deadline) -> None:
        """Find the ends and then `values` by ARPACK. Raises TimeoutError at the deadline."""
        a, b, count, n = self._a, self._b, self._count, self._a.shape[0]
        size = min(n, 2 * count + 30)
        require_size("the Lanczos basis", n, size)
        self._first = np.random.default_rng(0).standard_normal([n]).astype(a.dtype)
        self._setup.announce("finding the ends of the spectrum")
        if b is None:
            self._bound_ends()
        mass = {} if b is None else {"M": b, "Minv": self._operator(factor(b))}
        # With a mass no bounds can stand in for the ends, so those take the time that they need.
        until = deadline if b is None else _NEVER
        ends = partial(self._lanczos, count=1, until=until)
        self.radius = float(abs(ends(a, which="LM", tol=1e-2, **mass)[0]))
        # ARPACK's tolerance is relative, so it would never be met at an eigenvalue near zero.
        lift = 2 * self.radius
        lifted = self._shifted(-lift)
        self.top = ends(lifted, which="LA", tol=1e-3, **mass)[0] - lift
        self.bottom = ends(lifted, which="SA", tol=1e-3, **mass)[0] - lift
        if 3 * count > n:  # too many for ARPACK, and LAPACK was too slow
            raise TimeoutError
        self._setup.announce("finding the reference eigenvalues")
        wanted = partial(self._lanczos, count=count, until=deadline, maxiter=30)
        with suppress(ArpackError):
            self.values = wanted(lifted, which="SA", ncv=size, **mass) - lift
            return
        self._setup.announce("finding the reference eigenvalues by a factorization")
        with suppress(ArpackError):
            shift, solve = self._below(self._guesses(), deadline)
            if solve is not None:
                self.values = wanted(a, M=b, sigma=shift, OPinv=self._operator(solve, deadline))

    def _bound_ends(self) -> None:
        """Set the ends to Gershgorin's bounds, which stay if there is no time for better."""
        sizes, diagonal = abs(self._a), self._a.diagonal().real
        reach = sizes.sum(1) - abs(diagonal)
        self.bottom, self.top = (diagonal - reach).min(), (diagonal + reach).max()
        self.radius = float(sizes.max())  # from below, since tolerances grow with it

    @cached_property
    def inverse(self) -> tuple[float, Solve]:
        """A shift σ just below the spectrum, and V ↦ (A − σB)⁻¹V or its diagonal approximation."""
        if self.values is None:
            shifts = self._guesses()
        else:
            room = max((self.values[self._count - 1] - self.values[0]) / 10, 1e-15 * self.radius)
            shifts = [self.values[0] - room * 10**k for k in range(16)]
        if isinstance(self._a, np.ndarray) or is_worth_factoring(self._shifted(self.radius)):
            with suppress(TimeoutError):
                shift, solve = self._below(shifts, self._setup.deadline.halved())
                if solve is not None:
                    return shift, solve
        shift = self.bottom - 1e-2 * self.radius
        diagonal = abs(self._shifted(shift).diagonal())[:, None]
        return shift, lambda v: v / diagonal

    @cached_property
    def peak(self) -> tuple[float, Solve] | None:
        """If the gap below the last value μ is narrow: a width c, and a map that is large near μ.

        It scales an eigenvector by (λ − σ)/((λ − μ)² + c²), for the σ of `inverse`. That c is the
        geometric mean of the gap and of μ − σ. It does no good where μ is near the far end.
        """
        if self.values is None or self._count < 2 or isinstance(self._a, np.ndarray):
            return None
        before, last = self.values[self._count - 2 : self._count]
        gap, reach = last - before, last - self.inverse[0]
        if not 1e-9 * reach < gap < reach / 200 or self.top - last < reach / 5:
            return None
        width, pattern = (gap * reach) ** 0.5, self._shifted(self.radius)
        seconds = 4 * cost_of(pattern).flops / _FACTOR_FLOPS
        if seconds >= self._setup.deadline.halved().left() or not is_worth_factoring(pattern):
            return None
        lu = splu(scipy.sparse.csc_array(self._shifted(last + 1j * width)), "MMD_AT_PLUS_A", 0.01)

        def solve(v: np.ndarray) -> np.ndarray:
            above = lu.solve(v + 0j)
            below = lu.solve(v, "H") if np.iscomplexobj(v) else above.conj()
            found = (above + below) / 2 + (above - below) * (reach / (2j * width))
            return found if np.iscomplexobj(v) else found.real

        return width, solve

    def _guesses(self) -> list[float]:
        """Shifts that may lie below the spectrum, closest first."""
        shifts = [self.bottom - self.radius * 10.0**k for k in range(-4, 1)]
        shifts.append(-1e-13 * self.radius)  # A is often positive semidefinite
        if self._b is None:
            diagonal = self._a.diagonal().real
            gershgorin = (diagonal + abs(diagonal) - abs(self._a).sum(1)).min()
            shifts.append(gershgorin - 1e-13 * self.radius)
        return sorted((shift for shift in shifts if shift < self.bottom), reverse=True)

    def _below(self, shifts: Iterable[float], until: _setup.Deadline) -> tuple[float, Solve | None]:
        """The first shift at which A − σB is positive definite, with its factorization."""
        _require_time(until)
        flops = cost_of(self._shifted(self.radius), _MAX_FLOPS / 100).flops
        if flops <= _MAX_FLOPS:
            for shift in shifts:
                _require_time(until, flops / _FACTOR_FLOPS)
                if (solve := factor(self._shifted(shift))) is not None:
                    return shift, solve
        return 0.0, None

    def _shifted(self, shift: complex) -> Array:
        b = scipy.sparse.eye_array(self._a.shape[0], format="csr") if self._b is None else self._b
        return self._a - shift * b

    def _operator(self, apply: Solve | None, until: _setup.Deadline = _NEVER) -> LinearOperator:
        def timed(v: np.ndarray) -> np.ndarray:
            assert apply is not None
            _require_time(until)
            return apply(v)

        return LinearOperator(self._a.shape, timed, dtype=self._a.dtype)

    def _lanczos(
        self, a: Array, count: int, until: _setup.Deadline, **options: object
    ) -> np.ndarray:
        timed = self._operator(a.dot, until)
        found = eigsh(timed, count, v0=self._first, return_eigenvectors=False, **options)
        return np.sort(found.real)


def _require_time(deadline: _setup.Deadline, seconds: float = 0.0) -> None:
    if deadline.left() <= seconds:
        raise TimeoutError
