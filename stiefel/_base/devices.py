"""What differs between devices."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .internals import has_amx

_Function = TypeVar("_Function", bound=Callable[..., Tensor])

_MPS = "mps"
_LEAST_WORK = 1 << 28  # multiplications in one product, below which calls cost more
emulated = False  # tests set this, to run an accelerator's arithmetic on the CPU


def is_accelerated(x: Tensor) -> bool:
    """Whether calls and reads cost more than products, and factorizations and float64 are slow."""
    return emulated or not x.is_cpu


def quicker_precisions(x: Tensor, count: int) -> tuple[str, ...]:
    """The values of `matmul_precision` that repay the further products and calls that they need.

    TF32 is several times as fast as float32 on NVIDIA's data-centre cards, and at most twice as
    fast on the others. torch has nothing lower there. On a CPU only AMX gains enough, in bfloat16.
    """
    if emulated:
        return "high", "medium"
    if count * x.numel() * min(x.shape[-2:]) < _LEAST_WORK:
        return ()
    if x.is_cuda and torch.version.cuda:
        major, minor = torch.cuda.get_device_capability(x.device)
        return ("high",) if (major, minor) == (8, 0) or major in (9, 10) else ()
    return ("medium",) if x.is_cpu and min(x.shape[-2:]) >= 512 and has_amx() else ()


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
