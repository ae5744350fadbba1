"""Optimization under orthogonality constraints for PyTorch.

Names load on first use, so that the command line answers without importing torch.
"""

import importlib as _importlib
import typing as _typing

from ._base import moved as _moved

__version__ = "0.3.0"

_moved.register_old_modules()

# The public names of each module. One without any is public itself.
_NAMES = {
    "constraints._json": "get_constraints set_constraints",
    "constraints._clipping": "clip_grad_norm_",
    "constraints._adopt": "adopt",
    "constraints": "constrain param_groups project_ residuals unconstrain",
    "io": "",
    "manifolds": "Euclidean GeneralizedStiefel Grassmann Manifold SparseSupport "
    "SpecialOrthogonal Sphere Stiefel",
    "nn": "",
    "nn._support": "set_support",
    "optim": "RiemannianAdam RiemannianSGD StiefelAdam StiefelAdamW StiefelMuon StiefelSGD enforce",
    "penalties": "Box L1 L21 Max Term",
    "problems": "",
    "solvers": "Result Status minimize",
    "sparse": "",
    "testing": "",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}

if _typing.TYPE_CHECKING:
    from . import io as io
    from . import nn as nn
    from . import problems as problems
    from . import sparse as sparse
    from . import testing as testing
    from .constraints import *  # noqa: F403
    from .constraints._adopt import adopt as adopt
    from .constraints._clipping import clip_grad_norm_ as clip_grad_norm_
    from .constraints._json import get_constraints as get_constraints
    from .constraints._json import set_constraints as set_constraints
    from .manifolds import *  # noqa: F403
    from .nn._support import set_support as set_support
    from .optim import *  # noqa: F403
    from .optim import enforce as enforce
    from .penalties import *  # noqa: F403
    from .solvers import Result as Result
    from .solvers import Status as Status
    from .solvers import minimize as minimize
else:
    __all__ = sorted([*_HOMES, *(module for module, names in _NAMES.items() if not names)])

    def __getattr__(name: str) -> object:
        if name in _NAMES or name == "integrations":
            return _importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
