from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor

from fusewright.common.sizes import hint
from fusewright.kernels import strides
from fusewright.kernels.terms import InRuns, Term, code, loaded
from fusewright.ops.stages.operands import Described, check_activation, check_operand
from fusewright.ops.stages.rotate import Rotate
from fusewright.ops.stages.stage import Operand, Stage


@dataclasses.dataclass(frozen=True, eq=False)
class RotateRuns(Stage):
    """`Rotate` for the row skeleton, of each run of as many lanes as the tables have. A row may hold several heads."""

    in_memory = ("x", "cos", "sin")

    x: Operand
    cos: Operand
    sin: Operand
    interleaved: bool = False
    inverse: bool = False

    def compute(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        rotation = Rotate(x, cos, sin, self.interleaved, inverse=self.inverse)
        return rotation.compute(x.unflatten(-1, (-1, cos.shape[-1])), cos.unsqueeze(-2), sin.unsqueeze(-2)).flatten(-2)

    def on_device(self, x: Term, cos: Term, sin: Term) -> Term:
        run = strides.constant(loaded(cos).tensor.shape[-1])
        cos, sin = (InRuns("", (), True, tensor=loaded(table).tensor, run=run) for table in (cos, sin))
        if self.interleaved:
            partner = code("neighbours_turned({0})", x)
        else:  # it is in another thread's registers, but also in the cache
            other_half = InRuns("", (), True, tensor=loaded(x).tensor, run=run, swaps_halves=True)
            partner = code(f"tl.where(lanes % {run} < {run // 2}, {{0}} * -1.0, {{0}})", other_half)
        return x * cos - partner * sin if self.inverse else x * cos + partner * sin

    def describe(self, x: Any, cos: Any, sin: Any) -> Described:
        check_activation("x", x)
        width, (run, other) = hint(x.shape[-1]), (hint(table.shape[-1]) if table.ndim else 0 for table in (cos, sin))
        if run != other or not run or run % 2 or width % run:
            raise ValueError(f"cannot rotate {width} channels in runs, with tables of {run} and {other}")
        for name, table in (("cos", cos), ("sin", sin)):
            check_operand(name, table, x, table.shape[-1])
        return Described.like(x)

    def axes(self) -> tuple[int, ...]:
        return (-1,)
