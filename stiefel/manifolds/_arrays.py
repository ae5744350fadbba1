"""NumPy arrays in and out of methods that are written for tensors."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

_Method = TypeVar("_Method", bound=Callable[..., Any])


def takes_arrays(method: _Method) -> _Method:
    """Let a method take arrays. It then returns one, unless it was given a tensor too."""

    @wraps(method)
    def converting(self: object, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        if not any(map(_is_arrays, given)):
            return method(self, *args, **kwargs)
        device = next((a.device for a in given if isinstance(a, Tensor)), None)
        named = {name: _converted(a, device) for name, a in kwargs.items()}
        result = method(self, *(_converted(a, device) for a in args), **named)
        return result if device is not None else result.resolve_conj().numpy()[()]

    return cast(_Method, converting)


def _is_arrays(a: Any) -> bool:
    # torch 2.9 can't compile `list | tuple`.
    return isinstance(a[0] if isinstance(a, (list, tuple)) and a else a, np.ndarray)


def _converted(a: Any, device: torch.device | None) -> Any:
    if not _is_arrays(a):
        return a
    a = np.asarray(a)
    dtype = np.float64 if a.dtype.kind in "biu" else a.dtype.newbyteorder("=")
    return torch.from_numpy(np.array(a, dtype)).to(device or "cpu")
