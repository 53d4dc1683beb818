"""Launch plans for the two ops that run on the norm kernel."""

from typing import Any

from torch import Tensor

from fusewright._sizes import count
from fusewright.kernels import launch, tuning
from fusewright.kernels.triton.norm import fusewright_norm

_MAX_WIDTH = 32768  # a wider row no longer fits in registers


def plan_adaln(out: Tensor, call: Any) -> list[launch.Launch]:
    return [_plan("adaln", call, out, None, call.x, None, None, None)]


def plan_residual_adaln(outputs: tuple[Tensor, Tensor], call: Any) -> list[launch.Launch]:
    total, out = outputs
    return [_plan("residual_adaln", call, out, total, call.residual, call.gate, call.branch, call.gate_index)]


def _plan(
    table: str,
    call: Any,
    out: Tensor,
    sum_out: Tensor | None,
    x: Tensor,
    gate: Tensor | None,
    branch: Tensor | None,
    gate_index: Tensor | None,
) -> launch.Launch:
    width = launch.constant(out.shape[-1])
    if not 0 < width <= _MAX_WIDTH:
        raise launch.UnsupportedError(f"the norm kernel holds rows of 1 to {_MAX_WIDTH} channels, not {width}")
    operands = {
        "x": (x, None),
        "branch": (branch, None),
        "gate": (gate, "gate_index"),
        "weight": (call.weight, None),
        "bias": (call.bias, None),
        "scale": (call.scale, "index"),
        "shift": (call.shift, "index"),
    }
    for operand, _ in operands.values():
        if operand is not None and operand.ndim:
            launch.constant(operand.shape[-1])  # a chunk's offset is written in the same symbols as its width
    arguments = launch.row_arguments(out.shape, operands, index=call.index, gate_index=gate_index)

    tile = tuning.tile(table, out.device, count(out.shape[:-1]))
    rows, warps = tile.fit(width)
    block = min(launch.power_of_two_above(width), max(warps * tuning.WARP * launch.VECTOR // rows, launch.VECTOR))
    arguments |= {"out": out, "sum_out": sum_out, "dynamic_eps": call.dynamic_eps}
    arguments |= {"EPS": call.eps, "EPS_ON_DEVICE": launch.is_on_device(call.dynamic_eps, out.device)}
    arguments |= {"SCALE_OFFSET": call.scale_offset, "CENTER": call.norm == "layer"}
    arguments |= {"WIDTH": width, "ROWS": rows, "BLOCK": block}
    return launch.Launch(fusewright_norm, launch.blocks(arguments["rows"], rows), warps, arguments, ("out", "sum_out"))
