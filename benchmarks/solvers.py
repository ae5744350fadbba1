"""The time to a gradient norm of 1e-5 in float64: `stiefel.minimize` beside pymanopt.

    python benchmarks/solvers.py --bus path/to/494_bus.mtx [--numpy]

Everyone gets the same torch objective, or with --numpy the same hand-written derivatives, and the
same starts. pymanopt runs conjugate gradients with
two rules and trust regions, on its Stiefel manifold and, where the objective allows it, on its
Grassmann manifold too. Its fastest run that reaches the tolerance is the one to beat.
"""

import os

# NumPy's threads would fight torch's, and slow pymanopt down several times.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pymanopt
import torch
from pymanopt.optimizers import ConjugateGradient, TrustRegions

import stiefel

GTOL = 1e-5
METHODS = ("default", "cg", "bb", "trust-region")


@dataclass
class Case:
    fun: Callable
    shape: tuple[int, int]
    invariant: bool = False  # whether only the span of X matters
    matrix: torch.Tensor | None = None  # for an eigenproblem, whose smallest eigenvalues are sought
    by_hand: tuple[Callable, Callable] | None = (
        None  # NumPy's (value, gradient), and Hessian product
    )
    numpy: bool = False  # whether to use those


def symmetric(n):
    a = torch.randn(n, n)
    return (a + a.T) / 2


def quadratic(a, weights=1.0):
    def both(x):
        image = a @ x * weights
        return np.vdot(x, image), 2 * image

    return both, lambda x, v: 2 * (a @ v) * weights


def eigenspace():
    a = symmetric(1000)
    return Case(lambda x: (x * (a @ x)).sum(), (1000, 10), True, a, quadratic(a.numpy()))


def brockett():
    a, weights = symmetric(200), torch.arange(10.0, 0, -1)
    by_hand = quadratic(a.numpy(), weights.numpy())
    return Case(lambda x: (x * (a @ x) * weights).sum(), (200, 10), False, a, by_hand)


def total_energy():
    ones = torch.ones(99)
    laplacian = 2 * torch.eye(100) - ones.diag(1) - ones.diag(-1)
    inverse = laplacian.inverse()

    def fun(x):
        density = (x * x).sum(1)
        return (x * (laplacian @ x)).sum() / 2 + density @ (inverse @ density) / 4

    kinetic, coulomb = laplacian.numpy(), inverse.numpy()

    def both(x):
        density, image = (x * x).sum(1), kinetic @ x
        potential = coulomb @ density
        return np.vdot(x, image) / 2 + density @ potential / 4, image + potential[:, None] * x

    def hessp(x, v):
        potential, change = coulomb @ (x * x).sum(1), 2 * (coulomb @ (x * v).sum(1))
        return kinetic @ v + potential[:, None] * v + change[:, None] * x

    return Case(fun, (100, 20), True, by_hand=(both, hessp))


def procrustes():
    a, b = torch.randn(500, 500) / 500**0.5, torch.randn(500, 50) / 500**0.5
    left, right = a.numpy(), b.numpy()

    def both(x):
        error = left @ x - right
        return np.vdot(error, error), 2 * (left.T @ error)

    by_hand = both, lambda x, v: 2 * (left.T @ (left @ v))
    return Case(lambda x: (a @ x - b).square().sum(), (500, 50), by_hand=by_hand)


def bus(path):
    matrix = stiefel.io.read_matrix(path).tocsr()
    a = torch.from_numpy(matrix.toarray()).to_sparse_csr()
    return Case(lambda x: (x * stiefel.sparse.mm(a, x)).sum(), (494, 5), True, a, quadratic(matrix))


def ours(method, case, x0, limit):
    options = {"method": None if method == "default" else method, "gtol": GTOL, "max_time": limit}
    if not case.numpy:
        return stiefel.minimize(case.fun, x0, **options).x
    both, hessp = case.by_hand
    options["hessp"] = hessp if method == "trust-region" else None
    return torch.from_numpy(stiefel.minimize(both, x0.numpy(), jac=True, **options).x)


def problem_of(manifold, case):
    if not case.numpy:
        return pymanopt.Problem(
            manifold, pymanopt.function.pytorch(manifold)(lambda x: case.fun(x))
        )
    (both, hessp), last = case.by_hand, {}

    def shared(x):  # so that the value and the gradient share their work here too
        if last.get("x") is not x:
            last.update(x=x, found=both(x))
        return last["found"]

    declare = pymanopt.function.numpy(manifold)
    return pymanopt.Problem(
        manifold,
        declare(lambda x: shared(x)[0]),
        euclidean_gradient=declare(lambda x: shared(x)[1]),
        euclidean_hessian=declare(lambda x, v: hessp(x, v)),
    )


def theirs(optimizer, geometry, case, x0, limit):
    problem = problem_of(geometry(*case.shape), case)
    solver = optimizer(
        min_gradient_norm=GTOL,
        max_time=limit,
        max_iterations=10**9,
        max_cost_evaluations=10**9,
        min_step_size=1e-16,
        verbosity=0,
    )
    return torch.from_numpy(solver.run(problem, initial_point=x0.numpy().copy()).point)


def contenders(case):
    runs = {method: partial(ours, method) for method in METHODS}
    optimizers = {
        "CG (Hestenes-Stiefel)": ConjugateGradient,
        "CG (Polak-Ribiere)": partial(ConjugateGradient, beta_rule="PolakRibiere"),
        "trust regions": TrustRegions,
    }
    geometries = [pymanopt.manifolds.Stiefel] + [pymanopt.manifolds.Grassmann] * case.invariant
    for geometry in geometries:
        for name, optimizer in optimizers.items():
            runs[f"pymanopt {name}, {geometry.__name__}"] = partial(theirs, optimizer, geometry)
    return runs


def judge(case, x):
    """The value and the Riemannian gradient's norm, by one formula for all."""
    x = x.detach().requires_grad_()
    value = case.fun(x)
    (g,) = torch.autograd.grad(value, x)
    return value.item(), (g - x @ (x.T @ g + g.T @ x) / 2).norm().item()


def timed(function, *arguments):
    began = time.perf_counter()
    answer = function(*arguments)
    return time.perf_counter() - began, answer


def share_outside(case, x0, limit):
    """The share of the default method's time that is not the objective's or its gradient's."""
    inside = []

    def value_and_gradient(x):
        value = case.fun(x.requires_grad_())
        return value, torch.autograd.grad(value, x)[0]

    def fun(x):
        seconds, answer = timed(value_and_gradient, x)
        inside.append(seconds)
        return answer

    result = stiefel.minimize(fun, x0, jac=True, gtol=GTOL, max_time=limit)
    return 1 - sum(inside) / result.seconds


def eigensolvers(case, x0):
    a, p = case.matrix, case.shape[1]
    dense = a.to_dense()
    lapack = min(timed(torch.linalg.eigh, dense)[0] for _ in range(3))
    values = torch.linalg.eigvalsh(dense)
    lobpcg, (_, x) = timed(partial(torch.lobpcg, a, X=x0, largest=False, tol=1e-10, niter=2000))
    error = abs((x * (a @ x)).sum() - values[:p].sum()) / abs(values[:p].sum())
    print(f"  LAPACK (eigh) {lapack * 1e3:.0f} ms; ", end="")
    print(f"torch.lobpcg {lobpcg * 1e3:.0f} ms, eigenvalues off by {error:.0e}")


def compare(name, case, starts, limit):
    """Print one problem's table, and return each method's speed over the best peer's."""
    runs = contenders(case)
    rows = {key: [] for key in runs}
    points = [stiefel.Stiefel().random(*case.shape) for _ in range(starts)]
    for run in runs.values():
        run(case, points[0], 0.02)  # warm up
    for x0 in points:
        for key, run in runs.items():
            if rows[key] and rows[key][-1][0] >= limit:
                continue
            seconds, x = timed(run, case, x0, limit)
            rows[key].append((seconds, *judge(case, x)))

    times = {key: statistics.median(row[0] for row in rows[key]) for key in runs}
    reached = {key: sum(row[2] <= GTOL for row in rows[key]) for key in runs}
    peers = [key for key in runs if key not in METHODS]
    # A peer that misses the tolerance from a few starts still counts, with the time it took.
    peer = min([key for key in peers if 2 * reached[key] > starts] or peers, key=times.get)
    lowest = [min(rows[k][i][1] for k in runs if i < len(rows[k])) for i in range(starts)]
    print(f"\n{name}, {case.shape[0]} x {case.shape[1]}: the best peer is {peer}")
    print(f"  {'':44}{'ms':>8}{'speed':>8}{'reached':>9}{'|grad|':>9}{'f - min':>9}")
    for key, found in rows.items():
        excess = max(row[1] - low for row, low in zip(found, lowest, strict=False))
        line = f"  {key:44}{times[key] * 1e3:8.0f}{times[peer] / times[key]:7.2f}x"
        line += f"{reached[key]:7}/{len(found)}{max(row[2] for row in found):9.0e}{excess:9.0e}"
        print(line)
    if case.numpy:
        return {method: times[peer] / times[method] for method in METHODS}
    print(f"  default method: {share_outside(case, points[0], limit):.0%} outside the objective")
    if case.matrix is not None:
        eigensolvers(case, points[0])
    return {method: times[peer] / times[method] for method in METHODS}


def main():
    builders = {f.__name__: f for f in (eigenspace, brockett, total_energy, procrustes, bus)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems", nargs="*", help=f"any of {', '.join(builders)}; all by default")
    parser.add_argument("--bus", type=Path, help="HB/494_bus.mtx of the SuiteSparse collection")
    parser.add_argument("--starts", type=int, default=3, help="random starts; the median counts")
    parser.add_argument("--limit", type=float, default=10, help="seconds for one run")
    parser.add_argument("--numpy", action="store_true", help="use derivatives written by hand")
    args = parser.parse_args()
    builders["bus"] = partial(bus, args.bus)
    names = args.problems or [name for name in builders if name != "bus" or args.bus]
    if set(names) - set(builders) or ("bus" in names and not args.bus):
        parser.error(f"choose problems from {', '.join(builders)}; bus needs --bus")

    warnings.filterwarnings("ignore", "Sparse CSR tensor support")
    torch.set_default_dtype(torch.float64)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    speeds = []
    for name in names:
        torch.manual_seed(0)
        speeds.append(
            compare(name, replace(builders[name](), numpy=args.numpy), args.starts, args.limit)
        )
    print(f"\n| Problem | {' | '.join(METHODS)} |\n" + "|---" * (len(METHODS) + 1) + "|")
    means = {method: statistics.geometric_mean(s[method] for s in speeds) for method in METHODS}
    for name, row in zip([*names, "geometric mean"], [*speeds, means], strict=True):
        print(f"| {name} | {' | '.join(f'{row[method]:.1f}×' for method in METHODS)} |")


if __name__ == "__main__":
    main()
