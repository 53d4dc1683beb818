from typing import Any

import torch
from torch import Tensor

from fusewright.ops._define import fused_op
from fusewright.ops._operands import check_activation, check_operand, empty_output, rows, working_dtype


def check_residual(residual: Tensor, gate: Tensor | None, branch: Tensor, index: Tensor | None) -> None:
    check_activation("residual", residual)
    check_operand("gate", gate, residual, index)
    check_operand("branch", branch, residual)


def _allocate(call: Any) -> Tensor:
    check_residual(call.residual, call.gate, call.branch, call.index)
    return empty_output(call.residual, call.out_dtype)


@fused_op(_allocate)
def residual_gate(
    residual: Tensor, gate: Tensor, branch: Tensor, index: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """`residual + gate * branch`.

    The gate broadcasts against the residual, or is `[rows, width]` with an `index` that broadcasts against
    `residual.shape[:-1]`.
    """
    total = add_branch(residual, gate, branch, index, working_dtype(residual, gate, branch))
    return total.to(out_dtype or residual.dtype)


def add_branch(
    residual: Tensor, gate: Tensor | None, branch: Tensor, index: Tensor | None, dtype: torch.dtype
) -> Tensor:
    branch = branch.to(dtype)
    return residual.to(dtype) + (branch if gate is None else rows(gate, index, dtype) * branch)
