"""A step on a GPU beside POGO's: as it is, with `capturable=True`, and replayed as a CUDA graph.

    python benchmarks/graphs.py [--compile] [--precision high]

Gradients have a norm of about one a column, so that a step turns by about a hundredth of a radian.
"""

import statistics

import torch
from step import MODELS, announce, ours, parser_for, peers, race, timed

import stiefel

SHAPES = {
    "1024 × 64": (1, (1024, 64)),
    "32 separate 64 × 64": (32, (64, 64)),
    **{name: MODELS[name] for name in ("12 separate 256 × 256", "768 × 768", "3072 × 768")},
    "4096 × 4096": (1, (4096, 4096)),
}
KINDS = {"SGD": (stiefel.StiefelSGD, {"momentum": 0.9}), "Adam": (stiefel.StiefelAdamW, {})}


def median(step, device):
    return statistics.median(timed(step, device) for _ in range(15))


def replayed(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--compile", action="store_true", help="also time the compiled step")
    parser.add_argument("--precision", choices=["highest", "high", "medium"], default="highest")
    parser.add_argument("--only", default="", help="the shapes whose name has this text")
    parser.set_defaults(device=torch.device("cuda"), seconds=0.2)
    args = parser.parse_args()
    announce(args.device)
    torch.set_float32_matmul_precision(args.precision)  # which is how POGO gets it
    header = ["Shape", "Rule", "POGO", "Default", "Capturable", "Graph"] + [
        "Compiled"
    ] * args.compile
    print(f"\nms a step\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for name, (count, shape) in ((k, case) for k, case in SHAPES.items() if args.only in k):
        start = stiefel.Stiefel().random(shape, device=args.device)
        for kind, (optimizer, options) in KINDS.items():
            field = {"POGO": peers(start, count, kind == "Adam", args.lr)["POGO"]}
            for capturable in (False, True):
                settings = {**options, "capturable": capturable, "matmul_precision": args.precision}
                field[capturable] = [ours(start, count, optimizer, args.lr, **settings)]
            best = race(field, start, args.seconds, scale=max(shape) ** -0.5)
            step = best[True].optimizer.step
            times = [c.seconds for c in best.values()] + [median(replayed(step), args.device)]
            if args.compile:
                torch.compiler.reset()
                times.append(median(torch.compile(step, fullgraph=True), args.device))
            assert best[True].error <= 1e-5
            print(
                f"| {name} | {kind} | {' | '.join(f'{t * 1e3:.3g}' for t in times)} |", flush=True
            )


if __name__ == "__main__":
    main()
