from typing import Any

import torch
from torch import Tensor

from fusewright.ops._define import fused_op
from fusewright.ops._linear import check_weight
from fusewright.ops._operands import check_operand, checked_dtype, working_dtype


def _allocate(call: Any) -> Tensor:
    if call.x.dtype != torch.int8 or call.x.ndim == 0:
        raise ValueError(f"x must be an int8 tensor with at least one axis, not {call.x.dtype} {list(call.x.shape)}")
    check_weight("weight", call.weight, call.x)
    out = call.x.new_empty(
        (*call.x.shape[:-1], call.weight.shape[0]), dtype=checked_dtype(call.out_dtype) or torch.bfloat16
    )
    check_operand("x_scale", call.x_scale, out, width=1)
    for name in ("weight_scale", "bias"):
        if (vector := getattr(call, name)) is not None and vector.ndim > 1:
            raise ValueError(f"{name} must be [N] or a scalar, not {list(vector.shape)}")
        check_operand(name, vector, out)
    return out


@fused_op(_allocate)
def a8w8(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor | None,
    weight_scale: Tensor | None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`(x @ weight.T) * x_scale * weight_scale + bias`, for int8 `x[..., K]` and `weight[N, K]`.

    The products are summed exactly, in int32. `x_scale` is `[..., 1]`, `weight_scale` and `bias` are `[N]`, and any
    of them may be a scalar. The result is in bfloat16 by default.
    """
    out_dtype = out_dtype or torch.bfloat16
    # Float64 holds the sums exactly too, and takes any shape on any device, which `_int_mm` does not.
    sums = (x.double() @ weight.double().T).long().int()
    total = sums.to(torch.promote_types(working_dtype(x_scale, weight_scale, bias), out_dtype))
    for scale in (x_scale, weight_scale):
        total = total if scale is None else total * scale.to(total.dtype)
    return (total if bias is None else total + bias.to(total.dtype)).to(out_dtype)
