"""Ties a module's parameters to manifolds."""

from .._base.moved import finder
from ._constrain import constrain, project_, residuals, unconstrain
from ._groups import param_groups

__all__ = ["constrain", "param_groups", "project_", "residuals", "unconstrain"]

__getattr__ = finder(__name__)
