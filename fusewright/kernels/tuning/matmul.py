"""The tile of a matmul."""

from __future__ import annotations

import dataclasses

from fusewright.kernels.launch import blocks, power_of_two_above
from fusewright.kernels.targets import Family

_SMALLEST, _SHALLOWEST = 16, 32  # that the matrix instructions take
_FAST_ROWS = 64
_DEEPEST_BYTES = 512
_PADDED = 17 / 16
_SUMS_PER_LANE = 1024  # half the registers of a compute unit


@dataclasses.dataclass(frozen=True)
class MatmulTile:
    """The numbers are a table's keys, in lower case. The last three are options of Triton's AMD compiler."""

    block_size_m: int = 32
    block_size_n: int = 64
    block_size_k: int = 64
    group_size_m: int = 8
    num_warps: int = 4
    num_stages: int = 2
    waves_per_eu: int | None = None
    matrix_instr_nonkdim: int | None = None
    kpack: int | None = None
    is_for_one_shape: bool = False

    def fitted(self, problem: Problem, units: int, family: Family) -> MatmulTile:
        """Suits the tile to the weight, and cuts it until the card holds it."""
        m, n = (max(size, _SMALLEST) for size in (self.block_size_m, self.block_size_n))
        while not problem.sums_fit(m, n, family):
            m, n = _halved(m, n)
        m, n, k = (m, n, self.block_size_k) if self.is_for_one_shape else self._spread(m, n, problem, units)
        k, stages = max(min(k, power_of_two_above(problem.depth)), _SHALLOWEST), max(self.num_stages, 1)
        while not problem.operands_fit(m, n, k, stages, family):
            if k > _SHALLOWEST:
                k //= 2
            elif stages > 1:
                stages -= 1
            else:
                m, n = _halved(m, n)
        return dataclasses.replace(self, block_size_m=m, block_size_n=n, block_size_k=k, num_stages=stages)

    def _spread(self, m: int, n: int, problem: Problem, units: int) -> tuple[int, int, int]:
        """A table's tile is for a wide weight, with several programs on each compute unit.

        For a narrow weight it shrinks until most units have a program. One that has a unit to itself loads deeper.
        """
        while 2 * problem.programs(m, n) <= units and (m > _FAST_ROWS or n > _SMALLEST):
            m, n = (m // 2, n) if m > _FAST_ROWS else (m, n // 2)
        if n < _FAST_ROWS <= self.block_size_n:  # one side must be this tall, even if most of its rows are masked
            m = _FAST_ROWS
        return m, n, max(self.block_size_k, _DEEPEST_BYTES // problem.itemsize * (problem.programs(m, n) <= units))


@dataclasses.dataclass(frozen=True)
class Problem:
    rows: int
    columns: int
    depth: int
    itemsize: int
    out_itemsize: int
    weights: int  # that a program reads side by side
    is_transposed: bool = False  # whether a weight's columns lie side by side, and not its depth

    def programs(self, block_m: int, block_n: int) -> int:
        return blocks(self.rows, block_m) * blocks(self.columns, block_n)

    def sums_fit(self, block_m: int, block_n: int, family: Family) -> bool:
        """They are held in registers or tensor memory, and pass through shared memory on their way out."""
        sums = block_m * block_n
        are_held = self.weights * sums <= _SUMS_PER_LANE * family.warp_size
        return are_held and sums * self.out_itemsize <= family.shared_bytes

    def operands_fit(self, block_m: int, block_n: int, block_k: int, stages: int, family: Family) -> bool:
        if family.has_tensor_memory and block_k * self.itemsize > _DEEPEST_BYTES:  # one may be put beside the sums
            return False
        staged = (block_m + self.weights * block_n) * block_k * self.itemsize * stages
        return staged * (_PADDED if family.pads_operands else 1) <= family.shared_bytes


def _halved(m: int, n: int) -> tuple[int, int]:
    return (m // 2, n) if m >= n else (m, n // 2)
