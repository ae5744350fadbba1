"""Projections, logarithms, means and distances in float64, beside the peers that do each job.

    python benchmarks/geometry.py

Everyone starts from the same matrices. A logarithm of rotations is that of a pair, and a peer may
stop at the rotation vector. RoMa and SciPy have no Karcher mean, so they get the usual loop, on
quaternions. geomstats holds a subspace as an n × n projector, and is left out of that row, where it
is over 500 times slower than pymanopt.
"""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or NumPy's threads would fight torch's

import argparse
import logging
import statistics
import time
import warnings

import numpy as np
import pymanopt
import roma
import scipy.linalg
import torch
from scipy.spatial.transform import Rotation

import stiefel

vars(np).setdefault("trapz", np.trapezoid)  # geomstats 2.8 imports it, and NumPy 2.4 has none
from geomstats.geometry.special_orthogonal import SpecialOrthogonal  # noqa: E402
from geomstats.geometry.stiefel import Stiefel  # noqa: E402
from geomstats.learning.frechet_mean import FrechetMean  # noqa: E402

SO = stiefel.SpecialOrthogonal()


def same(answer):
    return answer


def project(count):
    z = torch.randn(count, 3, 3)
    u, _, vh = np.linalg.svd(z.numpy())
    u[..., -1] *= np.linalg.det(u @ vh)[:, None]
    return u @ vh, {
        "stiefel": (lambda: SO.project(z), same),
        "RoMa": (lambda: roma.special_procrustes(z), same),
        "geomstats": (lambda: SpecialOrthogonal(3).projection(z.numpy()), same),
    }


def log(count):
    x, turn = SO.random(count, 3, 3), Rotation.random(count)
    y = x @ torch.from_numpy(turn.as_matrix())
    a, b = x.numpy(), y.numpy()

    def axis(v):
        return (x.mT @ torch.as_tensor(v))[:, [2, 0, 1], [1, 2, 0]]

    return turn.as_rotvec(), {
        "stiefel": (lambda: SO.log(x, y), axis),
        "RoMa": (lambda: roma.rotmat_to_rotvec(x.mT @ y), same),
        "SciPy": (lambda: Rotation.from_matrix(a.mT @ b, assume_valid=True).as_rotvec(), same),
    }


def mean(count):
    """Points whose logarithms at a known rotation balance, and whose chordal mean is elsewhere."""
    center, half = Rotation.random(), np.random.normal(0, 0.4, (count * 5 // 11, 3))
    rest = np.random.normal(0.3, 0.4, (count - 2 * len(half), 3))
    vectors = np.concatenate([half, -half, rest])
    vectors -= vectors.mean(0)  # so that the logarithms at the center balance
    points = (center * Rotation.from_rotvec(vectors)).as_matrix()
    tensor = torch.from_numpy(points)

    def by_scipy():
        rotations = Rotation.from_matrix(points, assume_valid=True)
        m = rotations.mean()
        while np.linalg.norm(step := (m.inv() * rotations).as_rotvec().mean(0)) > 1e-12:
            m = m * Rotation.from_rotvec(step)
        return m.as_matrix()

    def by_roma():
        q = roma.rotmat_to_unitquat(tensor)
        m = roma.rotmat_to_unitquat(roma.special_procrustes(tensor.mean(0)))[None]
        while True:
            relative = roma.quat_product(roma.quat_conjugation(m).expand_as(q), q)
            if (step := roma.unitquat_to_rotvec(relative).mean(0, keepdim=True)).norm() <= 1e-12:
                return roma.unitquat_to_rotmat(m[0])
            m = roma.quat_product(m, roma.rotvec_to_unitquat(step))

    def by_geomstats():
        space = SpecialOrthogonal(3, point_type="vector")
        found = FrechetMean(space).fit(space.rotation_vector_from_matrix(points)).estimate_
        return space.matrix_from_rotation_vector(found)

    return center.as_matrix(), {
        "stiefel": (lambda: SO.mean(tensor), same),
        "RoMa": (by_roma, same),
        "SciPy": (by_scipy, same),
        "geomstats": (by_geomstats, same),
    }


def distances(count):
    m = stiefel.Grassmann()
    x, y = m.random(2, count, 100, 5)
    pairs, theirs = (
        list(zip(x.numpy(), y.numpy(), strict=True)),
        pymanopt.manifolds.Grassmann(100, 5),
    )

    def by_scipy():
        return [np.linalg.norm(scipy.linalg.subspace_angles(a, b)) for a, b in pairs]

    return np.array(by_scipy()), {
        "stiefel": (lambda: m.dist(x, y), same),
        "pymanopt": (lambda: [theirs.dist(a, b) for a, b in pairs], same),
        "SciPy": (by_scipy, same),
    }


def basis_log(n, p):
    m = stiefel.Stiefel()
    x = m.random(n, p)
    v = m.tangent(x, torch.randn(n, p))
    v *= 0.5 * torch.pi / m.inner(x, v, v).sqrt()
    y, metric = m.exp(x, v), Stiefel(n, p).metric
    return v.numpy(), {
        "stiefel": (lambda: m.log(x, y), same),
        "geomstats": (lambda: metric.log(y.numpy(), x.numpy()), same),
    }


def compare(name, wanted, contenders, rounds):
    times, errors = {key: [] for key in contenders}, {}
    for _ in range(rounds):
        for key, (run, convert) in contenders.items():
            if sum(times[key]) > 3:
                continue
            start = time.perf_counter()
            answer = run()
            times[key].append(time.perf_counter() - start)
            errors[key] = np.abs(np.asarray(convert(answer)) - wanted).max()
    medians = {key: statistics.median(found) for key, found in times.items()}
    cells = {key: f"{medians[key] * 1e3:.3g} ({errors[key]:.0e})" for key in medians}
    ours, peers = medians.pop("stiefel"), sorted(medians, key=medians.get)
    others = "; ".join(f"{key} {cells[key]}" for key in peers)
    print(
        f"| {name} | {cells['stiefel']} | {others} | {medians[peers[0]] / ours:.1f}× |", flush=True
    )
    return medians[peers[0]] / ours


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1, help="a factor on the sizes")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(args.seed)
    np.random.seed(args.seed)
    many, pairs, n, p = (round(size * args.scale) for size in (100_000, 2000, 500, 20))
    jobs = {
        f"`project`, {many:,} of 3 × 3": lambda: project(many),
        f"`log`, {many:,} pairs of rotations": lambda: log(many),
        f"`mean` of {many:,} rotations": lambda: mean(many),
        f"Grassmann `dist`, {pairs:,} pairs of 100 × 5": lambda: distances(pairs),
        f"Stiefel `log`, {n} × {p}": lambda: basis_log(n, p),
    }
    print("| Job | stiefel, ms (largest error) | Peers | Speed-up |\n|---|---|---|---|")
    ratios = [compare(name, *build(), args.rounds) for name, build in jobs.items()]
    print(f"| geometric mean | | | **{statistics.geometric_mean(ratios):.1f}×** |")


if __name__ == "__main__":
    main()
