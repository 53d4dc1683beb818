"""The attention skeleton: a few queries against a long run of keys and values, which are read once, where they lie.

A *row* is one token of one query head. A program holds rows that share a key head, and takes every `splits`-th block of
keys, so the visible blocks are spread evenly wherever they are. A *span* is its first row, the row after its last, and
the heads in a group. A *state* is each row's largest score so far, the sum of its weights and that of its weighted
values.

An operand is a pointer, three strides for the batch, and one each for the lanes, the group of heads and the tokens.
"""

import triton
import triton.language as tl

from fusewright.kernels.triton.addressing import bound, coordinates, load_scalars, row_start
from fusewright.kernels.triton.arrivals import arrives_last, load_part_of_another
from fusewright.kernels.triton.functions import tanh

# The places in the tuple `SCORES`, which holds the options of the stage.
SCALE, SOFT_CAP, REPLACING, OVERFLOWS, IF_BLIND = map(tl.constexpr, range(5))
# The places in the tuple `TILE`: rows that a program holds and that it pads them to, keys in a block, blocks whose mask
# is scanned at once, splits that are joined at once, and the rows of the mask that may differ, with their distance.
HELD, ROWS, KEYS, SCANNED, JOINED, MASK_ROWS, MASK_STEP = map(tl.constexpr, range(7))

_HIDDEN = tl.constexpr(-65504.0)  # float16's least value; models and cuDNN write it, or less, for minus infinity
_LOG2_E = tl.constexpr(1.4426950408889634)


# fmt: off
@triton.jit
def fusewright_attention(
    query, key, value, mask, factors, out, scratch, size1, size2, group, tokens, length, splits,
    SCORES, ON_DEVICE, TILE, WIDTHS, LANES, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
):
    # fmt: on
    """`WIDTHS` are those of a key and a value, and `LANES` the powers of two that hold them.

    `factors` may hold a scalar that multiplies the scale.
    """
    tile, split, rows = tl.program_id(0) // splits, tl.program_id(0) % splits, tokens * group
    down = (rows + TILE[HELD] - 1) // TILE[HELD]
    at, first = coordinates(tile // down, size1, size2), tile % down * TILE[HELD]
    span = first, tl.minimum(first + TILE[HELD], rows), group

    row = first + tl.arange(0, TILE[ROWS])[:, None]
    lanes = tl.arange(0, LANES[0])[None, :]
    where = _row(query, at, row, group, ALIGN) + lanes.to(tl.int64) * query[4]
    queries = tl.load(where, mask=(row < span[1]) & (lanes < WIDTHS[0]), other=0.0)
    given = queries, key, value, mask, at, span, length, load_scalars(factors, ON_DEVICE)
    state = _attended(given, split, splits, _HIDDEN, SCORES, TILE, WIDTHS, LANES, ALIGN, PRECISION)

    if len(scratch) == 0:
        _finish(state, out, given, SCORES, TILE, WIDTHS, LANES, ALIGN, PRECISION)
    else:
        parts = tile.to(tl.int64) * splits
        _leave(state, scratch, parts + split, TILE[HELD])
        if arrives_last(scratch[2] + tile, splits):
            joined = _joined(scratch, parts, splits, TILE[JOINED], TILE[HELD], LANES[1])
            _finish(joined, out, given, SCORES, TILE, WIDTHS, LANES, ALIGN, PRECISION)


# fmt: off
@triton.jit
def _attended(
    given, split, splits, HIDDEN: tl.constexpr, SCORES, TILE, WIDTHS, LANES,
    ALIGN: tl.constexpr, PRECISION: tl.constexpr,
):
    # fmt: on
    """The state after a split's blocks. It loads none in which the whole mask is `HIDDEN` or less."""
    queries, key, value, mask, at, span, length, factors = given
    top, total, sums = _empty_state(TILE[ROWS], LANES[1])
    blocks = ((length + TILE[KEYS] - 1) // TILE[KEYS] - split + splits - 1) // splits
    scanned = 0
    while scanned < blocks:
        shown, low, high = 0, 0, blocks
        if len(mask) != 0:
            places = scanned + tl.arange(0, TILE[SCANNED])[:, None]
            lines = (places * splits + split) * TILE[KEYS] + tl.arange(0, TILE[KEYS])[None, :]
            shown = _shown_blocks(mask, at, span, lines, length, HIDDEN, TILE)
            low, high = _bit_length(shown & -shown) - (shown != 0), _bit_length(shown)
        for place in tl.range(bound(low), bound(high), num_stages=None if HIDDEN == _HIDDEN else 1):
            keys = ((scanned + place) * splits + split) * TILE[KEYS] + tl.arange(0, TILE[KEYS])
            is_read = keys < length
            if len(mask) != 0:
                is_read &= (shown >> place & 1) != 0
            own_keys = _load_block(key, at, keys, is_read, WIDTHS[0], LANES[0], ALIGN)
            own_values = _load_block(value, at, keys, is_read, WIDTHS[1], LANES[1], ALIGN)
            scores = _product(queries, own_keys.T, None, PRECISION) * SCORES[SCALE]
            scores = scores if len(factors) == 0 else scores * factors[0]
            scores = _masked(scores, mask, at, span, keys[None, :], length, SCORES, TILE)

            top, shift, factor = _raised(top, tl.max(scores, 1))
            weights = tl.exp(scores - shift[:, None])
            total = total * factor + tl.sum(weights, 1)
            sums = _product(weights.to(own_values.dtype), own_values, sums * factor[:, None], PRECISION)
        scanned += blocks if len(mask) == 0 else TILE[SCANNED]
    return top, total, sums


@triton.jit
def _finish(state, out, given, SCORES, TILE, WIDTHS, LANES, ALIGN: tl.constexpr, PRECISION: tl.constexpr):
    """A finite mask only lowers a score. So if a row has seen none far above it, the skipped blocks count after all."""
    _, _, _, mask, at, span, _, _ = given
    is_dim = False
    if len(mask) != 0:
        is_own = span[0] + tl.arange(0, state[0].shape[0]) < span[1]
        is_dim = tl.min(tl.where(is_own, state[0], 0.0), 0) <= _HIDDEN / 2
    if is_dim:
        whole = _attended(given, 0, 1, float("-inf"), SCORES, TILE, WIDTHS, LANES, ALIGN, PRECISION)
        _store(whole, out, at, span, SCORES, WIDTHS[1])
    else:
        _store(state, out, at, span, SCORES, WIDTHS[1])


@triton.jit
def _store(state, out, at, span, SCORES, WIDTH: tl.constexpr):
    _, total, sums = state
    row, lanes = span[0] + tl.arange(0, sums.shape[0])[:, None], tl.arange(0, sums.shape[1])[None, :]
    result = tl.where(total[:, None] == 0.0, SCORES[IF_BLIND], sums / total[:, None])
    where = _row(out, at, row, span[2], 1) + lanes.to(tl.int64) * out[4]
    tl.store(where, result, mask=(row < span[1]) & (lanes < WIDTH))


@triton.jit
def _shown_blocks(mask, at, span, keys, length, HIDDEN: tl.constexpr, TILE):
    """A bit for each line of `keys`, which is set if any row may see any of them."""
    is_shown = tl.zeros(keys.shape, tl.int1)
    for place in range(TILE[MASK_ROWS]):
        row = tl.minimum(span[0] + place * TILE[MASK_STEP], span[1] - 1)
        is_shown |= ~(_load_mask(mask, at, row, span[2], keys, length) <= HIDDEN)  # so that NaN is shown
    return tl.sum(tl.max(is_shown.to(tl.int32), 1) << tl.arange(0, keys.shape[0]), 0)


@triton.jit
def _masked(scores, mask, at, span, keys, length, SCORES, TILE):
    if SCORES[SOFT_CAP] is not None:
        scores = tanh(scores / SCORES[SOFT_CAP]) * SCORES[SOFT_CAP]
    if len(mask) != 0:
        row = span[0]
        if TILE[MASK_ROWS] > 1:
            row = tl.minimum(row + tl.arange(0, TILE[ROWS])[:, None], span[1] - 1)
        bias = _load_mask(mask, at, row, span[2], keys, length)
        if SCORES[OVERFLOWS]:
            bias = tl.where(bias * _LOG2_E == float("-inf"), float("-inf"), bias)
        scores += bias
        if SCORES[REPLACING] is not None:
            scores = tl.where(bias == SCORES[REPLACING], bias, scores)
    return tl.where(keys < length, scores, float("-inf"))


@triton.jit
def _load_mask(mask, at, row, group, keys, length):
    where = _row(mask, at, row, group, 1) + keys.to(tl.int64) * mask[4]
    if mask[0].dtype.element_ty == tl.int1:
        return tl.where(tl.load(where, mask=keys < length, other=0) != 0, 0.0, float("-inf"))
    else:
        return tl.where(keys < length, tl.load(where, mask=keys < length, other=0.0).to(tl.float32), float("-inf"))


@triton.jit
def _load_block(operand, at, keys, is_read, WIDTH: tl.constexpr, LANES: tl.constexpr, ALIGN: tl.constexpr):
    lanes = tl.arange(0, LANES)[None, :]
    offsets = keys[:, None].to(tl.int64) * (operand[6] // ALIGN) * ALIGN + lanes.to(tl.int64) * operand[4]
    return tl.load(row_start(operand, at, ALIGN) + offsets, mask=is_read[:, None] & (lanes < WIDTH), other=0.0)


@triton.jit
def _row(operand, at, row, group, ALIGN: tl.constexpr):
    head, token = (row % group).to(tl.int64), (row // group).to(tl.int64)
    return row_start(operand, at, ALIGN) + (head * (operand[5] // ALIGN) + token * (operand[6] // ALIGN)) * ALIGN


@triton.jit
def _product(left, right, addend, PRECISION: tl.constexpr):
    if PRECISION == "ieee":
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, addend, input_precision=PRECISION)


@triton.jit
def _empty_state(ROWS: tl.constexpr, LANES: tl.constexpr):
    total = tl.zeros((ROWS,), tl.float32)
    return total + float("-inf"), total, tl.zeros((ROWS, LANES), tl.float32)


@triton.jit
def _raised(top, other):
    """The new largest score, what to subtract from scores, and the factor for the sums so far."""
    new = tl.maximum(top, other)
    shift = tl.where(new == float("-inf"), 0.0, new)
    return new, shift, tl.exp(top - shift)


@triton.jit
def _leave(state, scratch, part, HELD: tl.constexpr):
    """The largest score and the total stay apart: beside a huge score, the total's logarithm would round away."""
    top, total, sums = state
    row, lanes = tl.arange(0, sums.shape[0]), tl.arange(0, sums.shape[1])[None, :]
    tl.store(scratch[0] + (part * HELD + row[:, None]) * sums.shape[1] + lanes, sums, mask=row[:, None] < HELD)
    tl.store(scratch[1] + part * 2 * HELD + row, top, mask=row < HELD)
    tl.store(scratch[1] + (part * 2 + 1) * HELD + row, total, mask=row < HELD)


@triton.jit
def _joined(scratch, parts, splits, JOINED: tl.constexpr, HELD: tl.constexpr, LANES: tl.constexpr):
    top, total, sums = _empty_state(HELD, LANES)
    row, lanes = tl.arange(0, HELD)[None, :], tl.arange(0, LANES)[None, None, :]
    for first in range(0, bound(splits), JOINED):
        split = first + tl.arange(0, JOINED)[:, None]
        part, exists = parts + split, split < splits
        where = scratch[0] + (part * HELD + row)[:, :, None] * LANES + lanes
        own_sums = load_part_of_another(where, exists[:, :, None], 0.0)
        tops = load_part_of_another(scratch[1] + part * 2 * HELD + row, exists, float("-inf"))
        totals = load_part_of_another(scratch[1] + (part * 2 + 1) * HELD + row, exists, 0.0)

        top, shift, factor = _raised(top, tl.max(tops, 0))
        weights = tl.exp(tops - shift[None, :])
        total = total * factor + tl.sum(totals * weights, 0)
        sums = sums * factor[:, None] + tl.sum(own_sums * weights[:, :, None], 0)
    return top, total, sums


@triton.jit
def _bit_length(bits):
    """Of up to 24 bits, from the exponent of their value as a float."""
    return tl.maximum((bits.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 126, 0)
