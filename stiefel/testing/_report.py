"""What a check measures, and how it fails."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import linear_regression

import torch

from .._base.precision import full_precision

_PER_DECADE = 4


@dataclass(frozen=True)
class Report:
    """What a check measured.

    Attributes:
        slopes: the slope of each Taylor model's error. It is infinite for an exact model.
        errors: the relative error of each identity.
        failures: a sentence for each slope or error that is wrong.
    """

    slopes: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    def _slope(self, name: str, slope: float, wanted: int, cause: str) -> None:
        self.slopes[name] = slope
        if not slope > wanted - 0.3:
            self.failures.append(f"{cause} (its error has slope {slope:.2f}, not {wanted})")

    def _error(self, name: str, error: float, allowed: float, cause: str) -> None:
        self.errors[name] = error
        if not error <= allowed:
            self.failures.append(f"{cause} (error {error:.1e}, allowed {allowed:.1e})")


class CheckError(AssertionError):
    """A check failed. Its `report` has the figures."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return "; ".join(self.report.failures)


@contextmanager
def checking() -> Iterator[Report]:
    report = Report()
    with torch.inference_mode(False), torch.no_grad(), full_precision():
        yield report
    if report.failures:
        raise CheckError(report)


def slope_of(error: Callable[[float], float], noise: float, eps: float) -> float:
    """The slope of log error(t) in log t, over the first decade that stands clear of rounding."""
    count = int(-_PER_DECADE * math.log10(eps))
    steps = [0.3 * 10 ** (-k / _PER_DECADE) for k in range(count, -1, -1)]
    curve = [(t, e) for t in steps if math.isfinite(e := error(t))]
    if len(curve) < count / 2:
        return math.nan
    # The shortest steps show the rounding inside a function, which may exceed the estimate.
    floor = 30 * max(noise, *(e for _, e in curve[:_PER_DECADE]))
    first = 1 + max(i for i, (_, e) in enumerate(curve) if e <= floor)
    window = [(math.log(t), math.log(e)) for t, e in curve[first : first + _PER_DECADE + 1]]
    return linear_regression(*zip(*window, strict=True)).slope if len(window) > 2 else math.inf
