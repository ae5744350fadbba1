"""The precision that the geometry is computed in."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor

from .devices import has_double, quicker_precisions
from .internals import autocast_disabled, is_autocast_enabled

_HALF = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}
_BACKENDS = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
_PARENTS: tuple[Any, ...] = (torch.backends.cudnn, torch.backends.mkldnn)  # which those inherit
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
    """Whether float32 products are rounded to TF32 or bfloat16, outside `full_precision`."""
    with full_precision._lock:
        return full_precision._saved is not None or _is_lowered_now()


class full_precision:
    """A context in which float32 products are float32: no autocast, TF32 or bfloat16.

    The last two are switches of the whole process, so the last thread to leave restores them,
    unless another thread has lowered them anew.
    """

    _lock = threading.RLock()
    _inside: ClassVar[list[int]] = []  # the thread of each context that is open
    _saved: tuple[str, list[str]] | None = None

    def __enter__(self) -> None:
        cls = full_precision
        with cls._lock:
            if _is_lowered_now():
                cls._saved = _raise_precision()
            cls._inside.append(threading.get_ident())
        self._autocast = autocast_disabled() if is_autocast_enabled() else None
        if self._autocast is not None:
            self._autocast.__enter__()

    def __exit__(self, *error: Any) -> None:
        if self._autocast is not None:
            self._autocast.__exit__(*error)
        cls = full_precision
        with cls._lock:
            cls._inside.remove(threading.get_ident())
            if cls._saved is not None and not cls._inside:
                if not _is_lowered_now():
                    _restore_precision(*cls._saved)
                cls._saved = None


def exact_products(device: torch.device) -> AbstractContextManager[Any]:
    """`full_precision` for a forward pass. The compiler can only switch autocast off."""
    if torch.compiler.is_compiling():
        return torch.autocast(device.type, enabled=False)
    return full_precision()


def usable_precision(x: Tensor, wanted: str, count: int = 1) -> str:
    """The lowest precision down to `wanted` that speeds up the step of `count` such as `x`."""
    if wanted == "highest" or x.dtype != torch.float32:
        return "highest"
    offered = quicker_precisions(x, count)
    return next((name for name in (wanted, "high") if name in offered), "highest")


@contextmanager
def lower_precision(name: str) -> Iterator[None]:
    """Within `full_precision`, lets float32 products round their inputs as torch's `name` does.

    The switch would reach other threads' checks too. So it is left alone while any of them is in
    `full_precision`, and none can enter until it is off again.
    """
    cls = full_precision
    with nullcontext() if name == "highest" else cls._lock:
        if name == "highest" or set(cls._inside) - {threading.get_ident()}:
            yield
            return
        users, exact = cls._saved, _raise_precision()
        try:
            torch.set_float32_matmul_precision(name)
            yield
        finally:
            _restore_precision(*exact)
            cls._saved = users


def _is_lowered_now() -> bool:
    return _BACKENDS[0].fp32_precision in _LOWERED or _BACKENDS[1].fp32_precision in _LOWERED


def _raise_precision() -> tuple[str, list[str]]:
    """Switch TF32 and bfloat16 products off. Returns the overall switch and each backend's.

    torch raises in any thread that reads them while they disagree, so one call sets them all.
    """
    own = [
        "none" if backend.fp32_precision == parent.fp32_precision else backend.fp32_precision
        for backend, parent in zip(_BACKENDS, _PARENTS, strict=True)
    ]
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:  # they disagree already, since the user has set a backend's alone
        for backend in _BACKENDS:
            backend.fp32_precision = "ieee"
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    return overall, own


def _restore_precision(overall: str, own: list[str]) -> None:
    torch.set_float32_matmul_precision(overall)
    for backend, value in zip(_BACKENDS, own, strict=True):
        backend.fp32_precision = value
