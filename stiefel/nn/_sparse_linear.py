"""A linear layer whose weight has a fixed sparse support."""

import math
import os
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..sparse._pattern import Pattern, PatternCache
from ..sparse._products import multiply, plain, traceable_multiply
from ._indices import Indices
from ._sparse_input import check_shape, entries, random_places

_PATTERNS: PatternCache[Pattern] = PatternCache()
_MATRIX = ("values", "crow_indices", "col_indices", "shape")


class SparseLinear(nn.Module):
    """y = xAᵀ + b, in which only the stored entries of A exist and train.

    A is a dense parameter `values` with the CSR buffers `crow_indices` and `col_indices`, so
    everything that works on dense parameters works on it.

    Args:
        matrix: (out_features, in_features), torch sparse, SciPy sparse or dense. It is copied.
        bias: whether to add a trainable b, which starts at zero.
        trainable: whether A gets a gradient.
        dtype: by default that of a floating-point tensor, and torch's default for all else.
    """

    _version = 1  # of the state dict

    crow_indices: Tensor
    col_indices: Tensor
    shape: Tensor

    def __init__(
        self,
        matrix: Any,
        bias: bool = True,
        trainable: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if device is None:
            device = matrix.device if isinstance(matrix, Tensor) else torch.get_default_device()
        with torch.device("cpu"):  # the indices must be read, even for a layer on "meta"
            pattern, values = entries(matrix)
        values = values.to(_dtype(matrix, values, dtype))
        if not (finite := values.isfinite()).all():
            k = int(finite.byte().argmin())
            raise ValueError(
                f"entry [{int(pattern.rows()[k])}, {int(pattern.col[k])}] of the matrix is "
                f"{values[k].item()} in {values.dtype}: every entry must be finite"
            )
        self.out_features, self.in_features = pattern.shape
        self.values = nn.Parameter(values.to(device), requires_grad=trainable)
        self.bias = nn.Parameter(self.values.new_zeros(self.out_features)) if bias else None
        self.register_buffer("crow_indices", pattern.crow.to(device))
        self.register_buffer("col_indices", pattern.col.to(device))
        self.register_buffer("shape", torch.tensor(pattern.shape, device=device))

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        bias: bool = True,
        trainable: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **settings: Any,
    ) -> Self:
        """The layer of any file that `stiefel.io.read_matrix` reads, with its `settings`."""
        from ..io import read_matrix  # which loads SciPy

        return cls(read_matrix(path, **settings), bias, trainable, device=device, dtype=dtype)

    @classmethod
    def random(
        cls,
        in_features: int,
        out_features: int,
        density: float,
        bias: bool = True,
        trainable: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        generator: torch.Generator | None = None,
    ) -> Self:
        """A layer with exactly round(density × size) entries, at uniformly random places."""
        shape = out_features, in_features
        check_shape(shape)
        if not 0 <= density <= 1:
            raise ValueError(f"density is {density}: it must be a fraction from 0 to 1")
        total = out_features * in_features
        places = random_places(total, round(density * total), generator)
        indices = torch.stack([places // in_features, places % in_features])
        zeros = torch.zeros(len(places), device="cpu")
        matrix = torch.sparse_coo_tensor(
            indices, zeros, shape, device="cpu", check_invariants=False
        )
        device = torch.get_default_device() if device is None else device
        layer = cls(matrix, bias, trainable, device=device, dtype=dtype)
        layer.reset_parameters(generator)
        return layer

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Draw values as `nn.Linear` does, with the mean row length as fan-in. Keep the pattern."""
        bound = max(len(self.values) / max(self.out_features, 1), 1) ** -0.5
        where = self.values.device if generator is None else generator.device
        drawn = torch.empty_like(self.values, device=where)
        with torch.no_grad():
            self.values.copy_(drawn.uniform_(-bound, bound, generator=generator))
            if self.bias is not None:
                self.bias.zero_()

    def matrix(self) -> Tensor:
        """A copy of A as a CSR tensor, outside autograd."""
        self._pattern()
        copy = Pattern(self.crow_indices, self.col_indices, (self.out_features, self.in_features))
        return copy.matrix(self.values.detach().clone())

    def forward(self, input: Tensor) -> Tensor:
        """From (..., in_features) to (..., out_features)."""
        # The compiler traces no sparse tensors.
        if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
            return torch.compiler.disable(self._forward)(input)
        return self._forward(input)

    def _forward(self, x: Tensor) -> Tensor:
        self._check(x)
        batch = x.shape[:-1]
        if x.is_meta:
            return x.new_empty(*batch, self.out_features)
        columns = x.reshape(math.prod(batch), self.in_features).T
        if torch.compiler.is_exporting():
            y = traceable_multiply(self.crow_indices, self.col_indices, self.values, columns)
            y = y.T.contiguous()
        else:
            y = plain(multiply(self._pattern(), self.values, columns).T)
        if self.bias is not None:
            y = y + self.bias
        if y.dtype == torch.float32 and torch.is_autocast_enabled(y.device.type):
            y = y.to(torch.get_autocast_dtype(y.device.type))
        return y.view(*batch, self.out_features)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"nnz={len(self.values)}, bias={self.bias is not None}, "
            f"trainable={self.values.requires_grad}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        indices = {name: getattr(self, name) for name in _MATRIX[1:]}
        super()._apply(fn, recurse)
        for name, before in indices.items():  # `type()` casts integers too, and would round them
            after = getattr(self, name)
            setattr(self, name, after if after.dtype == before.dtype else before.to(after.device))
        return self

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """As in torch, which also calls this for an assignment. The pattern's become `Indices`."""
        if name in _MATRIX and type(tensor) is Tensor:
            tensor = tensor.as_subclass(Indices)
        super().register_buffer(name, tensor, persistent)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in _MATRIX[1:]:  # a pickle holds plain tensors
            self.register_buffer(name, getattr(self, name))

    def _check(self, x: Tensor) -> None:
        if x.layout != torch.strided:
            raise ValueError(f"the input has the layout {x.layout}: convert it with .to_dense()")
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"the input has shape {tuple(x.shape)}, and the layer takes (..., "
                f"{self.in_features}): its matrix is (out_features, in_features)"
            )
        if x.device != self.values.device:
            raise ValueError(
                f"the input is on {x.device} and the layer on {self.values.device}: "
                "move one with .to()"
            )

    def _stiefel_pattern(self) -> tuple[Tensor, Tensor]:
        """The CSR indices of `values`, which an optimizer saves with its state."""
        return self.crow_indices, self.col_indices

    def _pattern(self) -> Pattern:
        indices = self.crow_indices, self.col_indices
        shape = self.out_features, self.in_features
        if self.values.shape != self.col_indices.shape:
            raise ValueError(
                f"the layer has {len(self.values)} values for {len(indices[1])} places"
            )
        try:
            return _PATTERNS.get(indices, indices, shape, lambda: Pattern.from_csr(*indices, shape))
        except ValueError as error:
            raise ValueError(
                f"the layer's pattern is invalid ({error}). After to_empty(), load a state"
            ) from None

    def _load_from_state_dict(  # type: ignore[override]
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any
    ) -> None:
        # torch copies each tensor that fits and reports the rest, which would mix two matrices.
        parts = {name: state[prefix + name] for name in _MATRIX if prefix + name in state}
        try:
            if parts:
                self._check_state(parts, metadata)
        except ValueError as error:
            errors: list[str] = others[3]
            errors.append(f"{prefix}values was not loaded: {error}")
            return
        state.update(
            {
                prefix + name: part.as_subclass(Tensor)
                for name, part in parts.items()
                if name != "values"
            }
        )
        if parts and metadata.get("assign_to_params_buffers"):
            # torch checks shapes even when it replaces the tensors.
            empty = self.values.new_empty(parts["values"].shape)
            self.values = nn.Parameter(empty, self.values.requires_grad)
            self.col_indices = parts["col_indices"]
        super()._load_from_state_dict(state, prefix, metadata, *others)

    def _check_state(self, parts: dict[str, Tensor], metadata: dict[str, Any]) -> None:
        if metadata.get("version", 1) > self._version:
            raise ValueError("a later release of stiefel saved it, so upgrade")
        if absent := [name for name in _MATRIX if name not in parts]:
            raise ValueError(f"the state lacks {', '.join(absent)}, and they only load together")
        values, crow, col, saved = (parts[name] for name in _MATRIX)
        shape = self.out_features, self.in_features
        if saved.tolist() != list(shape):
            raise ValueError(f"the state's matrix is {saved.tolist()}, and the layer's {shape}")
        Pattern.from_csr(crow, col, shape)
        if values.shape != col.shape:
            raise ValueError(f"the state has {values.numel()} values for {len(col)} places")
        if values.shape != self.values.shape and not metadata.get("assign_to_params_buffers"):
            raise ValueError(
                f"the state has {len(values)} entries and the layer {len(self.values)}. To replace "
                "the pattern, load with assign=True and create the optimizer afterwards"
            )


def _dtype(matrix: Any, values: Tensor, given: torch.dtype | None) -> torch.dtype:
    if given is None:
        if isinstance(matrix, Tensor) and matrix.dtype == values.dtype:
            return values.dtype
        default = torch.get_default_dtype()
        return default.to_complex() if values.is_complex() else default
    if not (given.is_complex or (given.is_floating_point and not values.is_complex())):
        raise ValueError(f"dtype={given} can't hold the matrix's {values.dtype} entries")
    return given
