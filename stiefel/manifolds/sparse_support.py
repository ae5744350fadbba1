"""Matrices whose non-zero entries have fixed places."""

import warnings
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._base.internals import is_intercepted, untransformed, version
from .._base.precision import no_inference
from ..sparse._entries import canonical, dense, values_on, with_values
from ._geometry import ambient_inner, matrix_dims
from .base import BuiltIn
from .euclidean import EuclideanGeometry


class _MaskCopies:
    """A manifold's mask on each device. Edits of it are followed, and those of its source told."""

    def __init__(self, mask: Tensor, source: Any) -> None:
        self.mask, self.version = mask, version(mask)
        self.copies: dict[torch.device, Tensor] = {}
        self.source: weakref.ref[Tensor] | None = None
        if isinstance(source, Tensor) and not source.is_inference():
            self.source, self.source_version = weakref.ref(source), version(source)

    def on(self, device: torch.device) -> Tensor:
        if not is_intercepted():
            self._notice_edits()
        if device not in self.copies:
            with untransformed():
                self.copies[device] = self.mask.to(device)
        return self.copies[device]

    def _notice_edits(self) -> None:
        if self.version != version(self.mask):
            self.version, self.copies = version(self.mask), {}
        source = None if self.source is None else self.source()
        if source is None or self.source_version == version(source):
            return
        self.source_version = version(source)
        if not torch.equal(source.to_dense().to(self.mask), self.mask):
            self.source = None
            warnings.warn(
                f"a mask of shape {tuple(self.mask.shape)} was edited after SparseSupport copied "
                "it, and the old support still holds: to change that, edit the manifold's own "
                ".mask and call stiefel.project_(model). To reuse a mask, pass mask.clone()",
                stacklevel=2,
            )


class SupportGeometry(EuclideanGeometry):
    unconstrained = False

    def check(self, x: Tensor, name: str) -> None:
        mask = self.manifold.mask
        if mask is None and x.layout == torch.strided:
            raise ValueError(
                f"{name} is dense, so it has no support of its own: pass SparseSupport(mask=...), "
                "or convert it with .to_sparse() before requires_grad_()"
            )
        if mask is None:
            if x.layout != torch.sparse_coo and (x.layout != torch.sparse_csr or x.ndim != 2):
                raise ValueError(
                    f"{name} is a {x.ndim}-D {x.layout} tensor, and SparseSupport holds COO "
                    "tensors and CSR matrices: convert it with .to_sparse_coo()"
                )
            return
        if x.layout != torch.strided:
            raise ValueError(f"{name} is sparse and has its own support: leave out mask=")
        super().check(x, name)
        if x.shape[x.ndim - mask.ndim :] != mask.shape:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)} and the mask {tuple(mask.shape)}: "
                "give the mask the tensor's shape"
            )

    def tolerance(self, dtype: torch.dtype) -> float:
        if "residual" in self.overridden:
            return super().tolerance(dtype)
        return 0.0  # rounding never turns a zero into anything else

    def noise(self, shape: Any, *options: Any) -> Tensor:
        mask = self.manifold.mask
        return super().noise(shape if shape or mask is None else mask.shape, *options)

    def mask(self, x: Tensor) -> Tensor:
        """The mask of the dense tensor `x`, on its device."""
        return vars(self.manifold)["_copies"].on(x.device)

    def _project(self, x: Tensor) -> Tensor:
        return self.tangent(x, x)

    def _residual(self, x: Tensor) -> Tensor:
        """The largest entry outside the support."""
        if self.manifold.mask is None:
            return super()._residual(x)
        return torch.where(self.mask(x), 0, x.abs()).amax(matrix_dims(x))

    def _tangent(self, x: Tensor, v: Tensor) -> Tensor:
        if self.manifold.mask is not None:
            return torch.where(self.mask(x), dense(v), 0)
        x = canonical(x)
        return with_values(x, values_on(x, v).clone())

    def _retract(self, x: Tensor, v: Tensor) -> Tensor:
        if self.manifold.mask is not None:
            return self.project(x + v)
        x = canonical(x)
        return with_values(x, x.values() + values_on(x, v))

    def admit(self, x: Tensor, name: str, dtype: torch.dtype) -> Tensor:
        if self.manifold.mask is None:
            raise NotImplementedError("sparse tensors move in straight lines: use + and -")
        return self.project(x)

    def _inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        if self.manifold.mask is not None:
            return ambient_inner(u, v)
        x = canonical(x)
        return ambient_inner(values_on(x, u), values_on(x, v)).sum()

    def coordinates(self, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        if self.manifold.mask is not None:
            return x, self._tangent(x, grad)
        if x.layout == torch.sparse_coo and not x.is_coalesced():
            x.copy_(x.coalesce())
        # Detached twice, since torch can't take a further view of a view of a CSR tensor.
        return x.detach().values().detach(), values_on(x.detach(), grad).detach()

    def confine_(self, coordinates: Tensor) -> None:
        if self.manifold.mask is not None:
            coordinates.masked_fill_(self.mask(coordinates).logical_not(), 0)


@dataclass(frozen=True, eq=False, repr=False)
class SparseSupport(BuiltIn):
    """The Euclidean space of tensors with a fixed support.

    The support of a COO or CSR tensor is its stored entries, zeros included, and optimizers keep
    state for those alone. The support of a dense tensor is `mask`. Vectors and gradients may be
    dense, uncoalesced or on another pattern: only their part on the support counts.

    Args:
        mask: for dense tensors, true (or 1) where an entry may be non-zero. It has the tensor's
            shape, or that of its last dimensions, and is the default shape of `random`. It is
            copied: to change the support, edit the copy, `.mask`, in place.
    """

    mask: Tensor | None = None

    _geometry_class = SupportGeometry
    supports_batches = False

    def __post_init__(self) -> None:
        if self.mask is None:
            return
        mask = torch.as_tensor(self.mask).detach().to_dense()
        if mask.is_meta:
            raise ValueError('mask is on the meta device and has no values: make it on "cpu"')
        if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
            raise ValueError("mask has entries other than 0 and 1: pass mask != 0 for its support")
        with no_inference():  # whose tensors don't count their edits
            mask = mask.to(torch.bool, copy=True)
        object.__setattr__(self, "_copies", _MaskCopies(mask, self.mask))
        object.__setattr__(self, "mask", mask)

    def __eq__(self, other: object) -> bool:
        """Those with no mask are all alike. One with a mask equals only itself."""
        return self is other or (type(other) is type(self) and self.mask is other.mask is None)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        mask = "" if self.mask is None else f"mask of shape {tuple(self.mask.shape)}"
        return f"{type(self).__name__}({mask})"

    def __reduce__(self) -> tuple[type, tuple[Tensor | None]]:
        return type(self), (self.mask,)
