"""The deadline for building a problem, and a function that reports its progress.

A problem's parameters are its config's keys, so the runner passes these in a context variable.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from time import perf_counter


@dataclass(frozen=True)
class Deadline:
    """A reading of `perf_counter` at which work must end."""

    end: float = math.inf

    def left(self) -> float:
        return self.end - perf_counter()

    def halved(self) -> "Deadline":
        """A deadline at half the time left: for optional work, so that time remains for steps."""
        return Deadline(perf_counter() + self.left() / 2)


@dataclass(frozen=True)
class SetUp:
    """The run's deadline, and a function that is told of each stage that may be long."""

    deadline: Deadline = Deadline()
    announce: Callable[[str], None] = lambda stage: None

    @contextmanager
    def in_force(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)


_CURRENT: ContextVar[SetUp] = ContextVar("set-up")


def current() -> SetUp:
    """The runner's set-up, or a silent one without a deadline."""
    return _CURRENT.get(SetUp())


def unchecked(for_lack_of_time: bool) -> str:
    """The notice of a problem that goes without its reference values."""
    cause = "fit in optimizer.max_time" if for_lack_of_time else "were cheap to find"
    return f"no reference values {cause}: only the gradient will be checked"
