"""The rotary skeleton: a rotation, with pointwise work and means over a head before and after it.

A program takes one token and a block of its heads, on one side: the query, the key, or a value on its way into a cache.
A head is held as two tiles, the first and the second lane of each pair, so no lane needs another's value. Lanes that do
not rotate are paired up too and fill the rest of the same tiles: 96 of 128 wastes none.

A tile gives each thread one vector, and a program takes several tiles. What the heads share is loaded once, in the
shape of a tile: in any other shape Triton would pass the activations through shared memory to match them.

A slot is a function of `values` and `known`. `values` holds a tile of each operand, and later of the rotated result.
`known` holds the scalars, and the means so far.
"""

import triton
import triton.language as tl

from fusewright.kernels.triton.addressing import coordinates, load_scalars, picked, row_start, slot_offset
from fusewright.kernels.triton.pairs import OFFSET, PAIRS, ROTARY, WIDTH, load_pairs, load_table, store_pairs


# fmt: off
@triton.jit
def fusewright_rotary(
    operands, scalars, outputs, slots, heads, tables, index, size1,
    TILES, ROTATES, READS, ON_DEVICE, MEANS, TO_ROTATE, RESULT, HEAD, TABLE_LAYOUTS,
    HEADS: tl.constexpr, ACROSS_HEADS: tl.constexpr, IN_PLACE: tl.constexpr, ALIGN: tl.constexpr,
    INTERLEAVED: tl.constexpr, INTERLEAVED_OUT: tl.constexpr, INVERSE: tl.constexpr,
    TABLE_PER_HEAD: tl.constexpr, TABLE_ALIGN: tl.constexpr, CLAMPS: tl.constexpr,
):
    # fmt: on
    """The tuples up to `heads`, and from `TILES` to `RESULT`, have an entry for each side."""
    FIRST: tl.constexpr = HEAD[OFFSET] // 2 if INTERLEAVED else 0  # where the rotating pairs start in a tile
    starts = (0,)
    for side in tl.static_range(len(heads)):
        starts += (starts[side] + (heads[side] + HEADS * TILES[side] - 1) // (HEADS * TILES[side]),)
    outer, inner, block = coordinates(tl.program_id(0), size1, starts[len(heads)])

    for side in tl.static_range(len(heads)):
        if (side == 0 or block >= starts[side]) & (side == len(heads) - 1 or block < starts[side + 1]):
            first = (block - starts[side]) * (HEADS * TILES[side]) + tl.arange(0, HEADS)[:, None]
            at, valid, values, known, turns, moves = (), (), (), (), (), ()
            for tile in tl.static_range(TILES[side]):
                at += ((outer, inner, first + tile * HEADS),)
                valid += (first + tile * HEADS < heads[side],)
                values += (((), ()),)

            # Every load is issued before the first reduction or store, which it could not be moved across.
            values = _with_operands(values, operands[side][0], READS[side][0], at, valid, HEAD, INTERLEAVED, ALIGN)
            for tile in tl.static_range(0 if not ROTATES[side] else TILES[side] if TABLE_PER_HEAD else 1):
                row = at[tile] if len(index) == 0 else picked(index, at[tile], valid[tile], CLAMPS)
                cos, sin = row_start(tables[0], row, TABLE_ALIGN), row_start(tables[1], row, TABLE_ALIGN)
                cos = load_table(cos, tables[0][4], valid[tile], HEAD, FIRST, TABLE_LAYOUTS[0], INTERLEAVED_OUT)
                sin = load_table(sin, tables[1][4], valid[tile], HEAD, FIRST, TABLE_LAYOUTS[1], INTERLEAVED_OUT)
                turns += ((cos, (sin[0] * -1.0, sin[1] * -1.0) if INVERSE else sin),)  # -x would be 0 - x
            values = _with_operands(values, operands[side][1], READS[side][1], at, valid, HEAD, INTERLEAVED, ALIGN)
            given = load_scalars(scalars[side], ON_DEVICE[side])
            for _ in tl.static_range(TILES[side]):
                known += (given,)
            for tile in tl.static_range(0 if len(slots[side]) == 0 else TILES[side]):
                moves += (slot_offset(slots[side], at[tile], valid[tile]),)

            known = _with_means(known, values, MEANS[side][0], valid, heads[side], HEAD, ACROSS_HEADS)
            if len(MEANS[side][1]) != 0:
                rotated = ()
                for tile in tl.static_range(TILES[side]):
                    rotated += (_with_rotation(values, known, tile, TO_ROTATE[side], turns, HEAD, FIRST),)
                known = _with_means(known, rotated, MEANS[side][1], valid, heads[side], HEAD, ACROSS_HEADS)
            if IN_PLACE:
                tl.debug_barrier()  # a small tile is loaded by several threads, but stored by one
            # Each tile is stored before the next is rotated, which takes fewer registers.
            for tile in tl.static_range(TILES[side]):
                firsts, seconds = _with_rotation(values, known, tile, TO_ROTATE[side], turns, HEAD, FIRST)
                a, b = RESULT[side](firsts, known[tile]), RESULT[side](seconds, known[tile])
                out = row_start(outputs[side], at[tile], ALIGN)
                if len(moves) != 0:
                    out += moves[tile] // ALIGN * ALIGN
                store_pairs(out, outputs[side][4], valid[tile], a, b, HEAD, INTERLEAVED_OUT)


@triton.jit
def _with_operands(values, operands, READS, at, valid, HEAD, INTERLEAVED: tl.constexpr, ALIGN: tl.constexpr):
    """`READS` says of each operand whether it changes from head to head."""
    for place in tl.static_range(len(operands)):
        extended = ()
        for tile in tl.static_range(len(values)):
            if READS[place] or tile == 0:
                row = row_start(operands[place], at[tile], ALIGN)
                a, b = load_pairs(row, operands[place][4], valid[tile], HEAD, INTERLEAVED)
            extended += ((values[tile][0] + (a,), values[tile][1] + (b,)),)
        values = extended
    return values


@triton.jit
def _with_means(known, values, SUMMANDS, valid, heads, HEAD, ACROSS_HEADS: tl.constexpr):
    for place in tl.static_range(len(SUMMANDS)):
        means, total, extended = (), 0.0, ()
        for tile in tl.static_range(len(values)):
            both = SUMMANDS[place](values[tile][0], known[tile]) + SUMMANDS[place](values[tile][1], known[tile])
            if 2 * HEAD[PAIRS] != HEAD[WIDTH]:
                both = tl.where(tl.arange(0, HEAD[PAIRS])[None, :] < HEAD[WIDTH] // 2, both, 0.0)
            if ACROSS_HEADS:
                total = total + tl.where(valid[tile], both, 0.0)
            else:
                means += (tl.sum(both, 1, keep_dims=True) / HEAD[WIDTH],)
        if ACROSS_HEADS:
            mean = tl.sum(tl.sum(total, 1)) / (heads * HEAD[WIDTH])
        for tile in tl.static_range(len(values)):
            extended += (known[tile] + (mean if ACROSS_HEADS else means[tile],),)
        known = extended
    return known


@triton.jit
def _with_rotation(values, known, TILE: tl.constexpr, TO_ROTATE: tl.constexpr, turns, HEAD, FIRST: tl.constexpr):
    """One tile's values, and after them its rotated result if there are tables."""
    if len(turns) == 0:
        return values[TILE]
    else:
        pair = tl.arange(0, HEAD[PAIRS])[None, :]
        rotates = ((pair >= FIRST) & (pair < FIRST + HEAD[ROTARY] // 2)) | (HEAD[ROTARY] == HEAD[WIDTH])
        cos, sin = turns[TILE % len(turns)]
        a, b = TO_ROTATE(values[TILE][0], known[TILE]), TO_ROTATE(values[TILE][1], known[TILE])
        a, b = tl.where(rotates, a * cos[0] - b * sin[0], a), tl.where(rotates, b * cos[1] + a * sin[1], b)
        return values[TILE][0] + (a,), values[TILE][1] + (b,)
