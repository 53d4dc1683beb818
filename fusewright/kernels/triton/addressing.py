"""Device functions that find, load and store rows. `at` is a row's three coordinates."""

import triton
import triton.language as tl


@triton.jit
def bound(x):
    """Wraps a bound of a `range` that is known only at run time."""
    return x


def _interpreted_bound(x):
    """Triton 3.6's interpreter cannot make an index of a scalar."""
    return x.handle.data.item() if isinstance(x, tl.tensor) else x


bound = _interpreted_bound if triton.knobs.runtime.interpret else bound


@triton.jit
def row_block(block, rows, ROWS: tl.constexpr):
    # Adding 0 * rows gives the index the type of the count: 64-bit division only where it is needed.
    return ((block + 0 * rows) * ROWS + tl.arange(0, ROWS))[:, None]


@triton.jit
def coordinates(row, size1, size2):
    outer = row // size2
    return (outer // size1).to(tl.int64), (outer % size1).to(tl.int64), (row % size2).to(tl.int64)


@triton.jit
def picked(index, at, valid, CLAMPS: tl.constexpr):
    """The coordinates of the table rows that an index names. In place of a last stride it has the table's length."""
    row = _within(tl.load(row_start(index, at, 1), mask=valid, other=0).to(tl.int64), index[4], CLAMPS)
    return row, 0 * row, 0 * row


@triton.jit
def slot_offset(slots, at, valid):
    """Where in a cache a row goes. `slots` is an index as for `picked`, what to add to it, and the stride of a slot."""
    slot = tl.load(row_start(slots, at, 1), mask=valid, other=0).to(tl.int64)
    slot += tl.where(valid, at[0] * slots[5] + at[1] * slots[6] + at[2] * slots[7], 0)
    return _within(slot, slots[4], False) * slots[8]


@triton.jit
def _within(row, limit, CLAMPS: tl.constexpr):
    if not CLAMPS:
        row = tl.where(row < 0, row + limit, row)
        tl.device_assert((row >= 0) & (row < limit), "fusewright: index out of range")
    return tl.maximum(tl.minimum(row, limit - 1), 0)  # asserts can be compiled out


@triton.jit
def row_start(operand, at, ALIGN: tl.constexpr):
    # Triton infers alignment only from multiples of 16; the division and product show it the rest.
    offset = at[0] * (operand[1] // ALIGN) + at[1] * (operand[2] // ALIGN) + at[2] * (operand[3] // ALIGN)
    return operand[0] + offset * ALIGN


@triton.jit
def load_lanes(start, lanes, stride, mask):
    return tl.load(start + lanes.to(tl.int64) * stride, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def load_block(operand, at, lanes, mask, ALIGN: tl.constexpr):
    return load_lanes(row_start(operand, at, ALIGN), lanes, operand[4], mask)


@triton.jit
def load_part(operand, at, lanes, mask, ALIGN: tl.constexpr):
    """A part of a cat. Its operand ends with the first lane that it fills, and the lane after its last."""
    return load_block(operand, at, lanes - operand[5], mask & (lanes >= operand[5]) & (lanes < operand[6]), ALIGN)


@triton.jit
def in_run(lanes, RUN: tl.constexpr):
    return _side_by_side(lanes % RUN, RUN & -RUN)


@triton.jit
def in_other_half(lanes, RUN: tl.constexpr):
    return _side_by_side(tl.where(lanes % RUN < RUN // 2, lanes + RUN // 2, lanes - RUN // 2), (RUN & -RUN) // 2)


@triton.jit
def _side_by_side(lanes, MOST: tl.constexpr):
    """Tells Triton what it needs to load whole vectors."""
    COUNT: tl.constexpr = MOST if lanes.shape[1] > MOST else lanes.shape[1]
    return tl.max_contiguous(tl.multiple_of(lanes, (1, COUNT)), (1, COUNT))


@triton.jit
def load_per_row(operand, at, valid):
    return tl.load(row_start(operand, at, 1), mask=valid, other=0.0).to(tl.float32)


@triton.jit
def store_block(operand, at, lanes, mask, values, ALIGN: tl.constexpr):
    tl.store(_row_for(values, operand, at, ALIGN) + lanes.to(tl.int64) * operand[4], values, mask=mask)


@triton.jit
def store_per_row(operand, at, valid, values):
    tl.store(_row_for(values, operand, at, 1), values, mask=valid)


@triton.jit
def _row_for(values, operand, at, ALIGN: tl.constexpr):
    """Bytes are the bits of a float8."""
    start = operand[0].to(tl.pointer_type(tl.uint8)) if values.dtype == tl.uint8 else operand[0]
    return row_start((start, operand[1], operand[2], operand[3]), at, ALIGN)


@triton.jit
def load_scalars(scalars, ON_DEVICE):
    values = ()
    for place in tl.static_range(len(scalars)):
        values += (tl.cast(tl.load(scalars[place]) if ON_DEVICE[place] else scalars[place], tl.float32),)
    return values
