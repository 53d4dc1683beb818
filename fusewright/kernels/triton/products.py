"""A program's sums along the depth, for each of some weights that it reads side by side.

`given` holds x, the weights, the program's rows and how many there are, the same for its columns, and where it starts.
"""

import triton
import triton.language as tl

from fusewright.kernels.triton.matmul_operands import load_inputs, load_tile, row_means

# Hopper's fast matrix instruction takes 64 rows on its left. With fewer, the weights go there, and sums are transposed.
_LEFT_ROWS = tl.constexpr(64)
_AHEAD = tl.constexpr(8)  # blocks of weights that a program of one row asks for before it does anything else


# fmt: off
@triton.jit
def sums_of_a_tile(
    given, DEPTH: tl.constexpr, SPAN: tl.constexpr, BLOCK_K: tl.constexpr, IS_WHOLE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    # fmt: on
    x, weights, row, rows, column, columns, first = given
    M: tl.constexpr = row.shape[0]
    N: tl.constexpr = column.shape[0]
    zeros = tl.zeros((N, M) if M < _LEFT_ROWS else (M, N), tl.int32 if x[0].dtype.element_ty == tl.int8 else tl.float32)
    totals = ()
    for _ in tl.static_range(len(weights)):
        totals += (zeros,)
    for start in range(0, SPAN, BLOCK_K):
        inputs, tiles, added = load_tile(x, row, rows, first, start, DEPTH, BLOCK_K, IS_WHOLE), (), ()
        for place in tl.static_range(len(weights)):
            tiles += (load_tile(weights[place], column, columns, first, start, DEPTH, BLOCK_K, IS_WHOLE),)
        for place in tl.static_range(len(weights)):
            added += (_accumulate(totals[place], inputs, tiles[place], PRECISION),)
        totals = added
    sums = ()
    for place in tl.static_range(len(weights)):
        sums += ((totals[place].T if M < _LEFT_ROWS else totals[place]).to(tl.float32),)
    return sums


@triton.jit
def _accumulate(total, inputs, weights, PRECISION: tl.constexpr):
    if PRECISION == "ieee":
        inputs, weights = inputs.to(tl.float32), weights.to(tl.float32)
    if inputs.shape[0] < _LEFT_ROWS:
        total = tl.dot(weights, inputs.T, total, input_precision=PRECISION, out_dtype=total.dtype)
    else:
        total = tl.dot(inputs, weights.T, total, input_precision=PRECISION, out_dtype=total.dtype)
    return total


@triton.jit
def sums_of_one_row(given, PROLOGUE, DEPTH: tl.constexpr, BLOCK_K: tl.constexpr, IS_WHOLE: tl.constexpr):
    """With no matrix instruction, a program can take a few columns, and its weights go straight to registers."""
    x, weights, row, _, column, _, _ = given
    STEPS: tl.constexpr = (DEPTH + BLOCK_K - 1) // BLOCK_K
    tiles, totals, sums = (), (), ()
    for step in tl.static_range(STEPS if STEPS < _AHEAD else _AHEAD):
        tiles += (_streamed(given, step * BLOCK_K, DEPTH, BLOCK_K, IS_WHOLE),)
    known = row_means(x, PROLOGUE, row, DEPTH, BLOCK_K)
    for _ in tl.static_range(len(weights)):
        totals += (tl.zeros((column.shape[0], BLOCK_K), tl.float32),)
    for step in tl.static_range(STEPS):
        inputs, added = load_inputs(x, PROLOGUE, known, row, step * BLOCK_K, DEPTH, BLOCK_K, IS_WHOLE), ()
        for place in tl.static_range(len(weights)):
            added += (totals[place] + tiles[step][place].to(tl.float32) * inputs,)
        totals = added
        if step + _AHEAD < STEPS:
            tiles += (_streamed(given, (step + _AHEAD) * BLOCK_K, DEPTH, BLOCK_K, IS_WHOLE),)
    for place in tl.static_range(len(weights)):
        sums += (tl.sum(totals[place], 1)[None, :],)
    return sums


@triton.jit
def _streamed(given, start, DEPTH: tl.constexpr, BLOCK_K: tl.constexpr, IS_WHOLE: tl.constexpr):
    """A block of each weight, which is read once and so should push nothing else out of the cache."""
    _, weights, _, _, column, columns, _ = given
    tiles = ()
    for place in tl.static_range(len(weights)):
        tiles += (load_tile(weights[place], column, columns, 0, start, DEPTH, BLOCK_K, IS_WHOLE, True),)
    return tiles
