"""Int8 quantisation of each row, alone and as the last step of the norms and the GLU."""

from typing import Any

import torch
from torch import Tensor

from fusewright.ops import _glu
from fusewright.ops._define import OPS, fused_op
from fusewright.ops._operands import check_activation, checked_dtype, working_dtype


def _empty_pair(like: Tensor, call: Any) -> tuple[Tensor, Tensor]:
    if not (call.divisor > 0 and call.min_scale >= 0 and -128 <= call.low <= 0 < call.high <= 127):
        given = ", ".join(f"{name}={getattr(call, name)}" for name in ("divisor", "min_scale", "low", "high"))
        raise ValueError(f"expected divisor > 0, min_scale >= 0 and -128 <= low <= 0 < high <= 127, not {given}")
    scale = like.new_empty((*like.shape[:-1], 1), dtype=checked_dtype(call.scale_dtype) or torch.float32)
    return like.new_empty(like.shape, dtype=torch.int8), scale


def _allocate(call: Any) -> tuple[Tensor, Tensor]:
    check_activation("x", call.x)
    return _empty_pair(call.x, call)


def _allocate_after(name: str) -> Any:
    """Checks a call as the op that it extends does."""

    def allocate(call: Any) -> tuple[Tensor, ...]:
        outputs = OPS[name].allocate(OPS[name].bind(**vars(call)))
        *earlier, last = outputs if isinstance(outputs, tuple) else [outputs]
        return *earlier, *_empty_pair(last, call)

    return allocate


def _quantized(
    x: Tensor, divisor: float, min_scale: float, low: int, high: int, scale_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    scale = (x.abs().amax(-1, keepdim=True) / divisor).clamp(min=min_scale).to(scale_dtype or torch.float32)
    steps = (x / scale.to(x.dtype)).nan_to_num(0.0)  # a row of zeros has no scale
    return steps.round().clamp(low, high).to(torch.int8), scale


@fused_op(_allocate)
def quantize(
    x: Tensor,
    divisor: float = 127.0,
    min_scale: float = 0.0,
    low: int = -128,
    high: int = 127,
    scale_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `clamp(round(x / scale), low, high)` in int8 and the scale, both as `a8w8` takes them.

    Each row's scale is `max(amax(|x|) / divisor, min_scale)`, by default in float32.
    """
    return _quantized(x.to(working_dtype(x)), divisor, min_scale, low, high, scale_dtype)


@fused_op(_allocate_after("glu"))
def glu_int8(
    gate: Tensor,
    up: Tensor,
    activation: str = "silu",
    slope: float = 1.0,
    gate_limit: float | None = None,
    up_limit: float | None = None,
    up_offset: float = 0.0,
    divisor: float = 127.0,
    min_scale: float = 0.0,
    low: int = -128,
    high: int = 127,
    scale_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`quantize(glu(...))`, with no rounding between them."""
    result = _glu.gated(gate, up, activation, slope, gate_limit, up_limit, up_offset)
    return _quantized(result, divisor, min_scale, low, high, scale_dtype)


@fused_op(_allocate_after("adaln"))
def adaln_int8(
    x: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    norm: str = "layer",
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    scale_offset: float = 1.0,
    index: Tensor | None = None,
    dynamic_eps: Tensor | None = None,
    divisor: float = 127.0,
    min_scale: float = 0.0,
    low: int = -128,
    high: int = 127,
    scale_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`quantize(adaln(...))`, with no rounding between them."""
    wide = working_dtype(x, scale, shift, weight, bias)
    result = OPS["adaln"].reference(x, scale, shift, norm, weight, bias, eps, scale_offset, index, dynamic_eps, wide)
    return _quantized(result, divisor, min_scale, low, high, scale_dtype)


@fused_op(_allocate_after("residual_adaln"))
def residual_adaln_int8(
    residual: Tensor,
    gate: Tensor | None,
    branch: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    norm: str = "layer",
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    scale_offset: float = 1.0,
    index: Tensor | None = None,
    gate_index: Tensor | None = None,
    dynamic_eps: Tensor | None = None,
    sum_dtype: torch.dtype | None = None,
    divisor: float = 127.0,
    min_scale: float = 0.0,
    low: int = -128,
    high: int = 127,
    scale_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the sum of `residual_adaln`, and the `quantize` of its norm."""
    wide = working_dtype(residual, gate, branch, scale, shift, weight, bias)
    options = norm, weight, bias, eps, scale_offset, index, gate_index, dynamic_eps, sum_dtype, wide
    total, result = OPS["residual_adaln"].reference(residual, gate, branch, scale, shift, *options)
    return total, *_quantized(result, divisor, min_scale, low, high, scale_dtype)
