"""Some problems of a batch on their own, so that those that have ended cost only `fun`'s time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._model import Model, Point
from ._space import Parts


class Subset(Model):
    """The model of the problems `among` a batch, near `point`.

    Attributes:
        point: those problems' share of the batch's point.
    """

    def __init__(self, whole: Model, point: Point, among: np.ndarray) -> None:
        self.among, self.rows = among, torch.from_numpy(among.nonzero()[0]).to(point.egrad.device)
        vars(self).update({name: self.take(value) for name, value in vars(whole).items()})
        self.whole, self.others, self.point = whole, point.x, self._share(point)

    def evaluate(self, x: Parts, graph: bool = False) -> Point:
        parts = [all_.index_copy(0, self.rows, a) for all_, a in zip(self.others, x, strict=True)]
        return self._share(self.whole.evaluate(parts, graph))

    def take(self, value: Any) -> Any:
        """These problems' share of a number, a tensor or a list of them."""
        if isinstance(value, list | tuple):
            return list(map(self.take, value))
        if isinstance(value, Tensor):
            return value.index_select(0, self.rows)
        return value[self.among] if isinstance(value, np.ndarray) else value

    def spread(self, value: Any) -> Any:
        """The inverse of `take`, with zeros for the other problems."""
        if isinstance(value, Tensor):
            return value.new_zeros(len(self.among), *value.shape[1:]).index_copy_(
                0, self.rows, value
            )
        numbers = np.zeros_like(self.among, np.result_type(value))
        numbers[self.among] = value
        return numbers

    def _share(self, point: Point) -> Point:
        def product(v: Parts) -> Parts | None:
            return self.take(point.product and point.product(list(map(self.spread, v))))

        fields = point.x, point.fun, point.egrad, point.covector, point.grad_norm
        return Point(*self.take(fields), product)  # type: ignore[call-arg]
