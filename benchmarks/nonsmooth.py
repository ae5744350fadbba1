"""Non-smooth problems: `minimize` beside pymanopt on a smoothed loss, and a subgradient loop.

    python benchmarks/nonsmooth.py [dictionary subspace packing modes] [--starts 3] [--limit 5]

Everyone differentiates the same torch functions, from the same starts. The clock stops when the
true objective is first within 1e-6 of the reference value, relatively, and doesn't run while that
is checked. Each peer takes its best settings on a start of its own. A miss counts as the limit.
"""

import argparse
import itertools
import math
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import pymanopt
import torch

import stiefel

ACCURACY = 1e-6
torch.set_default_dtype(torch.float64)


@dataclass
class Case:
    fun: Callable | None
    term: stiefel.Term
    smoothed: Callable  # of x and the width over which kinks are rounded
    manifold: stiefel.Manifold
    peer_manifold: pymanopt.manifolds.manifold.Manifold
    shape: tuple
    reference: float

    def value(self, x):
        return self.term(x) + (self.fun(x) if self.fun else 0)


def rounded(squares, width):
    return (squares + width * width).sqrt().sum()


def dictionary(n=20):
    q = stiefel.Stiefel().random(n, n)
    y = q @ (torch.randn(n, 75 * n) * (torch.rand(n, 75 * n) < 0.3))
    term = stiefel.L1(1, of=lambda x: x.T @ y)

    def smoothed(x, width):
        return rounded((x.T @ y).square(), width)

    manifolds = stiefel.Stiefel(), pymanopt.manifolds.Stiefel(n, n)
    return Case(None, term, smoothed, *manifolds, (n, n), term(q).item())


def subspace(n=50, p=5):
    q = stiefel.Stiefel().random(n, p)
    y = torch.cat([q @ torch.randn(p, 600), torch.randn(n, 300) * (p / n) ** 0.5], 1)
    term = stiefel.L21(1, dim=0, of=lambda x: y - x @ (x.T @ y))

    def smoothed(x, width):
        return rounded(term.of(x).square().sum(0), width)

    manifolds = stiefel.Grassmann(), pymanopt.manifolds.Grassmann(n, p)
    return Case(None, term, smoothed, *manifolds, (n, p), term(q).item())


def packing(points=12):
    i, j = torch.triu_indices(points, points, 1)
    term = stiefel.Max(lambda x: (x.T @ x)[i, j])

    def smoothed(x, width):
        return width * (term.of(x) / width).logsumexp(0)

    manifolds = stiefel.Sphere(dim=-2), pymanopt.manifolds.Oblique(3, points)
    return Case(None, term, smoothed, *manifolds, (3, points), 5**-0.5)


def modes(n=256, p=15):
    def kinetic(x):
        return (n / 50) ** 2 / 2 * (x - x.roll(1, 0)).square().sum()

    def smoothed(x, width):
        return kinetic(x) + 0.1 * rounded(x * x, width / 10)

    manifolds = stiefel.Stiefel(), pymanopt.manifolds.Stiefel(n, p)
    return Case(kinetic, stiefel.L1(0.1), smoothed, *manifolds, (n, p), 10.097755)


class Clock:
    """Sees points, and raises StopIteration at the first accurate one, or at the limit."""

    def __init__(self, case, limit):
        self.case, self.limit, self.seconds, self.error = case, limit, 0.0, math.inf
        self.since = time.perf_counter()

    def see(self, x):
        self.seconds += time.perf_counter() - self.since
        error = self.case.value(x.detach()).item() / self.case.reference - 1
        self.error = min(self.error, error)
        if self.error <= ACCURACY or self.seconds > self.limit:
            raise StopIteration
        self.since = time.perf_counter()

    @property
    def score(self):
        return (self.seconds, 0) if self.error <= ACCURACY else (self.limit, self.error)


def ours(case, x0, clock):
    stiefel.minimize(
        case.fun, x0, case.manifold, penalty=case.term, callback=lambda s: clock.see(s.x)
    )


def by_pymanopt(case, x0, clock, optimizer, shrink, steps):
    """Rounds of so many steps on ever less smoothing. No single width is quick and accurate."""
    x, width = x0.numpy(), 1.0

    @pymanopt.function.pytorch(case.peer_manifold)
    def cost(point):
        clock.see(point)
        return case.smoothed(point, width)

    solver = getattr(pymanopt.optimizers, optimizer)(max_iterations=steps, verbosity=0)
    while width > 1e-10:
        x = solver.run(pymanopt.Problem(case.peer_manifold, cost), initial_point=x).point
        width *= shrink


def by_subgradients(case, x0, clock, length, shrink):
    """Normalised steps of geometrically shrinking length, retracted as pymanopt does."""
    x, manifold = x0.numpy(), case.peer_manifold
    while length > 1e-10:
        leaf = torch.from_numpy(x).requires_grad_()
        g = manifold.projection(x, torch.autograd.grad(case.value(leaf), leaf)[0].numpy())
        x = manifold.retraction(x, g * (-length / (g * g).sum() ** 0.5))
        length *= shrink
        clock.see(torch.from_numpy(x))


PEERS = {
    by_pymanopt: [
        *itertools.product(["ConjugateGradient"], [0.3, 0.1, 0.01], [5, 15, 50, 300]),
        *itertools.product(["TrustRegions"], [0.1, 0.01], [4, 15]),
    ],
    by_subgradients: list(itertools.product([3, 1, 0.3], [0.6, 0.75, 0.85, 0.93, 0.98, 0.998])),
}


def score(contender, case, seed, limit, settings=()):
    x0, clock = case.manifold.random(case.shape, generator=seed), Clock(case, limit)
    with suppress(StopIteration):
        contender(case, x0, clock, *settings)
    return clock.score


def tuned(peer, case, limit):
    """The settings whose worse time on two other starts is least, or that come closest."""
    best, chosen = (limit, math.inf), None
    for settings in PEERS[peer]:
        patience = min(limit, 1.5 * best[0])
        found = max(score(peer, case, seed, patience, settings) for seed in (100, 101))
        if found < best:
            best, chosen = found, settings
    return chosen


def cell(scores):
    seconds, error = sorted(scores)[len(scores) // 2]
    return f"misses by {error:.0e}" if error else f"{1000 * seconds:.0f} ms"


def main():
    cases = {case.__name__: case for case in (dictionary, subspace, packing, modes)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems", nargs="*", default=list(cases))
    parser.add_argument("--starts", type=int, default=5)
    parser.add_argument("--limit", type=float, default=3, help="seconds for one run")
    args, ratios = parser.parse_args(), []
    print("| Problem | pymanopt, smoothed | Subgradients | `minimize` | Speed-up | Certified |")
    print("|---" * 6 + "|")
    for name in args.problems:
        torch.manual_seed(0)
        case = cases[name]()
        field = {peer: tuned(peer, case, args.limit) for peer in PEERS} | {ours: ()}
        score(ours, case, 100, args.limit)  # as warm as the peers
        scores = {contender: [] for contender in field}
        for seed, contender in itertools.product(range(args.starts), field):
            scores[contender].append(score(contender, case, seed, args.limit, field[contender]))
        times = [statistics.median(seconds for seconds, _ in found) for found in scores.values()]
        ratios.append(min(times[:-1]) / times[-1])
        starts = (case.manifold.random(case.shape, generator=seed) for seed in range(args.starts))
        ends = [stiefel.minimize(case.fun, x, case.manifold, penalty=case.term) for x in starts]
        whole = 1000 * statistics.median(end.seconds for end in ends)
        over = "over " * (min(times[:-1]) >= args.limit)
        row = name, *map(cell, scores.values()), f"{over}{ratios[-1]:.2g}×"
        print(
            f"| {' | '.join(row)} | {whole:.0f} ms, {sum(e.success for e in ends)} of {len(ends)} |"
        )
    print(f"| geometric mean | | | | **{statistics.geometric_mean(ratios):.2g}×** | |")


if __name__ == "__main__":
    main()
