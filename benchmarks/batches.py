"""10,000 eigenspaces of 10 × 3, of scales 1e-4 to 1e4: one `minimize`, and a loop over pymanopt.

    python benchmarks/batches.py

pymanopt gets NumPy derivatives and the fastest of its methods and manifolds. Its problems are
scaled back to 1 first, its tolerance is 1e-5, and its time is that of the first 200, times 50.

Last, 200 of the problems are solved as one, with a tuple of parts and with a stack.
"""

import math
import time

import torch
from pymanopt.manifolds import Grassmann, Stiefel
from solvers import Case, ConjugateGradient, TrustRegions, quadratic, theirs

import stiefel

COUNT, SAMPLE = 10_000, 200


def main():
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    z, scales = torch.randn(COUNT, 10, 10), torch.logspace(-4, 4, COUNT)
    unit, x0 = (z + z.mT) / 2, stiefel.Stiefel().random(COUNT, 10, 3)
    a, minima = unit * scales[:, None, None], torch.linalg.eigvalsh(unit)[:, :3].sum(1)

    def error(x):
        return ((x * (unit[: len(x)] @ x)).sum((1, 2)) - minima[: len(x)]).abs().max().item()

    fastest = math.inf
    for optimizer in (ConjugateGradient, TrustRegions):
        for geometry in (Stiefel, Grassmann):
            cases = [
                Case(None, (10, 3), by_hand=quadratic(m), numpy=True) for m in unit[:SAMPLE].numpy()
            ]
            start = time.perf_counter()
            ends = [theirs(optimizer, geometry, *pair, 10) for pair in zip(cases, x0, strict=False)]
            seconds = (time.perf_counter() - start) * COUNT / SAMPLE
            fastest, name = min(fastest, seconds), f"{optimizer.__name__}, {geometry.__name__}"
            print(f"pymanopt {name}: {seconds:.0f} s, largest error {error(torch.stack(ends)):.0e}")
    for manifold in (stiefel.Stiefel(), stiefel.Grassmann()):
        result = stiefel.minimize(lambda x: (x * (a @ x)).sum((1, 2)), x0, manifold, batch_dims=1)
        print(
            f"minimize, {type(manifold).__name__}: {result.seconds:.2f} s, "
            f"{fastest / result.seconds:.0f}× as fast, {int(result.success.sum())} converged, "
            f"largest error {error(result.x):.0e}, {result.nfev} evaluations, "
            f"{result.nhev} products"
        )

    def total(x):
        return (x * (unit[:SAMPLE] @ x)).sum()

    forms = (total, x0[:SAMPLE]), (lambda *x: total(torch.stack(x)), tuple(x0[:SAMPLE]))
    rounds = [[stiefel.minimize(*form).seconds for form in forms] for _ in range(5)]
    stack, parts = map(min, zip(*rounds, strict=True))
    print(f"a stack: {stack:.2f} s, a tuple: {parts:.2f} s, {parts / stack:.1f} times as long")


if __name__ == "__main__":
    main()
