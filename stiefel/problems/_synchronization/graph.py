"""Measured relative rotations, and the sparse matrices that follow from them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..._numerics.arrays import as_array
from ..._numerics.factoring import Solve, factor, is_worth_factoring, pieces
from ...manifolds import SpecialOrthogonal


@dataclass(frozen=True, eq=False)
class Graph:
    """Edge k says that Rⱼ ≈ Rᵢ·turns[k], for i = tails[k] and j = heads[k] below `size`.

    A point is (size, rank, d): a frame of d orthonormal columns for each node. At rank d these are
    the rotations.
    """

    size: int
    tails: np.ndarray
    heads: np.ndarray
    turns: np.ndarray
    weights: np.ndarray

    @property
    def dimension(self) -> int:
        return self.turns.shape[-1]

    def among(self, edges: np.ndarray) -> "Graph":
        """The same nodes, with only these edges."""
        parts = self.tails, self.heads, self.turns, self.weights
        return Graph(self.size, *(part[edges] for part in parts))

    @cached_property
    def adjacency(self) -> scipy.sparse.csr_array:
        ends = self.tails.astype(np.int32), self.heads.astype(np.int32)
        one_way = scipy.sparse.csr_array((self.weights, ends), (self.size, self.size))
        return one_way + one_way.T

    @cached_property
    def pieces(self) -> tuple[np.ndarray, np.ndarray]:
        """The number of each node's connected piece, and the first node of each piece."""
        return pieces(self.adjacency)

    @cached_property
    def is_worth_factoring(self) -> bool:
        """Whether the connection Laplacian is."""
        return is_worth_factoring(self.adjacency, self.dimension)

    @cached_property
    def incidence(self) -> scipy.sparse.csr_array:
        """The B with ‖BY‖² as the objective, where Y stacks the transposed frames."""
        count, d = len(self.weights), self.dimension
        values = np.concatenate([self.turns.swapaxes(1, 2), -np.ones((count, d, 1))], 2)
        columns = np.empty(values.shape, np.int32 if values.size < 2**31 else np.int64)
        columns[:, :, :d] = (d * self.tails)[:, None, None] + np.arange(d)
        columns[:, :, d] = (d * self.heads)[:, None] + np.arange(d)
        values *= np.sqrt(self.weights)[:, None, None]
        starts = np.arange(0, values.size + 1, d + 1, dtype=columns.dtype)
        shape = count * d, self.size * d
        return scipy.sparse.csr_array((values.ravel(), columns.ravel(), starts), shape)

    @cached_property
    def laplacian(self) -> scipy.sparse.csr_array:
        """The connection Laplacian BᵀB."""
        return self._transposed @ self.incidence

    @cached_property
    def _transposed(self) -> scipy.sparse.csr_array:
        return self.incidence.T.tocsr()

    def value(self, x: np.ndarray) -> float:
        """Σ w‖Rⱼ − RᵢRᵢⱼ‖², from the errors themselves, since tr(YᵀLY) would cancel."""
        return float(np.square(self.incidence @ stacked(x)).sum())

    def value_and_gradient(self, x: Tensor) -> tuple[float, Tensor]:
        errors = self.incidence @ stacked(as_array(x))
        gradient = (2 * (self._transposed @ errors)).reshape(self.size, self.dimension, -1)
        return float(np.square(errors).sum()), torch.from_numpy(gradient).mT.contiguous()

    def errors(self, x: np.ndarray) -> np.ndarray:
        """‖Rⱼ − RᵢRᵢⱼ‖ for each edge."""
        return np.linalg.norm(x[self.heads] - x[self.tails] @ self.turns, axis=(1, 2))

    def unsquared(self, x: np.ndarray, floor: float) -> "Graph":
        """With each weight over its error at `x`, or over that share of the median error."""
        errors = self.errors(x)
        least = max(floor * np.median(errors), 1e-6)
        return replace(self, weights=self.weights / np.maximum(errors, least))

    @cached_property
    def _smooth(self) -> Solve:
        """About the plain Laplacian's inverse, or its diagonal's if a factor would fill in."""
        degrees = self.adjacency.sum(1)
        degrees = np.where(degrees > 0, degrees, 1.0)
        solve = None
        if self.is_worth_factoring or is_worth_factoring(self.adjacency):
            held = degrees * (1 + 1e-12)
            held[self.pieces[1]] *= 2  # a common rotation changes nothing, so hold one node
            solve = factor(scipy.sparse.diags_array(held) - self.adjacency)
        return solve or (lambda v: v / degrees[:, None])

    def spins(self, x: Tensor, gradient: Tensor) -> Tensor:
        """The skew Ωᵢ with which −ΩᵢRᵢ is about Newton's step.

        If each frame moves by ΩᵢRᵢ, a small error changes by Ωⱼ − Ωᵢ. So in these coordinates the
        Hessian is near the plain Laplacian, which has one row a node and is cheap to factor.
        """
        outer, (i, j) = as_array(gradient @ x.mT), np.triu_indices(x.shape[1], 1)
        spins = np.zeros_like(outer)
        spins[:, i, j] = above = self._smooth((outer[:, i, j] - outer[:, j, i]) / 4)
        spins[:, j, i] = -above
        return torch.from_numpy(spins).to(x)

    def precondition(self, x: Tensor, v: Tensor) -> Tensor:
        return self.spins(x, v) @ x


def stacked(x: np.ndarray) -> np.ndarray:
    """The transposed frames, one below the other."""
    return x.swapaxes(1, 2).reshape(-1, x.shape[1])


def nearest_rotations(matrices: Any) -> np.ndarray:
    return SpecialOrthogonal().project(torch.from_numpy(np.ascontiguousarray(matrices))).numpy()
