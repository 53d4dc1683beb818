from __future__ import annotations

import dataclasses
from typing import Any

from fusewright.ops.stages.gather import Gather
from fusewright.ops.stages.operands import Described
from fusewright.ops.stages.stage import EXPERTS, MATMUL, ROTARY, ROWS, Operand, Stage, Stock


@dataclasses.dataclass(frozen=True, eq=False)
class Gate(Stage):
    """`residual + gate * branch`, or with no gate a plain sum."""

    activations = ("residual", "branch")
    tables = ("gate",)
    skeletons = (ROWS, ROTARY, MATMUL, EXPERTS)

    residual: Operand
    gate: Operand | None
    branch: Operand

    def compute(self, residual: Any, gate: Any, branch: Any) -> Any:
        return residual + (branch if gate is None else gate * branch)

    def tuning_table(self) -> str:
        return "residual_gate"

    def stock(self, result: Described) -> Stock | None:
        return Stock(1.15) if isinstance(self.gate, Gather) else None
