"""Run the tests and every benchmark that takes a device on a GPU, and write down what they print.

python benchmarks/card.py [--output card.md] [--only tests step ...]
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
COMMANDS = {
    "tests": ["-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "12"],
    **{
        name: [f"benchmarks/{name}.py"]
        for name in ("step", "graphs", "rules", "enforce", "sweep", "training", "sparse")
    },
    "tf32": ["benchmarks/graphs.py", "--precision", "high"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path("card.md"))
    parser.add_argument("--only", choices=COMMANDS, nargs="+", default=list(COMMANDS))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no CUDA device: install its CUDA build")
    failed = []
    with args.output.open("w", encoding="utf-8") as report:
        print(f"# {torch.cuda.get_device_name()}, torch {torch.__version__}", file=report)
        for name in args.only:
            print(f"\n## {name}\n", file=report, flush=True)
            command = [sys.executable, *COMMANDS[name], "--device", "cuda"]
            if subprocess.run(command, cwd=ROOT, stdout=report, stderr=report).returncode:
                failed.append(name)
            print(name, "failed" if name in failed else "done", flush=True)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
