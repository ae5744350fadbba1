"""A recurrent layer whose transition keeps the length of the state."""

from numbers import Integral
from typing import overload

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from .._base.precision import full_precision
from ..constraints import constrain, project_
from ._orthogonal import draw_


class OrthogonalRNN(nn.Module):
    """hₜ = modReLU(W_ih xₜ + b_ih + W_hh hₜ₋₁), with W_hh orthogonal, or unitary if it is complex.

    modReLU(z) = sgn(z)·max(|z| + b, 0) changes a number's size and never its sign or phase
    (Arjovsky, Shah and Bengio, 2016). The arguments, inputs and outputs are those of `nn.RNN`.
    Layer k has `weight_ih_l{k}`, `weight_hh_l{k}`, `bias_ih_l{k}` if `bias`, and modReLU's real b
    as `threshold_l{k}`, each again with the suffix `_reverse` if `bidirectional`.

    It computes in its weights' precision even under autocast: rounding W_hh to half precision
    would let the state grow or shrink exponentially with time.
    """

    weight_hh_l0: Tensor

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = {"input_size": input_size, "hidden_size": hidden_size, "num_layers": num_layers}
        for name, size in sizes.items():
            if not isinstance(size, Integral) or size < 1:
                raise ValueError(f"{name} is {size!r}: it must be a positive integer")
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout is {dropout}: it must be a probability")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first = bias, batch_first
        self.dropout, self.bidirectional = dropout, bidirectional

        def add(name: str, *shape: int, dtype: torch.dtype | None = dtype) -> None:
            setattr(self, name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))

        for k, cells in enumerate(self._layers()):
            for cell in cells:
                add(f"weight_ih_{cell}", hidden_size, hidden_size * len(cells) if k else input_size)
                add(f"weight_hh_{cell}", hidden_size, hidden_size)
                if bias:
                    add(f"bias_ih_{cell}", hidden_size)
                add(f"threshold_{cell}", hidden_size, dtype=dtype and dtype.to_real())
        self.reset_parameters()
        constrain(self, "weight_hh_*")

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw W_hh uniformly and W_ih as `nn.RNN` does. With zero biases, it starts linear."""
        bound = self.hidden_size**-0.5
        for name, param in self.named_parameters(recurse=False):
            if name.startswith("weight_hh"):
                draw_(param)
            elif name.startswith("weight_ih"):
                param.uniform_(-bound, bound)
            else:
                param.zero_()
        project_(self)

    @overload
    def forward(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]: ...

    @overload
    def forward(
        self, input: PackedSequence, hx: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]: ...

    def forward(
        self, input: Tensor | PackedSequence, hx: Tensor | None = None
    ) -> tuple[Tensor | PackedSequence, Tensor]:
        """The last layer's state at every step, and every layer's final state."""
        if isinstance(input, PackedSequence):
            data, sizes, order, inverse = input
            self._check(data, hx, (int(sizes[0]),))
            if hx is not None and order is not None:
                hx = hx[:, order]
            output, final = self._run(data, sizes.tolist(), hx)
            return input._replace(data=output), final if inverse is None else final[:, inverse]
        swap = self.batch_first and input.ndim == 3
        x = input.transpose(0, 1) if swap else input
        if x.ndim not in (2, 3) or len(x) == 0:
            raise ValueError(
                f"the input has shape {tuple(input.shape)}: it must be (steps, batch, features), "
                "(batch, steps, features) with batch_first, or (steps, features), with steps > 0"
            )
        batch = x.shape[1:-1]
        self._check(x, hx, batch)
        if hx is not None and not batch:
            hx = hx.unsqueeze(1)
        output, final = self._run(x.flatten(0, -2), [batch.numel()] * len(x), hx)
        output = output.unflatten(0, x.shape[:-1])
        return output.transpose(0, 1) if swap else output, final if batch else final.squeeze(1)

    def flatten_parameters(self) -> None:
        """Does nothing. Code written for `nn.RNN` calls it."""

    def extra_repr(self) -> str:
        usual = {"num_layers": 1, "bias": True, "batch_first": 0, "dropout": 0, "bidirectional": 0}
        unusual = (f", {k}={getattr(self, k)}" for k in usual if getattr(self, k) != usual[k])
        return f"{self.input_size}, {self.hidden_size}{''.join(unusual)}"

    def _layers(self) -> list[list[str]]:
        """The suffixes of each layer's parameters, one a direction."""
        directions = ("", "_reverse") if self.bidirectional else ("",)
        return [[f"l{k}{suffix}" for suffix in directions] for k in range(self.num_layers)]

    def _check(self, x: Tensor, hx: Tensor | None, batch: tuple[int, ...]) -> None:
        if x.shape[-1] != self.input_size:
            raise ValueError(f"the input has {x.shape[-1]} features, not {self.input_size}")
        state = (self.num_layers * (1 + self.bidirectional), *batch, self.hidden_size)
        if hx is not None and hx.shape != state:
            raise ValueError(f"hx has shape {tuple(hx.shape)}, and this input needs {state}")
        dtype = self.weight_hh_l0.dtype
        for name, given in (("the input", x), ("hx", hx)):
            if given is not None and not _converts(given.dtype, dtype):
                raise ValueError(
                    f"{name} is {given.dtype} and the layer {dtype}: convert one with .to()"
                )

    def _run(self, x: Tensor, sizes: list[int], hx: Tensor | None) -> tuple[Tensor, Tensor]:
        """The outputs and final states of all layers. `x` has `sizes[t]` rows for each step t."""
        finals: list[Tensor] = []
        with full_precision():
            for k, cells in enumerate(self._layers()):
                if k:
                    x = _dropout(x, self.dropout, self.training)
                outputs = []
                for cell in cells:
                    output, final = self._cell(
                        cell, x, sizes, None if hx is None else hx[len(finals)]
                    )
                    outputs.append(output)
                    finals.append(final)
                x = torch.cat(outputs, 1) if self.bidirectional else outputs[0]
        return x, torch.stack(finals)

    def _cell(
        self, cell: str, x: Tensor, sizes: list[int], h: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        w_ih, w_hh, b_ih, threshold = (
            getattr(self, f"{name}_{cell}", None)
            for name in ("weight_ih", "weight_hh", "bias_ih", "threshold")
        )
        assert w_ih is not None and w_hh is not None and threshold is not None
        # Module.to(a complex dtype) makes every parameter complex.
        threshold = threshold.real.to(w_hh.dtype.to_real())
        h = w_hh.new_zeros(sizes[0], self.hidden_size) if h is None else h.to(w_hh.dtype)
        drives = functional.linear(x.to(w_hh.dtype), w_ih, b_ih).split(sizes)
        direction = -1 if cell.endswith("_reverse") else 1
        transition, states = w_hh.T, []
        for drive in drives[::direction]:
            if len(drive) == len(h):
                h = state = _modrelu(torch.addmm(drive, h, transition), threshold)
            else:  # the shorter sequences of a packed batch come last, and keep their state
                state = _modrelu(torch.addmm(drive, h[: len(drive)], transition), threshold)
                h = torch.cat([state, h[len(drive) :]])
            states.append(state)
        return torch.cat(states[::direction]), h


def _modrelu(z: Tensor, threshold: Tensor) -> Tensor:
    return z.sgn() * (z.abs() + threshold).relu_()


def _dropout(x: Tensor, p: float, training: bool) -> Tensor:
    if not (p and training):
        return x
    return x * functional.dropout(torch.ones_like(x.real), p)  # torch's refuses complex numbers


def _converts(given: torch.dtype, wanted: torch.dtype) -> bool:
    """Whether `given` is a floating-point or complex dtype that converts to `wanted` exactly."""
    return (given.is_floating_point or given.is_complex) and (
        torch.promote_types(given, wanted) == wanted
    )
