"""Time to a fixed loss, beside geoopt, POGO and torch's orthogonal parametrization.

    python benchmarks/training.py [--task pca] [--device cuda] [--retune] [--details]

Every contender starts from the same point and sees the same batches. One search, on seed 0, finds
its best rates for the constrained and the free parameters, its momentum, and the horizon over which
its rates fall to a tenth. The recipe gets less: one rate and a horizon. settings.json keeps what
was found. The contenders then take turns on three fresh seeds, and the time counts forward,
backward and step.
"""

import argparse
import json
import math
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import torch
from contenders import CONTENDERS, FREE, PEERS, RECIPE
from tasks import TASKS
from torch import nn

import stiefel

SEEDS = (1, 2, 3)
MOMENTA = (0.5, 0.8, 0.9, 0.95)
HORIZONS = (70, 100, 140, 200, 280, 400, 560, 800)
RECIPE_MOMENTUM = 0.9


class Setting(NamedTuple):
    """A point of the search: the rates' exponents of two, and places in MOMENTA and HORIZONS."""

    rate: int
    free_rate: int
    momentum: int
    horizon: int

    def __str__(self):
        numbers = 2.0**self.rate, 2.0**self.free_rate, MOMENTA[self.momentum]
        return ", ".join(f"{number:.2g}" for number in numbers) + f", {HORIZONS[self.horizon]}"


class Run(NamedTuple):
    """The steps and seconds to the target, or infinities; and the last measure and residual."""

    steps: float
    seconds: float
    measure: float
    residual: float = math.nan

    def __str__(self):
        return "never" if self.steps == math.inf else f"{self.steps}, {self.seconds:.2f} s"


def train(task, who, setting, limit):
    free = [nn.Parameter(t.clone()) for t in task.free]
    numbers = 2.0**setting.rate, 2.0**setting.free_rate, MOMENTA[setting.momentum]
    optimizers, matrices = CONTENDERS[who]([x.clone() for x in task.matrices], free, *numbers)
    rates = [(group, group["lr"]) for opt in optimizers for group in opt.param_groups]
    seconds, measure = 0.0, math.inf
    for step in range(min(limit, task.limit)):
        for group, first in rates:
            group["lr"] = first * max(1 - step / HORIZONS[setting.horizon], 0.1)
        start = time.perf_counter()
        for opt in optimizers:
            opt.zero_grad()
        loss = task.loss(matrices(), free, step)
        if not loss.isfinite():
            return Run(math.inf, math.inf, math.inf)
        loss.backward()
        try:
            for opt in optimizers:
                opt.step()
        except FloatingPointError:
            return Run(math.inf, math.inf, math.inf)
        if not loss.is_cpu:
            torch.accelerator.synchronize()
        seconds += time.perf_counter() - start
        if (step + 1) % task.every == 0:
            with torch.no_grad():
                measure = task.loss(matrices(), free).nan_to_num(math.inf).item()
                if measure <= task.target:
                    residual = max(stiefel.Stiefel().residual(x.data).item() for x in matrices())
                    # Leaving the manifold is no way to lower the loss.
                    if residual < 1e-2 or who == FREE:
                        return Run(step + 1, seconds, measure, residual)
                    measure = math.inf
    return Run(math.inf, math.inf, measure)


def tune(task, who):
    """A coarse scan of the rate, then moves to better neighbours.

    Fewer steps are better, and after that a lower measure. A run stops at its horizon, or once it
    has taken as many steps as the best so far.
    """
    scores = {}

    def score(setting):
        if setting not in scores:
            limit = min([HORIZONS[setting.horizon], *(steps for steps, _ in scores.values())])
            run = train(task, who, setting, limit)
            scores[setting] = run.steps, run.measure
        return scores[setting]

    def climb(best, move):
        for sign in (-1, 1):
            first = best
            while True:
                near = Setting(*(a + sign * b for a, b in zip(best, move, strict=True)))
                exists = 0 <= near.momentum < len(MOMENTA) and 0 <= near.horizon < len(HORIZONS)
                if not (exists and score(near) < score(best)):
                    break
                best = near
            if best != first:
                break
        return best

    moves = [(1, 1, 0, 0), (0, 0, 0, 1)]
    if who != RECIPE:
        moves += [(0, 0, 1, 0)] + [(1, 0, 0, 0), (0, 1, 0, 0)] * bool(task.free)
    momentum, horizon = MOMENTA.index(RECIPE_MOMENTUM), HORIZONS.index(400)
    best, last = min((Setting(k, k, momentum, horizon) for k in (-5, -3)), key=score), None
    while best != last:
        last = best
        for move in moves:
            best = climb(best, move)
    return best


def entrants(name):
    for who in CONTENDERS:
        # The parametrization's steps take ten times as long, so it runs on the two small tasks.
        too_slow = who.startswith("torch") and name not in ("pca", "digits")
        if not too_slow and (who != FREE or name not in ("pca", "rotation")):
            yield who


def tuned(name, args):
    """Each contender's setting for a task, from the file or from a search."""
    task = TASKS[name](0, args.device)
    for who in entrants(name):
        known = json.loads(args.settings.read_text()) if args.settings.exists() else {}
        if args.retune or f"{name}: {who}" not in known:
            known[f"{name}: {who}"] = tune(task, who)
            rows = (f"{json.dumps(key)}: {json.dumps(known[key])}" for key in sorted(known))
            args.settings.write_text("{\n" + ",\n".join(rows) + "\n}\n")
        yield who, Setting(*known[f"{name}: {who}"])


def race(name, settings, device):
    """Each contender's run of median time."""
    runs = {who: [] for who in settings}
    for seed in SEEDS:
        task = TASKS[name](seed, device)
        for who, setting in settings.items():
            if [run.steps for run in runs[who]].count(math.inf) < 2:  # or its median is a miss
                train(task, who, setting, 3)  # a warm-up
                runs[who].append(train(task, who, setting, task.limit))
    return {who: sorted(found, key=lambda run: run.seconds)[1] for who, found in runs.items()}


def details(name, settings, runs):
    print(f"\n| {name} | Rates, momentum and horizon | Steps and time | Residual |")
    print("|---" * 4 + "|")
    for who, run in runs.items():
        print(f"| {who} | {settings[who]} | {run} | {run.residual:.0e} |", flush=True)


def summary(races):
    ours = RECIPE, "StiefelMuon", "StiefelAdamW"
    print(f"\n| Task | Fastest peer | | {' | | '.join(ours)} | | {FREE} |\n{'|---' * 10}|")
    leads = []
    for name, runs in races.items():
        peer = min(runs.keys() & PEERS.keys(), key=lambda who: runs[who].seconds)
        leads.append([runs[peer].seconds / runs[who].seconds for who in ours])
        cells = (f"{runs[who]} | {lead:.2f}×" for who, lead in zip(ours, leads[-1], strict=True))
        print(f"| {name} | {peer} | {runs[peer]} | {' | '.join(cells)} | {runs.get(FREE, '')} |")
    means = (all(c) and statistics.geometric_mean(c) for c in zip(*leads, strict=True))
    print(f"| geometric mean | | | {' '.join(f'| {mean:.2f}× |' for mean in means)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", choices=TASKS, action="append")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--settings", type=Path, default=Path(__file__).with_name("settings.json"))
    parser.add_argument("--retune", action="store_true", help="search again for every setting")
    parser.add_argument("--details", action="store_true", help="print every contender's result")
    args = parser.parse_args()
    races = {}
    for name in args.task or TASKS:
        settings = dict(tuned(name, args))
        races[name] = race(name, settings, args.device)
        if args.details:
            details(name, settings, races[name])
    summary(races)


if __name__ == "__main__":
    main()
