"""Gated activations: ``act(gate) * up``, with both operands full size."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange

from tests.passes.common import DTYPES, B, C, S, assert_fuses, assert_no_site, each, halves, pairs, swiglu, tensors
from tests.support import randn


def clamped_swiglu(gate, up):
    gate, up = gate.clamp(max=0.7), up.clamp(-0.7, 0.7)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


ACTIVATIONS = {
    "silu": F.silu,
    "silu in place": lambda x: F.silu(x, inplace=True),
    "silu by sigmoid": lambda x: x * torch.sigmoid(x),
    "silu by division": lambda x: x / (1 + torch.exp(-x)),
    "silu by reciprocal": lambda x: x * (1 / (1 + torch.exp(-x))),
    "quick gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "swish with another slope": lambda x: torch.sigmoid(x * 0.3) * x,
    "gelu": F.gelu,
    "gelu by erf": lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "tanh gelu by pow": lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3.0)))),
    "tanh gelu factored": lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
    "sigmoid": torch.sigmoid,
    "relu": F.relu,
    "squared relu": lambda x: F.relu(x).square(),
    "squared relu by product": lambda x: F.relu(x) * F.relu(x),
    "tanh": torch.tanh,
}

PRODUCTS = {
    "up first": lambda gate, up: up * F.silu(gate),
    "sigmoid last": lambda gate, up: (gate * up) * torch.sigmoid(gate),
    "gate last": lambda gate, up: (up * torch.sigmoid(gate)) * gate,
    "divided last": lambda gate, up: gate * up / (1 + torch.exp(-gate)),
    "in place": lambda gate, up: F.silu(gate).mul_(up),
    "with no-ops": lambda gate, up: (F.silu(gate) / 1.0).clone() * (up * 1),
    "reshaped midway": lambda gate, up: F.silu(gate).flatten(0, 1) * up.flatten(0, 1),
    "transposed": lambda gate, up: swiglu(gate.mT, up.mT),
    "clamped": clamped_swiglu,
    "added to a residual": lambda gate, up: up + swiglu(gate, up),
}

PACKINGS = {
    "gate first": lambda x: swiglu(*halves(x)),
    "up first": lambda x: swiglu(*halves(x)[::-1]),
    "split": lambda x: swiglu(*x.split(C, -1)),
    "slices": lambda x: swiglu(x[..., :C], x[..., C:]),
    "unbind": lambda x: swiglu(*x.unflatten(-1, (2, C)).unbind(-2)),
    "einops": lambda x: swiglu(*rearrange(x, "b s (r c) -> r b s c", r=2)),
    "interleaved": lambda x: swiglu(*pairs(x)),
    "clamped and interleaved": lambda x: clamped_swiglu(*pairs(x)),
    "two of three parts": lambda x: swiglu(*x.chunk(3, -1)[::2]),
    "channel axis": lambda x: swiglu(*x.mT.contiguous().chunk(2, 1)),
    "built in": F.glu,
}

# Chains on bf16 inputs.
CASTS = {
    "activation in fp32": lambda gate, up: F.silu(gate.float()).type_as(gate) * up,
    "all in fp32": lambda gate, up: swiglu(gate.float(), up.float()).type_as(gate),
    "result left in fp32": lambda gate, up: F.silu(gate.float()) * up,
}

NOT_GATED = {
    "silu alone": lambda x, y: F.silu(x),
    "quick gelu alone": lambda x, y: x * torch.sigmoid(1.702 * x),
    "gelu alone": lambda x, y: F.gelu(x),
    "tanh gelu alone": lambda x, y: ACTIVATIONS["tanh gelu by pow"](x),
    "no activation": lambda x, y: x * y,
    "a sum": lambda x, y: F.silu(x) + y,
    "a quotient": lambda x, y: F.silu(x) / y.exp(),
    "times a constant": lambda x, y: F.silu(x) * 2.5,
    "times a vector": lambda x, y: F.silu(x) * y[0, 0],
    "squeeze and excite": lambda x, y: torch.sigmoid(x.mean(1, keepdim=True)) * y,
    "softmax": lambda x, y: x.softmax(-1) * y,
}


@each("act", ACTIVATIONS)
def test_activation(act):
    assert_fuses(lambda gate, up: act(gate) * up, 2 * randn(B, S, C), randn(B, S, C), glu=1)


@each("fn", PRODUCTS)
def test_product(fn):
    assert_fuses(fn, *tensors((B, S, C), (B, S, C)), glu=1)


@each("fn", PACKINGS)
def test_packed_halves(fn):
    assert_fuses(fn, randn(B, S, 2 * C), glu=1)


@each("fn", CASTS)
def test_casts(fn):
    assert_fuses(fn, *tensors((B, S, C), (B, S, C), dtype=DTYPES["bf16"]), glu=1)


def test_between_projections():
    def mlp(x, w_gate, w_up, w_down):
        return swiglu(x @ w_gate, x @ w_up) @ w_down

    assert_fuses(mlp, *tensors((B, S, C), (C, 20), (C, 20), (20, C)), glu=1, projections=2)


@each("act", {name: ACTIVATIONS[name] for name in ("silu", "tanh gelu", "sigmoid", "relu", "tanh")})
def test_saturated_and_missing_values(act):
    gate, up = tensors((S, C), (S, C))
    gate[0, :3] = torch.tensor([-200.0, 200.0, torch.nan])
    assert_fuses(lambda gate, up: act(gate) * up, gate, up, glu=1)


@each("fn", NOT_GATED)
def test_not_a_site(fn):
    assert_no_site("glu", fn, *tensors((B, S, C), (B, S, C)))
