"""Compress a language model with `factor` and tune it briefly, beside free low-rank factors.

    python experiments/compress_llm.py [--model NAME] [--rank 256] [--steps 40]

Both start from the same truncated SVD of each block's linear layers and train only the factors,
on the text of Python's help. Each one's rate moves by factors of two until its validation loss is
lowest, and that run's held-out loss is reported.
"""

import argparse
import copy
import statistics
import time

import torch
import transformers
from finetune_llm import BATCH, best, mean_loss, split
from torch import nn

import stiefel

MOST_RUNS = 5


class FreeFactors(nn.Module):
    """y = BAx + b, which starts with √s on each side."""

    def __init__(self, layer):
        super().__init__()
        self.a = nn.Parameter((layer.v * layer.s.sqrt()).T.detach().contiguous())
        self.b, self.bias = nn.Parameter((layer.u * layer.s.sqrt()).detach()), layer.bias

    def forward(self, x):
        return nn.functional.linear(nn.functional.linear(x, self.a), self.b, self.bias)


def with_adam(model, rate):
    return stiefel.StiefelAdamW(model, rate, weight_decay=0)


def with_muon(model, rate):
    return stiefel.StiefelMuon(model, rate, 0.9, direction="gram", adam_lr_scale=1)


def free(model, rate):
    for name, layer in list(model.named_modules()):
        if isinstance(layer, stiefel.nn.Factored):
            model.set_submodule(name, FreeFactors(layer))
    return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate, fused=True)


# name: (what readies a factored model and gives its optimizer, the exponent of the first rate)
METHODS = {
    "`factor`, `StiefelAdamW`": (with_adam, -10),
    "`factor`, `StiefelMuon`": (with_muon, -9),
    "free factors, Adam": (free, -11),
}


def run(factored, prepare, rate, data, steps):
    torch.manual_seed(0)
    model, times, (training, validation, held_out) = copy.deepcopy(factored).train(), [], data
    optimizer = prepare(model, rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for batch in torch.stack([row["input_ids"] for row in training]).split(BATCH)[:steps]:
        start = time.perf_counter()
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        schedule.step()
        times.append(time.perf_counter() - start)
    losses = {"validation": mean_loss(model, validation), "held out": mean_loss(model, held_out)}
    return {**losses, "times": times}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--layers", nargs="+", default=["*.c_attn", "*.c_proj", "*.c_fc"])
    parser.add_argument("--rank", type=int, default=256)
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    data = split(transformers.AutoTokenizer.from_pretrained(args.model))

    def report(stage):
        numbers = sum(p.numel() for p in model.parameters())
        print(f"{stage}: {numbers:,} numbers, held-out loss {mean_loss(model, data[2]):.3f}")

    report("original")
    stiefel.nn.factor(model.requires_grad_(False), args.layers, args.rank)
    report("truncated")
    print("\n| Method | Rate | Held-out loss | Step |\n|---|---|---|---|")
    for name, (prepare, first) in METHODS.items():
        runs, untried = {}, [first]
        while untried and len(runs) < MOST_RUNS:
            runs[untried[0]] = run(model, prepare, 2.0 ** untried[0], data, args.steps)
            untried = [k for k in (best(runs) - 1, best(runs) + 1) if k not in runs]
        found, edge = runs[best(runs)], " (the last tried)" if untried else ""
        seconds = statistics.median(t for each in runs.values() for t in each["times"])
        cells = f"{2.0 ** best(runs):.2g}{edge} | {found['held out']:.3f} | {seconds:.2f} s"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
