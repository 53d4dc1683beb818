"""The tile of a matmul."""

from __future__ import annotations

import dataclasses

from fusewright.kernels.launch import blocks, power_of_two_above

_SMALLEST, _SHALLOWEST = 16, 32  # that the matrix instructions take
_FAST_ROWS = 64
_DEEPEST_BYTES = 512


@dataclasses.dataclass(frozen=True)
class MatmulTile:
    """The fields are a table's keys, in lower case. The last three are options of Triton's AMD compiler."""

    block_size_m: int = 32
    block_size_n: int = 64
    block_size_k: int = 64
    group_size_m: int = 8
    num_warps: int = 4
    num_stages: int = 2
    waves_per_eu: int | None = None
    matrix_instr_nonkdim: int | None = None
    kpack: int | None = None

    def fitted(self, problem: Problem, units: int, shared_memory: int) -> MatmulTile:
        """A table's tile is for a wide weight, with several programs on each compute unit.

        For a narrow weight it shrinks until most units have a program. One that has a unit to itself loads deeper.
        """
        m, n = (max(size, _SMALLEST) for size in (self.block_size_m, self.block_size_n))
        while 2 * problem.programs(m, n) <= units and (m > _FAST_ROWS or n > _SMALLEST):
            m, n = (m // 2, n) if m > _FAST_ROWS else (m, n // 2)
        if n < _FAST_ROWS <= self.block_size_n:  # one side must be this tall, even if most of its rows are masked
            m = _FAST_ROWS
        k = max(self.block_size_k, _DEEPEST_BYTES // problem.itemsize * (problem.programs(m, n) <= units))
        k, stages = max(min(k, power_of_two_above(problem.depth)), _SHALLOWEST), self.num_stages
        while (m + problem.weights * n) * k * problem.itemsize * stages > shared_memory and stages > 1:
            k, stages = (k // 2, stages) if k > _SHALLOWEST else (k, stages - 1)
        return dataclasses.replace(self, block_size_m=m, block_size_n=n, block_size_k=k, num_stages=stages)


@dataclasses.dataclass(frozen=True)
class Problem:
    rows: int
    columns: int
    depth: int
    itemsize: int
    weights: int  # that a program reads side by side

    def programs(self, block_m: int, block_n: int) -> int:
        return blocks(self.rows, block_m) * blocks(self.columns, block_n)
