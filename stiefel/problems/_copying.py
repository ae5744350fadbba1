"""The copying task (Hochreiter and Schmidhuber, 1997; Arjovsky, Shah and Bengio, 2016)."""

import math

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from ..constraints import param_groups
from ..nn import OrthogonalRNN
from ._inputs import Device, require_between, require_size
from ._problem import Answer, Problem

_SYMBOLS, _LENGTH = 8, 10
_BLANK, _CUE = 0, _SYMBOLS + 1


class _Copier(torch.nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.rnn = OrthogonalRNN(_SYMBOLS + 2, hidden)
        self.readout = torch.nn.Linear(hidden, _SYMBOLS + 1)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.readout(self.rnn(inputs)[0])


def copying(
    delay: int = 100,
    hidden: int = 64,
    batch: int = 32,
    *,
    dtype: torch.dtype = torch.float32,
    device: Device = None,
) -> Problem:
    """Train an orthogonal RNN to recall 10 of 8 symbols after a delay: minimize the cross-entropy.

    Without memory, the best loss is 10·ln 8/(delay + 20). Each step draws a new batch, and the
    result has the loss and the accuracy on 256 further sequences.

    Args:
        delay: the number of steps between the last symbol and its cue.
        hidden: the size of the hidden state.
        batch: the number of sequences in a step.
    """
    for name, value in (("delay", delay), ("hidden", hidden), ("batch", batch)):
        require_between(name, value, 1)
    require_size("the hidden states", max((delay + 2 * _LENGTH) * batch, hidden), hidden)
    model = _Copier(hidden).to(device, dtype)
    groups = param_groups(model)
    names = [name for group in groups for name in group["param_names"]]

    def attempt(weights: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """The logits and the right answers for a new batch, time first."""
        symbols = torch.randint(1, _SYMBOLS + 1, (_LENGTH, batch)).to(device)
        inputs, targets = symbols.new_full((2, delay + 2 * _LENGTH, batch), _BLANK)
        inputs[:_LENGTH], inputs[-_LENGTH - 1], targets[-_LENGTH:] = symbols, _CUE, symbols
        coded = one_hot(inputs, _SYMBOLS + 2).to(dtype)
        named = dict(zip(names, weights, strict=True))
        return torch.func.functional_call(model, named, coded), targets

    def loss(*weights: Tensor) -> Tensor:
        logits, targets = attempt(weights)
        return cross_entropy(logits.flatten(0, 1), targets.flatten())

    def answer(*weights: Tensor) -> Answer:
        batches = [attempt(weights) for _ in range(math.ceil(256 / batch))]
        logits, targets = (torch.cat(part, 1)[:, :256] for part in zip(*batches, strict=True))
        values = {
            "test_loss": cross_entropy(logits.flatten(0, 1), targets.flatten()).item(),
            "baseline": _LENGTH * math.log(_SYMBOLS) / len(targets),
            "accuracy": (logits.argmax(-1) == targets)[-_LENGTH:].float().mean().item(),
        }
        return Answer(dict(zip(names, weights, strict=True)), values)

    return Problem(
        loss,
        tuple(p.detach() for group in groups for p in group["params"]),
        tuple(group["manifold"] for group in groups for _ in group["params"]),
        smooth=False,
        # The transition acts once a time step, and so does any change to it.
        lr_shares=[2 / (delay + 2 * _LENGTH) if "weight_hh" in name else 1.0 for name in names],
        answer=answer,
    )
