"""Calls to each op on awkward shapes and layouts. A case takes a dtype and returns the op and its arguments."""

import torch

from fusewright import ops
from tests.support import DEVICE, randn


def index_of(rows, *shape, dtype=torch.int64):
    return torch.randint(-rows, rows, shape).to(DEVICE, dtype)


def stepped(x):
    """The same values with step 2 along the last axis, one element into their storage."""
    wide = x.new_zeros(*x.shape[:-1], 2 * x.shape[-1] + 1)
    wide[..., 1::2] = x
    return wide[..., 1::2]


def transposed(x, first=0, second=-1):
    return x.transpose(first, second).contiguous().transpose(first, second)


def rope(width, table, layout=lambda x: x, table_shape=(2, 5, 1), table_dtype=None, **options):
    def case(dtype):
        cos, sin = (layout(randn(*table_shape, table, dtype=table_dtype or dtype)) for _ in range(2))
        return ops.rope, {"x": layout(randn(2, 5, 3, width, dtype=dtype)), "cos": cos, "sin": sin} | options

    return case


def gathered_rope(dtype):
    cos, sin = randn(11, 40).chunk(2, -1)
    return ops.rope, {"x": randn(2, 5, 3, 40, dtype=dtype), "cos": cos, "sin": sin, "index": index_of(11, 2, 5, 1)}


def qk_rope(width, table, lengths=(5,), heads=(6, 2), weight=None, bias=False, **options):
    def case(dtype):
        packed = [randn(2, length, sum(heads) + 1, width, dtype=dtype) for length in lengths]
        inputs = [qkv.split([*heads, 1], 2)[side] for side in range(len(heads)) for qkv in packed]
        weights = [weight and randn(*weight(x), dtype=dtype) for x in inputs]
        return ops.qk_rope, options | {
            "inputs": inputs,
            "cos": [randn(length, 1, table) for length in lengths],
            "sin": [randn(length, 1, table) for length in lengths],
            "weights": weights,
            "biases": [torch.randn_like(w) if bias else None for w in weights],
            "eps": [10.0**-place for place in range(len(inputs))],
            "dynamic_eps": [None] * len(inputs),
            "join_dim": 1,
        }

    return case


def per_channel(x):
    return x.shape[-1:]


def per_head(x):
    return x.shape[-2:]


def unrotated_stream(**options):
    def case(dtype):
        op, arguments = qk_rope(32, 32, lengths=(3, 5), norm="rms", weight=per_channel, interleaved=True)(dtype)
        arguments["cos"][1] = arguments["sin"][1] = None
        return op, arguments | options

    return case


def spaced_pairs(dtype):
    op, arguments = qk_rope(128, 64, heads=(12, 12), interleaved=True)(dtype)
    cos, sin = torch.view_as_real(randn(5, 1, 64, dtype=torch.complex64)).unbind(-1)
    return op, arguments | {"cos": [cos], "sin": [sin]}


def adaln(width, modulation=(3, 1), layout=lambda x: x, affine=False, table_dtype=None, **options):
    def case(dtype):
        scale, shift = layout(randn(*modulation, 6 * width, dtype=table_dtype or dtype)).chunk(6, -1)[1:3]
        arguments = {"x": layout(randn(3, 7, width, dtype=dtype) + 2), "scale": scale, "shift": shift}
        if affine:
            arguments |= {"weight": randn(width, dtype=dtype), "bias": randn(width, dtype=dtype)}
        if len(modulation) == 1:
            arguments["index"] = index_of(*modulation, 7, dtype=torch.int32)
        return ops.adaln, arguments | options

    return case


def dynamic_eps(device):
    def case(dtype):
        return adaln(40, eps=0.0, dynamic_eps=torch.tensor(0.5, dtype=torch.float64, device=device))(dtype)

    return case


def residual(op, width, gate, layout=lambda x: x, **options):
    def case(dtype):
        arguments = {name: layout(randn(3, 7, width, dtype=dtype)) for name in ("residual", "branch")}
        arguments["gate"] = gate and randn(*gate, width, dtype=dtype)
        if gate and len(gate) == 1:
            arguments["index" if op is ops.residual_gate else "gate_index"] = index_of(*gate, 3, 7)
        if op is ops.residual_adaln:
            arguments |= {"scale": randn(4, width), "shift": randn(4, width), "index": index_of(4, 7)}
        return op, arguments | options

    return case


def glu(width, halves=lambda packed: packed.chunk(2, -1), **options):
    def case(dtype):
        gate, up = halves(3 * randn(3, 7, 2 * width, dtype=dtype))
        return ops.glu, {"gate": gate, "up": up} | options

    return case


def int8(*shape):
    return torch.randint(-128, 128, shape).to(DEVICE, torch.int8)


def a8w8(rows, depth, columns, layout=lambda x: x, **options):
    def case(dtype):
        arguments = {"x": layout(int8(*rows, depth)), "weight": layout(int8(columns, depth)), "out_dtype": dtype}
        arguments |= {"x_scale": layout(randn(*rows, 1)) / 99, "weight_scale": layout(randn(columns, dtype=dtype)) / 99}
        arguments["bias"] = layout(randn(columns, dtype=dtype))
        return ops.a8w8, arguments | {name: change(arguments[name]) for name, change in options.items()}

    return case


def linears(rows, depth, columns, layout=lambda x: x):
    def case(dtype):
        weights = [layout(randn(count, depth, dtype=dtype)) for count in columns]
        biases = [randn(count, dtype=dtype) if count % 2 else None for count in columns]
        return ops.linears, {"x": layout(randn(*rows, depth, dtype=dtype)), "weights": weights, "biases": biases}

    return case


def linear_glu(rows, depth, columns, halves=lambda packed: packed.chunk(2), **options):
    def case(dtype):
        weights, biases = halves(randn(2 * columns, depth, dtype=dtype) / 8), halves(randn(2 * columns, dtype=dtype))
        named = zip(("gate_weight", "up_weight", "gate_bias", "up_bias"), (*weights, *biases), strict=True)
        return ops.linear_glu, {"x": randn(*rows, depth, dtype=dtype)} | dict(named) | options

    return case


def quantized(earlier, **options):
    def case(dtype):
        op, arguments = earlier(dtype)
        return getattr(ops, f"{op.__name__}_int8"), arguments | options

    return case


QUANTIZED = {
    "quantize": lambda dtype: (ops.quantize, {"x": stepped(randn(3, 7, 199, dtype=dtype))}),
    "quantize-bounded": lambda dtype: (
        ops.quantize,
        {"x": randn(5, 4100, dtype=dtype), "divisor": 9.5, "min_scale": 0.4, "low": -8, "high": 7},
    ),
    "glu-int8": quantized(glu(760, activation="sigmoid", up_offset=9.0), divisor=127.5),
    "adaln-int8": quantized(adaln(199, (5,), affine=True), scale_dtype=torch.bfloat16),
    "residual-adaln-int8": quantized(residual(ops.residual_adaln, 760, (3, 1))),
}

CASES = {
    "rope-halves": rope(128, 128),
    "rope-halves-per-pair": rope(72, 36, inverse=True),
    "rope-interleaved": rope(128, 128, interleaved=True, table_dtype=torch.float32),
    "rope-interleaved-per-pair": rope(40, 20, interleaved=True),
    "rope-96-of-128": rope(128, 96, rotary_dim=96, table_dtype=torch.float32),
    "rope-20-of-80": rope(80, 10, rotary_dim=20),
    "rope-offset": rope(80, 32, rotary_dim=32, offset=40),
    "rope-odd-offset": rope(22, 6, rotary_dim=6, offset=3),
    "rope-interleaved-offset": rope(80, 20, rotary_dim=20, offset=6, interleaved=True),
    "rope-pairs-to-halves": rope(24, 24, interleaved=True, interleaved_out=False),
    "rope-halves-to-pairs": rope(24, 24, interleaved_out=True),
    "rope-per-head": rope(32, 16, table_shape=(5, 3)),
    "rope-stepped": rope(32, 32, stepped),
    "rope-transposed": rope(32, 32, transposed, interleaved=True),
    "rope-512": rope(512, 256),
    "rope-gathered": gathered_rope,
    "qk-plain": qk_rope(64, 64),
    "qk-rms": qk_rope(128, 96, norm="rms", weight=per_channel, rotary_dim=96),
    "qk-layer": qk_rope(40, 20, norm="layer", weight=per_head, bias=True, interleaved=True),
    "qk-across-heads": qk_rope(24, 24, norm="rms", weight=per_head, heads_dim=2, interleaved=True),
    "qk-layer-across-heads": qk_rope(24, 12, heads=(3,), norm="layer", heads_dim=-2),
    "qk-streams": qk_rope(32, 32, lengths=(3, 1, 5), heads=(33, 3), norm="rms", weight=per_channel),
    "qk-unrotated-stream": unrotated_stream(),
    "qk-unrotated-stream-pairs-to-halves": unrotated_stream(interleaved_out=False),
    "qk-spaced-pairs": spaced_pairs,
    "adaln-layer": adaln(199),
    "adaln-rms": adaln(760, norm="rms", affine=True),
    "adaln-per-token": adaln(96, (3, 7), table_dtype=torch.float32, scale_offset=0.0),
    "adaln-gathered": adaln(5376, (5,), norm="rms"),
    "adaln-scale-only": adaln(8, shift=None),
    "adaln-one-channel": adaln(1),
    "adaln-stepped": adaln(40, layout=stepped, affine=True),
    "adaln-transposed": adaln(40, layout=transposed, out_dtype=torch.float32),
    "adaln-eps-on-host": dynamic_eps("cpu"),
    "adaln-eps-on-device": dynamic_eps(DEVICE),
    "residual-adaln": residual(ops.residual_adaln, 760, (3, 1)),
    "residual-adaln-gathered": residual(ops.residual_adaln, 199, (6,), norm="rms"),
    "residual-adaln-ungated": residual(ops.residual_adaln, 3072, None, sum_dtype=torch.float32),
    "gate": residual(ops.residual_gate, 760, (3, 1)),
    "gate-gathered": residual(ops.residual_gate, 199, (6,), stepped),
    "gate-per-token": residual(ops.residual_gate, 4100, (3, 7), transposed),
    **{f"glu-{name}": glu(199, activation=name) for name in ("gelu", "gelu_tanh", "sigmoid", "tanh", "relu", "relu2")},
    "glu-silu": glu(4100),
    "glu-up-first": glu(760, lambda packed: packed.chunk(2, -1)[::-1]),
    "glu-clamped": glu(
        80, lambda p: (p[..., ::2], p[..., 1::2]), slope=1.702, gate_limit=1.0, up_limit=2.0, up_offset=1.0
    ),
    "glu-stride-0": glu(80, lambda packed: (packed, packed[:1, :, :1].expand_as(packed))),
    "a8w8": a8w8((3, 7), 199, 70),
    "a8w8-one-of-each": a8w8((1,), 1, 1),
    "a8w8-many-tiles": a8w8((1100,), 32, 136),
    "a8w8-stepped": a8w8((5,), 40, 24, stepped),
    "a8w8-transposed": a8w8((33,), 64, 48, transposed, bias=lambda _: None),
    "a8w8-scalars": a8w8((5,), 40, 24, x_scale=lambda x: x[0, 0], weight_scale=lambda x: x[:1], bias=lambda x: x[0]),
    "linears": linears((2, 8), 128, (96, 32, 32)),
    "linears-five": linears((70,), 50, (3, 65, 1, 8, 17)),
    "linears-transposed": linears((1,), 40, (9, 24), transposed),
    "linear-glu": linear_glu((2, 8), 128, 96),
    "linear-glu-interleaved": linear_glu((70,), 50, 37, lambda p: (p[::2], p[1::2]), gate_limit=1.0, up_offset=1.0),
}
