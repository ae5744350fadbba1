"""Time one optimizer step beside geoopt and POGO.

    python benchmarks/step.py [--shapes small|models|nearby] [--device cuda] [--plot docs/step.png]

Every contender gets the same float32 start and the same stream of unit-variance gradients, with
momentum 0.9. StiefelSGD and StiefelAdam each meet the peers' optimizers of their kind. They take
turns, and each one's time is the median of its steps.
"""

import argparse
import statistics
import time

import geoopt
import pogo
import pogo.base
import torch

import stiefel
from stiefel._kernel.library import describe

# name: (the number of parameters, the shape of each)
SMALL = {
    "100 × 100": (1, (100, 100)),
    "1000 × 10": (1, (1000, 10)),
    "4096 × 64": (1, (4096, 64)),
    "2048 of 16 × 16": (1, (2048, 16, 16)),
    "256 of 64 × 64": (1, (256, 64, 64)),
    "65,536 of 3 × 3": (1, (65536, 3, 3)),
    "200 separate 64 × 16": (200, (64, 16)),
}
NEARBY = {  # sizes beside SMALL's, which no tuning has seen
    "90 × 90": (1, (90, 90)),
    "1100 × 11": (1, (1100, 11)),
    "4000 × 60": (1, (4000, 60)),
    "2000 of 18 × 18": (1, (2000, 18, 18)),
    "250 of 60 × 60": (1, (250, 60, 60)),
    "50,000 of 4 × 4": (1, (50000, 4, 4)),
    "190 separate 70 × 15": (190, (70, 15)),
}
MODELS = {
    "768 × 768": (1, (768, 768)),
    "1536 × 1536": (1, (1536, 1536)),
    "3072 × 768": (1, (3072, 768)),
    "4096 × 256": (1, (4096, 256)),
    "512 × 4608": (1, (512, 4608)),
    "12 separate 256 × 256": (12, (256, 256)),
}
TABLES = {"small": SMALL, "nearby": NEARBY, "models": MODELS}
ROUNDS = 5


class Contender:
    """An optimizer on its own copy of the start, laid out as it likes."""

    def __init__(self, params, optimizer, layout=lambda t: t):
        self.params, self.optimizer, self.layout = params, optimizer, layout
        self.times, self.gradients = [], []

    def run(self, gradients, seconds):
        """Step for about `seconds`. The first step of all is a warm-up."""
        self.gradients = self.gradients or [self.layout(g) for g in gradients]
        end = time.perf_counter() + seconds
        least = max(len(self.times) + 1, 2)
        while len(self.times) < least or time.perf_counter() < end:
            for p in self.params:  # geoopt and POGO write to .grad
                p.grad = torch.empty_like(p) if p.grad is None else p.grad
                p.grad.copy_(self.gradients[len(self.times) % len(gradients)])
            self.times.append(timed(self.optimizer.step, self.params[0].device))

    @property
    def seconds(self):
        return statistics.median(self.times[1:])

    @property
    def error(self):
        return max(stiefel.Stiefel().residual(p.data.double()).max().item() for p in self.params)


def timed(function, device):
    wait = torch.accelerator.synchronize if device.type != "cpu" else lambda: None
    wait()
    start = time.perf_counter()
    function()
    wait()
    return time.perf_counter() - start


def ours(start, count, optimizer, lr, **options):
    params = [torch.nn.Parameter(start.clone()) for _ in range(count)]
    return Contender(params, optimizer(params, lr, **options))


def peers(start, count, adam, lr):
    def tall(t):
        return t.mT.contiguous() if t.shape[-2] < t.shape[-1] else t

    def with_geoopt(manifold):
        params = [geoopt.ManifoldParameter(tall(start).clone(), manifold) for _ in range(count)]
        if adam:
            return Contender(params, geoopt.optim.RiemannianAdam(params, lr), tall)
        return Contender(params, geoopt.optim.RiemannianSGD(params, lr, momentum=0.9), tall)

    def with_pogo(rows):
        def layout(t):
            t = tall(t if t.ndim == 3 else t[None])
            return t.mT.contiguous() if rows else t

        params = [torch.nn.Parameter(layout(start).clone()) for _ in range(count)]
        base = pogo.base.VectorAdam() if adam else pogo.base.SGD(momentum=0.9)
        return Contender(params, pogo.POGO(params, base, lr, rows=rows), layout)

    # geoopt's default solves an n × n system, which on long columns takes seconds and never wins.
    classes = [geoopt.EuclideanStiefel] + [geoopt.CanonicalStiefel] * (max(start.shape[-2:]) < 2000)
    return {
        "geoopt": [with_geoopt(manifold()) for manifold in classes],
        "POGO": [with_pogo(rows=True), with_pogo(rows=False)],
    }


def race(field, start, seconds, scale=1.0):
    """The fastest variant of each contender. One that is three times as slow drops out."""
    gradients = [scale * torch.randn_like(start) for _ in range(8)]
    for _ in range(ROUNDS):
        for who, variants in field.items():
            for contender in variants:
                contender.run(gradients, seconds / ROUNDS)
            field[who] = [c for c in variants if c.seconds < 3 * min(v.seconds for v in variants)]
    return {who: min(variants, key=lambda c: c.seconds) for who, variants in field.items()}


def measure(count, shape, args):
    torch.manual_seed(args.seed)
    start, field = stiefel.Stiefel().random(shape, device=args.device), {}
    for kind in args.optimizer:
        options = {} if kind == "Adam" else {"momentum": 0.9}
        field[kind] = [ours(start, count, getattr(stiefel, f"Stiefel{kind}"), args.lr, **options)]
        if kind == "Muon":
            field["gram"] = [
                ours(start, count, stiefel.StiefelMuon, args.lr, direction="gram", **options)
            ]
        else:
            rivals = peers(start, count, kind == "Adam", args.lr)
            field |= {f"{who} {kind}": variants for who, variants in rivals.items()}
    return race(field, start, args.seconds)


def table(shapes, args):
    """Print a row a shape, and return each optimizer's speed-ups."""
    speedups = {kind: {} for kind in args.optimizer if kind != "Muon"}
    muon = "Muon" in args.optimizer
    header = [title for kind in speedups for title in (kind, "geoopt", "POGO", "Speed-up")]
    header += ["Muon, in SGD steps", 'With "gram"'] * muon
    print(f"\n| Shape | {' | '.join(header)} |\n{'|---' * (1 + len(header))}|")
    for name, (count, shape) in shapes.items():
        best, cells = measure(count, shape, args), []
        text = {who: f"{c.seconds * 1e3:.3g} ({c.error:.0e})" for who, c in best.items()}
        for kind, found in speedups.items():
            rivals = f"geoopt {kind}", f"POGO {kind}"
            found[name] = min(best[who].seconds for who in rivals) / best[kind].seconds
            cells += [text[kind], *map(text.get, rivals), f"{found[name]:.2f}×"]
        if muon:
            cells += [f"{best[who].seconds / best['SGD'].seconds:.1f}" for who in ("Muon", "gram")]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    means = [f"| | | **{statistics.geometric_mean(s.values()):.2f}×** |" for s in speedups.values()]
    print(f"| geometric mean | {' '.join(means)}{' | |' * muon}")
    return speedups


def plot(results, path):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(
        1, len(results), figsize=(10, 3.6), layout="constrained", squeeze=False
    )
    titles = {"small": "Small matrices", "nearby": "Small matrices", "models": "Weights of models"}
    for axes, (name, speedups) in zip(panels[0], results.items(), strict=True):
        for k, (kind, found) in enumerate(speedups.items()):
            places = [i + 0.4 * k - 0.2 for i in range(len(found))]
            bars = axes.barh(places, list(found.values()), 0.4, label=f"Stiefel{kind}")
            axes.bar_label(bars, fmt="%.1f×", padding=3, fontsize=8)
        axes.set_yticks(range(len(found)), list(found))
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xscale="log", xlim=(0.8, 50), title=titles[name])
        axes.set_xlabel("times as fast as the faster of geoopt and POGO")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def parser_for(doc):
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each contender and shape")
    return parser


def announce(device):
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"torch {torch.__version__}, {name}, {torch.get_num_threads()} threads, {describe()}")


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--shapes", choices=TABLES, nargs="+", default=["small", "models"])
    names = {name.lower(): name for name in ("SGD", "Adam", "Muon")}
    parser.add_argument("--optimizer", choices=names, nargs="+", default=list(names))
    parser.add_argument("--only", default="", help="the shapes whose name has this text")
    parser.add_argument("--plot", help="write a picture of the speed-ups here")
    args = parser.parse_args()
    if "muon" in args.optimizer and "sgd" not in args.optimizer:
        parser.error("Muon is measured in SGD's steps: add sgd")
    args.optimizer = [names[name] for name in args.optimizer]

    announce(args.device)
    print("ms a step (max|XᴴX − I| at the end)")
    results = {}
    for title in args.shapes:
        if shapes := {name: case for name, case in TABLES[title].items() if args.only in name}:
            results[title] = table(shapes, args)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
