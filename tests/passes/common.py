"""Sizes, plain spellings and small helpers for the recognition tests."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from tests.support import randn, rewritten

# Batch, heads, tokens, head size and channels. They differ, so that a mixed-up axis does not go unnoticed.
B, H, S, D = 2, 3, 7, 16
C = H * D
HALF = D // 2

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64}


def each(names, table):
    """Run a test on each value of ``table``, under its key."""
    return pytest.mark.parametrize(names, table.values(), ids=[key.replace(" ", "_") for key in table])


def tensors(*shapes, dtype=torch.float32):
    return [randn(*shape, dtype=dtype) for shape in shapes]


def targets(report):
    """The ATen and fused ops that the rewritten graphs call."""
    nodes = (node for graph in report.graphs for node in graph.after.graph.nodes)
    return [node.target for node in nodes if hasattr(node.target, "overloadpacket")]


def fused_ops(report):
    return Counter(op.overloadpacket.__name__ for op in targets(report) if op.namespace == "fusewright")


def assert_fuses(fn, *args, **counts):
    """Check that ``fn`` has just these sites, that each is rewritten, and that the values are eager's."""
    report = rewritten(fn, *args)
    assert report.counts == counts, str(report)
    assert Counter(site.family for site in report.sites if site.outcome == "fused") == counts, str(report)
    assert bool(fused_ops(report)) == bool(counts)
    return report


def assert_no_site(family, fn, *args):
    report = rewritten(fn, *args)
    assert report.graphs
    assert family not in report.counts, str(report)
    return report


def cat(*parts, dim=-1):
    return torch.cat(parts, dim)


def interleave(even, odd):
    return torch.stack((even, odd), -1).flatten(-2)


def halves(x):
    return x.chunk(2, -1)


def pairs(x):
    return x[..., 0::2], x[..., 1::2]


def quarter_turn(a, b):
    return -b, a


def rotate_half(x):
    return cat(*quarter_turn(*halves(x)))


def rotate_pairs(x):
    return interleave(*quarter_turn(*pairs(x)))


def rope(x, cos, sin):
    return x * cos + rotate_half(x) * sin


def turn(a, b, cos, sin):
    return a * cos - b * sin, b * cos + a * sin


def layer_norm(x, weight=None, bias=None, eps=1e-6):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def rms_norm(x, weight=None, eps=1e-6):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def modulate(normed, scale, shift):
    return normed * (1 + scale) + shift


def adaln(x, scale, shift, eps=1e-6):
    return modulate(layer_norm(x, eps=eps), scale, shift)


def swiglu(gate, up):
    return F.silu(gate) * up


def residual_gate(residual, gate, branch):
    return residual + gate * branch


def block(x, condition, cos, sin, w_qkv, w_up, w_down):
    """A diffusion transformer block, with every family and both wide fusions."""
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = condition.chunk(6, -1)
    q, k, v = (adaln(x, scale, shift) @ w_qkv).unflatten(-1, (3, H, D)).permute(2, 0, 3, 1, 4)
    scores = rope(rms_norm(q), cos, sin) @ rope(rms_norm(k), cos, sin).mT
    x = x + gate * ((scores / D).softmax(-1) @ v).transpose(1, 2).flatten(2)
    return x + mlp_gate * (swiglu(*halves(adaln(x, mlp_scale, mlp_shift) @ w_up)) @ w_down)


def block_inputs(length=S):
    weights = [weight * C**-0.5 for weight in tensors((C, 3 * C), (C, 80), (40, C))]
    return [*tensors((B, length, C), (B, 1, 6 * C), (length, D), (length, D)), *weights]


BLOCK_SITES = {"rope": 2, "glu": 1, "adaln": 2, "residual_gate": 2, "projections": 3}
BLOCK_OPS = {"adaln": 1, "qk_rope": 1, "residual_adaln": 1, "linear_glu": 1, "residual_gate": 1, "linears": 2}

# One plain chain of each family, and the shapes of its inputs for a given length.
CHAINS = {
    "rope": (rope, lambda n: [(B, H, n, D), (n, D), (n, D)]),
    "glu": (swiglu, lambda n: [(B, n, C), (B, n, C)]),
    "adaln": (adaln, lambda n: [(B, n, C), (B, 1, C), (B, 1, C)]),
    "residual_gate": (residual_gate, lambda n: [(B, n, C), (B, 1, C), (B, n, C)]),
}
each_family = pytest.mark.parametrize("family", CHAINS)


def chain(family, length=S, dtype=torch.float32):
    """Return a family's plain chain and inputs for it."""
    fn, shapes = CHAINS[family]
    return fn, tensors(*shapes(length), dtype=dtype)
