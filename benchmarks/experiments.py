"""Every bundled experiment beside its reference value, as a Markdown table.

    python benchmarks/experiments.py DATA [NAME...]

DATA is the folder of public test data, with matrices/, graphs/, poses/ and tables/ in it.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

from stiefel.runner import main as stiefel

# A reference is a number, or the key of result.json that holds it.
CASES = [
    ("procrustes", "", 0),
    ("eigenspace", "", "optimum"),
    ("eigenspace", "matrix=matrices/494_bus.mtx", "optimum"),
    ("eigenspace", "matrix=matrices/494_bus.mtx which=smallest", "optimum"),
    ("eigenspace", "matrix=matrices/bcsstk13.mtx which=smallest", "optimum"),
    ("eigenspace", "matrix=matrices/bcsstm01.mtx mass=matrices/bcsstk01.mtx", "optimum"),
    ("pca", "data=tables/wdbc.data columns=2: rank=5", "optimum"),
    ("pca", "data=tables/pitprops.csv covariance=true columns=0,1,6,8,9 rank=1", 3.406155),
    ("sparse_pca", "data=tables/wine.data columns=1: standardize=true mu=1", -1.84506045),
    ("maxcut", "graph=graphs/G1.txt", 12083.1977),
    ("maxcut", "graph=graphs/G11.txt", 629.1648),
    ("maxcut", "graph=graphs/G51.mtx", 4006.2555),
    ("synchronization", "graph=poses/smallGrid3D.g2o", 38.79808581),
    ("synchronization", "graph=poses/intel.g2o", 0.02407153909),
    ("synchronization", "graph=poses/parking-garage.g2o", 0.002583677948),
    ("thomson", "points=12", 49.165253058),
    ("thomson", "", 412.261274651),
    ("thomson", "points=100", 4448.350634331),
    ("total_energy", "n=10 rank=2 alpha=0.6", 0.84952436),
    ("total_energy", "", 210.70857052),
    ("compressed_modes", "", 1.88473),
    ("compressed_modes", "n=512", 3.28578),
    ("compressed_modes", "n=256 rank=15", 10.097755),
    ("packing", "points=6", 0),
    ("packing", "", 5**-0.5),
    ("joint_diagonalization", "", "none"),
    ("unitary_synthesis", "", 0),
    ("sparse_regression", "", "optimum"),
    ("copying", "", "baseline"),
]


def run(name, settings, data):
    """The result, and the seconds for the whole command."""
    with tempfile.TemporaryDirectory() as out, contextlib.chdir(data):
        arguments = [word for s in settings.split() for word in ("--set", f"problem.{s}")]
        began = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            if stiefel(["run", name, *arguments, "--out", out]):
                raise SystemExit(f"{name} {settings} failed")
        return json.loads(Path(out, "result.json").read_text()), time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", help="the experiments to run: all by default")
    args = parser.parse_args()
    run("procrustes", "n=3", args.data)  # for the imports
    print("| Problem | Settings | Reference | Our value | Method | Steps | Seconds |")
    print("|---|---|---|---|---|--:|--:|")
    for name, settings, reference in CASES:
        if args.names and name not in args.names:
            continue
        result, seconds = run(name, settings, args.data)
        if isinstance(reference, str) and reference in result:
            reference = f"{result[reference]:.13g}"
        value = result.get("test_loss", result["objective"])
        method = result["optimizer"]
        if result["status"] not in ("converged", "finished"):
            method += f" ({result['status']})"
        words = " ".join(f"`{word}`" for word in settings.split())
        cells = f"`{name}`", words, reference, f"{value:.13g}", method, f"{result['steps']:,}"
        print("|", " | ".join(map(str, cells)), f"| {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
