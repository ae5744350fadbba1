"""What the loop and a method tell each other."""

import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._numerics.numbers import Flags, Number
from ._model import Point
from ._result import Status


@dataclass
class Goal:
    """When to stop. With `automatic`, the loop keeps `gtol` in step with the model's scale.

    Attributes:
        reduction: a rough solve ends, with no second look, at this share of its first gradient.
        strictness: divides the share of the curvature that the automatic tolerance is.
        relative: whether the method has taken over an automatic tolerance, and sets `gtol` itself.
        going: the problems that have not ended, which are all that a method needs to move.
    """

    gtol: Number
    automatic: bool
    max_iter: int
    deadline: float
    escape_saddles: bool
    reduction: float = 0.0
    strictness: float = 1.0
    relative: bool = False
    going: Flags = True

    def out_of_time(self) -> bool:
        return time.perf_counter() >= self.deadline


class Iterate(NamedTuple):
    """A method's point. It is new for the problems that `moved`, and the `stuck` can't go on."""

    point: Point
    moved: Flags = True
    stuck: Flags = False
    failure: Any = Status.STALLED  # why each is stuck


# A method yields the model's starting point and then its iterates, until all problems have ended.
Iterates = Generator[Iterate, None, None]


class Method(NamedTuple):
    name: str
    iterates: Callable[[Any, Goal], Iterates]
    takes: tuple[str, ...]  # of the optional arguments
    max_iter: int
    patience: int  # the iterations without progress that make a stall
