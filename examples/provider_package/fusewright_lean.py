"""A provider for fusewright: SwiGLU on the CPU, with no temporaries. A real one would launch its kernel in `run`."""

from collections.abc import Callable
from typing import Any

import torch

from fusewright.extend import Provider, UnsupportedError


class Lean(Provider):
    def serves(self, op: str, target: Any) -> bool:
        return op == "glu" and target.device_type == "cpu"

    def prepare(self, op: str, call: Any) -> Callable[[], torch.Tensor]:
        form = call.activation, call.slope, call.gate_limit, call.up_limit, call.up_offset
        if form != ("silu", 1, None, None, 0):
            raise UnsupportedError("lean runs only silu(gate) * up")
        if {call.gate.dtype, call.up.dtype, call.out_dtype or torch.float32} != {torch.float32}:
            raise UnsupportedError("lean runs only float32")

        def run() -> torch.Tensor:
            return torch.nn.functional.silu(call.gate).mul_(call.up)

        return run

    def objection(self, op: str, call: Any, codegen: str) -> str | None:
        return None if codegen == "none" else "Inductor needs one pass over memory, and lean two"
