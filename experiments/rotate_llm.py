"""Learn rotations that leave a language model's function alone and lower its quantization error.

    pip install ".[llm]"
    python experiments/rotate_llm.py [--steps 900] [--text FILE] [--device cuda]

This is the idea of SpinQuant (Liu et al., 2024). RMSNorm without its gain commutes with any
rotation R of the residual stream, so weights that read the stream become WR and those that write it
RᵀW. Each attention head's values can be turned too. The rotations are fitted to the weights alone.
"""

import argparse
import copy
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import stiefel


def fold_gains(model):
    """Move each RMSNorm's gain into the weights that read it."""
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
    pairs = [(model.model.norm, [model.lm_head])]
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        pairs += [(layer.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj])]
        pairs += [(layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj])]
    for norm, readers in pairs:
        for reader in readers:
            reader.weight *= norm.weight
        norm.weight.fill_(1)
    return model


def weights(layer):
    attention, mlp = layer.self_attn, layer.mlp
    projections = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
    return [linear.weight for linear in (*projections, mlp.gate_proj, mlp.up_proj, mlp.down_proj)]


def rotated_weights(layer, stream, heads):
    """`weights(layer)` under a rotation of the stream and one of each value head."""
    q, k, v, o, gate, up, down = weights(layer)
    v = (heads.mT @ v.unflatten(0, (len(heads), -1))).flatten(0, 1)
    o = o.unflatten(1, (len(heads), -1, heads.shape[-1]))  # query heads share a value head
    o = torch.einsum("ohqi,hij->ohqj", o, heads).flatten(1)
    q, k, v, gate, up = (w @ stream for w in (q, k, v, gate, up))
    return [q, k, v, stream.T @ o, gate, up, stream.T @ down]


@torch.no_grad()
def rotate(model, stream, heads):
    model = copy.deepcopy(model)
    for table in (model.model.embed_tokens, model.lm_head):
        table.weight.copy_(table.weight @ stream)
    for layer, own in zip(model.model.layers, heads, strict=True):
        for weight, new in zip(weights(layer), rotated_weights(layer, stream, own), strict=True):
            weight.copy_(new)
    return model


def quantize_(model):
    """Round the blocks' weights to 4 bits, one scale a row. Returns the mean of ‖Q − W‖²/‖W‖²."""
    errors = []
    for weight in (w for layer in model.model.layers for w in weights(layer)):
        scale = weight.abs().amax(1, keepdim=True) / 7.5
        rounded = ((weight / scale).floor().clamp(-8, 7) + 0.5) * scale
        errors.append((rounded - weight).square().sum() / weight.square().sum())
        weight.copy_(rounded)
    return torch.stack(errors).mean().item()


def expected_error(weight):
    """A smooth stand-in for the rounding error, which is proportional to a row's largest square."""
    norms = weight.detach().square().mean(1, keepdim=True)
    squares = weight.square() / norms
    largest = squares.square().square().sum(1, keepdim=True) ** 0.25
    return (largest * norms).sum() / norms.sum()


def learn(model, stream, heads, steps, lr):
    """Each step looks at one block."""
    stream, *heads = rotations = [r.clone().requires_grad_() for r in (stream, *heads)]
    opt = stiefel.StiefelAdam([{"params": [stream]}, {"params": heads, "lr": 10 * lr}], lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, steps)
    for step in trange(steps, disable=None):
        i = step * 7 % len(heads)
        rotated = rotated_weights(model.model.layers[i], stream, heads[i])
        opt.step(loss=sum(map(expected_error, rotated)))
        schedule.step()
    print(f"residual {max(stiefel.Stiefel().residual(r).max() for r in rotations):.0e}")
    return stream.detach(), [r.detach() for r in heads]


def log_probabilities(model, tokens):
    return torch.cat([model(row[None]).logits[0].log_softmax(-1) for row in tokens])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=900)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--text", type=Path, help="for the KL; the default is Python's help text")
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    start = time.perf_counter()
    torch.manual_seed(0)

    original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    config = original.to(args.device).eval().requires_grad_(False).config
    if config.model_type != "llama" or config.attention_bias or config.mlp_bias:
        parser.error(f"{args.model} is not a Llama model without biases")
    text = args.text.read_text("utf-8") if args.text else topics["execmodel"] + topics["objects"]
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids[0]
    tokens = tokens[:2048].to(args.device).split(512)
    reference = log_probabilities(original, tokens)

    folded = fold_gains(copy.deepcopy(original))
    shape = (config.num_hidden_layers, config.num_key_value_heads, config.head_dim, config.head_dim)
    stream = stiefel.Stiefel().random(config.hidden_size, config.hidden_size, device=args.device)
    heads = stiefel.Stiefel().random(shape, device=args.device)
    learned = learn(folded, stream, heads, args.steps, args.lr)
    candidates = {
        "none": lambda: copy.deepcopy(original),
        "none, gains folded": lambda: copy.deepcopy(folded),
        "random": lambda: rotate(folded, stream, heads),
        "learned": lambda: rotate(folded, *learned),
    }

    print("| Rotation | Largest change of a logit | Quantization error | KL, nats a token |")
    print("|---|---|---|---|")
    logits = original(tokens[0][None]).logits
    for name, build in candidates.items():
        model = build()
        change = (model(tokens[0][None]).logits - logits).abs().max().item()
        if not change < 1e-3 * logits.abs().max():
            raise RuntimeError(f"the {name} rotation changed a logit by {change:.1e}")
        error = quantize_(model)
        divergence = (reference.exp() * (reference - log_probabilities(model, tokens))).sum(1)
        print(f"| {name} | {change:.0e} | {error:.4f} | {divergence.mean():.3f} |", flush=True)
    print(f"{len(reference)} tokens, {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
