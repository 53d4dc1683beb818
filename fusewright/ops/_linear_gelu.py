from typing import Any

from torch import Tensor
from torch.nn import functional

from fusewright._sizes import hint
from fusewright.ops._define import fused_op
from fusewright.ops._operands import check_activation


def _allocate(call: Any) -> Tensor:
    x, weight, bias = call.x, call.weight, call.bias
    check_activation("x", x)
    shapes = [[hint(size) for size in tensor.shape] for tensor in (x, weight, bias)]
    if len(shapes[2]) != 1 or shapes[1] != [shapes[2][0], shapes[0][-1]]:
        raise ValueError(f"x, weight and bias must be [..., K], [N, K] and [N], not {', '.join(map(str, shapes))}")
    if any((tensor.dtype, tensor.device) != (x.dtype, x.device) for tensor in (weight, bias)):
        raise ValueError(f"weight and bias must be {x.dtype} on {x.device}, like x")
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


@fused_op(_allocate)
def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`gelu(x @ weight.T + bias)`, with the tanh approximation."""
    rows = x.unsqueeze(0).flatten(0, -2)  # torch 2.11 cannot trace the gradient of `linear` here
    return functional.gelu(bias.addmm(rows, weight.T), approximate="tanh").view(*x.shape[:-1], weight.shape[0])
