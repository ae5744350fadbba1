"""Ties a module's parameters to manifolds."""

from .._base.moved import finder
from ._record import constrain, param_groups, project_, residuals, unconstrain

__all__ = ["constrain", "param_groups", "project_", "residuals", "unconstrain"]

__getattr__ = finder(__name__)
