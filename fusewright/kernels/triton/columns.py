"""The row skeleton for a chain that also sums down the rows, as a backward pass does for a weight.

A program walks many blocks of rows, and keeps a running sum for each lane. A second launch adds up the programs'
sums. Which rows a program takes is fixed, so every run gives the same bits.
"""

import triton
import triton.language as tl

from fusewright.kernels.triton.addressing import bound, coordinates
from fusewright.kernels.triton.rows import all_steps


# fmt: off
@triton.jit
def fusewright_columns(
    operands, partials, rows, size1, size2, width, PER_ROW, PER_BLOCK, SUMMANDS,
    PARTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, STAGES: tl.constexpr,
):
    # fmt: on
    """`PARTS` programs share a group of `rows` rows, such as the tokens of one sample."""
    across = (width - 1) // (BLOCKS * BLOCK) + 1
    part = tl.program_id(0) // across + 0 * rows
    first = tl.program_id(0) % across * (BLOCKS * BLOCK) + tl.arange(0, BLOCK)[None, :]
    totals = ()
    for _ in tl.static_range(len(SUMMANDS) * BLOCKS):
        totals += (tl.zeros((ROWS, BLOCK), tl.float32),)

    for start in tl.range(bound(part % PARTS * ROWS), bound(rows), PARTS * ROWS, num_stages=STAGES):
        row = start + tl.arange(0, ROWS)[:, None]
        at = coordinates(part // PARTS * rows + row, size1, size2)
        known, held = all_steps(operands, at, row < rows, first, width, PER_ROW, PER_BLOCK, ROWS, BLOCK, BLOCKS)
        totals = _added(totals, SUMMANDS, known, held, row < rows, BLOCKS)

    for place in tl.static_range(len(totals)):
        lanes = first + place % BLOCKS * BLOCK
        out = partials[place // BLOCKS] + part.to(tl.int64) * width + lanes
        tl.store(out, tl.sum(totals[place], 0, keep_dims=True), mask=lanes < width)


@triton.jit
def _added(totals, SUMMANDS, known, held, valid, BLOCKS: tl.constexpr):
    added = ()
    for place in tl.static_range(len(totals)):
        added += (totals[place] + tl.where(valid, SUMMANDS[place // BLOCKS](known, held[place % BLOCKS]), 0.0),)
    return added


@triton.jit
def fusewright_totals(partials, outputs, counts, parts, width, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    """Each output has one of `counts` rows, and each such row is the sum of `parts` rows of its partial sums."""
    across = (width - 1) // BLOCK + 1
    row, lanes = tl.program_id(0) // across, tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    for place in tl.static_range(len(outputs)):
        if (row >= 0) & (row < counts[place]):
            total = tl.zeros((PARTS, BLOCK), tl.float32)
            for start in range(0, bound(parts[place]), PARTS):
                part = start + tl.arange(0, PARTS)[:, None]
                offsets = (row.to(tl.int64) * parts[place] + part) * width + lanes
                total += tl.load(partials[place] + offsets, mask=(part < parts[place]) & (lanes < width), other=0.0)
            out = outputs[place] + row.to(tl.int64) * width + lanes
            tl.store(out, tl.sum(total, 0, keep_dims=True), mask=lanes < width)
        row -= counts[place]
