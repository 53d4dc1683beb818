"""How a matmul's kernel gets its operands: as matrices, or x from a prologue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.common.errors import UnsupportedError
from fusewright.common.sizes import Size, same
from fusewright.kernels import strides, terms
from fusewright.kernels.launch import power_of_two_above
from fusewright.kernels.source import pure_function
from fusewright.kernels.terms import Load, Mean, Term


class Prologue:
    """Computes x in each program. It serves pointwise work and means along a row."""

    def __init__(self, x: Term, shape: Sequence[Size], device: torch.device) -> None:
        everything = terms.in_order([x])
        self._x, self._depth = x, shape[-1]
        self._loads = [term for term in everything if isinstance(term, Load)]
        self._means = [term for term in everything if isinstance(term, Mean)]
        if not all(term.code or isinstance(term, Load | Mean) for term in everything):
            raise UnsupportedError("only pointwise work and means can come before a matmul")
        self._operands, self._reads = read(self._loads, shape, device)

    def arguments(self, swept: int) -> dict[str, Any]:
        parameters = {"values": self._loads, "known": self._means}
        means = tuple(pure_function(mean.args[0], parameters) for mean in self._means)
        swept = min(swept, power_of_two_above(strides.constant(self._depth)))
        return {"x": self._operands, "PROLOGUE": (self._reads, means, pure_function(self._x, parameters), swept)}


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
