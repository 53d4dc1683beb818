"""Matmuls of x `[rows, depth]` with weights `[columns, depth]`, each with what follows it."""

import triton
import triton.language as tl

from fusewright.kernels.triton.pointwise import gated
from fusewright.kernels.triton.rows import row_block


# fmt: off
@triton.jit
def fusewright_a8w8(
    out,
    x, x0, x1,
    weight, weight0, weight1, columns,
    x_scale, x_scale0, weight_scale, weight_scale0, bias, bias0,
    rows, DEPTH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
):
    # fmt: on
    # Programs go down GROUP_M tiles before they go across, so that those that run together share their operands.
    per_group = GROUP_M * tl.cdiv(columns, BLOCK_N)
    first, within = tl.program_id(0) // per_group * GROUP_M, tl.program_id(0) % per_group
    height = tl.minimum(tl.cdiv(rows, BLOCK_M) - first, GROUP_M)
    row, column = row_block(first + within % height, rows, BLOCK_M), _column_block(within // height, BLOCK_N)

    total = _product(x, x0, x1, weight, weight0, weight1, row, rows, column, columns, DEPTH, BLOCK_K, None)
    total = total.to(tl.float32)
    if x_scale is not None:
        total *= _load_vector(x_scale, x_scale0, row, rows)
    if weight_scale is not None:
        total *= _load_vector(weight_scale, weight_scale0, column[None, :], columns)
    _store(out, _biased(total, bias, bias0, column, columns), row, rows, column, columns)


# fmt: off
@triton.jit
def fusewright_linear_glu(
    out,
    x, x0, x1,
    gate, gate0, gate1, gate_bias, gate_bias0,
    up, up0, up1, up_bias, up_bias0,
    rows, columns, DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, GATE_LIMIT: tl.constexpr, UP_LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
):
    # fmt: on
    row, block = _rows_first(rows, BLOCK_M)
    column = _column_block(block, BLOCK_N)
    gates, ups = _zeros(BLOCK_M, BLOCK_N, tl.float32), _zeros(BLOCK_M, BLOCK_N, tl.float32)
    for start in range(0, DEPTH, BLOCK_K):
        inputs = _load_tile(x, x0, x1, row, rows, start, DEPTH, BLOCK_K)
        gate_weights = _load_tile(gate, gate0, gate1, column[:, None], columns, start, DEPTH, BLOCK_K)
        up_weights = _load_tile(up, up0, up1, column[:, None], columns, start, DEPTH, BLOCK_K)
        gates = _accumulate(gates, inputs, gate_weights, PRECISION)
        ups = _accumulate(ups, inputs, up_weights, PRECISION)
    gates = _biased(_by_row(gates, BLOCK_M), gate_bias, gate_bias0, column, columns)
    ups = _biased(_by_row(ups, BLOCK_M), up_bias, up_bias0, column, columns)
    _store(out, gated(gates, ups, ACTIVATION, SLOPE, GATE_LIMIT, UP_LIMIT, UP_OFFSET), row, rows, column, columns)


# fmt: off
@triton.jit
def fusewright_linears(
    x, x0, x1,
    a_out, a, a0, a1, a_bias, a_bias0, a_columns,
    b_out, b, b0, b1, b_bias, b_bias0, b_columns,
    c_out, c, c0, c1, c_bias, c_bias0, c_columns,
    d_out, d, d0, d1, d_bias, d_bias0, d_columns,
    rows, DEPTH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
):
    # fmt: on
    """The blocks of columns run through the weights one after another, and each program finds its own."""
    layers = (
        (a_out, a, a0, a1, a_bias, a_bias0, a_columns),
        (b_out, b, b0, b1, b_bias, b_bias0, b_columns),
        (c_out, c, c0, c1, c_bias, c_bias0, c_columns),
        (d_out, d, d0, d1, d_bias, d_bias0, d_columns),
    )
    row, block = _rows_first(rows, BLOCK_M)
    for place in tl.static_range(4):
        block = _linear_if_own(block, x, x0, x1, *layers[place], row, rows, DEPTH, BLOCK_N, BLOCK_K, PRECISION)


# fmt: off
@triton.jit
def _linear_if_own(
    block, x, x0, x1, out, weight, weight0, weight1, bias, bias0, columns, row, rows,
    DEPTH: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
):
    # fmt: on
    """Computes a block of columns if it is this weight's. Returns its number as the next weight counts."""
    if weight is not None:
        own = (columns + BLOCK_N - 1) // BLOCK_N
        if (block >= 0) & (block < own):
            column = _column_block(block, BLOCK_N)
            total = _product(x, x0, x1, weight, weight0, weight1, row, rows, column, columns, DEPTH, BLOCK_K, PRECISION)
            _store(out, _biased(total, bias, bias0, column, columns), row, rows, column, columns)
        block -= own
    return block


# fmt: off
@triton.jit
def _product(
    x, x0, x1, weight, weight0, weight1, row, rows, column, columns,
    DEPTH: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
):
    # fmt: on
    total = _zeros(row.shape[0], column.shape[0], tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    for start in range(0, DEPTH, BLOCK_K):
        inputs = _load_tile(x, x0, x1, row, rows, start, DEPTH, BLOCK_K)
        weights = _load_tile(weight, weight0, weight1, column[:, None], columns, start, DEPTH, BLOCK_K)
        total = _accumulate(total, inputs, weights, PRECISION)
    return _by_row(total, row.shape[0])


# Hopper's fast matrix instruction takes 64 rows on its left. With fewer, the weights go there, and sums are transposed.
_LEFT_ROWS = tl.constexpr(64)


@triton.jit
def _zeros(BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, DTYPE: tl.constexpr):
    return tl.zeros((BLOCK_N, BLOCK_M), DTYPE) if BLOCK_M < _LEFT_ROWS else tl.zeros((BLOCK_M, BLOCK_N), DTYPE)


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
def _by_row(total, BLOCK_M: tl.constexpr):
    return total.T if BLOCK_M < _LEFT_ROWS else total


@triton.jit
def _rows_first(rows, BLOCK_M: tl.constexpr):
    """This program's rows and its block of columns. Neighbours share a weight, which is then read once."""
    down = (rows + BLOCK_M - 1) // BLOCK_M
    return row_block(tl.program_id(0) % down, rows, BLOCK_M), (tl.program_id(0) // down).to(tl.int32)


@triton.jit
def _column_block(block, BLOCK_N: tl.constexpr):
    return block * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit
def _load_tile(matrix, stride0, stride1, row, rows, start, DEPTH: tl.constexpr, BLOCK_K: tl.constexpr):
    lanes = tl.arange(0, BLOCK_K)[None, :]
    mask = row < rows
    if DEPTH % BLOCK_K != 0:
        mask &= lanes < DEPTH - start
    first = matrix + (row.to(tl.int64) * stride0 + lanes.to(tl.int64) * stride1)
    return tl.load(first + tl.cast(start, tl.int64) * stride1, mask=mask, other=0)


@triton.jit
def _load_vector(vector, stride, index, size):
    return tl.load(vector + index.to(tl.int64) * stride, mask=index < size, other=0.0).to(tl.float32)


@triton.jit
def _biased(total, bias, bias0, column, columns):
    if bias is not None:
        total += _load_vector(bias, bias0, column[None, :], columns)
    return total


@triton.jit
def _store(out, total, row, rows, column, columns):
    column = column[None, :]
    tl.store(out + row.to(tl.int64) * columns + column, total, mask=(row < rows) & (column < columns))
