"""The type of a sparse layer's integer buffers."""

from typing import Any

import torch
from torch import Tensor, nn

from .._base.warn import warn_the_user


class Indices(Tensor):
    """Integers that survive the code that averages or copies all of a model's buffers.

    An average in floating point, such as 6.9999995 for 7, is rounded where torch would truncate
    it. A write through `.data` is counted like any other, so a cached pattern never goes stale.
    Every operation but `detach` gives a plain tensor, and so does a pickle.

    Attributes:
        regrown: whether `set_support` made them, so that copies of the layer may have others.
    """

    regrown = False

    __torch_function__ = nn.Parameter.__torch_function__  # which is switched off

    def copy_(self, other: Any, non_blocking: bool = False) -> Tensor:
        if isinstance(other, Tensor) and other.is_floating_point() and not self.is_meta:
            other = _integers(other.to(self.device), self)
        elif getattr(other, "regrown", False) and not torch.equal(self, other.to(self)):
            warn_the_user(
                "a pattern from set_support is being copied over another layer's. If that is an "
                "average, its values now lie in the wrong places: call set_support on it too"
            )
        return super().copy_(other, non_blocking)

    def detach(self) -> Tensor:
        detached = super().detach().as_subclass(Indices)
        detached.regrown = self.regrown
        return detached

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
