"""Refuses parameters that share memory, since the last write of a step would erase the others."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._base.internals import has_values
from ...constraints._layout import local
from ...sparse._entries import stored_values
from .batch import Batch


class _Extent(NamedTuple):
    """The bytes that a parameter's entries lie among."""

    start: int
    end: int
    values: Tensor
    name: str
    adds: bool  # whether it steps by adding in place, so that two updates both survive


def require_separate(batches: list[Batch], in_place: bool = True) -> None:
    """Raise if two parameters have an entry in common, unless both add their steps `in_place`."""
    extents = []
    for batch in batches:
        geometry = batch.geometry
        entrywise = geometry.unconstrained or (geometry.linear and not geometry.overridden)
        adds = in_place and entrywise and batch.direct and not batch.capturable
        adds = adds and batch.params[0].is_cpu  # a GPU updates all of them at once
        for param, name in zip(batch.params, batch.names, strict=True):
            t = stored_values(local(param))
            if has_values(t) and t.numel() and (start := t.data_ptr()):
                last = sum((n - 1) * step for n, step in zip(t.shape, t.stride(), strict=True))
                extents.append(_Extent(start, start + (last + 1) * t.itemsize, t, name, adds))
    earlier: list[_Extent] = []
    for extent in sorted(extents, key=lambda extent: extent.start):
        earlier = [other for other in earlier if other.end > extent.start]
        for other in earlier:
            if not (other.adds and extent.adds) and _meet(other, extent):
                raise ValueError(
                    f"{other.name} and {extent.name} share memory, so one's step would erase the "
                    "other's. Use one parameter in both places (tie them again after "
                    "load_state_dict(assign=True), and take .t() in forward), or .clone() one"
                )
        earlier.append(extent)


def _meet(first: _Extent, second: _Extent) -> bool:
    """Whether two interleaved tensors have an entry in common, as two sets of columns need not."""
    if first.values.device != second.values.device:
        return False
    unit = min(first.values.itemsize, second.values.itemsize)
    size = (max(first.end, second.end) - first.start) // unit
    marks = torch.zeros(size, dtype=torch.bool, device="cpu")

    def places(extent: _Extent) -> Tensor:
        t, width = extent.values, extent.values.itemsize // unit
        strides = [*(step * width for step in t.stride()), 1]
        return marks.as_strided((*t.shape, width), strides, (extent.start - first.start) // unit)

    places(first).fill_(True)
    return bool(places(second).any())
