from __future__ import annotations

import dataclasses
import itertools
from typing import Any

from fusewright.common.sizes import hint
from fusewright.kernels.operations import OPERATIONS, ROUNDINGS
from fusewright.kernels.terms import apply
from fusewright.ops.stages.operands import Described, check_choice, check_operand
from fusewright.ops.stages.stage import EXPERTS, MATMUL, ROTARY, ROUTER, ROWS, Operand, Stage, Stock, flat

__all__ = ["OPERATIONS", "ROUNDINGS", "Pointwise"]


@dataclasses.dataclass(frozen=True, eq=False)
class Pointwise(Stage):
    """One of `OPERATIONS`, on tensors and numbers. Nested, these are any pointwise expression."""

    activations = ("inputs",)
    skeletons = (ROWS, ROTARY, MATMUL, EXPERTS, ROUTER)

    operation: str
    inputs: tuple[Operand, ...]

    def compute(self, inputs: tuple[Any, ...]) -> Any:
        return apply(self.operation, *inputs)

    def describe(self, inputs: tuple[Any, ...]) -> Described:
        check_choice("operation", self.operation, OPERATIONS)
        tensors = flat(inputs)
        columns = itertools.zip_longest(*(reversed(x.shape) for x in tensors), fillvalue=1)
        shape = [next((size for size in sizes if hint(size) != 1), sizes[0]) for sizes in columns][::-1]
        result = Described(shape or [1], tensors[0].dtype, tensors[0].device)
        for x in tensors:
            check_operand(f"an operand of {self.operation}", x, result)
        return result._replace(shape=shape)

    def stock(self, result: Described) -> Stock | None:
        """On 16-bit tensors, Inductor's `erf` takes longer than the memory does."""
        return Stock(1.4) if self.operation == "gelu" and result.dtype.itemsize == 2 else None
