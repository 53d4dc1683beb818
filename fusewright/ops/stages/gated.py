from __future__ import annotations

import dataclasses
from typing import Any

from fusewright.kernels.terms import apply
from fusewright.ops.stages.operands import Described, check_choice
from fusewright.ops.stages.stage import EXPERTS, MATMUL, ROTARY, ROWS, Operand, Stage

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "sigmoid", "tanh", "relu", "relu2")


@dataclasses.dataclass(frozen=True, eq=False)
class Gated(Stage):
    """`activation(min(gate, gate_limit)) * (clamp(up, -up_limit, up_limit) + up_offset)`"""

    activations = ("gate", "up")
    skeletons = (ROWS, ROTARY, MATMUL, EXPERTS)

    gate: Operand
    up: Operand
    activation: str = "silu"
    slope: float = 1.0  # of the argument of SiLU's sigmoid
    gate_limit: float | None = None
    up_limit: float | None = None
    up_offset: float = 0.0

    def compute(self, gate: Any, up: Any) -> Any:
        if self.gate_limit is not None:
            gate = gate.clamp_max(self.gate_limit)
        if self.up_limit is not None:
            up = up.clamp_min(-self.up_limit).clamp_max(self.up_limit)
        return self._activated(gate) * (up + self.up_offset if self.up_offset else up)

    def _activated(self, gate: Any) -> Any:
        if self.activation == "silu":
            return gate * (gate if self.slope == 1 else gate * self.slope).sigmoid()
        return gate.relu().square() if self.activation == "relu2" else apply(self.activation, gate)

    def describe(self, **operands: Any) -> Described:
        check_choice("activation", self.activation, ACTIVATIONS)
        return super().describe(**operands)

    def tuning_table(self) -> str:
        return "linear_glu" if self.follows(lambda stage: stage.skeletons == (MATMUL,)) else "glu"
