"""The time of a step as the columns go from 2 to 2048, to show any size at which speed drops.

python benchmarks/sweep.py [--device cuda] [--plot sweep.png]
"""

import torch
from step import announce, ours, parser_for, peers, race

import stiefel

COLUMNS = (2, 4, 8, 9, 16, 17, 32, 48, 64, 96, 128, 129, 160, 192, 256, 257, 384, 512, 1024, 2048)
FAMILIES = {"p × p": lambda p: (p, p), "2304 × p": lambda p: (2304, p)}


def plot(curves, path):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained", sharey=True)
    for axes, (family, rows) in zip(panels, curves.items(), strict=True):
        for who in rows[0]:
            axes.plot(COLUMNS, [row[who] for row in rows], ".-", label=who)
        axes.set(yscale="log", title=family, xlabel="p")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("ms a step")
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--plot", help="write a picture of the times here")
    parser.set_defaults(seconds=0.2)
    args = parser.parse_args()
    announce(args.device)
    curves = {family: [] for family in FAMILIES}
    for family, shape in FAMILIES.items():
        for p in COLUMNS:
            torch.manual_seed(args.seed)
            start = stiefel.Stiefel().random(shape(p), device=args.device)
            field = {
                "StiefelSGD": [ours(start, 1, stiefel.StiefelSGD, args.lr, momentum=0.9)],
                "POGO": peers(start, 1, False, args.lr)["POGO"],
            }
            row = {who: c.seconds * 1e3 for who, c in race(field, start, args.seconds).items()}
            curves[family].append(row)
            mine, theirs = row.values()
            print(f"{family}, p = {p}: {mine:.3g} ms, {theirs / mine:.2f}× POGO", flush=True)
    if args.plot:
        plot(curves, args.plot)


if __name__ == "__main__":
    main()
