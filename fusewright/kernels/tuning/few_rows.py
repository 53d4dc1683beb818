"""How a floating-point matmul of few rows is divided among programs."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from fusewright.kernels.launch import VECTOR, blocks, power_of_two_above
from fusewright.kernels.targets import Family
from fusewright.kernels.tuning.matmul import MatmulTile, Problem

_WARPS = 4
_LEAST_ELEMENTS, _MANY_PROGRAMS = 4096, 2048  # so many programs, each with less work, wait to be started
_ACROSS_IF_LARGE = 4
_ACROSS_TRANSPOSED = 16  # columns that fill a sector of memory
_SHALLOWEST_TO_SPLIT, _SHALLOWEST_SPAN, _MOST_SPLITS = 2048, 512, 8  # joining takes as long as 1024 more of depth
_CHEAPLY_JOINED_ROWS, _SHALLOWEST_FOR_MORE_ROWS = 32, 16384
_LARGE_BYTES = 64 << 20


class Division(NamedTuple):
    tile: MatmulTile
    splits: int = 1  # of the depth


def streams_faster(columns: int, depth: int, itemsize: int) -> bool:
    """Than matrix instructions multiply one row. A large, shallow weight makes too many short programs."""
    return depth >= _LEAST_ELEMENTS or columns * depth * itemsize < _LARGE_BYTES


def for_one_row(problem: Problem, family: Family) -> Division:
    """A program streams a few rows of weights, and each thread loads one vector of each at a time."""
    block = min(_WARPS * family.warp_size * VECTOR, power_of_two_above(problem.depth))
    if problem.is_transposed:
        return Division(MatmulTile(1, _ACROSS_TRANSPOSED, block, num_warps=_WARPS, num_stages=1))
    is_large = problem.depth >= _LEAST_ELEMENTS and problem.programs(1, _ACROSS_IF_LARGE) >= _MANY_PROGRAMS
    across = _ACROSS_IF_LARGE if is_large else max(2 // problem.weights, 1)
    while across * problem.weights * problem.depth < _LEAST_ELEMENTS and problem.programs(1, across) > _MANY_PROGRAMS:
        across *= 2
    return Division(MatmulTile(1, across, block, num_warps=_WARPS, num_stages=1))


def for_a_few_rows(problem: Problem, given: MatmulTile, units: int, family: Family) -> Division:
    """A deep weight with too few columns to give each compute unit a program is split along its depth."""
    whole = dataclasses.replace(given, is_for_one_shape=True).fitted(problem, units, family)
    idle = units // max(problem.programs(whole.block_size_m, whole.block_size_n), 1)
    splits = min(idle, problem.depth // _SHALLOWEST_SPAN, _MOST_SPLITS)
    shallowest = _SHALLOWEST_TO_SPLIT if problem.rows <= _CHEAPLY_JOINED_ROWS else _SHALLOWEST_FOR_MORE_ROWS
    if splits < 2 or problem.depth < shallowest:
        return Division(given.fitted(problem, units, family))
    steps = blocks(problem.depth, whole.block_size_k)
    return Division(whole, blocks(steps, blocks(steps, splits)))  # so that no split is empty
