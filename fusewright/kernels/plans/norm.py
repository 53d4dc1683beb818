"""Launch plans for the kernels that hold whole rows: the norms, and quantisation.

An op that ends in a quantisation has two outputs in the place of its last: the integers and their scale.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusewright._sizes import count
from fusewright.kernels import launch, tuning
from fusewright.kernels.plans.pointwise import GLU_OPTIONS
from fusewright.kernels.triton.norm import fusewright_norm
from fusewright.kernels.triton.quantize import fusewright_quantize

_MAX_WIDTH = 32768  # a wider row no longer fits in registers
_INT8_OPTIONS = ("divisor", "min_scale", "low", "high")


def plan_adaln(outputs: Tensor | Sequence[Tensor], call: Any) -> list[launch.Launch]:
    return [_plan_norm("adaln", call, [outputs] if isinstance(outputs, Tensor) else outputs, None, call.x)]


def plan_residual_adaln(outputs: Sequence[Tensor], call: Any) -> list[launch.Launch]:
    total, *normed = outputs
    return [_plan_norm("residual_adaln", call, normed, total, call.residual, call.gate, call.branch, call.gate_index)]


def plan_quantize(outputs: Sequence[Tensor], call: Any) -> list[launch.Launch]:
    x, up = (call.gate, call.up) if hasattr(call, "up") else (call.x, None)
    arguments = _walk_rows(outputs[0], {"x": (x, None), "up": (up, None)}) | launch.options(call, GLU_OPTIONS)
    return [_tiled(fusewright_quantize, "quantize", call, outputs, arguments)]


def _plan_norm(
    table: str,
    call: Any,
    outputs: Sequence[Tensor],
    sum_out: Tensor | None,
    x: Tensor,
    gate: Tensor | None = None,
    branch: Tensor | None = None,
    gate_index: Tensor | None = None,
) -> launch.Launch:
    operands = {
        "x": (x, None),
        "branch": (branch, None),
        "gate": (gate, "gate_index"),
        "weight": (call.weight, None),
        "bias": (call.bias, None),
        "scale": (call.scale, "index"),
        "shift": (call.shift, "index"),
    }
    arguments = _walk_rows(outputs[0], operands, index=call.index, gate_index=gate_index)
    arguments |= {"sum_out": sum_out, "dynamic_eps": call.dynamic_eps}
    arguments |= {"EPS": call.eps, "EPS_ON_DEVICE": launch.is_on_device(call.dynamic_eps, x.device)}
    arguments |= {"SCALE_OFFSET": call.scale_offset, "CENTER": call.norm == "layer"}
    return _tiled(fusewright_norm, table, call, outputs, arguments)


def _walk_rows(out: Tensor, operands: dict[str, Any], **indices: Any) -> dict[str, Any]:
    width = launch.constant(out.shape[-1])
    if not 0 < width <= _MAX_WIDTH:
        raise launch.UnsupportedError(f"the kernel holds rows of 1 to {_MAX_WIDTH} channels, not {width}")
    for operand, _ in operands.values():
        if operand is not None and operand.ndim:
            launch.constant(operand.shape[-1])  # a chunk's offset is written in the same symbols as its width
    return launch.row_arguments(out.shape, operands, **indices) | {"WIDTH": width}


def _tiled(kernel: Any, table: str, call: Any, outputs: Sequence[Tensor], arguments: dict[str, Any]) -> launch.Launch:
    (out, out_scale, *_), width = (*outputs, None), arguments["WIDTH"]
    tile = tuning.tile(table, outputs[0].device, count(outputs[0].shape[:-1]))
    rows, warps = tile.fit(width)
    block = min(launch.power_of_two_above(width), max(warps * tile.warp_size * launch.VECTOR // rows, launch.VECTOR))
    arguments |= {"out": out, "out_scale": out_scale, "ROWS": rows, "BLOCK": block} | launch.options(
        call, _INT8_OPTIONS
    )
    return launch.Launch(
        kernel, launch.blocks(arguments["rows"], rows), warps, arguments, ("out", "out_scale", "sum_out")
    )
