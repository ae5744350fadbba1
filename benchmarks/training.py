"""Time to a fixed loss, beside geoopt, POGO and torch's orthogonal parametrization.

    python benchmarks/training.py [--task pca] [--device cuda]

Every contender starts from the same point and sees the same batches. Its learning rate is the one
on a common grid with the fewest steps to the target, in the median of three seeds. The contenders
then take turns at those rates, and the time counts forward, backward and step.
"""

import argparse
import math
import statistics
import time

import geoopt
import pogo
import pogo.base
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import stiefel

GRID = [2.0**k for k in range(1, -12, -1)]
SEEDS = range(3)
CHECK = 2  # steps between looks at the full loss


class Pca:
    """The top 16 of 256 directions, of variances 1/k, from batches of 256 fresh samples."""

    target, limit = 0.02, 300  # the share of the best variance that is still missing

    def __init__(self, seed, device):
        torch.manual_seed(seed)
        variances = 1 / torch.arange(1.0, 257, device=device)
        self.root = stiefel.Stiefel().random(256, 256, device=device) * variances.sqrt()
        self.best = variances[:16].sum()
        self.batches = torch.randn(self.limit, 256, 256, device=device) @ self.root.T
        self.matrices, self.free = [stiefel.Stiefel().random(256, 16, device=device)], []

    def loss(self, matrices, free, step=None):
        if step is None:
            return 1 - (self.root.T @ matrices[0]).square().sum() / self.best
        return -(self.batches[step] @ matrices[0]).square().sum() / 256


class Digits:
    """64 → 128 → 64 → 10 with two orthogonal layers, on batches of 128 of the digits."""

    target, limit = 0.05, 400  # the cross-entropy over all 1,797 images

    def __init__(self, seed, device):
        torch.manual_seed(seed)
        digits = load_digits()
        self.images = torch.tensor(digits.data / 8 - 0.6, dtype=torch.float32, device=device)
        self.labels = torch.tensor(digits.target, device=device)
        self.batches = torch.randint(len(self.labels), (self.limit, 128), device=device)
        self.matrices = [stiefel.Stiefel().random(128, 64, device=device) for _ in range(2)]
        head = torch.randn(10, 64, device=device) / 14
        self.free = [head.new_zeros(128), head.new_zeros(64), head, head.new_zeros(10)]

    def loss(self, matrices, free, step=None):
        rows = slice(None) if step is None else self.batches[step]
        hidden = F.linear(self.images[rows], matrices[0], free[0]).relu()
        hidden = F.linear(hidden, matrices[1].T, free[1]).relu()
        return F.cross_entropy(F.linear(hidden, free[2], free[3]), self.labels[rows])


# Each contender maps (matrices, free parameters, lr) to (its optimizers, a function that gives
# the matrices). Momentum is 0.9 where there is one, and free parameters have the same rate.


def ours(optimizer, **options):
    def build(matrices, free, lr):
        xs = [nn.Parameter(x) for x in matrices]
        groups = [{"params": xs}, {"params": free, "manifold": stiefel.Euclidean()}]
        return [optimizer(groups, lr, **options)], lambda: xs

    return build


def with_geoopt(optimizer, **options):
    def build(matrices, free, lr):
        # Its QR class is the faster one at these shapes.
        xs = [geoopt.ManifoldParameter(x, geoopt.EuclideanStiefel()) for x in matrices]
        return [optimizer(xs + free, lr, **options)], lambda: xs

    return build


def with_pogo(adam):
    def build(matrices, free, lr):
        stacked = nn.Parameter(torch.stack(matrices).mT.contiguous())  # its fastest layout
        # VectorAdam's step has a norm of lr. This gives it Adam's scale, to suit the free ones.
        rate = lr * math.sqrt(matrices[0].numel()) if adam else lr
        base = pogo.base.VectorAdam() if adam else pogo.base.SGD(momentum=0.9)
        optimizers = [pogo.POGO([stacked], base, rate)]
        if free:
            optimizers += [torch.optim.Adam(free, lr) if adam else torch.optim.SGD(free, lr, 0.9)]
        return optimizers, lambda: stacked.mT.unbind()

    return build


def parametrized(optimizer, **options):
    def build(matrices, free, lr):
        layers = nn.ModuleList(nn.Module() for _ in matrices)
        for layer, x in zip(layers, matrices, strict=True):
            layer.weight = nn.Parameter(x)
            nn.utils.parametrizations.orthogonal(layer)
        params = [*layers.parameters(), *free]
        return [optimizer(params, lr, **options)], lambda: [layer.weight for layer in layers]

    return build


CONTENDERS = {
    "StiefelSGD": ours(stiefel.StiefelSGD, momentum=0.9),
    "StiefelSGD, Euclidean metric": ours(
        stiefel.StiefelSGD, momentum=0.9, manifold=stiefel.Stiefel(metric="euclidean")
    ),
    "StiefelAdam": ours(stiefel.StiefelAdam),
    "StiefelMuon": ours(stiefel.StiefelMuon, momentum=0.9, adam_lr_scale=1),
    "geoopt SGD": with_geoopt(geoopt.optim.RiemannianSGD, momentum=0.9),
    "geoopt Adam": with_geoopt(geoopt.optim.RiemannianAdam),
    "POGO SGD": with_pogo(adam=False),
    "POGO VectorAdam": with_pogo(adam=True),
    "torch orthogonal, SGD": parametrized(torch.optim.SGD, momentum=0.9),
    "torch orthogonal, Adam": parametrized(torch.optim.Adam),
}


def train(task, build, lr, limit):
    """The steps and seconds to the target, or infinities, and the residual there."""
    free = [nn.Parameter(t.clone()) for t in task.free]
    optimizers, matrices = build([x.clone() for x in task.matrices], free, lr)
    seconds = 0.0
    for step in range(limit):
        start = time.perf_counter()
        for opt in optimizers:
            opt.zero_grad()
        loss = task.loss(matrices(), free, step)
        if not loss.isfinite():
            break
        loss.backward()
        for opt in optimizers:
            opt.step()
        if not loss.is_cpu:
            torch.accelerator.synchronize()
        seconds += time.perf_counter() - start
        if (step + 1) % CHECK == 0:
            with torch.no_grad():
                residual = max(stiefel.Stiefel().residual(x.data).item() for x in matrices())
                # Leaving the manifold is no way to lower the loss.
                if residual < 1e-2 and task.loss(matrices(), free) <= task.target:
                    return step + 1, seconds, residual
    return math.inf, math.inf, math.nan


def tune(tasks, build):
    """The best rate. A run stops once it has taken as many steps as the best so far."""
    best, chosen = tasks[0].limit + 1, None
    for lr in sorted(GRID, key=lambda lr: abs(math.log(lr / 0.03))):
        steps = []
        for task in tasks:
            if steps.count(math.inf) < 2:
                steps.append(train(task, build, lr, best - 1)[0])
        if statistics.median(steps) < best:
            best, chosen = statistics.median(steps), lr
    return chosen


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", choices=["pca", "digits"], action="append")
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    for kind in args.task or ["pca", "digits"]:
        tasks = [{"pca": Pca, "digits": Digits}[kind](seed, args.device) for seed in SEEDS]
        rates = {name: tune(tasks, build) for name, build in CONTENDERS.items()}
        runs = {name: [] for name, lr in rates.items() if lr}
        for task in tasks * 3:
            for name, results in runs.items():
                results.append(train(task, CONTENDERS[name], rates[name], task.limit))
        medians = {
            name: sorted(results, key=lambda run: run[1])[len(results) // 2]
            for name, results in runs.items()
        }
        fastest = min(seconds for _, seconds, _ in medians.values())
        print(
            f"\n{kind}\n\n| Optimizer | lr | Steps | ms | Ratio | Residual |"
            + "\n|---"
            + "|---" * 5
            + "|"
        )
        for name, (_, seconds, residual) in medians.items():
            steps = statistics.median(run[0] for run in runs[name])
            cells = f"{steps} | {seconds * 1e3:.0f} | {seconds / fastest:.1f} | {residual:.0e}"
            print(f"| {name} | {rates[name]:.2g} | {cells} |")
        for name in rates.keys() - runs.keys():
            print(f"| {name} | | over {tasks[0].limit} | | | |")


if __name__ == "__main__":
    main()
