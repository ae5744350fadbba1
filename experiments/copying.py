"""The copying task: recall ten symbols after a long delay (Arjovsky, Shah and Bengio, 2016).

    python experiments/copying.py --delay 200

trains an orthogonal RNN, a plain RNN and an LSTM for the same number of steps.
"""

import argparse
import math

import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

import stiefel

SYMBOLS, LENGTH = 8, 10
BLANK, CUE = SYMBOLS, SYMBOLS + 1
CORES = {"orthogonal": stiefel.nn.OrthogonalRNN, "rnn": nn.RNN, "lstm": nn.LSTM}


def sample(size, delay, device):
    """Inputs and targets of shape (delay + 20, size): the symbols, blanks, a cue, their copy."""
    symbols = torch.randint(SYMBOLS, (LENGTH, size), device=device)
    inputs = torch.full((delay + 2 * LENGTH, size), BLANK, device=device)
    targets = inputs.clone()
    inputs[:LENGTH], inputs[-LENGTH - 1], targets[-LENGTH:] = symbols, CUE, symbols
    return inputs, targets


class Copier(nn.Module):
    def __init__(self, core, hidden):
        super().__init__()
        self.core = core(SYMBOLS + 2, hidden)
        self.head = nn.Linear(hidden, SYMBOLS + 1)

    def forward(self, inputs):
        states, _ = self.core(one_hot(inputs, SYMBOLS + 2).float())
        return self.head(states)


def train(name, args):
    torch.manual_seed(args.seed)
    model = Copier(CORES[name], args.hidden).to(args.device)
    groups = stiefel.param_groups(model)
    for group in groups:
        if isinstance(group["manifold"], stiefel.Stiefel):
            # The transition acts `delay` times over, and so does any change to it.
            group["lr"] = args.transition_lr
    optimizer = stiefel.RiemannianAdam(groups, lr=args.lr)  # plain Adam on the free parameters
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    for _ in range(args.steps):
        inputs, targets = sample(args.batch, args.delay, args.device)
        optimizer.zero_grad()
        cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).backward()
        stiefel.clip_grad_norm_(model, 1.0)
        optimizer.step()
        schedule.step()
    return model


@torch.no_grad()
def evaluate(model, args):
    """The loss, and the share of symbols recalled, on 1,000 fresh sequences."""
    inputs, targets = sample(1000, args.delay, args.device)
    logits = model(inputs)
    recalled = (logits.argmax(-1) == targets)[-LENGTH:].float().mean()
    return cross_entropy(logits.flatten(0, 1), targets.flatten()).item(), recalled.item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--delay", type=int, default=200)
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--transition-lr", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", nargs="+", choices=CORES, default=list(CORES))
    args = parser.parse_args(argv)
    torch.set_flush_denormal(True)  # the baselines' vanishing gradients are slow on a CPU

    baseline = LENGTH * math.log(SYMBOLS) / (args.delay + 2 * LENGTH)
    print(f"loss without memory: {baseline:.4f}")
    print(f"{'model':<12}{'loss':>10}{'of baseline':>13}{'recalled':>10}{'residual':>10}")
    for name in args.models:
        model = train(name, args)
        loss, recalled = evaluate(model, args)
        residual = "".join(f"{r:>10.1e}" for r in stiefel.residuals(model).values())
        print(f"{name:<12}{loss:>10.2e}{loss / baseline:>13.4f}{recalled:>10.1%}{residual}")


if __name__ == "__main__":
    main()
