"""Launch plans for GLU and the residual gate."""

from typing import Any

from torch import Tensor

from fusewright._sizes import count, hint
from fusewright.kernels import launch, tuning
from fusewright.kernels.triton.pointwise import fusewright_glu, fusewright_residual_gate

GLU_OPTIONS = ("activation", "slope", "gate_limit", "up_limit", "up_offset")


def plan_glu(out: Tensor, call: Any) -> list[launch.Launch]:
    arguments = launch.row_arguments(out.shape, {"gate": (call.gate, None), "up": (call.up, None)})
    return [_tiled(fusewright_glu, "glu", out, arguments | launch.options(call, GLU_OPTIONS))]


def plan_residual_gate(out: Tensor, call: Any) -> list[launch.Launch]:
    operands = {"residual": (call.residual, None), "gate": (call.gate, "index"), "branch": (call.branch, None)}
    arguments = launch.row_arguments(out.shape, operands, index=call.index)
    return [_tiled(fusewright_residual_gate, "residual_gate", out, arguments)]


def _tiled(kernel: Any, table: str, out: Tensor, arguments: dict[str, Any]) -> launch.Launch:
    width = out.shape[-1]
    tile = tuning.tile(table, out.device, count(out.shape[:-1]))
    block = min(tile.elements, launch.power_of_two_above(hint(width)))
    rows = tile.elements // block
    programs = launch.blocks(arguments["rows"], rows) * launch.blocks(width, block)
    arguments |= {"out": out, "width": width, "ROWS": rows, "BLOCK": block}
    return launch.Launch(kernel, programs, tile.num_warps, arguments, ("out",))
