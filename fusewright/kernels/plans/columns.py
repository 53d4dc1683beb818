"""Launch plans for a row kernel that also sums down the rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.common.errors import UnsupportedError
from fusewright.common.sizes import Size, hint, same
from fusewright.kernels import strides, targets
from fusewright.kernels.launch import VECTOR, Constant, Launch, Written, blocks, power_of_two_above
from fusewright.kernels.plans.row_operands import RowOperands
from fusewright.kernels.plans.row_steps import Steps
from fusewright.kernels.terms import Load, Write
from fusewright.kernels.triton.columns import fusewright_columns, fusewright_totals
from fusewright.kernels.tuning import columns

_TOTALLED, _TOTALLED_LANES, _TOTAL_WARPS = 4096, 16, 8  # partial sums at a time; a sector or two from each row


def plan(writes: Sequence[Write], sums: Sequence[Write]) -> list[Launch]:
    if not writes:
        raise UnsupportedError("the kernel sums down the rows only while it writes them")
    summands: list[Any] = [own.value.args[0] for own in sums]
    given = RowOperands(writes, summands)
    device, width, outer = writes[0].out.device, strides.constant(given.width), writes[0].out.shape[:-1]
    if given.reduces and (width > columns.MOST_LANES or width * len(sums) > columns.MOST_SUMS):
        raise UnsupportedError(f"a program cannot hold {len(sums)} sums beside a row of {width} channels")
    kept = [_kept_axes(own.out, outer, width) for own in sums]
    groups, rows = math.prod(outer[: max(kept)]), math.prod(outer[max(kept) :])

    lane_bytes = sum(own.tensor.element_size() for own in given.places if isinstance(own, Load) and own.is_per_lane)
    walk = columns.walk(width, given.reduces, lane_bytes, targets.target_of(device).family)
    across = blocks(width, walk.held * walk.block)
    wanted = targets.compute_units(device) * walk.programs_per_unit // max(hint(groups) * across, 1)
    parts = max(min(wanted, blocks(hint(rows), walk.rows)) if isinstance(rows, int) else wanted, 1)
    partials = [own.out.new_empty((groups * parts * width,), dtype=torch.float32) for own in sums]

    align = strides.alignment(given.strides)
    # No element is loaded by two threads here. So a write in place needs no barrier, which would stop loading ahead.
    steps = Steps(
        [write._replace(is_in_place=False) for write in writes], given.places, align, holds=True, summands=summands
    )
    walking = given.arguments | steps.slots() | {"partials": tuple(map(Written, partials)), "rows": rows}
    walking |= {"width": Constant(width), "PARTS": parts, "ROWS": walk.rows, "BLOCK": walk.block, "BLOCKS": walk.held}
    walking |= {"STAGES": walk.stages}

    counts = [math.prod(outer[:axes]) for axes in kept]
    each = [math.prod(outer[axes : max(kept)]) * parts for axes in kept]
    at_a_time = min(power_of_two_above(max(map(hint, each))), _TOTALLED // _TOTALLED_LANES)
    adding = {"partials": tuple(partials), "outputs": tuple(Written(own.out) for own in sums), "width": Constant(width)}
    adding |= {"counts": tuple(counts), "parts": tuple(each), "PARTS": at_a_time, "BLOCK": _TOTALLED_LANES}
    return [
        Launch(fusewright_columns, groups * parts * across, walk.warps, walking, align == VECTOR),
        Launch(fusewright_totals, sum(counts) * blocks(width, _TOTALLED_LANES), _TOTAL_WARPS, adding),
    ]


def _kept_axes(out: Tensor, outer: Sequence[Size], width: int) -> int:
    """How many of the first axes a sum keeps."""
    kept = max((axis + 1 for axis, size in enumerate(out.shape[:-1]) if not same(size, 1)), default=0)
    if out.ndim != len(outer) + 1 or hint(out.shape[-1]) != width or not all(map(same, out.shape, outer[:kept])):
        raise UnsupportedError("the kernel sums only over rows that follow each other")
    return kept
