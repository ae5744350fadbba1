"""The Python in a step, and Adam on free parameters beside torch's fused one.

python benchmarks/rules.py [--device cuda]
"""

import statistics

import torch
from step import ROUNDS, announce, parser_for, timed

import stiefel

BLOCK = [(2304, 768), (2304,), (768, 768), (3072, 768), (3072,), (768, 3072), *[(768,)] * 6]
FREE = {
    "a block of GPT-2, 7.1 million": BLOCK,
    "one 2048 × 2048": [(2048, 2048)],
    "24 of 128 × 128": [(128, 128)] * 24,
    "150 of 768": [(768,)] * 150,
}


def overhead(args):
    """A step of 4 × 2 is nearly all Python."""
    print("\n| Optimizer | One 4 × 2 matrix, µs | With a bias |\n|---|---|---|")
    for kind in (stiefel.StiefelSGD, stiefel.StiefelAdamW, stiefel.StiefelMuon):
        cells = []
        for bias in (False, True):
            layer = stiefel.nn.OrthogonalLinear(2, 4, bias=bias, device=args.device)
            options = {} if kind is stiefel.StiefelAdamW else {"momentum": 0.9}
            optimizer = kind(layer, args.lr, **options)
            times = []
            for _ in range(3000):
                for p in layer.parameters():
                    p.grad = torch.randn_like(p)
                times.append(timed(optimizer.step, args.device))
            cells.append(f"{statistics.median(times) * 1e6:.0f}")
        print(f"| {kind.__name__} | {' | '.join(cells)} |")


def free(args):
    print("\n| Free parameters | torch's fused Adam, ms | Ours, ms | Ratio |\n|---|---|---|---|")
    for name, shapes in FREE.items():
        both = [[torch.randn(shape, device=args.device) for shape in shapes] for _ in range(2)]
        for x in (*both[0], *both[1]):
            x.grad = torch.randn_like(x)
        optimizers = (
            torch.optim.Adam(both[0], args.lr, fused=True),
            stiefel.RiemannianAdam(both[1], args.lr, manifold=stiefel.Euclidean()),
        )
        times = [], []
        for _ in range(2 * ROUNDS):
            for optimizer, found in zip(optimizers, times, strict=True):
                found += [timed(optimizer.step, args.device) for _ in range(8)]
        first, second = (torch.tensor(found).median().item() * 1e3 for found in times)
        print(f"| {name} | {first:.3g} | {second:.3g} | {second / first:.2f} |")


if __name__ == "__main__":
    arguments = parser_for(__doc__).parse_args()
    announce(arguments.device)
    overhead(arguments)
    free(arguments)
