"""The router skeleton: one program holds one token's scores. Its slot, `ROUTE`, is printed from these functions.

A row is a block with one axis, whose size is the power of two above its `WIDTH`.
"""

import triton
import triton.language as tl

from fusewright.kernels.triton.functions import from_ordinal, to_ordinal

_BELOW_ALL = tl.constexpr(-(2**31))  # and below the ordinal of minus infinity


@triton.jit
def fusewright_router(operands, ROUTE):
    ROUTE(operands, tl.program_id(0).to(tl.int64))


@triton.jit
def load_row(matrix, token, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    return tl.load(matrix[0] + token * matrix[1] + lanes * matrix[2], mask=lanes < WIDTH, other=0).to(tl.float32)


@triton.jit
def store_row(matrix, token, row, WIDTH: tl.constexpr):
    lanes = tl.arange(0, row.shape[0])
    tl.store(matrix[0] + token * matrix[1] + lanes * matrix[2], row, mask=lanes < WIDTH)


@triton.jit
def row_sum(row, WIDTH: tl.constexpr):
    return tl.sum(tl.where(tl.arange(0, row.shape[0]) < WIDTH, row, 0.0), 0, keep_dims=True)


@triton.jit
def row_largest(ordinals, WIDTH: tl.constexpr):
    return tl.max(tl.where(tl.arange(0, ordinals.shape[0]) < WIDTH, ordinals, _BELOW_ALL), 0, keep_dims=True)


@triton.jit
def best_lanes(row, WIDTH: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """They are distinct whatever the values, since a lane that was taken then ranks below every other."""
    lanes, found = tl.arange(0, row.shape[0]), tl.zeros((BLOCK,), tl.int32)
    left = tl.where(lanes < WIDTH, to_ordinal(row), _BELOW_ALL)
    for place in tl.static_range(COUNT):
        best = tl.min(tl.where(left == tl.max(left, 0), lanes, WIDTH), 0)
        found, left = tl.where(tl.arange(0, BLOCK) == place, best, found), tl.where(lanes == best, _BELOW_ALL, left)
    return found


# fmt: off
@triton.jit
def in_best_groups(
    row, GROUPS: tl.constexpr, BLOCK: tl.constexpr, SIZE: tl.constexpr, SUMMED: tl.constexpr, KEPT: tl.constexpr,
    PRECISION: tl.constexpr,
):
    # fmt: on
    lanes, ordinals, scores = tl.arange(0, row.shape[0]), to_ordinal(row), tl.zeros((BLOCK,), tl.float32)
    for group in tl.static_range(GROUPS):
        left, score = tl.where(lanes // SIZE == group, ordinals, _BELOW_ALL), 0.0
        for place in tl.static_range(SUMMED):
            largest = tl.max(left, 0)
            score += from_ordinal(largest)
            if place + 1 < SUMMED:
                left = tl.where(lanes == tl.min(tl.where(left == largest, lanes, GROUPS * SIZE), 0), _BELOW_ALL, left)
        scores = tl.where(tl.arange(0, BLOCK) == group, score, scores)
    scores = scores.to(PRECISION).to(tl.float32)
    kept = tl.where(tl.arange(0, BLOCK) < KEPT, best_lanes(scores, GROUPS, KEPT, BLOCK), -1)
    return tl.max((kept[:, None] == lanes[None, :] // SIZE).to(tl.int32), 0) != 0
