"""Norm and rotation of queries and keys. A program takes one token and a block of its heads.

A head is held as two tiles, the first and the second channel of each pair, so no lane needs another's value.
Channels that do not rotate are paired up too and fill the rest of the same tiles: 96 of 128 wastes no lane.
"""

import triton
import triton.language as tl

from fusewright.kernels.triton.rows import clamped, coordinates, gathered, load_lanes, row_start, total_eps


# fmt: off
@triton.jit
def fusewright_rope(
    q, q0, q1, q2, q3, q_out, q_out0, q_out1, q_out2, q_heads,
    q_weight, q_weight2, q_weight3, q_bias, q_bias2, q_bias3, q_dynamic_eps,
    k, k0, k1, k2, k3, k_out, k_out0, k_out1, k_out2, k_heads,
    k_weight, k_weight2, k_weight3, k_bias, k_bias2, k_bias3, k_dynamic_eps,
    cos, cos0, cos1, cos2, cos3,
    sin, sin0, sin1, sin2, sin3,
    index, index0, index1, index2, index_limit,
    size1,
    Q_EPS: tl.constexpr, K_EPS: tl.constexpr, EPS_ON_DEVICE: tl.constexpr, NORM: tl.constexpr,
    ACROSS_HEADS: tl.constexpr, WIDTH: tl.constexpr, ROTARY: tl.constexpr, OFFSET: tl.constexpr,
    INTERLEAVED: tl.constexpr, INTERLEAVED_OUT: tl.constexpr, INVERSE: tl.constexpr,
    COS_PER_PAIR: tl.constexpr, SIN_PER_PAIR: tl.constexpr, TABLE_PER_HEAD: tl.constexpr,
    WEIGHT_PER_HEAD: tl.constexpr, SERVING: tl.constexpr,
    HEADS: tl.constexpr, PAIRS: tl.constexpr, RUN: tl.constexpr, ALIGN: tl.constexpr, TABLE_ALIGN: tl.constexpr,
):
    inputs = (q, q0, q1, q2, q3, q_heads), (k, k0, k1, k2, k3, k_heads)
    outputs = (q_out, q_out0, q_out1, q_out2), (k_out, k_out0, k_out1, k_out2)
    weights = (q_weight, q_weight2, q_weight3), (k_weight, k_weight2, k_weight3)
    biases = (q_bias, q_bias2, q_bias3), (k_bias, k_bias2, k_bias3)
    epsilons = (Q_EPS, q_dynamic_eps), (K_EPS, k_dynamic_eps)
    # fmt: on
    FIRST: tl.constexpr = OFFSET // 2 if INTERLEAVED else 0  # where the rotating pairs start in a tile

    q_blocks = (q_heads + HEADS - 1) // HEADS
    token_blocks = q_blocks + (k_heads + HEADS - 1) // HEADS
    outer, inner, block = coordinates(tl.program_id(0), size1, token_blocks)

    for side in tl.static_range(1 if k is None else 2):
        if (block >= q_blocks) == side:
            x, x0, x1, x2, x3, heads = inputs[side]
            head = (block - side * q_blocks) * HEADS + tl.arange(0, HEADS)[:, None]
            at, valid = (outer, inner, head), head < heads

            # Every load is issued before the first reduction, which it could not be moved across.
            row = row_start(x, at, x0, x1, x2, ALIGN)
            a, b = _load_pairs(row, x3, valid, WIDTH, ROTARY, OFFSET, INTERLEAVED, PAIRS, RUN)

            table_head, table_valid = _heads_or_one(head, valid, TABLE_PER_HEAD)
            table_at = (outer, inner, table_head)
            if SERVING:
                position = clamped(tl.load(row_start(index, table_at, index0, index1, index2, 1)), index_limit)
                table_at = (position, 0 * position, 0 * position)
            else:
                table_at = gathered(table_at, table_valid, index, index0, index1, index2, index_limit)
            cos_row = row_start(cos, table_at, cos0, cos1, cos2, TABLE_ALIGN)
            sin_row = row_start(sin, table_at, sin0, sin1, sin2, TABLE_ALIGN)
            cos_a, cos_b = _load_table(cos_row, cos3, table_valid, ROTARY, FIRST, COS_PER_PAIR, INTERLEAVED_OUT, PAIRS)
            sin_a, sin_b = _load_table(sin_row, sin3, table_valid, ROTARY, FIRST, SIN_PER_PAIR, INTERLEAVED_OUT, PAIRS)

            if NORM is not None:
                norm_head, norm_valid = _heads_or_one(head, valid, WEIGHT_PER_HEAD)
                weight, weight2, weight3 = weights[side]
                bias, bias2, bias3 = biases[side]
                if weight is not None:
                    weight_a, weight_b = _load_pairs(
                        weight + norm_head * weight2, weight3, norm_valid, WIDTH, ROTARY, OFFSET, INTERLEAVED, PAIRS, RUN
                    )
                if bias is not None:
                    bias_a, bias_b = _load_pairs(
                        bias + norm_head * bias2, bias3, norm_valid, WIDTH, ROTARY, OFFSET, INTERLEAVED, PAIRS, RUN
                    )
                if NORM == "layer":
                    mean = _mean(a + b, heads, ACROSS_HEADS, WIDTH)
                    held = valid & (tl.arange(0, PAIRS)[None, :] < WIDTH // 2)
                    a, b = tl.where(held, a - mean, 0.0), tl.where(held, b - mean, 0.0)
                eps = total_eps(epsilons[side][0], epsilons[side][1], EPS_ON_DEVICE)
                inverse_std = tl.rsqrt(_mean(a * a + b * b, heads, ACROSS_HEADS, WIDTH) + eps)
                a, b = a * inverse_std, b * inverse_std
                if weight is not None:
                    a, b = a * weight_a, b * weight_b
                if bias is not None:
                    a, b = a + bias_a, b + bias_b

            if INVERSE:
                sin_a, sin_b = -sin_a, -sin_b
            new_a, new_b = a * cos_a - b * sin_a, b * cos_b + a * sin_b
            if ROTARY < WIDTH:
                pair = tl.arange(0, PAIRS)[None, :] - FIRST
                rotates = (pair >= 0) & (pair < ROTARY // 2)
                new_a, new_b = tl.where(rotates, new_a, a), tl.where(rotates, new_b, b)

            if SERVING:
                tl.debug_barrier()  # in place, and a small tile is loaded by several threads but stored by one
            out, out0, out1, out2 = outputs[side]
            out_row = row_start(out, at, out0, out1, out2, ALIGN)
            _store_pairs(
                out_row, x3 if SERVING else 1, new_a, new_b, valid, WIDTH, ROTARY, OFFSET, INTERLEAVED_OUT, PAIRS, RUN
            )


@triton.jit
def _heads_or_one(head, valid, PER_HEAD: tl.constexpr):
    """What the heads share is loaded as a single row."""
    if PER_HEAD:
        return head, valid
    else:
        return tl.zeros((1, 1), tl.int64), tl.full((1, 1), 1, tl.int1)


@triton.jit
def _mean(values, heads, ACROSS_HEADS: tl.constexpr, WIDTH: tl.constexpr):
    if ACROSS_HEADS:
        return tl.sum(values) / (heads * WIDTH)
    else:
        return tl.sum(values, 1, keep_dims=True) / WIDTH


@triton.jit
def _half_lanes(WIDTH: tl.constexpr, ROTARY: tl.constexpr, OFFSET: tl.constexpr, PAIRS: tl.constexpr, RUN: tl.constexpr):
    """The channels of each pair when halves are paired: the rotating pairs, then the others."""
    pair = tl.arange(0, PAIRS)
    first, second = OFFSET + pair, OFFSET + ROTARY // 2 + pair
    if ROTARY < WIDTH:
        early = pair - ROTARY // 2
        late = early + (WIDTH - ROTARY) // 2
        first = tl.where(early < 0, first, tl.where(early < OFFSET, early, early + ROTARY))
        second = tl.where(early < 0, second, tl.where(late < OFFSET, late, late + ROTARY))
        first = tl.max_contiguous(tl.multiple_of(first, RUN), RUN)
        second = tl.max_contiguous(tl.multiple_of(second, RUN), RUN)
    return first[None, :], second[None, :], pair[None, :] < WIDTH // 2


# fmt: off
@triton.jit
def _load_pairs(
    row, stride, valid, WIDTH: tl.constexpr, ROTARY: tl.constexpr, OFFSET: tl.constexpr,
    INTERLEAVED: tl.constexpr, PAIRS: tl.constexpr, RUN: tl.constexpr,
):
    # fmt: on
    if INTERLEAVED:
        lanes = tl.arange(0, 2 * PAIRS)[None, :]
        return _deinterleave(load_lanes(row, lanes, stride, valid & (lanes < WIDTH)))
    else:
        first, second, held = _half_lanes(WIDTH, ROTARY, OFFSET, PAIRS, RUN)
        return load_lanes(row, first, stride, valid & held), load_lanes(row, second, stride, valid & held)


# fmt: off
@triton.jit
def _store_pairs(
    row, stride, a, b, valid, WIDTH: tl.constexpr, ROTARY: tl.constexpr, OFFSET: tl.constexpr,
    INTERLEAVED: tl.constexpr, PAIRS: tl.constexpr, RUN: tl.constexpr,
):
    # fmt: on
    if INTERLEAVED:
        lanes = tl.arange(0, 2 * PAIRS)[None, :]
        tl.store(row + lanes.to(tl.int64) * stride, tl.interleave(a, b), mask=valid & (lanes < WIDTH))
    else:
        first, second, held = _half_lanes(WIDTH, ROTARY, OFFSET, PAIRS, RUN)
        tl.store(row + first.to(tl.int64) * stride, a, mask=valid & held)
        tl.store(row + second.to(tl.int64) * stride, b, mask=valid & held)


# fmt: off
@triton.jit
def _load_table(
    row, stride, valid, ROTARY: tl.constexpr, FIRST: tl.constexpr, PER_PAIR: tl.constexpr,
    INTERLEAVED: tl.constexpr, PAIRS: tl.constexpr,
):
    # fmt: on
    if INTERLEAVED and not PER_PAIR:
        lanes = tl.arange(0, 2 * PAIRS)[None, :] - 2 * FIRST
        return _deinterleave(load_lanes(row, lanes, stride, valid & (lanes >= 0) & (lanes < ROTARY)))
    else:
        pair = tl.arange(0, PAIRS)[None, :] - FIRST
        mask = valid & (pair >= 0) & (pair < ROTARY // 2)
        first = load_lanes(row, pair, stride, mask)
        return first, first if PER_PAIR else load_lanes(row, ROTARY // 2 + pair, stride, mask)


@triton.jit
def _deinterleave(x):
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
