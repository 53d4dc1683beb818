"""The two products of a low-rank adapter, with many rows. A vendor's matmul runs them, so they are in no skeleton."""

from __future__ import annotations

import dataclasses
from typing import ClassVar

from torch import Tensor

from fusewright.ops.stages.linear import check_weight
from fusewright.ops.stages.operands import Described, check_operand, without_autocast
from fusewright.ops.stages.stage import Operand, Stage


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter(Stage):
    activations: ClassVar[tuple[str, ...]] = ()
    skeletons = ()

    x: Operand
    weight: Operand

    def axes(self) -> tuple[int, ...]:
        return (-2, -1)


@dataclasses.dataclass(frozen=True, eq=False)
class Stacked(Adapter):
    """`x @ weight.T`, where the weight is those of several adapters, of these `ranks`."""

    raw = ("x", "weight")

    ranks: tuple[int, ...]

    def compute(self, x: Tensor, weight: Tensor) -> Tensor:
        with without_autocast(x.device.type):
            return x @ weight.T

    def describe(self, x: Tensor, weight: Tensor) -> Described:
        check_weight("weight", weight, x)
        return Described([*x.shape[:-1], weight.shape[0]], x.dtype, x.device)


@dataclasses.dataclass(frozen=True, eq=False)
class Accumulated(Adapter):
    """`total + gain * x @ weight.T`, rounded once."""

    raw = ("x", "weight", "total")

    total: Operand
    gain: float

    def compute(self, x: Tensor, weight: Tensor, total: Tensor) -> Tensor:
        with without_autocast(x.device.type):
            return total.addmm(x, weight.T, alpha=self.gain)

    def describe(self, x: Tensor, weight: Tensor, total: Tensor) -> Described:
        check_weight("weight", weight, x)
        check_operand("total", total, result := Described([*x.shape[:-1], weight.shape[0]], x.dtype, x.device))
        return result
