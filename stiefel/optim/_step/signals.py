"""Keeps Ctrl-C from landing between two writes of one step."""

import _signal  # type: ignore[import-not-found]  # `signal` adds 30 µs a step for its enums
import threading
from typing import Any


class Uninterrupted:
    """A context that holds back Python's handlers of SIGINT and SIGTERM until it ends."""

    def __enter__(self) -> None:
        self.handlers: dict[int, Any] = {}
        self.held: list[tuple[int, Any]] = []
        if threading.current_thread() is threading.main_thread():  # where all handlers run
            for number in (_signal.SIGTERM, _signal.SIGINT):
                if callable(_signal.getsignal(number)):
                    self.handlers[number] = _signal.signal(number, self._hold)

    def _hold(self, number: int, frame: Any) -> None:
        self.held.append((number, frame))

    def __exit__(self, *error: object) -> None:
        for number, handler in self.handlers.items():
            _signal.signal(number, handler)
        for number, frame in self.held:
            self.handlers[number](number, frame)
