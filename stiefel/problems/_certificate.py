"""A proven lower bound on tr(YᵀCY) over all Y whose blocks of d rows are orthonormal.

Let Λ be block-diagonal, and D positive and constant on each block. If C − Λ + ηD is positive
semidefinite then no Y of any rank has a value below tr Λ − η·tr D. With Λ the multipliers of a
point, tr Λ is that point's value, and η = 0 at a solution of the relaxation (Rosen et al., 2019).

An eigensolver can only show that an eigenvalue is low, so the proof of η never rests on one. It is
a Cholesky factorization or, where that would fill in, the growth of a Chebyshev polynomial.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

from .._numerics.factoring import Solve, factor

ROUNDING = 1e-14  # of an eigenvalue of D^(−1/2)(C − Λ)D^(−1/2), whose norm is about 1
_PROBES, _LEAST_OVERLAP = 4, 1e-4  # so many normal numbers have so small a norm once in 10¹⁷
_MOST_WORK = 1e10  # multiplications in one polynomial


class Certificate(NamedTuple):
    """What is proven of a point Y.

    Attributes:
        gap: no point of any rank has a value that is lower by more.
        descent: a new column along which the value falls, if one was found.
    """

    gap: float
    descent: np.ndarray | None


def certify(c: Any, y: np.ndarray, block: int, enough: float, by_factoring: bool) -> Certificate:
    """Bound the gap of `y`, as closely as is cheap, but no closer than `enough`."""
    blocks, images = y.reshape(-1, block, y.shape[1]), (c @ y).reshape(-1, block, y.shape[1])
    multipliers = images @ blocks.swapaxes(1, 2)
    places = np.arange(len(blocks) + 1)
    symmetric = (multipliers + multipliers.swapaxes(1, 2)) / 2
    s = c - scipy.sparse.bsr_array((symmetric, places[:-1], places), c.shape).tocsr()

    sizes = abs(c).sum(1).reshape(-1, block).mean(1).repeat(block)
    if not sizes.any():
        return Certificate(0.0, None)
    roots = np.sqrt(np.where(sizes > 0, sizes, sizes[sizes > 0].min()))
    s.data /= roots[s.indices] * roots.repeat(np.diff(s.indptr))
    trace = roots @ roots
    least = max(enough / trace, ROUNDING)
    shift, vector = (
        _by_factoring(s, least) if by_factoring else _by_filtering(s, roots[:, None] * y, least)
    )
    falls = vector is not None and vector @ (s @ vector) < -least
    return Certificate(float((shift + ROUNDING) * trace), vector / roots if falls else None)


def _by_factoring(s: Any, least: float) -> tuple[float, np.ndarray | None]:
    """An η ≥ `least` at which S + ηI has a Cholesky factor, and unless that is `least`, why."""

    def factored(shift: float) -> Solve | None:
        return factor(s + shift * scipy.sparse.eye_array(s.shape[0], format="csr"))

    shift = least
    while (solve := factored(shift)) is None:  # which ends once the diagonal dominates
        shift *= 30
    if shift == least:
        return shift, None
    vector = _lowest(s, solve)
    for margin in (1.001, 1.1, 2, 6):
        closer = max(-margin * (vector @ (s @ vector)), shift / 30)
        if closer < shift and factored(closer) is not None:
            return closer, vector
    return shift, vector


def _lowest(s: Any, solve: Solve, steps: int = 30) -> np.ndarray:
    """A unit vector near the lowest eigenvector, from a Krylov space of the shifted inverse."""
    basis = np.empty((min(steps, s.shape[0]), s.shape[0]))
    random = np.random.default_rng(0)
    v = random.standard_normal(s.shape[0])
    for k in range(len(basis)):
        v = solve(v)
        v += 1e-10 * np.linalg.norm(v) * random.standard_normal(len(v))  # or the space may end
        for _ in range(2):
            v -= (basis[:k] @ v) @ basis[:k]
        v = basis[k] = v / np.linalg.norm(v)
    return np.linalg.eigh(basis @ (s @ basis.T))[1][:, 0] @ basis


def _by_filtering(s: Any, y: np.ndarray, least: float) -> tuple[float, np.ndarray | None]:
    """An η with S + ηI ⪰ 0, by products alone, and the lowest vector that was seen.

    S all but vanishes on the span Q of `y`, so it is enough to bound it away from 0 on the rest.
    """
    left, values, _ = np.linalg.svd(y, full_matrices=False)
    q = left[:, values > 1e-4 * values[0]]
    image = s @ q
    inside = q.T @ image
    on_span, coupling = np.linalg.eigvalsh(inside)[0], np.linalg.norm(image - q @ inside, 2)
    top = 1.01 * abs(s).sum(1).max() + ROUNDING
    proven, seen, vector, degree = -top, top / 2, None, 16
    while True:
        bound, filtered = _filtered(s, q, seen, top, degree)
        proven = max(proven, bound)
        basis = scipy.linalg.orth(filtered)
        quotients, turns = np.linalg.eigh(basis.T @ (s @ basis))
        if len(quotients) and quotients[0] < seen:
            seen, vector = quotients[0], basis @ turns[:, 0]
        shift = -np.linalg.eigvalsh(np.array([[on_span, coupling], [coupling, proven]]))[0]
        is_sharp = seen - proven <= abs(seen) * (0.5 if seen > 0 else 0.02)
        degree *= 2
        work = degree * _PROBES * (s.nnz + 2 * q.size + 5000)
        if shift <= least or is_sharp or work > _MOST_WORK or degree > 1 << 15:
            return max(shift, 0.0), vector


def _filtered(s: Any, q: np.ndarray, low: float, top: float, degree: int) -> tuple[float, Any]:
    """A lower bound on the eigenvalues of S outside the span of `q`, and T(S)G.

    T is Chebyshev's polynomial for [low, top], which grows fast below `low`, and G is random. An
    eigenvalue λ with the eigenvector u makes ‖T(S)G‖ at least T(λ)·‖uᵀG‖, so that norm limits λ.
    """
    middle, half = (top + low) / 2, (top - low) / 2

    def outside(v: np.ndarray) -> np.ndarray:
        return v - q @ (q.T @ v)

    before = outside(np.random.default_rng(0).standard_normal((len(q), _PROBES)))
    now, logarithm = outside(middle * before - s @ before) / half, 0.0
    for _ in range(degree - 1):
        before, now = now, outside((middle * now - s @ now) * (2 / half) - before)
        if (size := np.linalg.norm(now)) > 1e50:
            before, now, logarithm = before / size, now / size, logarithm + math.log(size)
    growth = logarithm + math.log(2 * np.linalg.norm(now) / _LEAST_OVERLAP + 2)  # ≥ its arcosh
    return middle - half * math.cosh(growth / degree), now
