"""Train a 1-Lipschitz network on scikit-learn's digits, beside the same one from orthogonium.

    python experiments/certified.py [--epochs 30] [--seeds 3]

A prediction is certified if its margin exceeds √2·ε, since then no change to the image of norm ε
or less can alter it. Pixels run from 0 to 1. Each contender takes the rate with the best certified
accuracy on a validation set, and is then tested over fresh seeds. They take turns.
"""

import argparse
import statistics
import time
from functools import partial
from importlib.util import find_spec

import torch
from sklearn.datasets import load_digits
from torch import nn

import stiefel

RADIUS, BATCH, TEMPERATURE = 0.5, 64, 4.0
RATES = 0.003, 0.01, 0.03, 0.1


class MaxMin(nn.Module):
    """Sorts pairs of channels, which keeps the norm of the gradient."""

    def forward(self, x):
        a, b = x.chunk(2, 1)
        excess = (b - a).relu()
        return torch.cat([a + excess, b - excess], 1)


def network(conv, linear):
    return nn.Sequential(
        *(conv(1, 16, 3, 1), MaxMin(), conv(16, 64, 3, 2), MaxMin(), conv(64, 64, 3, 1), MaxMin()),
        *(conv(64, 64, 3, 2), MaxMin(), nn.Flatten(), linear(256, 128), MaxMin(), linear(128, 10)),
    )


def ours(optimizer, rate):
    model = network(stiefel.nn.IsometricConv2d, stiefel.nn.OrthogonalLinear)
    return model, optimizer(model, rate)


def theirs(method, rate):
    from orthogonium import reparametrizers
    from orthogonium.layers import AdaptiveOrthoConv2d, OrthoLinear

    options = {"ortho_params": getattr(reparametrizers, f"{method}_ORTHO_PARAMS")}

    def conv(inputs, outputs, size, stride):
        return AdaptiveOrthoConv2d(inputs, outputs, size, stride, padding=1, **options)

    model = network(conv, partial(OrthoLinear, **options))
    return model, torch.optim.Adam(model.parameters(), rate, fused=True)


MUON = partial(stiefel.StiefelMuon, momentum=0.9, direction="gram", adam_lr_scale=1)
CONTENDERS = {"stiefel": partial(ours, MUON), "stiefel, Adam": partial(ours, stiefel.StiefelAdam)}
if find_spec("orthogonium"):
    CONTENDERS["orthogonium"] = partial(theirs, "DEFAULT")
    CONTENDERS["orthogonium, QR"] = partial(theirs, "QR")
    CONTENDERS["orthogonium, Cholesky"] = partial(theirs, "CHOLESKY")


def train(make, rate, seed, images, labels, epochs):
    """The trained model, and the time of each step."""
    torch.manual_seed(seed)
    (model, optimizer), times = make(rate), []
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).split(BATCH):
            start = time.perf_counter()
            optimizer.zero_grad()
            offset = 2**0.5 * RADIUS * nn.functional.one_hot(labels[batch], 10)
            logits = TEMPERATURE * (model(images[batch]) - offset)
            nn.functional.cross_entropy(logits, labels[batch]).backward()
            optimizer.step()
            times.append(time.perf_counter() - start)
        schedule.step()
    return model.eval(), times


@torch.no_grad()
def accuracies(model, images, labels):
    """The plain one, and the certified one."""
    best, predicted = model(images).topk(2)
    right = predicted[:, 0] == labels
    certified = right & (best[:, 0] - best[:, 1] > 2**0.5 * RADIUS)
    return right.float().mean().item(), certified.float().mean().item()


@torch.no_grad()
def singular_value_errors(model, x):
    """The largest |σ − 1| of the convolutions as dense operators, and of the linear layers."""
    errors = {4: [], 2: []}
    for layer in model:
        if next(layer.parameters(), None) is not None:
            basis = torch.eye(x.numel()).view(-1, *x.shape[1:])
            operator = (layer(basis) - layer(0 * x)).flatten(1)
            errors[x.ndim].append((torch.linalg.svdvals(operator.double()) - 1).abs().max().item())
        x = layer(x)
    return max(errors[4]), max(errors[2])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rates", type=float, nargs="+", default=RATES)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    args = parser.parse_args()

    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(digits.target)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    training, validation, test = ((images[i], labels[i]) for i in order.split([1152, 245, 400]))

    def score(name, rate):
        try:
            model, _ = train(CONTENDERS[name], rate, 0, *training, args.epochs)
        except torch.linalg.LinAlgError:  # a Cholesky factorization has failed
            return 0.0
        found = accuracies(model, *validation)[1]
        print(f"{name} at {rate}: {found:.1%} of the validation set certified", flush=True)
        return found

    rates = {name: max(args.rates, key=partial(score, name)) for name in args.only}
    runs = {name: [] for name in args.only}
    for seed in range(1, args.seeds + 1):
        for name, rows in runs.items():
            model, times = train(CONTENDERS[name], rates[name], seed, *training, args.epochs)
            errors = singular_value_errors(model, images[:1])
            rows.append((*accuracies(model, *test), statistics.median(times), *errors))
    print(f"\n| Network | Rate | Accuracy | Certified at {RADIUS} | Step | Error: conv | linear |")
    print("|---" * 7 + "|")
    for name, rows in runs.items():
        plain, certified, seconds, *errors = zip(*rows, strict=True)
        shares = f"{statistics.mean(plain):.1%} | {statistics.mean(certified):.1%}"
        step = 1e3 * statistics.median(seconds)
        worst = " | ".join(f"{max(each):.0e}" for each in errors)
        print(f"| {name} | {rates[name]} | {shares} | {step:.1f} ms | {worst} |")


if __name__ == "__main__":
    main()
