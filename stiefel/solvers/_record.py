"""What the descents of one call share: the history, the progress bar and the callback."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ._model import Point
from ._objective import Objective
from ._result import State
from ._space import Space


class Record:
    """Watches the iterates.

    Attributes:
        start: the number of the start that is running.
    """

    def __init__(
        self,
        objective: Objective,
        space: Space,
        callback: Callable[[State], Any] | None,
        progress: bool,
    ) -> None:
        self.objective, self.space, self.callback = objective, space, callback
        self.began = time.perf_counter()
        self.bar = None
        if progress:
            from tqdm.auto import tqdm  # slow to import

            self.bar = tqdm(desc="minimize")
        self.history: dict[str, list[float]] = {
            key: [] for key in ("fun", "grad_norm", "residual", "seconds", "start")
        }
        self.nit = self.start = 0

    def watch(self, point: Point, fun: float, nit: int) -> bool:
        """Note iterate `nit` of this start, and say whether the callback asks to stop."""
        self.nit += nit > 0
        seconds = time.perf_counter() - self.began
        row = fun, point.grad_norm, self.space.residual(point.x), seconds, self.start
        for column, value in zip(self.history.values(), row, strict=True):
            column.append(value)
        if self.bar is not None:
            self.bar.set_postfix_str(f"f={fun:.10g}, |grad|={point.grad_norm:.1e}", False)
            self.bar.update(self.nit - self.bar.n)
        if self.callback is None or nit == 0:
            return False
        fields: dict[str, Any] = dict(zip(self.history, row, strict=True))
        x = self.objective.unknowns.export(point.x)
        try:
            with torch.enable_grad():
                answer = self.callback(State(x, nit=self.nit, nfev=self.objective.calls, **fields))
        except StopIteration:
            return True
        # Only a boolean counts: `lambda state: log.write(...)` returns a number.
        if isinstance(answer, torch.Tensor):
            return answer.dtype == torch.bool and bool(answer)
        return isinstance(answer, bool | np.bool_) and bool(answer)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
