"""Optimization under orthogonality constraints for PyTorch.

Names load on first use, so that the command line answers without importing torch.
"""

import importlib as _importlib
import typing as _typing

from ._base import moved as _moved

__version__ = "0.2.0"

_moved.register_old_modules()

if _typing.TYPE_CHECKING:
    from . import io, nn, problems, sparse, testing
    from .constraints import constrain, param_groups, project_, residuals, unconstrain
    from .constraints._clipping import clip_grad_norm_
    from .constraints._json import get_constraints, set_constraints
    from .manifolds import (
        Euclidean,
        GeneralizedStiefel,
        Grassmann,
        Manifold,
        SparseSupport,
        SpecialOrthogonal,
        Sphere,
        Stiefel,
    )
    from .optim import (
        RiemannianAdam,
        RiemannianSGD,
        StiefelAdam,
        StiefelAdamW,
        StiefelMuon,
        StiefelSGD,
        enforce,
    )
    from .penalties import L1, L21
    from .solvers import Result, Status, minimize

_NAMES = {
    "constraints._json": "get_constraints set_constraints",
    "constraints._clipping": "clip_grad_norm_",
    "constraints": "constrain param_groups project_ residuals unconstrain",
    "integrations": "",
    "io": "",
    "manifolds": "Euclidean GeneralizedStiefel Grassmann Manifold SparseSupport "
    "SpecialOrthogonal Sphere Stiefel",
    "nn": "",
    "optim": "RiemannianAdam RiemannianSGD StiefelAdam StiefelAdamW StiefelMuon StiefelSGD enforce",
    "penalties": "L1 L21",
    "problems": "",
    "solvers": "Result Status minimize",
    "sparse": "",
    "testing": "",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}

__all__ = [
    "L1",
    "L21",
    "Euclidean",
    "GeneralizedStiefel",
    "Grassmann",
    "Manifold",
    "Result",
    "RiemannianAdam",
    "RiemannianSGD",
    "SparseSupport",
    "SpecialOrthogonal",
    "Sphere",
    "Status",
    "Stiefel",
    "StiefelAdam",
    "StiefelAdamW",
    "StiefelMuon",
    "StiefelSGD",
    "clip_grad_norm_",
    "constrain",
    "enforce",
    "get_constraints",
    "io",
    "minimize",
    "nn",
    "param_groups",
    "problems",
    "project_",
    "residuals",
    "set_constraints",
    "sparse",
    "testing",
    "unconstrain",
]

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _NAMES:
            return _importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
