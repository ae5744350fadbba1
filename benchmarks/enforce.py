"""What `enforce` adds to the step of torch's fused AdamW, beside our own optimizer.

python benchmarks/enforce.py [--device cuda]
"""

import statistics

import torch
from step import announce, parser_for, timed
from torch import nn

import stiefel

# name: (the constrained shapes, the free ones)
MODELS = {
    "one 128 × 64": ([(128, 64)], [(128,)]),
    "120 rotations of 18 blocks of 32": ([(18, 32, 32)] * 120, []),
    "48 LoRA pairs of rank 8 and width 768": ([(8, 768)] * 48, [(768, 8)] * 48),
    "a block of GPT-2, its attention's output": ([(768, 768)], [(768, 2304), *[(768, 3072)] * 2]),
}


def build(constrained, free, device):
    model = nn.ParameterList(stiefel.Stiefel().random(s, device=device) for s in constrained)
    stiefel.constrain(model, "*").extend(torch.randn(shape, device=device) for shape in free)
    for p in model.parameters():
        p.grad = torch.randn_like(p)
    return model


def bare(model):
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def main():
    args = parser_for(__doc__).parse_args()
    announce(args.device)
    makers = (
        lambda m: bare(stiefel.unconstrain(m)),
        lambda m: stiefel.enforce(bare(m), m),
        stiefel.StiefelAdamW,
    )
    print("\n| Constrained | AdamW, ms | Enforced | StiefelAdamW |\n" + "|---" * 4 + "|")
    for name, shapes in MODELS.items():
        steps = [make(build(*shapes, args.device)).step for make in makers]
        rounds = [[timed(step, args.device) for step in steps] for _ in range(41)]
        cells = (f"{statistics.median(times) * 1e3:.3g}" for times in zip(*rounds, strict=True))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
