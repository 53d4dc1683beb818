"""Launch plans for the row skeleton."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusewright.common.errors import UnsupportedError
from fusewright.common.sizes import Size, count, hint, same, same_shape
from fusewright.kernels import strides, terms, tuning
from fusewright.kernels.bets import Bet
from fusewright.kernels.launch import VECTOR, Constant, Launch, blocks, power_of_two_above
from fusewright.kernels.plans import columns
from fusewright.kernels.plans.row_operands import RowOperands
from fusewright.kernels.plans.row_steps import Steps
from fusewright.kernels.terms import DownRows, Term, Write
from fusewright.kernels.triton.rows import fusewright_rows, fusewright_sweeps

_MAX_WIDTH = 32768  # a wider row no longer fits in registers
_SWEPT, _SHORTEST_SWEEP, _SWEEP_WARPS = 1024, 128, 4  # elements at a time, where the width is not known
_ANY_WIDTH_BLOCK = 128


def plan(writes: Sequence[Write], table: str) -> list[Launch]:
    """Writes that share any work share a launch."""
    if sums := [write for write in writes if isinstance(write.value, DownRows)]:
        return columns.plan([write for write in writes if not isinstance(write.value, DownRows)], sums)
    groups: list[tuple[list[Write], set[Term]]] = []
    for write in writes:
        needs = set(terms.in_order([write.value]))
        for own, computed in groups:
            if not computed.isdisjoint(needs) and _fit_one_launch(own[0], write):
                own.append(write)
                computed |= needs
                break
        else:
            groups.append(([write], needs))
    return [launch for own, _ in groups for launch in Rows(own, table).launches()]


def _fit_one_launch(first: Write, second: Write) -> bool:
    (*rows, width), (*other_rows, other) = first.out.shape, second.out.shape
    return same_shape(rows, other_rows) and (same(width, other) or same(width, 1) or same(other, 1))


class Rows:
    """The ways to launch one kernel."""

    def __init__(self, writes: Sequence[Write], table: str) -> None:
        self._writes, self._given, out = writes, RowOperands(writes), writes[0].out
        self._width, self._rows = self._given.width, self._given.rows
        self._tile = tuning.tile(table, out.device, count(out.shape[:-1]))
        self._bet = Bet(self._given.widths, self._given.strides)

    def launches(self) -> list[Launch]:
        if self._given.reduces:
            return self._bet.launches(self._holding_rows(), self.sweeping)
        block = min(self._tile.elements, power_of_two_above(hint(self._width)))
        fast = self._in_tiles(block, self._bet.align)
        return self._bet.launches(fast, lambda: self._in_tiles(min(self._tile.elements, _ANY_WIDTH_BLOCK), 1))

    def sweeping(self) -> Launch:
        block = min(max(power_of_two_above(hint(self._width)), _SHORTEST_SWEEP), _SWEPT)
        rows = _SWEPT // block
        arguments = self._with_steps(1, holds=False) | {"width": self._width, "ROWS": rows, "BLOCK": block}
        return Launch(fusewright_sweeps, blocks(self._rows, rows), _SWEEP_WARPS, arguments, is_vectorised=False)

    def _holding_rows(self) -> Launch:
        for size in self._given.widths:
            strides.check_may_be_constant(size)
        if not 0 < (width := hint(self._width)) <= _MAX_WIDTH:
            raise UnsupportedError(f"the kernel holds rows of 1 to {_MAX_WIDTH} channels, not {width}")
        rows, warps = self._tile.fit(width)
        block = min(power_of_two_above(width), max(warps * self._tile.warp_size * VECTOR // rows, VECTOR))
        return self._holding(Constant(width), rows, block, blocks(width, block), warps, self._bet.align)

    def _in_tiles(self, block: int, align: int) -> Launch:
        return self._holding(self._width, self._tile.elements // block, block, 1, self._tile.num_warps, align)

    def _holding(self, width: Size, rows: int, block: int, held: int, warps: int, align: int) -> Launch:
        tiling = {"width": width, "ROWS": rows, "BLOCK": block, "BLOCKS": held}
        programs = blocks(self._rows, rows) * blocks(width, held * block)
        return Launch(fusewright_rows, programs, warps, self._with_steps(align, holds=True) | tiling, align == VECTOR)

    def _with_steps(self, align: int, holds: bool) -> dict[str, Any]:
        return self._given.arguments | Steps(self._writes, self._given.places, align, holds).slots()
