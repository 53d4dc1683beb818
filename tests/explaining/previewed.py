"""Models to explain both on a GPU and in a preview. As a script, it prints their previews for a target."""

import json
import sys
from collections import Counter
from functools import partial

import torch
import torch.nn.functional as F
from transformers import StaticCache

import fusewright
from benchmarks.options import Options
from benchmarks.workloads.models import decoders, diffusion


def decode_step(device):
    """Two layers of Qwen3-0.6B, and a cache that is half full."""
    model = decoders.qwen3_600m(Options(device), layers=2)
    cache = StaticCache(config=model.config, max_cache_len=1024)
    for layer in range(2):
        cache.update(*torch.zeros(2, 1, 8, 512, 128, dtype=model.dtype, device=device), layer)
    return partial(model, decoders.random_tokens(model, 1, 1), past_key_values=cache, use_cache=True)


def denoising_step(device):
    return diffusion.wan(Options(device)).bind(None)


def training_step(device, is_checkpointed=False):
    model = decoders.qwen3_600m(Options(device), layers=1, vocabulary=1024).requires_grad_().train()
    if is_checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()  # whose hook breaks the graph
    tokens = decoders.random_tokens(model, 2, 2048)
    return lambda: model(tokens, labels=tokens, use_cache=False).loss


def checkpointed_step(device):
    return training_step(device, is_checkpointed=True)


def attend(heads=4, queries=128, keys=128, width=64, value_width=None, dtype=torch.bfloat16, mask=None, **options):
    def call(x):
        query, key = x.new_empty(2, 4, queries, width, dtype=dtype), x.new_empty(2, heads, keys, width, dtype=dtype)
        value = key.new_empty(2, heads, keys, value_width or width)
        given = mask and x.new_ones(mask, dtype=torch.bool).tril()
        return F.scaled_dot_product_attention(query + x, key + x, value + x, given, **options)

    return call


# Each with its back end on sm_90, sm_80 and gfx942.
ATTENTIONS = [
    (attend(is_causal=True), "cudnn", "flash", "flash"),
    (attend(mask=(128, 128)), "cudnn", "efficient", "efficient"),
    (attend(keys=77, mask=(4, 128, 77)), "efficient", "efficient", "efficient"),
    (attend(heads=2, enable_gqa=True), "cudnn", "flash", "flash"),
    (attend(dtype=torch.float32), "efficient", "efficient", "efficient"),
    (attend(width=36), "flash", "flash", "flash"),
    (attend(width=512), "efficient", "efficient", "efficient"),
    (attend(keys=1), "flash", "flash", "flash"),
    (attend(keys=256, is_causal=True), "cudnn", "efficient", "efficient"),
    (attend(value_width=32), "cudnn", "efficient", None),
    (attend(dtype=torch.float64), None, None, None),
]


def attentions(device):
    x = torch.zeros((), device=device)
    return lambda: [call(x) for call, *_ in ATTENTIONS]


def back_ends(report):
    names = (str(node.target).split("_") for node in report.graphs[0].before.graph.nodes)
    return [name[4] for name in names if name[1:4] == ["scaled", "dot", "product"]]


def summary(case, device, **settings):
    """The sites, and the ops of the graphs that the passes were given."""
    eagerly = torch._functorch.config.patch(force_non_lazy_backward_lowering=True)  # and not when it first runs
    unbroken = torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
    with torch.set_grad_enabled(case in (training_step, checkpointed_step)), eagerly, unbroken:
        report = fusewright.explain(case(device), **settings)()
    fields = ("graph", "family", "outcome", "op", "provider", "reason", "module", "source", "result")
    sites = Counter(" | ".join(str(getattr(site, name)) for name in fields) for site in report.sites)
    calls = ((pair.kind, node) for pair in report.graphs for node in pair.before.graph.nodes)
    ops = Counter(f"{kind} {node.target}" for kind, node in calls if str(node.target).startswith(("aten", "prims")))
    return {"sites": sites, "ops": ops, "back ends": back_ends(report)}


if __name__ == "__main__":
    found = {name: summary(globals()[name], "meta", target=sys.argv[1]) for name in sys.argv[2:]}
    assert not torch.cuda.is_initialized()
    print(json.dumps(found))
