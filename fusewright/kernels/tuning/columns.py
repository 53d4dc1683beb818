"""How a kernel that sums down the rows is divided among programs."""

from __future__ import annotations

from typing import NamedTuple

from fusewright.kernels.launch import VECTOR, blocks, power_of_two_above
from fusewright.kernels.targets import Family

MOST_LANES = 8192  # of a row that is held, beside its running sums
MOST_SUMS = 5 * 4096  # running sums in one program, counted over its lanes

_WARPS, _MOST_PER_THREAD = 4, 24
_NARROW_PROGRAMS, _WIDEST_FOR_TWO = 4, 2048  # on each compute unit
_STAGES = 3


class Walk(NamedTuple):
    rows: int
    block: int
    held: int  # blocks side by side
    warps: int
    programs_per_unit: int
    stages: int = 1  # with more, the next rows are on their way into shared memory


def walk(width: int, holds_rows: bool, lane_bytes: int, family: Family) -> Walk:
    """More programs hide more latency, but each leaves a row of sums to be written and read back.

    `lane_bytes` is what the kernel loads for one lane of one row.
    """
    vectors = _WARPS * family.warp_size * VECTOR
    if width <= vectors or not holds_rows:
        block = min(power_of_two_above(width), vectors // (1 if holds_rows else 4))
        narrow = Walk(2 * vectors // block, block, 1, _WARPS, _NARROW_PROGRAMS)
        return narrow if holds_rows else _loading_ahead(narrow, lane_bytes, family)
    warps = max(power_of_two_above(blocks(width, family.warp_size * _MOST_PER_THREAD)), _WARPS)
    block = warps * family.warp_size * VECTOR
    block //= 1 + (0 < width % block <= block // 2)
    wide = Walk(1, block, blocks(width, block), warps, 2 if width <= _WIDEST_FOR_TWO else 1)
    return _loading_ahead(wide, lane_bytes, family)


def _loading_ahead(given: Walk, lane_bytes: int, family: Family) -> Walk:
    each = given.rows * given.block * given.held * lane_bytes * given.programs_per_unit
    fitting = 1 + family.shared_bytes * 7 // 8 // each  # the reductions need some too
    return given._replace(stages=min(fitting, _STAGES) if family.vendor == "nvidia" else 1)
