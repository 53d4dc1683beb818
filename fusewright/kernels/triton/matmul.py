"""The matmul skeleton: products of x `[rows, depth]` with weights `[columns, depth]`, and any pointwise work on them.

A layer is one output, with the weights that a program reads side by side for it. Its slot, `EPILOGUES`, is a function
of their `sums` and of the `values` of its other operands. For one row, a `PROLOGUE` may compute x, as a norm does.
"""

import triton
import triton.language as tl

from fusewright.kernels.triton.addressing import row_block
from fusewright.kernels.triton.arrivals import arrives_last, load_part_of_another
from fusewright.kernels.triton.matmul_operands import load_values
from fusewright.kernels.triton.products import sums_of_a_tile, sums_of_one_row


# fmt: off
@triton.jit
def fusewright_matmul(
    x, rows, weights, operands, outputs, columns, scratch, PROLOGUE, EPILOGUES, READS,
    DEPTH: tl.constexpr, SPLITS: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
):
    # fmt: on
    """The blocks of columns run through the layers one after another, and each program finds its own.

    With several `SPLITS`, that many programs each take a span of the depth for one tile.
    """
    SPAN: tl.constexpr = DEPTH if SPLITS == 1 else (DEPTH + SPLITS * BLOCK_K - 1) // (SPLITS * BLOCK_K) * BLOCK_K
    IS_WHOLE: tl.constexpr = SPAN * SPLITS == DEPTH and DEPTH % BLOCK_K == 0
    program, split = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS
    down = (rows + BLOCK_M - 1) // BLOCK_M
    if GROUP_M is None:  # neighbours share a weight, which is then read once
        row, block = row_block(program % down, rows, BLOCK_M), (program // down).to(tl.int32)
    else:  # programs go down so many tiles before they go across, so that those that run together share both operands
        per_group = GROUP_M * tl.cdiv(columns[0], BLOCK_N)
        first, within = program // per_group * GROUP_M, program % per_group
        height = tl.minimum(down - first, GROUP_M)
        row, block = row_block(first + within % height, rows, BLOCK_M), (within // height).to(tl.int32)

    for layer in tl.static_range(len(outputs)):
        own = (columns[layer] + BLOCK_N - 1) // BLOCK_N
        if len(outputs) == 1 or (block >= 0) & (block < own):
            column = block * BLOCK_N + tl.arange(0, BLOCK_N)
            tile = row, rows, column[None, :], columns[layer]
            given = x, weights[layer], row, rows, column[:, None], columns[layer], split * SPAN
            if GROUP_M is None:  # a small tile's operands wait for memory while its weights do
                values = load_values(operands[layer], READS[layer], *tile)
            if BLOCK_M == 1:
                sums = sums_of_one_row(given, PROLOGUE, DEPTH, BLOCK_K, IS_WHOLE)
            else:
                sums = sums_of_a_tile(given, DEPTH, SPAN, BLOCK_K, IS_WHOLE, PRECISION)
            if GROUP_M is not None:
                values = load_values(operands[layer], READS[layer], *tile)

            if SPLITS == 1:
                _store(outputs[layer], EPILOGUES[layer](sums, values), *tile)
            else:
                _leave(sums, scratch, tl.program_id(0), row < rows)
                if arrives_last(scratch[1] + program, SPLITS):
                    totals = _joined(sums, scratch, program * SPLITS, row < rows, SPLITS)
                    _store(outputs[layer], EPILOGUES[layer](totals, values), *tile)
        block -= own


@triton.jit
def _store(out, result, row, rows, column, columns):
    at = row.to(tl.int64) * out[1] + column.to(tl.int64) * out[2]
    tl.store(out[0] + at, result, mask=(row < rows) & (column < columns))


@triton.jit
def _leave(sums, scratch, part, valid):
    for place in tl.static_range(len(sums)):
        tl.store(_part(scratch, part, place, sums[place]), sums[place], mask=valid)


@triton.jit
def _joined(like, scratch, first, valid, SPLITS: tl.constexpr):
    totals = ()
    for place in tl.static_range(len(like)):
        total = load_part_of_another(_part(scratch, first, place, like[place]), valid, 0.0)
        for split in tl.static_range(1, SPLITS):
            total += load_part_of_another(_part(scratch, first + split, place, like[place]), valid, 0.0)
        totals += (total,)
    return totals


@triton.jit
def _part(scratch, part, place, like):
    """`scratch` holds the sums, the counters, and the most weights and rows that a program has."""
    row, column = tl.arange(0, like.shape[0])[:, None], tl.arange(0, like.shape[1])[None, :]
    return scratch[0] + ((part * scratch[2] + place) * scratch[3] + row) * like.shape[1] + column
