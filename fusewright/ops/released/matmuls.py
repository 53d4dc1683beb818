"""Linear layers with what follows them, or with each other."""

from typing import Any

import torch
from torch import Tensor

from fusewright.common.sizes import hint
from fusewright.ops.chains.chain import Chain
from fusewright.ops.definition.definition import Arguments, Sample
from fusewright.ops.definition.fused_op import fused_op
from fusewright.ops.released.samples import matmuls, randn
from fusewright.ops.stages.gated import Gated
from fusewright.ops.stages.linear import Int8Linear, Linear, LinearGelu, check_weight
from fusewright.ops.stages.stage import Stage
from fusewright.ops.stages.store import Store


def _int8_layer(rows: int, depth: int, columns: int) -> dict[str, Any]:
    x, weight = (torch.randint(-128, 128, (count, depth), dtype=torch.int8) for count in (rows, columns))
    scales = {"x_scale": randn(rows, 1, dtype=torch.float32), "weight_scale": randn(columns, dtype=torch.float32)}
    return {"x": x, "weight": weight, "bias": randn(columns)} | scales


@fused_op(Tensor, samples=matmuls(_int8_layer, (5120, 17408), (4096, 4096)))
def a8w8(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor | None,
    weight_scale: Tensor | None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Chain:
    """`(x @ weight.T) * x_scale * weight_scale + bias`, for int8 `x[..., K]` and `weight[N, K]`.

    The products are summed exactly, in int32. `x_scale` is `[..., 1]`, `weight_scale` and `bias` are `[N]`, and any
    of them may be a scalar. The result is in bfloat16 by default.
    """
    return Chain(Store(Int8Linear(x, weight, bias, x_scale, weight_scale), out_dtype))


def _layer(rows: int) -> dict[str, Any]:
    return {"x": randn(rows, 3072), "weight": randn(12288, 3072), "bias": randn(12288)}


@fused_op(Tensor, samples=[Sample(_layer, is_timed=False)])
def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Chain:
    """`gelu(x @ weight.T + bias)`, with the tanh approximation."""
    return Chain(Store(LinearGelu(x, weight, bias)))


def _gate_and_up(rows: int, depth: int, columns: int) -> dict[str, Any]:
    return {"x": randn(rows, depth), "gate_weight": randn(columns, depth), "up_weight": randn(columns, depth)}


def _check_gate_and_up(call: Arguments) -> None:
    check_weight("gate_weight", call.gate_weight, call.x, call.gate_bias)
    check_weight("up_weight", call.up_weight, call.x, call.up_bias)
    if (gates := hint(call.gate_weight.shape[0])) != (ups := hint(call.up_weight.shape[0])):
        raise ValueError(f"gate_weight has {gates} rows, and up_weight {ups}")


@fused_op(Tensor, samples=matmuls(_gate_and_up, (1024, 3072), (4096, 12288)), check=_check_gate_and_up)
def linear_glu(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: str = "silu",
    slope: float = 1.0,
    gate_limit: float | None = None,
    up_limit: float | None = None,
    up_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Chain:
    """The `glu` of two linear layers of x, for few rows. For a packed weight, pass views of its halves."""
    gate, up = Linear(x, gate_weight, gate_bias), Linear(x, up_weight, up_bias)
    return Chain(Store(Gated(gate, up, activation, slope, gate_limit, up_limit, up_offset), out_dtype))


def _siblings(rows: int, depth: int, columns: int) -> dict[str, Any]:
    weights = [randn(count, depth) for count in (columns, 1024, 1024)]
    return {"x": randn(rows, depth), "weights": weights, "biases": [None] * 3}


def _check_siblings(call: Arguments) -> None:
    if not call.weights or len(call.weights) != len(call.biases):
        raise ValueError(f"each weight needs a bias or None: got {len(call.weights)} and {len(call.biases)}")


def _read_siblings(chain: Chain) -> dict[str, Any] | None:
    layers = [output.value for output in chain.outputs if output.dtype is None and output.into is None]
    if len(layers) < len(chain.outputs) or any(type(own) is not Linear or own.x is not layers[0].x for own in layers):
        return None
    if isinstance(layers[0].x, Stage):
        return None
    return {"x": layers[0].x, "weights": [own.weight for own in layers], "biases": [own.bias for own in layers]}


_SIBLINGS = matmuls(_siblings, (1024, 2048), (4096, 4096), (8192, 8192))


@fused_op(list[Tensor], samples=_SIBLINGS, check=_check_siblings, read=_read_siblings)
def linears(x: Tensor, weights: list[Tensor], biases: list[Tensor | None]) -> Chain:
    """`x @ weight.T + bias` for each weight, for few rows. Four take one launch, and are read where they are."""
    return Chain(*(Store(Linear(x, weight, bias)) for weight, bias in zip(weights, biases, strict=True)))
