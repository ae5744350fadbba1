"""Checks of a gradient, a Hessian or a manifold of your own.

Each compares a Taylor model with the truth along a few curves. If the model is right to order k,
its error falls like tᵏ⁺¹, which is a slope of k + 1 on logarithmic axes (Boumal, 2023, sections
4.8 and 6.8). Use double precision: in single precision only gross errors show.
"""

from ._manifolds import check_manifold
from ._objectives import check_gradient, check_hessian
from ._report import CheckError, Report

__all__ = ["CheckError", "Report", "check_gradient", "check_hessian", "check_manifold"]
