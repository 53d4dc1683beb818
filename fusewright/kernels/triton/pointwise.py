"""The two kernels with no reduction: GLU and the residual gate."""

import triton
import triton.language as tl

from fusewright.kernels.triton.rows import coordinates, gathered, load_row, row_block


# fmt: off
@triton.jit
def fusewright_glu(
    out,
    gate, gate0, gate1, gate2, gate3,
    up, up0, up1, up2, up3,
    rows, size1, size2, width,
    ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, GATE_LIMIT: tl.constexpr, UP_LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr,
):
    # fmt: on
    row, lanes, mask = _tile(rows, width, ROWS, BLOCK)
    at = coordinates(row, size1, size2)
    gates = load_row(gate, gate0, gate1, gate2, gate3, at, lanes, mask, ALIGN)
    values = load_row(up, up0, up1, up2, up3, at, lanes, mask, ALIGN)
    result = gated(gates, values, ACTIVATION, SLOPE, GATE_LIMIT, UP_LIMIT, UP_OFFSET)
    tl.store(out + row.to(tl.int64) * width + lanes, result, mask=mask)


# fmt: off
@triton.jit
def gated(
    gates, values,
    ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, GATE_LIMIT: tl.constexpr, UP_LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
):
    # fmt: on
    # Comparisons rather than minimum and maximum, so that NaN stays NaN.
    if GATE_LIMIT is not None:
        gates = tl.where(gates > GATE_LIMIT, GATE_LIMIT, gates)
    if UP_LIMIT is not None:
        values = tl.where(values < -UP_LIMIT, -UP_LIMIT, values)
        values = tl.where(values > UP_LIMIT, UP_LIMIT, values)
    if UP_OFFSET != 0:
        values += UP_OFFSET
    return _activate(gates, ACTIVATION, SLOPE) * values


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr, SLOPE: tl.constexpr):
    if ACTIVATION == "silu":
        y = x * tl.sigmoid(SLOPE * x)
    elif ACTIVATION == "gelu":
        y = 0.5 * x * (1.0 + tl.erf(0.7071067811865476 * x))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 = sigmoid(2u)
        y = x * tl.sigmoid(1.5957691216057308 * x * (1.0 + 0.044715 * x * x))
    elif ACTIVATION == "sigmoid":
        y = tl.sigmoid(x)
    elif ACTIVATION == "tanh":  # the series avoids cancellation near zero
        series = x * (1.0 + x * x * (x * x * (2.0 / 15.0) - 1.0 / 3.0))
        y = tl.where(tl.abs(x) < 0.1, series, 2.0 * tl.sigmoid(2.0 * x) - 1.0)
    else:
        y = tl.where(x < 0.0, 0.0, x)
        if ACTIVATION == "relu2":
            y *= y
    return y


# fmt: off
@triton.jit
def fusewright_residual_gate(
    out,
    residual, residual0, residual1, residual2, residual3,
    gate, gate0, gate1, gate2, gate3,
    branch, branch0, branch1, branch2, branch3,
    index, index0, index1, index2, index_limit,
    rows, size1, size2, width,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr,
):
    # fmt: on
    row, lanes, mask = _tile(rows, width, ROWS, BLOCK)
    at = coordinates(row, size1, size2)
    total = load_row(residual, residual0, residual1, residual2, residual3, at, lanes, mask, ALIGN)
    update = load_row(branch, branch0, branch1, branch2, branch3, at, lanes, mask, ALIGN)
    gate_at = gathered(at, row < rows, index, index0, index1, index2, index_limit)
    total += update * load_row(gate, gate0, gate1, gate2, gate3, gate_at, lanes, mask, ALIGN)
    tl.store(out + row.to(tl.int64) * width + lanes, total, mask=mask)


@triton.jit
def _tile(rows, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    across = (width - 1) // BLOCK + 1
    row = row_block(tl.program_id(0) // across, rows, ROWS)
    lanes = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    return row, lanes, (row < rows) & (lanes < width)
