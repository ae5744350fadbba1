"""The product of a sparse and a dense matrix, with gradients that never become dense."""

from ._mm import mm

__all__ = ["mm"]
