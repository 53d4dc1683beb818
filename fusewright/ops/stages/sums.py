"""The two sums of a backward pass: along each row, as in a norm's gradient, and down the rows, as in a weight's."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor

from fusewright.kernels.terms import DownRows, Term
from fusewright.kernels.tuning.columns import MOST_SUMS
from fusewright.ops.stages.operands import Described, check_activation
from fusewright.ops.stages.stage import ROUTER, ROWS, Operand, Stage

__all__ = ["MOST_SUMS", "ColumnSum", "RowSum"]


@dataclasses.dataclass(frozen=True, eq=False)
class RowSum(Stage):
    reduces = True
    skeletons = (ROWS, ROUTER)

    x: Operand

    def compute(self, x: Any) -> Any:
        return x.sum(-1, keepdim=True)

    def describe(self, x: Any) -> Described:
        check_activation("x", x)
        return Described([*x.shape[:-1], 1], x.dtype, x.device)

    def tuning_table(self) -> str:
        return "residual_adaln"


@dataclasses.dataclass(frozen=True, eq=False)
class ColumnSum(Stage):
    """Over some outer axes, which stay with size 1. A kernel can store it, but compute nothing from it."""

    x: Operand
    summed: tuple[int, ...]

    def compute(self, x: Tensor) -> Tensor:
        return x.sum(self.summed, keepdim=True)

    def on_device(self, x: Term) -> Term:
        return DownRows("", (x,), True)

    def describe(self, x: Any) -> Described:
        check_activation("x", x)
        if not self.summed or not all(-x.ndim <= axis < x.ndim - 1 and axis != -1 for axis in self.summed):
            raise ValueError(f"cannot sum the rows of a tensor with {x.ndim} axes over the axes {self.summed}")
        summed = {axis % x.ndim for axis in self.summed}
        return Described([1 if axis in summed else size for axis, size in enumerate(x.shape)], x.dtype, x.device)

    def axes(self) -> tuple[int, ...]:
        return *self.summed, -1

    def over(self, axes: tuple[int, ...]) -> Stage | None:
        return dataclasses.replace(self, summed=axes[:-1]) if axes[-1] == -1 else None
