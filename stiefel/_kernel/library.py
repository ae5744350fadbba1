"""The compiled module, if there is one. Without it every step runs in plain torch."""

import importlib
import os
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._base.internals import is_intercepted

_PLAIN = {Tensor, nn.Parameter}
_local = threading.local()


def _load() -> tuple[Any, int, str]:
    """The compiled module, the instruction set to use, and a description of the two."""
    choice = os.environ.get("STIEFEL_KERNEL", "auto").lower() or "auto"
    if choice in ("0", "off"):
        return None, 0, "torch (STIEFEL_KERNEL=off)"
    try:
        native = importlib.import_module(f"{__package__}._native")
    except ImportError:
        return None, 0, "torch (the C++ kernel is not built: reinstall with a C++17 compiler)"
    names = native.instruction_sets()
    if choice not in ("auto", "1", *names):
        raise ValueError(
            f"STIEFEL_KERNEL={choice} is unknown here: use auto, off or one of {names}"
        )
    level = names.index(choice) if choice in names else len(names) - 1
    threads = "torch's threads" if native.has_threads() else "one thread"
    return native, level, f"C++ kernel ({names[level]}, {threads})"


module, level, _description = _load()
has_blocks = level > 0 and module.has_threads()  # whether large products are worth taking on
beats_blas = has_blocks and module.is_amd()  # even those that aren't symmetric


def describe() -> str:
    """The path that steps take, for `stiefel info`."""
    if module is None:
        return _description
    return f"{_description} for {'' if has_blocks else 'small and thin '}CPU matrices"


def serves(x: Tensor, others: Iterable[Tensor] = ()) -> bool:
    """Whether there is a kernel, and these tensors, all on one device, are in CPU memory."""
    # Subclasses and dispatch modes, such as fake tensors, stand for memory that isn't there.
    plain = module is not None and x.is_cpu and {type(x), *map(type, others)} <= _PLAIN
    return plain and not is_intercepted()


def reads(x: Tensor) -> bool:
    """Whether the kernel `serves` this tensor, and it is float32 or float64."""
    return x.dtype in (torch.float32, torch.float64) and serves(x)


def packed(t: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """`t`, in memory that holds its values in that dtype and shape, and in row-major order."""
    like = type(t) in _PLAIN and t.dtype is dtype and t.shape == shape and t.is_cpu
    if like and t.is_contiguous() and t.data_ptr() and not (t.is_neg() or t.is_conj()):
        return t
    return torch.empty(shape, dtype=dtype, device="cpu").copy_(t)


def at_least(memory: Tensor | None, size: int) -> Tensor:
    """The memory if it has so many bytes, and else new memory."""
    if memory is None or memory.nbytes < size:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    return memory


def room(size: int) -> Tensor:
    """Memory for the length of one call. All the steps of a Python thread share it."""
    _local.room = at_least(getattr(_local, "room", None), size)
    return _local.room
