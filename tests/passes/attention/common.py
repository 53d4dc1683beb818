"""Inputs and plain spellings for the tests of attention."""

import torch
import torch.nn.functional as F

from tests.support import DEVICE, randn, rewritten

BATCH, KEY_HEADS, GROUP, LENGTH, WIDTH = 2, 2, 3, 40, 16


def operands(tokens=1, group=GROUP, length=LENGTH, width=WIDTH, batch=BATCH, key_heads=KEY_HEADS, dtype=torch.float32):
    query = randn(batch, key_heads * group, tokens, width, dtype=dtype)
    return query, *randn(2, batch, key_heads, length, width, dtype=dtype).clone().unbind()


def filled(count, tokens=1, length=LENGTH):
    """A causal mask over a cache that held `count` tokens before these."""
    places = torch.arange(length, device=DEVICE)
    return (places <= count + torch.arange(tokens, device=DEVICE)[:, None])[None, None]


def repeated(cache, query):
    batch, heads, length, width = cache.shape
    group = query.shape[1] // heads
    return cache[:, :, None].expand(batch, heads, group, length, width).reshape(batch, -1, length, width)


def sdpa(query, key, value, mask=None, **options):
    return F.scaled_dot_product_attention(query, repeated(key, query), repeated(value, query), mask, **options)


def as_bias(mask, fill=-torch.inf, dtype=torch.float32):
    return torch.zeros(mask.shape, dtype=dtype, device=mask.device).masked_fill(~mask, fill)


def verdicts(report):
    return [site.reason or site.outcome for site in report.sites if site.family == "attention"]


def assert_fused(fn, *args, count=1, **settings):
    """On our kernel, which without a GPU is interpreted."""
    report = rewritten(fn, *args, **{"provider": "triton"} | settings)
    assert verdicts(report) == ["fused"] * count, str(report)
    return report


def read_by_the_op(report):
    """The key and the value that the last attention is given, as their example tensors."""
    nodes = report.graphs[-1].after.graph.nodes
    *_, call = (
        node for node in nodes if "fusewright.attention" in str(node.target) or "Attention" in str(node.args[:1])
    )
    return [node.meta["val"] for node in (call.args if "attention" in str(call.target) else call.args[1])[1:3]]
