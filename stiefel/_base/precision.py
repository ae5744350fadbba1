"""The precision that the geometry is computed in."""

import threading
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from .devices import has_double
from .internals import autocast_disabled, is_autocast_enabled

_HALF = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}
_BACKENDS = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
_LOWERED = ("tf32", "bf16")


def working(dtype: torch.dtype) -> torch.dtype:
    """The dtype that tensors of `dtype` are stepped in: at least single precision."""
    return _HALF.get(dtype, dtype)


def widen(x: Tensor) -> Tensor:
    """`x` in at least single precision."""
    return x.to(_HALF[x.dtype]) if x.dtype in _HALF else x


def double(x: Tensor) -> Tensor:
    """`x` in double precision, on the devices that have it."""
    return x.to(torch.promote_types(x.dtype, torch.float64)) if has_double(x) else x


def no_inference() -> AbstractContextManager[Any]:
    """A context that suspends inference mode, whose tensors could not be updated outside it."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


def is_lowered() -> bool:
    """Whether float32 products are rounded to TF32 or bfloat16."""
    return _BACKENDS[0].fp32_precision in _LOWERED or _BACKENDS[1].fp32_precision in _LOWERED


class full_precision:
    """A context in which float32 products are float32: no autocast, TF32 or bfloat16.

    The last two are switches of the whole process, so the last thread to leave restores them.
    """

    _lock = threading.RLock()
    _inside = 0  # how many contexts are open
    _restore: ExitStack | None = None

    def __enter__(self) -> None:
        cls = full_precision
        with cls._lock:
            if is_lowered():
                cls._restore = cls._restore or ExitStack()
                _raise_precision(cls._restore)
            cls._inside += 1
        self._autocast = autocast_disabled() if is_autocast_enabled() else None
        if self._autocast is not None:
            self._autocast.__enter__()

    def __exit__(self, *error: Any) -> None:
        if self._autocast is not None:
            self._autocast.__exit__(*error)
        cls = full_precision
        with cls._lock:
            cls._inside -= 1
            if cls._restore is not None and not cls._inside:
                cls._restore.close()
                cls._restore = None


def _raise_precision(restore: ExitStack) -> None:
    """Switch TF32 and bfloat16 products off, and note in `restore` how to undo that."""
    for backend in _BACKENDS:
        value, backend.fp32_precision = backend.fp32_precision, "none"
        inherited = backend.fp32_precision == value  # and so it must stay
        restore.callback(setattr, backend, "fp32_precision", "none" if inherited else value)
        backend.fp32_precision = "ieee"
    # torch has an overall switch too, which can't be read while a backend's contradicts it.
    restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")
