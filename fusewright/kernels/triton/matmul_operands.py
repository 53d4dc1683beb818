"""Loads what a matmul reads. A matrix is a pointer and two strides.

`x` is a matrix, or else the operands of a prologue, which computes it. A `PROLOGUE` holds how those are read, the functions
whose means along a row it needs, the function for the result, and how many lanes a mean takes at a time. The functions
take the operands' `values`, and the means that are `known` so far.
"""

import triton
import triton.language as tl

_READS, _MEANS, _RESULT, _SWEPT = map(tl.constexpr, range(4))


# fmt: off
@triton.jit
def load_tile(
    matrix, row, rows, first, start,
    DEPTH: tl.constexpr, BLOCK: tl.constexpr, IS_WHOLE: tl.constexpr, IS_READ_ONCE: tl.constexpr = False,
):
    # fmt: on
    """From `first + start` along the depth. Only `start` changes in a loop, so the rest of the address stays outside."""
    lanes = tl.arange(0, BLOCK)[None, :]
    mask = row < rows
    if not IS_WHOLE:
        mask &= lanes < DEPTH - first - start
    pointer = matrix[0] + (row.to(tl.int64) * matrix[1] + (first + lanes).to(tl.int64) * matrix[2])
    pointer += tl.cast(start, tl.int64) * matrix[2]
    return tl.load(pointer, mask=mask, other=0, eviction_policy="evict_first" if IS_READ_ONCE else "")


@triton.jit
def row_means(x, PROLOGUE, row, rows, DEPTH: tl.constexpr):
    known = ()
    for place in tl.static_range(0 if len(PROLOGUE) == 0 else len(PROLOGUE[_MEANS])):
        total = tl.zeros((row.shape[0], PROLOGUE[_SWEPT]), tl.float32)
        for start in tl.static_range(0, DEPTH, PROLOGUE[_SWEPT]):
            lanes = start + tl.arange(0, PROLOGUE[_SWEPT])[None, :]
            values = load_values(x, PROLOGUE[_READS], row, rows, lanes, DEPTH)
            total += tl.where(lanes < DEPTH, PROLOGUE[_MEANS][place](values, known), 0.0)
        known += (tl.sum(total, 1, keep_dims=True) / DEPTH,)
    return known


# fmt: off
@triton.jit
def load_inputs(
    x, PROLOGUE, known, row, rows, first, start, DEPTH: tl.constexpr, BLOCK: tl.constexpr, IS_WHOLE: tl.constexpr
):
    # fmt: on
    if len(PROLOGUE) == 0:
        return load_tile(x, row, rows, first, start, DEPTH, BLOCK, IS_WHOLE)
    else:
        lanes = first + start + tl.arange(0, BLOCK)[None, :]
        result = PROLOGUE[_RESULT](load_values(x, PROLOGUE[_READS], row, rows, lanes, DEPTH), known)
        return tl.where((row < rows) & (lanes < DEPTH), result, 0.0)  # a function of 0 need not be 0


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
