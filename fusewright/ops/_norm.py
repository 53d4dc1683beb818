"""The norm that the adaLN ops and `qk_rope` share."""

import torch
from torch import Tensor

from fusewright.ops._operands import check_choice, check_operand


def normalize(
    x: Tensor,
    norm: str,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dynamic_eps: Tensor | None,
    dims: tuple[int, ...] = (-1,),
) -> Tensor:
    if norm == "layer":
        x = x - x.mean(dims, keepdim=True)
    variance = x.square().mean(dims, keepdim=True) + eps
    if dynamic_eps is not None:
        variance = variance + dynamic_eps.to(x.dtype)
    x = x * torch.rsqrt(variance)
    if weight is not None:
        x = x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def check_norm(x: Tensor, norm: str, weight: Tensor | None, bias: Tensor | None, dynamic_eps: Tensor | None) -> None:
    check_choice("norm", norm, ("layer", "rms"))
    check_operand("weight", weight, x)
    check_operand("bias", bias, x)
    if dynamic_eps is not None and dynamic_eps.ndim:
        raise ValueError(f"dynamic_eps must have no axes, not shape {list(dynamic_eps.shape)}")
