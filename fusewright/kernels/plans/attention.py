"""Launch plans for the attention skeleton."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from fusewright.common.errors import UnsupportedError
from fusewright.common.sizes import Size, hint, may_be_within, same
from fusewright.kernels import strides, targets, tuning
from fusewright.kernels.launch import VECTOR, Counters, Launch, Written, blocks, power_of_two_above, power_of_two_below
from fusewright.kernels.plans.precision import precision_for
from fusewright.kernels.terms import Attended, Write
from fusewright.kernels.triton.attention import fusewright_attention

_WIDEST, _USUAL_WIDTH = 256, 128
_SMALLEST, _MOST_KEYS = 16, 128  # in a tile; the least that the matrix instructions take is also the rows of one
_MOST_SCANNED = 16
_WARPS_PER_UNIT = 8  # that keep the memory busy
_JOINED_SUMS = 8192  # that the last program reads at once; each further round costs about a microsecond
_FEW_SPLITS, _USUAL_SPLITS, _MOST_SPLITS, _LONG_SPAN = 4, 32, 128, 1024
_UNSPLIT_BLOCKS = 2  # take less time than a join
_CROWDED_LANES = 768


def plan(writes: Sequence[Write], table: str) -> list[Launch]:
    return [_Attention(write).launch(table) for write in writes]


class _Attention:
    def __init__(self, write: Write) -> None:
        if not isinstance(term := write.value, Attended):
            raise UnsupportedError("the attention kernel takes in no other work")
        targets.check_matmul(write.out.device)
        self._term, self._out = term, term.arrange(write.out)
        *outer, self._tokens, _ = self._out.shape
        self._widths = strides.constant(term.key.shape[-1]), strides.constant(term.value.shape[-1])
        if not 0 < min(self._widths) <= max(self._widths) <= _WIDEST:
            raise UnsupportedError(f"the kernel takes heads of 1 to {_WIDEST} channels, not {max(self._widths)}")

        tensors = {"query": term.query, "key": term.key, "value": term.value, "out": self._out}
        tensors |= {} if term.mask is None else {"mask": term.mask}
        own = {name: strides.strides_over(self._out.shape, x) for name, x in tensors.items()}
        shared = [axis for axis in range(len(outer)) if same(own["key"][axis], 0) and same(own["value"][axis], 0)]
        group_axis = next((axis for axis in reversed(shared) if hint(outer[axis]) > 1), None)
        self._group = 1 if group_axis is None else outer[group_axis]
        batch_axes = [axis for axis in range(len(outer)) if axis != group_axis]
        self._batch, steps = strides.coalesce(outer, [*own.values()], batch_axes, strides.OUTER_AXES)
        self._operands = {
            name: (x, *batch, whole[-1], 0 if group_axis is None else whole[group_axis], whole[-2])
            for (name, x), whole, batch in zip(tensors.items(), own.values(), steps, strict=True)
        }

    def launch(self, table: str) -> Launch:
        term, device, length = self._term, self._out.device, self._term.key.shape[-2]
        lanes = tuple(max(power_of_two_above(width), _SMALLEST) for width in self._widths)
        held = min(power_of_two_above(hint(self._tokens * self._group)), _SMALLEST)
        tiles = math.prod(self._batch) * blocks(self._tokens * self._group, held)
        keys, warps, stages, splits = self._tiling(table, tiles, lanes, held)

        scanned = min(power_of_two_above(blocks(hint(length), keys * hint(splits))), _MOST_SCANNED)
        scanned = scanned if isinstance(length + splits, int) else _MOST_SCANNED
        joined = min(power_of_two_above(hint(splits)), max(_JOINED_SUMS // (held * lanes[1]), 1))
        streamed = [self._operands[name] for name in ("query", "key", "value")]
        align = strides.alignment([step for operand in streamed for step in (*operand[1:4], *operand[5:])])
        arguments: dict[str, Any] = {"mask": ()} | self._operands
        arguments |= {
            "out": (Written(self._out), *self._operands["out"][1:]),
            "factors": term.factors,
            "ON_DEVICE": tuple(factor.device == device for factor in term.factors),
            "scratch": () if same(splits, 1) else self._scratch(tiles, splits, held, lanes[1]),
            "size1": self._batch[1],
            "size2": self._batch[2],
            "group": self._group,
            "tokens": self._tokens,
            "length": length,
            "splits": splits,
            "SCORES": tuple(term.scores),
            "TILE": (held, _SMALLEST, keys, scanned, joined, *self._mask_rows(held)),
            "WIDTHS": self._widths,
            "LANES": lanes,
            "ALIGN": align,
            "PRECISION": precision_for(term.key.dtype, device),
        }
        is_vectorised = align == VECTOR and all(same(operand[4], 1) for operand in streamed[1:])
        return Launch(fusewright_attention, tiles * splits, warps, arguments, is_vectorised, {"num_stages": stages})

    def _tiling(self, table: str, tiles: Size, lanes: Sequence[int], held: int) -> tuple[int, int, int, Size]:
        """Keys in a block, warps, pipeline stages, and the programs that share a key head."""
        key, length = self._term.key, self._term.key.shape[-2]
        tile, units = tuning.tile(table, key.device, hint(tiles)), targets.compute_units(key.device)
        per_key, room = sum(lanes) * key.element_size(), targets.target_of(key.device).family.shared_bytes * 2 // 3
        keys = max(min(tile.elements // _USUAL_WIDTH, power_of_two_below(room // (2 * per_key)), _MOST_KEYS), _SMALLEST)
        # With many programs of wide heads, it is better that more of them fit on a compute unit.
        is_crowded = max(lanes) >= _USUAL_WIDTH and hint(tiles) * max(lanes) > _CROWDED_LANES * units
        stages = 2 if is_crowded else 3

        to_fill = max(_WARPS_PER_UNIT // tile.num_warps, 1) * units // torch.sym_max(tiles, 1)
        at_once = min(max(_JOINED_SUMS // (held * lanes[1]), _FEW_SPLITS), _USUAL_SPLITS)
        limits = to_fill, torch.sym_max(at_once, length // _LONG_SPAN), blocks(length, keys), _MOST_SPLITS
        is_short = not may_be_within(length, _UNSPLIT_BLOCKS * keys + 1, None)
        return (
            keys,
            tile.num_warps,
            stages,
            1 if is_short else torch.sym_max(functools.reduce(torch.sym_min, limits), 1),
        )

    def _scratch(self, tiles: Size, splits: Size, held: int, lanes: int) -> tuple[Any, ...]:
        parts = (self._out.new_empty((tiles * splits * held * n,), dtype=torch.float32) for n in (lanes, 2))
        return *map(Written, parts), Counters(self._out.new_empty((tiles,), dtype=torch.int32))

    def _mask_rows(self, held: int) -> tuple[int, int]:
        """How many of a program's rows may have masks of their own, and how far apart those are."""
        *_, by_head, by_token = self._operands.get("mask", (0, 0))
        if same(by_head, 0) and same(by_token, 0):
            return 1, 1
        if not same(by_head, 0) or not same(self._group, group := hint(self._group)):
            return held, 1
        tokens = blocks(held - 1, group) + 1
        return min(tokens, self._tokens) if isinstance(self._tokens, int) else tokens, group
