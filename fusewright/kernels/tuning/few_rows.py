"""How a floating-point matmul of few rows is divided among programs."""

from __future__ import annotations

from typing import NamedTuple

from fusewright.kernels.launch import power_of_two_above
from fusewright.kernels.targets import Family
from fusewright.kernels.tuning.matmul import MatmulTile, Problem


class Division(NamedTuple):
    tile: MatmulTile
    splits: int = 1  # of the depth
    has_prologue: bool = False  # whether each program computes x, or else a launch before them does


def divided(problem: Problem, given: MatmulTile, units: int, family: Family, is_one_row: bool) -> Division:
    if is_one_row:
        return Division(MatmulTile(1, 4, min(1024, power_of_two_above(problem.depth)), num_stages=1), 1, True)
    return Division(given.fitted(problem, units, family), 2, True)
