"""Layers with orthogonal or sparse weights."""

from ._sparse_linear import SparseLinear

__all__ = ["SparseLinear"]
