"""The invariant subspace at one end of a spectrum."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import scipy.linalg
import scipy.sparse
import torch
from torch import Tensor

from .._numerics.arrays import as_array
from .._numerics.factoring import Solve, factor
from ..manifolds import GeneralizedStiefel, Manifold, Stiefel
from ._inputs import (
    Array,
    Device,
    Source,
    entries_of,
    hermitian,
    label,
    matrix_from,
    product_with,
    reads_files,
    require_rank,
    shared,
    start,
    with_fixed_signs,
)
from ._problem import Answer, Problem, precision
from ._setup import unchecked
from ._spectrum import Spectrum

_EPS = float(np.finfo(float).eps)


@reads_files
def eigenspace(
    matrix: Source = None,
    rank: int = 5,
    which: Literal["largest", "smallest"] = "largest",
    mass: Source = None,
    mass_variable: str | None = None,
    *,
    dtype: torch.dtype = torch.float64,
    device: Device = None,
    **file: Any,
) -> Problem:
    """Find the eigenvectors at one end of a spectrum: maximize or minimize tr(XᴴAX).

    The solution's columns are the eigenvectors, in the order of the eigenvalues in the result.

    Args:
        matrix: a symmetric or Hermitian A. Without one, the Laplacian of a 16 × 23 grid.
        rank: the number of eigenvalues.
        which: the end of the spectrum, by signed value.
        mass: a positive definite B, to solve Ax = λBx with XᴴBX = I.
        mass_variable: which array of a .mat or .npz file is the mass.
    """
    if which not in ("largest", "smallest"):
        raise ValueError(f'which must be "largest" or "smallest", not {which!r}')
    for_matrix, for_mass = (file, file) if mass is None else shared(file, matrix, mass)
    a = matrix_from(_example() if matrix is None else matrix, "matrix", for_matrix)
    a = hermitian(a, label(matrix, "matrix"))
    n = a.shape[0]
    require_rank(rank, n, f"the size of {label(matrix, 'matrix')}")
    b = None if mass is None else _mass(mass, n, {**for_mass, "variable": mass_variable})
    if np.iscomplexobj(a) or (b is not None and np.iscomplexobj(b)):
        a, dtype = a.astype(complex), dtype.to_complex()
        b = None if b is None else b.astype(complex)
    times = product_with(a, dtype, device)
    manifold: Manifold = Stiefel() if b is None else GeneralizedStiefel(b)
    x0 = start(manifold, n, rank, dtype=dtype, device=device or "cpu")

    sign = -1 if which == "largest" else 1
    pencil = _Pencil(sign * a, b, rank, dtype)
    known = pencil.known

    def answer(x: Tensor) -> Answer:
        values, vectors = pencil.ritz(x)
        solution = torch.from_numpy(with_fixed_signs(vectors)).to(dtype)
        return Answer(solution, {"eigenvalues": (sign * values).tolist()}, picture="modes")

    return Problem(
        lambda x: (x.conj() * times(x)).real.sum(),
        x0,
        manifold,
        maximize=which == "largest",
        precondition=pencil.precondition,
        scale=pencil.scale,
        gtol=pencil.gtol,
        curvature=2 * max(pencil.width, pencil.scale),
        condition=pencil.condition(),
        optimum=None if known is None else sign * float(known.sum()),
        check=None if known is None else pencil.check,
        answer=answer,
        notices=pencil.notices(),
    )


class _Pencil:
    """Tolerances, a preconditioner and a check for the `rank` smallest eigenvalues of (A, B)."""

    def __init__(self, a: Array, b: Array | None, rank: int, dtype: torch.dtype) -> None:
        n = a.shape[0]
        self.a, self.rank = a, rank
        self.mass: Callable[[np.ndarray], np.ndarray] = (lambda x: x) if b is None else b.dot
        self.has_mass = b is not None
        self.spectrum = spectrum = Spectrum(a, b, min(rank + 1, n))
        self.known = None if spectrum.values is None else spectrum.values[:rank]
        self.width = spectrum.top - spectrum.bottom
        self.scale = max(_spread(a) if b is None else self.width / 4, _EPS * spectrum.radius) or 1.0
        # A residual r moves an eigenvalue by at most ‖r‖, so the smallest one sets the tolerance.
        eps = torch.finfo(dtype).eps
        smallest = 0.0 if self.known is None else float(abs(self.known).min())
        rounding = 10 * eps * spectrum.radius * math.sqrt(rank)
        self.gtol = max(precision(dtype) * min(smallest, self.scale), rounding)
        self.accuracy = 1e-7 if eps < 1e-10 else 1e-4
        self.noise = 8 * _EPS * spectrum.radius  # in the reference values themselves
        # A wanted eigenvalue may lie at the far end, as when A has a rank below `rank`.
        depths = spectrum.top - np.atleast_1d(spectrum.bottom if self.known is None else self.known)
        deep = depths > 10 * self.noise
        self.least_depth = float(np.min(depths, where=deep, initial=self.width)) or 1.0

    def ritz(self, x: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The best eigenvalues and eigenvectors in the span of `x`."""
        v = as_array(x)
        values, rotation = scipy.linalg.eigh(v.conj().T @ (self.a @ v), v.conj().T @ self.mass(v))
        return values, v @ rotation

    def condition(self) -> float:
        """The spectrum's width over its gap at `rank`, ignoring gaps under the tolerance."""
        values = self.spectrum.values
        if values is None or self.has_mass:
            return math.inf
        gaps = values[self.rank :] - values[: self.rank, None]
        unseen = self.width if len(values) == self.a.shape[0] else 0.0
        gap = float(np.min(gaps[gaps > self.gtol / 4], initial=math.inf))
        if gap == math.inf:
            return 1.0 if unseen or self.width <= self.gtol else math.inf
        return max(self.width / gap, 1.0)

    def precondition(self, x: Tensor, v: Tensor) -> Tensor:
        """About the inverse of the Hessian V ↦ AV − BVΘ, with Θ = XᴴAX, outside the span of X.

        Its eigenvalues λⱼ − θᵢ are taken for (λⱼ − σ)(top − θᵢ), up to a constant. The first factor
        copes with a crowded end of the spectrum, and the second with θᵢ of very unlike sizes.
        Where θᵢ is close to the first unwanted eigenvalue, the spectrum's `peak` adds to that.
        """
        spectrum, (shift, solve) = self.spectrum, self.spectrum.inverse

        def times(function: Solve, t: Tensor) -> Tensor:
            return torch.from_numpy(function(t.numpy()))

        # The dense products are torch's, since NumPy's threads would fight with its own.
        basis, r = (torch.from_numpy(as_array(t)) for t in (x, v))
        image = times(self.mass, basis)
        theta, q = torch.linalg.eigh(basis.mH @ times(self.a.dot, basis))
        inside, reach = basis.mH @ r, spectrum.top - shift
        outside = (r - image @ inside) @ q
        w = times(solve, outside)
        if self.rank < len(basis) and spectrum.peak and spectrum.values is not None:
            (width, peak), unwanted = spectrum.peak, spectrum.values[self.rank]
            distances = (unwanted - theta).clamp_min(width)
            if (near := distances < (unwanted - shift) / 10).any():
                shares = width**2 / (unwanted - shift) / distances[near]
                w[:, near] += times(peak, outside[:, near]) * shares
        w = w * (reach / (spectrum.top - theta).clamp_min(self.least_depth)) @ q.mH
        return (w - basis @ (image.mH @ w - inside / reach)).to(v)

    def check(self, x: Tensor) -> str | None:
        assert self.known is not None
        # Ritz values are upper bounds, so only an excess is an error of ours.
        errors = self.ritz(x)[0] - self.known
        excess = errors - self.accuracy * abs(self.known) - self.noise
        if excess.max() <= 0:
            return None
        k = int(excess.argmax())
        return (
            f"eigenvalue {k + 1}, of size {abs(self.known[k]):.1e}, is off by {errors[k]:.1e}"
            + ('. Try dtype = "float64"' if self.accuracy > 1e-7 else "")
        )

    def notices(self) -> list[str]:
        if self.known is None:
            return [unchecked(self.spectrum.hurried)]
        if (abs(self.known) < 1e3 * self.noise).any():
            return [f"rounding limits every eigenvalue's accuracy to about ±{self.noise:.0e}"]
        return []


def _mass(source: Source, n: int, file: dict[str, Any]) -> Array:
    name = label(source, "mass")
    b = hermitian(matrix_from(source, "mass", file), name)
    if b.shape[0] != n:
        raise ValueError(f"{name} has size {b.shape[0]:,} and the matrix {n:,}: they must agree")
    if factor(b) is None:
        zeros = int((b.diagonal() == 0).sum())
        cause = (
            f"singular, with {zeros:,} zeros on its diagonal" if zeros else "singular or indefinite"
        )
        raise ValueError(
            f"{name} is {cause}, and must be positive definite: condense the massless rows out, "
            "or swap matrix and mass to find 1/λ"
        )
    return b


def _spread(a: Array) -> float:
    """The standard deviation of the eigenvalues of `a`."""
    n = a.shape[0]
    centred = a - a.diagonal().mean() * scipy.sparse.eye_array(n, format="csr")
    return float(scipy.linalg.norm(entries_of(centred).ravel())) / math.sqrt(n)


def _example() -> scipy.sparse.csr_array:
    paths = (
        scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(n, n)) for n in (16, 23)
    )
    return scipy.sparse.csr_array(scipy.sparse.kronsum(*paths))
