"""Loads what a matmul reads. A matrix is a pointer and two strides.

`x` is a matrix, or else the operands of a prologue, which computes its one row. A `PROLOGUE` holds how those are read,
the functions whose means along the row it needs, and the function for the result. The functions take the operands'
`values`, and the means that are `known` so far.
"""

import triton
import triton.language as tl

_READS, _MEANS, _RESULT = map(tl.constexpr, range(3))


# fmt: off
@triton.jit
def load_tile(
    matrix, row, rows, first, start,
    DEPTH: tl.constexpr, BLOCK: tl.constexpr, IS_WHOLE: tl.constexpr, IS_READ_ONCE: tl.constexpr = False,
):
    # fmt: on
    """From `first + start` along the depth. Only `start` changes in a loop, so the rest is computed outside."""
    lanes = tl.arange(0, BLOCK)[None, :]
    mask = row < rows
    if not IS_WHOLE:
        mask &= lanes < DEPTH - first - start
    pointer = matrix[0] + (row.to(tl.int64) * matrix[1] + (first + lanes).to(tl.int64) * matrix[2])
    pointer += tl.cast(start, tl.int64) * matrix[2]
    return tl.load(pointer, mask=mask, other=0, eviction_policy="evict_first" if IS_READ_ONCE else "")


@triton.jit
def row_means(x, PROLOGUE, row, DEPTH: tl.constexpr, BLOCK: tl.constexpr):
    known = ()
    for place in tl.static_range(0 if len(PROLOGUE) == 0 else len(PROLOGUE[_MEANS])):
        total = tl.zeros((1, BLOCK), tl.float32)
        for start in tl.static_range(0, DEPTH, BLOCK):
            total += _computed(PROLOGUE[_MEANS][place], x, PROLOGUE[_READS], known, row, start, DEPTH, BLOCK)
        known += (tl.sum(total, 1, keep_dims=True) / DEPTH,)
    return known


@triton.jit
def load_inputs(x, PROLOGUE, known, row, start, DEPTH: tl.constexpr, BLOCK: tl.constexpr, IS_WHOLE: tl.constexpr):
    """A block of the only row of x."""
    if len(PROLOGUE) == 0:
        return load_tile(x, row, 1, 0, start, DEPTH, BLOCK, IS_WHOLE).to(tl.float32)
    else:
        return _computed(PROLOGUE[_RESULT], x, PROLOGUE[_READS], known, row, start, DEPTH, BLOCK)


@triton.jit
def _computed(FUNCTION: tl.constexpr, x, READS, known, row, start, DEPTH: tl.constexpr, BLOCK: tl.constexpr):
    lanes = start + tl.arange(0, BLOCK)[None, :]
    result = FUNCTION(load_values(x, READS, row, 1, lanes, DEPTH), known)
    return tl.where(lanes < DEPTH, result, 0.0)  # a function of 0 need not be 0


@triton.jit
def load_values(operands, READS, row, rows, column, columns):
    """`READS` says of each operand whether it is on the device, changes from row to row, and from column to column."""
    values = ()
    for place in tl.static_range(len(operands)):
        pointer, mask = operands[place][0], True
        if READS[place][1]:
            pointer, mask = pointer + row.to(tl.int64) * operands[place][1], row < rows
        if READS[place][2]:
            pointer, mask = pointer + column.to(tl.int64) * operands[place][2], mask & (column < columns)
        values += (tl.cast(tl.load(pointer, mask=mask, other=0.0) if READS[place][0] else pointer, tl.float32),)
    return values
