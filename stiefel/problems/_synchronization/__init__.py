"""Rotation averaging: absolute rotations from measurements of relative ones."""

from .problem import synchronization

__all__ = ["synchronization"]
