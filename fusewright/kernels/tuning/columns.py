"""How a kernel that sums down the rows is divided among programs."""

from __future__ import annotations

from typing import NamedTuple

from fusewright.kernels.launch import VECTOR, blocks, power_of_two_above
from fusewright.kernels.targets import Family

MOST_LANES = 8192  # of a row that is held, beside its running sums
MOST_SUMS = 5 * 4096  # running sums in one program, counted over its lanes

_WARPS, _MOST_PER_THREAD = 4, 16
_WARPS_PER_UNIT = 16


class Walk(NamedTuple):
    rows: int
    block: int
    held: int  # blocks side by side
    warps: int
    programs_per_unit: int
    stages: int = 1


def walk(width: int, holds_rows: bool, family: Family) -> Walk:
    """More programs hide more latency, but each leaves a row of sums to be written and read back."""
    vectors = _WARPS * family.warp_size * VECTOR
    if width <= vectors or not holds_rows:
        block = min(power_of_two_above(width), vectors // (1 if holds_rows else 4))
        return Walk(2 * vectors // block, block, 1, _WARPS, _WARPS_PER_UNIT // _WARPS)
    warps = max(power_of_two_above(blocks(width, family.warp_size * _MOST_PER_THREAD)), _WARPS)
    block = warps * family.warp_size * VECTOR
    block //= 1 + (0 < width % block <= block // 2)
    return Walk(1, block, blocks(width, block), warps, max(_WARPS_PER_UNIT // warps, 1))
