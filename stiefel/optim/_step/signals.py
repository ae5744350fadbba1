"""Keeps Ctrl-C from landing between two writes of one step.

Only swapping Python's handlers does that. A signal mask holds for one thread, and the signal then
goes to another. Catching the exception comes too late for a handler that saves the model.
"""

import _signal  # type: ignore[import-not-found]  # `signal` adds 30 µs a step for its enums
import ctypes
import os
import threading
from typing import Any

_Action = ctypes.c_uint64 * 32  # room for any system's `struct sigaction`
_sigaction: Any = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0


class Uninterrupted:
    """A context that holds back Python's handlers of SIGINT and SIGTERM until it ends."""

    def __enter__(self) -> None:
        self.swapped: dict[int, tuple[Any, Any]] = {}
        self.held: list[tuple[int, Any]] = []
        if threading.current_thread() is threading.main_thread():  # where all handlers run
            for number in (_signal.SIGTERM, _signal.SIGINT):
                if callable(handler := _signal.getsignal(number)):
                    _sigaction(number, None, action := _Action())
                    self.swapped[number] = handler, action
                    _set_handler(number, self._hold, action)

    def _hold(self, number: int, frame: Any) -> None:
        self.held.append((number, frame))

    def __exit__(self, *error: object) -> None:
        for number, (handler, action) in self.swapped.items():
            _set_handler(number, handler, action)
        for number, frame in self.held:
            self.swapped[number][0](number, frame)


def _set_handler(number: int, handler: Any, action: Any) -> None:
    """Set Python's handler, and keep the system's `action`, such as that of `faulthandler`."""
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)
