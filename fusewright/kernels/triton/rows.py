"""The row skeleton: any pointwise work, with reductions along each row.

A kernel is a list of steps, and a reduction ends one. Each step has two slots. `PER_ROW` adds to `known`, the values
that a row has one of, and starts the step's partial result. `PER_BLOCK` loads, computes and stores a block of lanes,
and adds it to that partial result, which is then known too.
"""

import triton
import triton.language as tl

from fusewright.kernels.triton.addressing import coordinates, row_block


# fmt: off
@triton.jit
def fusewright_rows(
    operands, rows, size1, size2, width, PER_ROW, PER_BLOCK,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):
    # fmt: on
    """Holds what it loads in registers, as several blocks, so that a width such as 5120 is not padded to 8192.

    With no reduction, several programs may share a row.
    """
    across = (width - 1) // (BLOCKS * BLOCK) + 1
    row = row_block(tl.program_id(0) // across, rows, ROWS)
    first = tl.program_id(0) % across * (BLOCKS * BLOCK) + tl.arange(0, BLOCK)[None, :]
    at = coordinates(row, size1, size2)
    all_steps(operands, at, row < rows, first, width, PER_ROW, PER_BLOCK, ROWS, BLOCK, BLOCKS)


# fmt: off
@triton.jit
def all_steps(
    operands, at, valid, first, width, PER_ROW, PER_BLOCK,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):
    # fmt: on
    known, held, zeros = (), (), tl.zeros((ROWS, BLOCK), tl.float32)
    for _ in tl.static_range(BLOCKS):
        held += ((),)
    for step in tl.static_range(len(PER_ROW)):
        found, partial = PER_ROW[step](operands, at, valid, width, known, zeros)
        known += found
        blocks = ()
        for block in tl.static_range(BLOCKS):
            lanes = first + block * BLOCK
            found, partial = PER_BLOCK[step](operands, at, valid, lanes, lanes < width, known, held[block], partial)
            blocks += (held[block] + found,)
        known += (partial,)
        held = blocks
    return known, held


@triton.jit
def fusewright_sweeps(operands, rows, size1, size2, width, PER_ROW, PER_BLOCK, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """For a width that is known only at run time. It holds nothing, and reads the row again in each step."""
    row = row_block(tl.program_id(0), rows, ROWS)
    at, valid, zeros = coordinates(row, size1, size2), row < rows, tl.zeros((ROWS, BLOCK), tl.float32)

    known = ()
    for step in tl.static_range(len(PER_ROW)):
        found, partial = PER_ROW[step](operands, at, valid, width, known, zeros)
        known += found
        first = 0
        while first < width:  # the interpreter's `range` takes only constants
            lanes = first + tl.arange(0, BLOCK)[None, :]
            partial = PER_BLOCK[step](operands, at, valid, lanes, lanes < width, known, (), partial)[1]
            first += BLOCK
        known += (partial,)
