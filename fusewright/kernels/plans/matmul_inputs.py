"""How a matmul's kernel gets its operands: as matrices, or x from a prologue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.common.errors import UnsupportedError
from fusewright.common.sizes import Size, same
from fusewright.kernels import strides, terms
from fusewright.kernels.source import pure_function
from fusewright.kernels.terms import Load, Mean, Term


def prologue(x: Term, shape: Sequence[Size], device: torch.device) -> dict[str, Any] | None:
    """The arguments with which each program computes the one row of x, if it is only pointwise work and means."""
    everything = terms.in_order([x])
    if not all(term.code or isinstance(term, Load | Mean) for term in everything):
        return None
    loads, means = terms.of_kind(Load, [x]), terms.of_kind(Mean, [x])
    parameters: dict[str, Sequence[Term]] = {"values": loads, "known": means}
    operands, reads = read(loads, shape, device)
    summands = tuple(pure_function(mean.args[0], parameters) for mean in means)
    return {"x": operands, "PROLOGUE": (reads, summands, pure_function(x, parameters))}


def read(loads: Sequence[Load], shape: Sequence[Size], device: torch.device) -> tuple[Any, Any]:
    """The operands of `load_values`, and how it reads them."""
    operands = tuple(as_matrix(load.tensor, shape) for load in loads)
    return operands, tuple((x.device == device, not same(down, 0), not same(across, 0)) for x, down, across in operands)


def as_matrix(operand: Tensor, shape: Sequence[Size]) -> tuple[Tensor, Size, Size]:
    """With its strides from row to row, and from column to column."""
    own = strides.strides_over(shape, operand)
    try:
        _, ((down,),) = strides.coalesce(shape, [own], range(len(shape) - 1), 1)
    except UnsupportedError:
        raise UnsupportedError("the rows are not evenly spaced") from None
    return operand, down, own[-1]
