"""A linear layer that is stored as its singular value decomposition."""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import Tensor, nn

from .._base.internals import has_hooks, has_values
from .._base.names import matching
from .._base.precision import double, exact_products, widen
from .._base.warn import warn_the_user
from ..constraints import constrain
from ..constraints._layout import is_sharded
from ..constraints._record import require_module
from ..optim._handover import hand_over, holding
from . import _wrapping
from ._rotated import Rotated

_Module = TypeVar("_Module", bound=nn.Module)
_Spectrum = Literal["free", "fixed"]


class Factored(nn.Module):
    """y = U·diag(s)·Vᴴx + b, in which `u` and `v` have orthonormal columns and `s` is real.

    The factors start from the SVD of the layer's weight, and train even if that was frozen. The
    bias is the layer's own. No forward pass builds the weight.

    Args:
        layer: an `nn.Linear`, or Transformers' `Conv1D`. It is not changed.
        rank: how many of the largest singular values to keep. None keeps all, and so the function.
        spectrum: "fixed" makes `s` a buffer, so that only the singular vectors train.
    """

    u: nn.Parameter
    s: Tensor
    v: nn.Parameter

    def __init__(
        self, layer: nn.Module, rank: int | None = None, spectrum: _Spectrum = "free"
    ) -> None:
        super().__init__()
        _require_factorable(layer, "the layer", rank, spectrum)
        source: Any = layer
        self._conv1d = type(layer) if _wrapping.is_transposed_linear(layer) else None
        weight = source.weight.detach().T if self._conv1d else source.weight.detach()
        self.out_features, self.in_features = weight.shape
        self.spectrum, self._trained = spectrum, source.weight.requires_grad

        u, s, vh = torch.linalg.svd(widen(double(weight)), full_matrices=False)
        packed: Any = {"copy": True, "memory_format": torch.contiguous_format}
        self.u = nn.Parameter(u[:, :rank].to(weight.dtype, **packed))
        s = s[:rank].to(weight.dtype.to_real(), copy=True)
        if spectrum == "free":
            self.s = nn.Parameter(s)
        else:
            self.register_buffer("s", s)
        self.v = nn.Parameter(vh[:rank].mH.resolve_conj().to(weight.dtype, **packed))
        self.register_parameter("bias", source.bias)
        constrain(self, ["u", "v"])

    def forward(self, x: Tensor) -> Tensor:
        inner = nn.functional.linear(x, self.v.mH)
        # A copy, since DDP writes to a buffer at each forward pass.
        inner = inner * self.s.to(inner.dtype, copy=True)
        return nn.functional.linear(inner, self.u, self.bias)  # type: ignore[arg-type]

    @property
    def rank(self) -> int:
        """The number of columns of `u` and of `v`."""
        return len(self.s)

    @property
    def singular_values(self) -> Tensor:
        """|s|, largest first. It is differentiable, for a penalty on the spectrum."""
        return self.s.abs().sort(descending=True).values

    @property
    def weight(self) -> Tensor:
        """W in the original layer's layout, built afresh for code that reads a layer's weight."""
        with exact_products(self.u.device):
            w = (widen(self.u) * widen(self.s)) @ widen(self.v).mH
        return (w.T if self._conv1d else w).to(self.u.dtype).contiguous()

    @torch.no_grad()
    def truncate(self, rank: int) -> "Factored":
        """Keep the `rank` largest singular values, and return the layer.

        The factors become new parameters. Each optimizer that had the old ones gets them, with the
        kept columns' state. Under DDP, wrap the model anew afterwards.
        """
        _require_rank(rank, self.rank, "this layer")
        if is_sharded(self.u) or not has_values(self.s):
            raise ValueError("this layer is sharded or has no values: truncate it before that")
        _wrapping.require_finite(self.s, "s")
        if rank < self.rank:
            self._keep(self.s.abs().argsort(descending=True, stable=True)[:rank])
        return self

    def _keep(self, columns: Tensor) -> None:
        count, optimizers = self.rank, holding([self.u, self.s, self.v])

        def carry(t: Tensor) -> Tensor:
            return t.index_select(-1, columns.to(t.device)) if t.shape[-1] == count else t

        for key in "usv":
            old = getattr(self, key)
            new = carry(old.detach())
            if isinstance(old, nn.Parameter):
                new = nn.Parameter(new, old.requires_grad)
                new.grad = None if old.grad is None else carry(old.grad)
                hand_over(optimizers, old, new, carry)
            setattr(self, key, new)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:  # type: ignore[override]
        """A state of another rank, from before or after `truncate`, gives the layer that rank."""
        shapes = [getattr(state.get(prefix + key), "shape", ()) for key in "usv"]
        rank = shapes[1][0] if shapes[1] else self.rank
        fitting = [(self.out_features, rank), (rank,), (self.in_features, rank)]
        if rank not in (0, self.rank) and shapes == fitting and not is_sharded(self.u):
            self._keep(torch.arange(rank, device="cpu") % self.rank)
        super()._load_from_state_dict(state, prefix, *others)

    def _plain(self) -> nn.Module:
        with torch.device("meta"):
            if self._conv1d:
                layer: Any = self._conv1d(self.out_features, self.in_features)
            else:
                layer = nn.Linear(self.in_features, self.out_features)
        layer.weight, layer.bias = nn.Parameter(self.weight, self._trained), self.bias
        return layer

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"rank={self.rank}, spectrum={self.spectrum!r}, bias={self.bias is not None}"
        )


def factor(
    model: _Module,
    pattern: str | Sequence[str],
    rank: int | None = None,
    spectrum: _Spectrum = "free",
) -> _Module:
    """Replace the linear layers whose names match, such as "*.mlp.*", by `Factored`, in place.

    `rank` and `spectrum` are those of `Factored`. Build the optimizer afterwards.
    `merge` gives plain layers back.

    Returns:
        `model` itself.
    """
    require_module(model, "nn.factor")
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: m for name, m in modules.items() if name and _wrapping.is_linear(m)}
    names = matching(pattern, layers, f"{type(model).__name__} has no linear layer", model)
    _wrapping.refuse_under_ddp(model, "new factors")
    for name in names:
        if isinstance(modules[name.rpartition(".")[0]], Rotated):
            raise ValueError(f"{name} is rotated: call stiefel.nn.merge first")
        _require_factorable(layers[name], name, rank, spectrum)
    uses = _wrapping.count_uses(model)
    if tied := [name for name in names if uses[layers[name].weight] > 1]:  # type: ignore[index]
        warn_the_user(
            f"the weight of {tied[0]} is tied to another, and factoring unties it: leave it out "
            "of the pattern, or set tie_word_embeddings=False, or the like"
        )
    if hooked := [name for name in names if has_hooks(layers[name])]:
        warn_the_user(f"{hooked[0]} has hooks, which no longer run: add them after factoring")
    matched = matching(pattern, modules, "no module", model)
    _wrapping.warn_of_others(
        {name: modules[name] for name in matched if name not in layers},
        "factor takes only nn.Linear and Transformers' Conv1D",
        "give a pattern that matches only linear layers",
    )
    _wrapping.warn_if_adapted(model, "factor")
    chosen = (layers[name] for name in names)
    _wrapping.replace_layers(model, chosen, lambda layer: Factored(layer, rank, spectrum))
    return model


def _require_factorable(layer: Any, name: str, rank: Any, spectrum: Any) -> None:
    if spectrum not in get_args(_Spectrum):
        raise ValueError(f"unknown spectrum {spectrum!r}: choose from {get_args(_Spectrum)}")
    if not _wrapping.is_linear(layer):
        raise TypeError(
            f"Factored takes nn.Linear or Transformers' Conv1D, not {type(layer).__name__}: "
            "for the layers of a model, use stiefel.nn.factor(model, pattern)"
        )
    if not _wrapping.is_plain(layer):
        raise TypeError(
            f"{name} is not a plain linear layer: factor it before quantizing, parametrizing or "
            "sharding it, and after a lazy layer's first call"
        )
    _wrapping.require_free(layer, name, "its factors would not keep that")
    _wrapping.require_finite(layer.weight, f"the weight of {name}")
    full = min(layer.weight.shape)
    _require_rank(full if rank is None else rank, full, name)


def _require_rank(rank: Any, most: int, name: str) -> None:
    if isinstance(rank, bool) or not hasattr(rank, "__index__") or not 1 <= rank <= most:
        raise ValueError(
            f"{name} has rank {most} at most, so rank must be an integer from 1 to that, not "
            f"{rank!r}"
        )
