"""How far a small decoder's loss strays from eager's, when each contender trains it from the same start."""

import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks import tables
from benchmarks.contenders import benchmark_mode, compiled
from benchmarks.options import Options
from benchmarks.suites import Row
from benchmarks.suites.models.compiling import compile_figures
from benchmarks.workloads.models.decoders import qwen3_600m
from benchmarks.workloads.tensors import DTYPE

STEPS, WARM_UP_STEPS, LEARNING_RATE = 100, 10, 3e-4
LAYERS, BATCH, LENGTH, VOCABULARY = 2, 2, 1024, 256
TOLERANCE = 0.5  # for the gap between two losses, which fall by several times as much


def learnable_batches(options: Options) -> Tensor:
    """Each token follows by a fixed table from one of the two before it, so the least loss needs attention and RoPE."""
    generator = torch.Generator().manual_seed(0)
    steps, length = options.repeats(STEPS), options.tokens(LENGTH)
    successors = torch.stack([torch.randperm(VOCABULARY, generator=generator) for _ in range(2)])
    tokens = torch.randint(VOCABULARY, (length, steps, BATCH), generator=generator)
    follows_the_last = torch.rand(tokens.shape, generator=generator) < 0.5
    for at in range(2, length):
        tokens[at] = torch.where(follows_the_last[at], successors[0, tokens[at - 1]], successors[1, tokens[at - 2]])
    return tokens.permute(1, 2, 0).contiguous().to(options.device)


@torch.enable_grad()
def train(name: str, batches: Tensor, options: Options) -> Tensor:
    """The loss at each step of AdamW, with float32 weights under autocast."""
    torch.manual_seed(0)
    model = qwen3_600m(options, layers=LAYERS, vocabulary=VOCABULARY).float().train().requires_grad_()
    forward = model if name == "eager" else compiled(model, name, options)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / WARM_UP_STEPS, total_iters=WARM_UP_STEPS)
    losses = []
    for tokens in batches:
        with torch.autocast(tokens.device.type, DTYPE):
            loss = forward(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        warm_up.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def measure(names: Sequence[str], options: Options) -> Row:
    batches = learnable_batches(options)
    eagers = train("eager", batches, options)
    results: dict[str, dict[str, Any]] = {}
    errors = {}
    for name in names:
        try:
            # Eager trains a second time too: its own gap is what a GPU's unordered sums alone can do.
            with benchmark_mode(), compile_figures() as figures:
                losses = train(name, batches, options)
        except Exception:
            errors[name] = traceback.format_exc()
            continue
        gap = (losses - eagers).abs().max().item()
        results[name] = {"losses": losses.tolist(), "largest_gap": gap, **figures}
        if not gap <= TOLERANCE:  # negated, so that NaN fails
            errors[name] = f"its loss strays from eager's by {gap:.3g}"
    steps, batch, length = batches.shape
    return {"shape": f"{LAYERS} layers, {batch} × {length}", "steps": steps, "contenders": results, "errors": errors}


def tabulate(row: Row) -> str:
    lines = [
        {
            "contender": name,
            "first loss": f"{result['losses'][0]:.4f}",
            "final loss": f"{result['losses'][-1]:.4f}",
            "largest gap to eager": f"{result['largest_gap']:.1e}",
            "sites fused": tables.sites_fused(result.get("sites", {})),
        }
        for name, result in row["contenders"].items()
    ]
    caption = f"The loss over {row['steps']} steps of AdamW ({row['shape']}). Eager's gap is between two of its runs."
    return f"{caption}\n\n{tables.markdown(lines)}"
