"""Device functions that find, load and store rows."""

import triton
import triton.language as tl


@triton.jit
def row_block(block, rows, ROWS: tl.constexpr):
    # Adding 0 * rows gives the index the type of the count: 64-bit division only where it is needed.
    return ((block + 0 * rows) * ROWS + tl.arange(0, ROWS))[:, None]


@triton.jit
def lanes_of_block(block: tl.constexpr, valid, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    lanes = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    return lanes, (lanes < WIDTH) & valid


@triton.jit
def coordinates(row, size1, size2):
    outer = row // size2
    return (outer // size1).to(tl.int64), (outer % size1).to(tl.int64), (row % size2).to(tl.int64)


@triton.jit
def gathered(at, valid, index, index0, index1, index2, limit):
    """The coordinates of the table rows that `index` picks. It wraps and asserts as indexing does."""
    if index is not None:
        row = tl.load(index + at[0] * index0 + at[1] * index1 + at[2] * index2, mask=valid, other=0).to(tl.int64)
        row = tl.where(row < 0, row + limit, row)
        tl.device_assert((row >= 0) & (row < limit), "fusewright: index out of range")
        at = (clamped(row, limit), 0 * row, 0 * row)  # asserts can be compiled out, so the read is bounded too
    return at


@triton.jit
def clamped(row, limit):
    return tl.maximum(tl.minimum(row, limit - 1), 0)


@triton.jit
def row_start(base, at, stride0, stride1, stride2, ALIGN: tl.constexpr):
    # Triton infers alignment only from multiples of 16; the division and product show it the rest.
    offset = at[0] * (stride0 // ALIGN) + at[1] * (stride1 // ALIGN) + at[2] * (stride2 // ALIGN)
    return base + offset * ALIGN


@triton.jit
def load_lanes(start, lanes, stride, mask):
    return tl.load(start + lanes.to(tl.int64) * stride, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def load_row(base, stride0, stride1, stride2, stride3, at, lanes, mask, ALIGN: tl.constexpr):
    return load_lanes(row_start(base, at, stride0, stride1, stride2, ALIGN), lanes, stride3, mask)


@triton.jit
def total_eps(eps, dynamic_eps, ON_DEVICE: tl.constexpr):
    total = eps
    if dynamic_eps is not None:
        total += tl.cast(tl.load(dynamic_eps) if ON_DEVICE else dynamic_eps, tl.float32)
    return total
