"""The compiled module, if there is one. Without it every step runs in plain torch."""

import importlib
import os
import threading
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch import is_intercepted
from ..plan import Operands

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


def serves(operands: Operands) -> bool:
    """Whether there is a kernel, and the operands are memory that it can read."""
    x = operands.xs[0]
    # Subclasses and dispatch modes, such as fake tensors, stand for memory that isn't there.
    plain = module is not None and x.is_cpu and {type(x), *map(type, operands.gs)} <= _PLAIN
    return plain and not is_intercepted()


def at_least(memory: Tensor | None, size: int) -> Tensor:
    """The memory if it has so many bytes, and else new memory."""
    if memory is None or memory.nbytes < size:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    return memory


def room(size: int) -> Tensor:
    """Memory for the length of one call. All the steps of a Python thread share it."""
    _local.room = at_least(getattr(_local, "room", None), size)
    return _local.room
