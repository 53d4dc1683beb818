"""How the products of a mixture's experts are divided among programs."""

from __future__ import annotations

from fusewright.kernels.launch import VECTOR, power_of_two_above
from fusewright.kernels.targets import Family
from fusewright.kernels.tuning.matmul import MatmulTile, Problem

_WARPS = 4
_LEAST_ELEMENTS = 4096  # of weights for one program
_FEWEST_ROWS, _MOST_ROWS = 16, 64


def streamed_block(depth: int, family: Family) -> int:
    """Each thread loads one vector of a weight's row at a time."""
    return min(_WARPS * family.warp_size * VECTOR, power_of_two_above(depth))


def for_one_token(problem: Problem, choices: int, family: Family) -> MatmulTile:
    """A program streams a few columns of each of `choices` experts."""
    block = streamed_block(problem.depth, family)
    across = power_of_two_above(_LEAST_ELEMENTS // (problem.weights * choices * problem.depth))
    return MatmulTile(1, min(across, power_of_two_above(problem.columns)), block, num_warps=_WARPS, num_stages=1)


def for_each_expert(problem: Problem, units: int, family: Family) -> MatmulTile:
    """`problem.rows` is an expert's mean number of pairs. One with more than the tile holds reads its weights again."""
    rows = min(max(power_of_two_above(2 * problem.rows), _FEWEST_ROWS), _MOST_ROWS)
    # Loads are longest along the axis that lies side by side.
    columns, depth = (64, 128 // problem.weights) if problem.is_transposed else (64 // problem.weights, 128)
    tile = MatmulTile(rows, columns, depth, num_warps=_WARPS, num_stages=4, is_for_one_shape=True)
    return tile.fitted(problem, units, family)
