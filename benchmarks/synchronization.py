"""Rotation averaging on g2o files beside GTSAM's Shonan averaging and pymanopt, and at scale.

    python benchmarks/synchronization.py FILE.g2o ...
    python benchmarks/synchronization.py --scaling

All minimize Σ‖Rⱼ − RᵢRᵢⱼ‖² from arrays in memory, and all times include the start. The peers may
take our chordal start, and GTSAM its own too. Each one's quickest setting that comes within 1e-8 of
the minimum counts, or else its closest. GTSAM's own test passes rougher answers, so its quickest
certified one is shown too. pymanopt has no certificate.
"""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's threads would fight torch's

import argparse
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

import stiefel
from stiefel.problems import synchronization
from stiefel.problems._synchronization import course
from stiefel.problems._synchronization.graph import Graph
from stiefel.problems._synchronization.start import chordal

ACCURACY = 1e-8


def ours(edges, turns):
    """The rotations, and the seconds to them and to their certificate."""
    began = time.perf_counter()
    problem = synchronization((edges, turns))
    built = time.perf_counter() - began
    result = problem.solve()
    total = time.perf_counter() - began
    assert result.certified
    return result.x.numpy(), built + course.descend(problem.solved.graph, problem.x0).seconds, total


def our_start(edges, turns):
    began = time.perf_counter()
    start = chordal(Graph(edges.max() + 1, *edges.T, turns, np.ones(len(edges))))
    return start, time.perf_counter() - began


def gtsams_start(edges, turns):
    import gtsam

    factors, noise = gtsam.NonlinearFactorGraph(), gtsam.noiseModel.Unit.Create(6)
    factors.add(gtsam.PriorFactorPose3(0, gtsam.Pose3(), noise))
    for (i, j), turn in zip(edges.tolist(), turns, strict=True):
        factors.add(gtsam.BetweenFactorPose3(i, j, gtsam.Pose3(gtsam.Rot3(turn), [0, 0, 0]), noise))
    began = time.perf_counter()
    found = gtsam.InitializePose3.initializeOrientations(factors)
    seconds = time.perf_counter() - began
    return np.stack([found.atRot3(key).matrix() for key in range(edges.max() + 1)]), seconds


def shonan(solver, tolerance, starter, edges, turns):
    import gtsam

    d, limits = turns.shape[-1], gtsam.LevenbergMarquardtParams.CeresDefaults()
    limits.setRelativeErrorTol(tolerance)
    limits.setAbsoluteErrorTol(0)
    settings = getattr(gtsam, f"ShonanAveragingParameters{d}")(limits, solver)
    values, noise = gtsam.Values(), gtsam.noiseModel.Unit.Create(3)
    if d == 3:
        pairs = zip(edges.tolist(), map(gtsam.Rot3, turns), strict=True)
        given = [gtsam.BinaryMeasurementRot3(i, j, turn, noise) for (i, j), turn in pairs]
    else:
        poses = (gtsam.Pose2(0, 0, np.arctan2(turn[1, 0], turn[0, 0])) for turn in turns)
        pairs = zip(edges.tolist(), poses, strict=True)
        given = [gtsam.BetweenFactorPose2(i, j, pose, noise) for (i, j), pose in pairs]
    start, spent = starter(edges, turns)
    for key, rotation in enumerate(start):
        values.insert(key, gtsam.SOn.FromMatrix(rotation))
    began = time.perf_counter() - spent
    averaging = getattr(gtsam, f"ShonanAveraging{d}")(given, settings)
    found = averaging.tryOptimizingAt(d, values)
    answered = time.perf_counter() - began
    certified = averaging.checkOptimality(found)
    total = time.perf_counter() - began if certified else np.inf
    return np.stack([found.atSOn(key).matrix() for key in range(len(start))]), answered, total


def manopt(name, limit, minimum, edges, turns):
    import pymanopt
    import scipy.sparse

    start, spent = our_start(edges, turns)
    n, d = start.shape[:2]
    graph = synchronization((edges, turns)).solved.graph
    laplacian = scipy.sparse.csr_array(graph.laplacian)
    manifold = pymanopt.manifolds.Stiefel(d, d, k=n)  # SO(d) has a slower retraction
    declare = pymanopt.function.numpy(manifold)

    def doubled(y):
        return 2 * (laplacian @ y.reshape(-1, d)).reshape(y.shape)

    def cost(y):
        value = np.square(graph.incidence @ y.reshape(-1, d)).sum()
        if value <= minimum * (1 + ACCURACY):  # it is stopped as soon as it is there
            raise StopIteration(y)
        return value

    problem = pymanopt.Problem(
        manifold,
        declare(cost),
        euclidean_gradient=declare(doubled),
        euclidean_hessian=declare(lambda y, v: doubled(v)),
    )
    options = {"max_time": limit, "max_iterations": 10**9, "max_cost_evaluations": 10**9}
    solver = getattr(pymanopt.optimizers, name)(min_gradient_norm=0, verbosity=0, **options)
    began = time.perf_counter() - spent
    try:
        y = solver.run(problem, initial_point=start.swapaxes(1, 2).copy()).point
    except StopIteration as arrival:
        y = arrival.value
    return y.swapaxes(1, 2), time.perf_counter() - began, np.inf


def compare(path, rounds, limit):
    graph = stiefel.io.read_pose_graph(path)
    edges, turns = np.unique(graph.edges, return_inverse=True)[1].reshape(-1, 2), graph.rotations

    def value(x):
        return np.square(x[edges[:, 1]] - x[edges[:, 0]] @ turns).sum()

    minimum = value(ours(edges, turns)[0])
    field = {("stiefel", ""): partial(ours, edges, turns)}
    starters = [our_start, gtsams_start] if turns.shape[-1] == 3 else [our_start]
    for setting in product(("CHOLESKY", "SUBGRAPH", "JACOBI"), (1e-5, 1e-9), starters):
        field["GTSAM", setting] = partial(shonan, *setting, edges, turns)
    for name in ("TrustRegions", "ConjugateGradient"):
        field["pymanopt", name] = partial(manopt, name, limit, minimum, edges, turns)
    runs = {key: [] for key in field}
    for _ in range(rounds):
        for key, run in field.items():
            if not runs[key] or runs[key][0][1] < limit / 4:
                x, *seconds = run()
                runs[key].append((value(x) / minimum - 1, *seconds))
    medians = {key: np.median(rows, 0) for key, rows in runs.items()}
    chosen = {}
    for library in ("stiefel", "GTSAM", "pymanopt"):
        rows = [row for key, row in medians.items() if key[0] == library]
        chosen[library] = min(rows, key=lambda row: (max(row[0], ACCURACY), row[1]))
        if library == "GTSAM":
            chosen["GTSAM, at any accuracy"] = min(rows, key=lambda row: row[2])
    for library, (excess, answer, proof) in chosen.items():
        proof = f"{proof * 1e3:.0f} ms" if np.isfinite(proof) else "none"
        print(f"| {path.stem} | {library} | {answer * 1e3:.0f} ms | {proof} | {excess:.0e} |")


def generated(kind, size, seed=0):
    """A trajectory with a loop closure within 20 poses of each, or one with four random edges."""
    random, rotations = np.random.default_rng(seed), stiefel.SpecialOrthogonal()
    truth = rotations.random(size, 3, 3, dtype=torch.float64, generator=random)
    poses = np.arange(size - 1)
    if kind == "trajectory":
        others = poses, np.minimum(poses + random.integers(2, 21, size - 1), size - 1)
    else:
        others = random.integers(size, size=(2, 4 * size))
    i, j = np.append(poses, others[0]), np.append(poses + 1, others[1])
    noise = torch.from_numpy(random.normal(0, 0.05, (len(i), 3, 3)))
    return np.stack([i, j], 1), rotations.project(truth[i].mT @ truth[j] + noise).numpy()


def measure(kind, size):
    """In a process of its own: the seconds, and the growth of the peak memory in MB."""
    synchronization(generated(kind, 300)).solve()
    graph, before = generated(kind, size), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    times = []
    for _ in range(3):
        began = time.perf_counter()
        certified = synchronization(graph).solve().certified
        times.append(time.perf_counter() - began)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return statistics.median(times), growth / 1024, certified


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--scaling", action="store_true", help="time generated graphs")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--limit", type=float, default=10, help="seconds for a run of pymanopt")
    args = parser.parse_args()
    if args.scaling:  # first, since a new process inherits this one's peak memory
        print("\n| Graph | Rotations | Time | Memory | Certified |\n" + "|---" * 5 + "|")
        for kind in ("trajectory", "random"):
            for size in (10_000, 100_000):
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    seconds, memory, certified = pool.submit(measure, kind, size).result()
                cells = f"{size:,} | {seconds:.2f} s | {memory:.0f} MB | {certified}"
                print(f"| {kind} | {cells} |", flush=True)
    if args.files:
        print(
            "| Graph | Library | To the answer | To the certificate | Excess |\n" + "|---" * 5 + "|"
        )
    for path in args.files:
        compare(path, args.rounds, args.limit)


if __name__ == "__main__":
    main()
