"""Launch plans for the rotary skeleton."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from fusewright.common.errors import UnsupportedError
from fusewright.common.sizes import Size, count, hint, same
from fusewright.kernels import strides, terms, tuning
from fusewright.kernels.launch import VECTOR, Launch, Written, blocks, power_of_two_above, power_of_two_below
from fusewright.kernels.plans.rotary_sides import Side
from fusewright.kernels.terms import Load, Pairing, Picked, Slots, Write
from fusewright.kernels.triton import pairs
from fusewright.kernels.triton.rotary import fusewright_rotary

_MAX_HELD = 32768  # lanes that one program can hold in registers
_MOST_PER_THREAD, _MOST_IF_MASKED = 112, 96  # a symbolic number of heads takes registers for each tile's mask
_MANY_TOKENS = 4096  # enough to fill a GPU with programs of one warp


def plan(writes: Sequence[Write], table: str) -> Iterator[Launch]:
    """A query and a key with the same tables share a launch, and so does a value that goes into a cache."""
    waiting = sorted(map(Side, writes), key=lambda side: isinstance(side.write.value, Load))
    usual = next((side.rotation.pairing for side in waiting if side.rotation), None)
    while waiting:
        sides = [waiting.pop(0)]
        sides += [side for side in waiting if _can_share(sides[0], side)][:1]
        sides += [side for side in waiting if side not in sides and _can_ride_along(sides, side)][:1]
        waiting = [side for side in waiting if side not in sides]
        yield _launch(sides, table, usual)


def _can_share(query: Side, key: Side) -> bool:
    def reads(side: Side) -> Any:
        turn = side.rotation
        return side.heads_axis, len(side.shape), hint(side.shape[-1]), turn and (turn.cos, turn.sin, turn.pairing)

    return reads(query) == reads(key) and len(_uneven_axes([query, key])) <= 1


def _can_ride_along(sides: Sequence[Side], copy: Side) -> bool:
    first, turn = sides[0], sides[0].rotation
    if copy.write.slots is None or not isinstance(copy.write.value, Load) or len(copy.shape) != len(first.shape):
        return False
    keeps_order = turn is None or turn.pairing.interleaved == turn.pairing.interleaved_out
    return keeps_order and hint(copy.shape[-1]) == hint(first.shape[-1]) and len(_uneven_axes([*sides, copy])) <= 1


def _uneven_axes(sides: Sequence[Side]) -> set[int]:
    """Those that a program cannot take a single place along."""
    query, across = sides[0].shape, sides[0].heads_axis
    differing = {axis for side in sides for axis in range(len(query) - 1) if not same(query[axis], side.shape[axis])}
    return differing if across is None else differing | {across % len(query)}


def _launch(sides: Sequence[Side], table: str, usual: Pairing | None) -> Launch:
    shape, device, rotation = sides[0].shape, sides[0].write.out.device, sides[0].rotation
    width, *_ = [strides.constant(side.shape[-1]) for side in sides]
    pairing = _checked(rotation.pairing, width) if rotation else _unturned(usual, width)
    tables = [rotation.cos, rotation.sin] if rotation else []
    index = terms.of_kind(Picked, tables)
    if len(index) > 1 or len({len(load.args) for load in tables}) > 1:
        raise UnsupportedError("tables that share an index differ in length")

    loads = dict.fromkeys(load for side in sides for load in (*side.streamed, *side.shared))
    own: dict[Any, list[Size]] = {side: strides.strides_over(shape, side.write.out) for side in sides}
    own |= {load: strides.strides_of(load, shape) for load in loads}
    turning: list[Load | Picked] = [*tables, *index]
    own |= (shared := {term: strides.strides_of(term, shape) for term in turning})
    for slots in (side.write.slots for side in sides if side.write.slots):
        own[slots, "index"] = strides.strides_over(shape, slots.index)
        own[slots, "added"] = [int(axis == slots.counts_along) for axis in range(len(shape))]
    head_axis = _head_axis(sides, [*shared.values()])
    token_axes = [axis for axis in range(len(shape) - 1) if axis != head_axis]
    sizes, outer = strides.coalesce(shape, [*own.values()], token_axes, strides.OUTER_AXES - 1)
    steps = {
        owner: (*tokens, 0 if head_axis is None else whole[head_axis], whole[-1])
        for (owner, whole), tokens in zip(own.items(), outer, strict=True)
    }
    turns = [(t.tensor, t.tensor.stride(0) if index else steps[t][0], *steps[t][1:]) for t in tables]

    heads = [1 if head_axis is None else side.shape[head_axis] for side in sides]
    across, tile = sides[0].heads_axis is not None, tuning.tile(table, device, count(sizes))
    if sides[0].means and not across and not pairing.interleaved and pairing.rotary_dim < width:
        tile = _in_one_warp(tile, count(sizes), heads)
    rows, tiles, warps = _tiling(tile, heads, width, pairing.interleaved, across)
    run = strides.alignment([pairing.rotary_dim // 2, pairing.offset, (width - pairing.rotary_dim) // 2])
    between_slots = [side.write.slots.stride for side in sides if side.write.slots]
    align = strides.alignment([*(step for owner in (*sides, *loads) for step in steps[owner][:3]), *between_slots])

    each = [_side_arguments(side, steps) for side in sides]
    arguments: dict[str, Any] = {name: tuple(side[name] for side in each) for name in each[0]}
    arguments |= {
        "heads": tuple(heads),
        "tables": tuple(turns),
        "index": (index[0].index, *steps[index[0]][:3], index[0].limit) if index else (),
        "size1": sizes[1],
        "TILES": tuple(tiles),
        "HEAD": (width, pairing.rotary_dim, pairing.offset, power_of_two_above(width // 2), run),
        "TABLE_LAYOUTS": tuple(_layout(load, pairing.rotary_dim) for load in tables),
        "HEADS": rows,
        "ACROSS_HEADS": across,
        "IN_PLACE": any(side.write.is_in_place for side in sides),
        "ALIGN": align,
        "INTERLEAVED": pairing.interleaved,
        "INTERLEAVED_OUT": pairing.interleaved_out,
        "INVERSE": pairing.inverse,
        "TABLE_PER_HEAD": not all(same(steps[term][2], 0) for term in shared),
        "TABLE_ALIGN": strides.alignment([step for turn in turns for step in turn[1:4]]),
        "CLAMPS": any(picked.clamps for picked in index),
    }
    programs = math.prod(sizes) * sum(blocks(size, rows * n) for size, n in zip(heads, tiles, strict=True))
    is_vectorised = align == VECTOR and (pairing.interleaved or run == VECTOR)
    return Launch(fusewright_rotary, programs, warps, arguments, is_vectorised)


def _side_arguments(side: Side, steps: dict[Any, tuple[Size, ...]]) -> dict[str, Any]:
    groups, out = (side.streamed, side.shared), side.write.out
    return side.functions() | {
        "operands": tuple(tuple((load.tensor, *steps[load]) for load in loads) for loads in groups),
        "scalars": tuple(load.tensor for load in side.scalars),
        "outputs": (Written(out), *steps[side]),
        "slots": _slots(side.write.slots, steps) if side.write.slots else (),
        "ROTATES": side.rotation is not None,
        "READS": tuple(tuple(not same(steps[load][2], 0) for load in loads) for loads in groups),
        "ON_DEVICE": tuple(load.tensor.device == out.device for load in side.scalars),
    }


def _slots(slots: Slots, steps: dict[Any, tuple[Size, ...]]) -> tuple[Any, ...]:
    return slots.index, *steps[slots, "index"][:3], slots.limit, *steps[slots, "added"][:3], slots.stride


def _checked(pairing: Pairing, width: int) -> Pairing:
    rotary_dim = width - pairing.offset if pairing.rotary_dim is None else strides.constant(pairing.rotary_dim)
    pairing = pairing._replace(rotary_dim=rotary_dim)
    if width % 2 or (pairing.interleaved and pairing.offset % 2):
        raise UnsupportedError("the channels that pass through cannot be loaded in pairs")
    if pairing.interleaved_out != pairing.interleaved and pairing.rotary_dim < width:
        raise UnsupportedError("a partial rotation changes its pairing")
    return pairing


def _unturned(usual: Pairing | None, width: int) -> Pairing:
    """A stream that is not rotated keeps its order, and is tiled as the others are."""
    interleaved = usual is None or usual.interleaved
    return _checked(Pairing(width, 0, interleaved, interleaved, inverse=False), width)


def _layout(table: Load, rotary_dim: int) -> int:
    if strides.constant(table.tensor.shape[-1]) == rotary_dim:
        return pairs.PER_LANE.value
    return (pairs.PER_PAIR_AT_STEP_2 if same(table.tensor.stride(-1), 2) else pairs.PER_PAIR).value


def _head_axis(sides: Sequence[Side], tables: Sequence[Sequence[Size]]) -> int | None:
    """The axis that a program takes a block of: if possible, one along which the tables do not change."""
    shape = sides[0].shape
    outer = range(len(shape) - 1)
    shared = [axis for axis in outer if all(same(steps[axis], 0) for steps in tables)]
    candidates = [*_uneven_axes(sides)] or [axis for axis in [*outer, *shared] if hint(shape[axis]) > 1]
    return candidates[-1] if candidates else None


def _in_one_warp(tile: tuning.Tile, tokens: int, heads: Sequence[Size]) -> tuning.Tile:
    """ptxas puts a partial rotation's table loads behind the norm. More heads for each warp make up for that wait."""
    if tokens < _MANY_TOKENS or tile.elements_per_thread <= 2 * VECTOR:
        return tile
    most = _MOST_PER_THREAD if all(same(size, hint(size)) for size in heads) else _MOST_IF_MASKED
    share = min(tile.num_warps * tile.elements_per_thread, most)
    return dataclasses.replace(tile, num_warps=1, elements_per_thread=share)


def _tiling(
    tile: tuning.Tile, heads: Sequence[Size], width: int, interleaved: bool, across: bool
) -> tuple[int, list[int], int]:
    """Heads in a tile, tiles in a program of each side, and warps."""
    counts = [(strides.constant(size) if across else hint(size)) or 1 for size in heads]
    most, lanes = max(counts), 2 * power_of_two_above(width // 2)
    held = most * lanes if across else lanes
    if held > _MAX_HELD:
        raise UnsupportedError(f"the RoPE kernel holds up to {_MAX_HELD} channels, not {held}")
    warps = max(tile.num_warps, tile.warps_for(held))
    per_warp = tile.warp_size * VECTOR * (1 if interleaved else 2)
    rows = min(power_of_two_below(warps * per_warp // lanes), power_of_two_above(most))
    warps = min(warps, power_of_two_above(blocks(rows * lanes, per_warp)))
    needed = [blocks(size, rows) for size in counts]
    wanted = max(warps * tile.elements_per_warp // (rows * lanes), 1)
    # Spreads the heads evenly over the fewest programs.
    return rows, needed if across else [blocks(n, blocks(n, wanted)) for n in needed], warps
