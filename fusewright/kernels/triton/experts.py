"""The experts skeleton: for each pair of a token and a choice, products with the weights of the chosen expert.

`x` and `out` are a pointer with strides for the token, the choice and the lane. A weight has them for the expert, the
column and the depth, and an operand for the token, the choice, the column and the expert. `EPILOGUE` is a function of
the weights' `sums` and the operands' `values`. The number `EXPERTS` stands for an expert that is not here.
"""

import triton
import triton.language as tl

from fusewright.kernels.triton.addressing import bound
from fusewright.kernels.triton.products import sums_of_a_tile, sums_of_one_row

_X, _WEIGHTS, _COLUMNS, _OPERANDS, _OUT = map(tl.constexpr, range(5))  # in `shared`; the first two are matrices
_DEPTH, _BLOCK_K, _EPILOGUE = map(tl.constexpr, range(3))  # in `SHARED`


# fmt: off
@triton.jit
def fusewright_pairs_by_expert(
    chosen, order, spans, tokens,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, MAY_BE_ABSENT: tl.constexpr, BLOCK: tl.constexpr,
):
    # fmt: on
    """A program lists one expert's pairs in `order`, after those of the lower experts, and notes where in `spans`."""
    own, end, pair = tl.program_id(0), 0, tl.arange(0, BLOCK)
    for start in range(0, bound(tokens * CHOICES), BLOCK):
        exists = start + pair < tokens * CHOICES
        expert = _expert_of(chosen, start + pair, exists, EXPERTS, CHOICES, MAY_BE_ABSENT)
        end += tl.sum((exists & (expert < own)).to(tl.int32))
    tl.store(spans + 2 * own, end)
    for start in range(0, bound(tokens * CHOICES), BLOCK):
        exists = start + pair < tokens * CHOICES
        is_own = exists & (_expert_of(chosen, start + pair, exists, EXPERTS, CHOICES, MAY_BE_ABSENT) == own)
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, start + pair, mask=is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(spans + 2 * own + 1, end)


# fmt: off
@triton.jit
def fusewright_experts(
    x, weights, chosen, order, spans, operands, out, tokens, columns, EPILOGUE,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, MAY_BE_ABSENT: tl.constexpr, DEPTH: tl.constexpr,
    BY_PAIR: tl.constexpr, IS_INTERLEAVED: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):
    # fmt: on
    """A program serves every pair of one expert for a block of columns, and reads no weights if there is none.

    There is one for each expert, or `BY_PAIR` for each pair, of which only an expert's first goes on.
    """
    across = (columns + BLOCK_N - 1) // BLOCK_N
    slot, block = tl.program_id(0) // across, tl.program_id(0) % across
    column = block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    expert = _expert_of(chosen, slot, True, EXPERTS, CHOICES, MAY_BE_ABSENT) if BY_PAIR else slot
    done, end = tl.load(spans + 2 * expert), tl.load(spans + 2 * expert + 1)
    if BY_PAIR:
        end = tl.where(tl.load(order + done) == slot, end, 0)
    while done < end:
        place = done + tl.arange(0, BLOCK_M)[:, None]
        pair = tl.load(order + place, mask=place < end, other=0)
        token, choice, inside = pair // CHOICES, pair % CHOICES, (place < end) & (column < columns)
        values = _load_values(operands, token, choice, column, tl.minimum(expert, EXPERTS - 1), inside)
        inputs = x[0] + choice * x[2], x[1], x[3]
        given = inputs, _of_expert(weights, expert), tl.where(place < end, token, tokens), tokens
        present = tl.where(expert < EXPERTS, columns, 0)
        sums = _sums(given, block, present, DEPTH, IS_INTERLEAVED, PRECISION, BLOCK_N, BLOCK_K)
        _store(out, EPILOGUE(_zero_unless(expert < EXPERTS, sums), values), token, choice, column, inside)
        done += BLOCK_M


# fmt: off
@triton.jit
def fusewright_experts_of_one_token(
    x, weights, chosen, operands, later, out, columns, shared, EPILOGUE, AFTER_THE_SUM, SHARED,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, MAY_BE_ABSENT: tl.constexpr, DEPTH: tl.constexpr,
    HELD: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):
    # fmt: on
    """A program streams a few columns of one choice, or to sum over them, of all `HELD` side by side.

    `AFTER_THE_SUM` is then a function of that sum, of a shared expert's product, and of the `later` operands. With no
    sum, a shared expert's layer has programs of its own, which go first since they need not wait for a choice.
    """
    program = tl.program_id(0)
    if AFTER_THE_SUM is None and len(shared) > 0:
        program -= (shared[_COLUMNS] + BLOCK_N - 1) // BLOCK_N
        if program < 0:
            _shared_layer(shared, SHARED, tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N))
    if program >= 0:
        across = (columns + BLOCK_N - 1) // BLOCK_N
        first, place = program % across * BLOCK_N, tl.arange(0, HELD * BLOCK_N)
        choice, column, token = program // across + place // BLOCK_N, first + place % BLOCK_N, 0 * first
        valid, own = (choice < CHOICES) & (column < columns), first + tl.arange(0, BLOCK_N)
        expert = _expert_of(chosen, choice, choice < CHOICES, EXPERTS, CHOICES, MAY_BE_ABSENT)
        values = _load_values(operands, token, choice, column, tl.minimum(expert, EXPERTS - 1), valid)
        after, beside = _load_values(later, token, token, own, token, own < columns), ()
        if AFTER_THE_SUM is not None and len(shared) > 0:
            beside = _shared_sums(shared, own, SHARED[_DEPTH], SHARED[_BLOCK_K])

        read = program // across if HELD == 1 else tl.minimum(choice, CHOICES - 1)[:, None]
        inputs, row = (x[0] + read * x[2], 0, x[3]), tl.zeros((1, 1), tl.int32)
        present = tl.where(valid & (expert < EXPERTS), column, columns)[:, None]
        given = inputs, _of_expert(weights, expert[:, None]), row, 1, present, columns, 0
        sums = _zero_unless(expert < EXPERTS, sums_of_one_row(given, (), DEPTH, BLOCK_K, DEPTH % BLOCK_K == 0))
        result = tl.reshape(tl.where(valid, EPILOGUE(sums, values), 0.0), (HELD, BLOCK_N))
        if AFTER_THE_SUM is None:
            _store(out, result, token, choice[None, :], column[None, :], valid[None, :])
        else:
            total = AFTER_THE_SUM((tl.sum(result, 0, keep_dims=True),), beside, after)
            _store(out, total, token, token, own[None, :], own[None, :] < columns)


@triton.jit
def _shared_layer(shared, SHARED, column):
    zero, inside = 0 * tl.program_id(0), column < shared[_COLUMNS]
    values = _load_values(shared[_OPERANDS], zero, zero, column, zero, inside)
    result = SHARED[_EPILOGUE](_shared_sums(shared, column, SHARED[_DEPTH], SHARED[_BLOCK_K]), values)
    _store(shared[_OUT], result, zero, zero, column[None, :], inside[None, :])


@triton.jit
def _shared_sums(shared, column, DEPTH: tl.constexpr, BLOCK_K: tl.constexpr):
    given = shared[_X], shared[_WEIGHTS], tl.zeros((1, 1), tl.int32), 1, column[:, None], shared[_COLUMNS], 0
    return sums_of_one_row(given, (), DEPTH, BLOCK_K, DEPTH % BLOCK_K == 0)


@triton.jit
def _expert_of(chosen, pair, valid, EXPERTS: tl.constexpr, CHOICES: tl.constexpr, MAY_BE_ABSENT: tl.constexpr):
    expert = tl.load(chosen[0] + pair // CHOICES * chosen[1] + pair % CHOICES * chosen[2], mask=valid, other=0)
    if not MAY_BE_ABSENT:
        expert = tl.where(expert < 0, expert + EXPERTS, expert)
        tl.device_assert((expert >= 0) & (expert < EXPERTS), "fusewright: index out of range")
    return tl.where((expert >= 0) & (expert < EXPERTS), expert, EXPERTS).to(tl.int32)


# fmt: off
@triton.jit
def _sums(
    given, block, columns,
    DEPTH: tl.constexpr, IS_INTERLEAVED: tl.constexpr, PRECISION: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    # fmt: on
    """Two weights whose columns alternate are read as one, in whole vectors."""
    PARTS: tl.constexpr = 2 if IS_INTERLEAVED else 1
    column = block * (PARTS * BLOCK_N) + tl.arange(0, PARTS * BLOCK_N)[:, None]
    x, weights, token, tokens = given
    whole = x, weights, token, tokens, column, PARTS * columns, 0
    sums = sums_of_a_tile(whole, DEPTH, DEPTH, BLOCK_K, DEPTH % BLOCK_K == 0, PRECISION)
    if IS_INTERLEAVED:
        even, odd = tl.split(tl.reshape(sums[0], (sums[0].shape[0], BLOCK_N, 2)))
        sums = even, odd
    return sums


@triton.jit
def _of_expert(weights, expert):
    matrices, wide = (), expert.to(tl.int64)
    for place in tl.static_range(len(weights)):
        matrices += ((weights[place][0] + wide * weights[place][1], weights[place][2], weights[place][3]),)
    return matrices


@triton.jit
def _zero_unless(condition, sums):
    """An absent expert's weights read as zeros, but x may not be finite."""
    kept = ()
    for place in tl.static_range(len(sums)):
        kept += (tl.where(condition, sums[place], 0.0),)
    return kept


@triton.jit
def _load_values(operands, token, choice, column, expert, mask):
    values = ()
    for place in tl.static_range(len(operands)):
        own = operands[place]
        at = token.to(tl.int64) * own[1] + choice * own[2] + column * own[3] + expert.to(tl.int64) * own[4]
        values += (tl.load(own[0] + at, mask=mask, other=0.0).to(tl.float32),)
    return values


@triton.jit
def _store(out, result, token, choice, column, mask):
    tl.store(out[0] + token.to(tl.int64) * out[1] + choice * out[2] + column * out[3], result, mask=mask)
