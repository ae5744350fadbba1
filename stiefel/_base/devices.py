"""What differs between devices."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Tensor])

_MPS = "mps"
emulated = False  # tests set this, to run an accelerator's arithmetic on the CPU


def is_accelerated(x: Tensor) -> bool:
    """Whether calls and reads cost more than products, and factorizations and float64 are slow."""
    return emulated or not x.is_cpu


def has_double(x: Tensor) -> bool:
    return x.device.type != _MPS


def is_recording(x: Tensor) -> bool:
    """Whether operations are going into a graph, which no value can steer."""
    if torch.compiler.is_compiling():
        return True
    return x.is_cuda and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def off_mps(function: _Function) -> _Function:
    """Run a function on the CPU for tensors on MPS, which has no float64, SVD or thin QR."""

    @wraps(function)
    def moved(*args: Any) -> Tensor:
        device = next(a.device for a in args if isinstance(a, Tensor))
        if device.type != _MPS:
            return function(*args)
        return function(*(a.cpu() if isinstance(a, Tensor) else a for a in args)).to(device)

    return cast(_Function, moved)


def require_dtype(dtype: torch.dtype | None, device: torch.device | str | None) -> None:
    """Raise if the device has no such numbers. None stands for torch's default."""
    dtype = dtype or torch.get_default_dtype()
    if dtype not in (torch.float64, torch.complex128):
        return
    if torch.device(torch.get_default_device() if device is None else device).type == _MPS:
        narrow = "complex64" if dtype.is_complex else "float32"
        raise ValueError(f"MPS has no {dtype}: set dtype to {narrow}, or use the CPU")
