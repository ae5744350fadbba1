"""How a step's time and memory grow with n, p, the batch and the number of parameters.

    python benchmarks/scaling.py

Each case runs in a process of its own. Memory is the growth of the peak resident set, optimizer
state included, so this needs Linux.
"""

import array
import ctypes
import math
import multiprocessing
import re
import statistics
import time
from pathlib import Path

import torch

import stiefel

# (the number of parameters, the shape of each), each followed by the same at ten times the size
PAIRS = {
    "n": [(1, (2_000, 16)), (1, (20_000, 16)), (1, (200_000, 16))],
    "p": [(1, (4096, 6)), (1, (4096, 60)), (1, (4096, 600))],
    "n = p": [(1, (100, 100)), (1, (1000, 1000))],
    "batch": [(1, (2048, 16, 16)), (1, (20_480, 16, 16))],
    "batch of 3 × 3": [(1, (65_536, 3, 3)), (1, (655_360, 3, 3))],
    "parameters": [(200, (64, 16)), (2000, (64, 16))],
}


def status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(count, shape, steps=40, lr=1e-3):
    """Seconds a step, and the peak memory in bytes after a tenth of the steps and after all."""
    for size in [(40, 8), (300, 200)]:  # load the libraries and start the threads
        x = stiefel.Stiefel().random(size)
        stiefel.StiefelSGD([x], lr, 0.9).step(grads=[x + 1])
    xs = [stiefel.Stiefel().random(shape) for _ in range(count)]
    grads = [torch.randn_like(x) for x in xs]
    opt = stiefel.StiefelSGD(xs, lr, 0.9)
    times = array.array("d", range(steps))  # made first, or it would count as growth
    release_free_memory()
    base, early = status("VmRSS"), 0
    for step in range(steps):
        torch._foreach_neg_(grads)  # keeps the momentum, and so the kind of step, steady
        start = time.perf_counter()
        opt.step(grads=grads)
        times[step] = time.perf_counter() - start
        if step + 1 == steps // 10:
            early = status("VmHWM") - base
    peak = status("VmHWM") - base
    return statistics.median(times), early, peak


def release_free_memory():
    """Return what the set-up has freed to the system, and start the peak afresh."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def main():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["stiefel.optim", "torch._dynamo"])
    print("| Grows | Parameters | ms a step | Times the last | Peak memory | In parameters |")
    print("|---" * 6 + "|")
    with context.Pool(1, maxtasksperchild=1) as pool:
        for name, cases in PAIRS.items():
            last = None
            for count, shape in cases:
                seconds, _, peak = pool.apply(measure, (count, shape))
                size = " × ".join(
                    map(str, shape if count == 1 else (f"{count} of {shape[0]}", shape[1]))
                )
                growth = f"{seconds / last:.1f}" if last else ""
                memory = f"{peak / 1e6:.1f} MB | {peak / (4 * count * math.prod(shape)):.1f}"
                print(
                    f"| {name} | {size} | {seconds * 1e3:.3g} | {growth} | {memory} |", flush=True
                )
                last = seconds
        _, early, peak = pool.apply(measure, (1, (32, 64, 64), 10_000))
        print(f"\n32 of 64 × 64: {early / 1e6:.2f} MB at step 1,000, {peak / 1e6:.2f} at 10,000")


if __name__ == "__main__":
    main()
