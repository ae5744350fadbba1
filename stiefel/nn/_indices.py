"""The type of a sparse layer's integer buffers."""

from typing import Any

import torch
from torch import Tensor, nn


class Indices(Tensor):
    """Integers that survive the code that averages or copies all of a model's buffers.

    An average in floating point, such as 6.9999995 for 7, is rounded where torch would truncate
    it. A write through `.data` is counted like any other, so a cached pattern never goes stale.
    Every operation but `detach` gives a plain tensor, and so does a pickle.
    """

    __torch_function__ = nn.Parameter.__torch_function__  # which is switched off

    def copy_(self, other: Any, non_blocking: bool = False) -> Tensor:
        if isinstance(other, Tensor) and other.is_floating_point() and not self.is_meta:
            other = _integers(other.to(self.device), self)
        return super().copy_(other, non_blocking)

    def detach(self) -> Tensor:
        return super().detach().as_subclass(Indices)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone().as_subclass(Indices)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().detach().__reduce_ex__(protocol)


def _integers(values: Tensor, present: Tensor) -> Tensor:
    """The integers that `values` stand for: where rounding can't tell, those that are `present`."""
    slack = 4 * torch.finfo(values.dtype).eps * values.abs()
    nearest = values.round().to(present.dtype)
    integers = torch.where((values - present).abs() <= slack, present, nearest)
    if not ((values - integers).abs() <= slack).all():
        raise ValueError(
            "a SparseLinear's indices can't be fractions, which an average of two different "
            "patterns gives: start a new average whenever the pattern changes"
        )
    return integers
