"""Launch plans for the matmul skeleton."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.common.errors import UnsupportedError
from fusewright.common.sizes import Size, hint, may_be_within, same
from fusewright.kernels import strides, targets, terms, tuning
from fusewright.kernels.launch import Constant, Counters, Launch, Written, blocks
from fusewright.kernels.plans import rows as row_plans
from fusewright.kernels.plans.matmul_inputs import as_matrix, prologue, read
from fusewright.kernels.plans.precision import precision_for
from fusewright.kernels.source import pure_function
from fusewright.kernels.terms import Load, Product, Term, Write
from fusewright.kernels.triton.matmul import fusewright_matmul
from fusewright.kernels.tuning import few_rows
from fusewright.kernels.tuning.few_rows import Division
from fusewright.kernels.tuning.matmul import MatmulTile, Problem

MOST_LAYERS = 4  # in one launch

_AMD_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")
_DEEPEST = 32768  # for one row, whose loop is unrolled
_MOST_SPLIT_ROWS = 128  # scratch memory grows with them


class _Layer:
    def __init__(self, write: Write) -> None:
        everything, self.write = terms.in_order([write.value]), write
        self.products = [term for term in everything if isinstance(term, Product)]
        self.loads = [term for term in everything if isinstance(term, Load)]
        if not all(term.code or isinstance(term, Product | Load) for term in everything):
            raise UnsupportedError("only pointwise work can follow a matmul")
        self.x, self.columns = self.products[0].x, hint(write.out.shape[-1])
        rows = [*map(hint, self.x.shape[:-1] if isinstance(self.x, Tensor) else write.out.shape[:-1])]
        for product in self.products:
            columns, _ = map(strides.constant, product.weight.shape)
            if product.x is not self.x or [*rows, columns] != [*map(hint, write.out.shape)]:
                raise UnsupportedError("the matmuls that meet differ in their input or their size")

    def arguments(self) -> dict[str, Any]:
        out = self.write.out
        operands, reads = read(self.loads, out.shape, out.device)
        return {
            "weights": tuple((product.weight, *product.weight.stride()) for product in self.products),
            "operands": operands,
            "outputs": (Written(out), *as_matrix(out, out.shape)[1:]),
            "columns": self.columns,
            "EPILOGUES": pure_function(self.write.value, {"sums": self.products, "values": self.loads}),
            "READS": reads,
        }


def plan(writes: Sequence[Write], table: str) -> Iterator[Launch]:
    """Layers of one input share launches."""
    for _, run in itertools.groupby(map(_Layer, writes), lambda layer: id(layer.x)):
        layers = list(run)
        for start in range(0, len(layers), MOST_LAYERS):
            yield from _Siblings(layers[start : start + MOST_LAYERS]).launches(table)


class _Siblings:
    def __init__(self, layers: Sequence[_Layer]) -> None:
        self._layers, self._weight = layers, layers[0].products[0].weight
        self._device, self._depth = self._weight.device, strides.constant(self._weight.shape[1])
        self._shape = [*layers[0].write.out.shape[:-1], self._depth]
        self._rows = math.prod(self._shape[:-1])
        self._side_by_side = max(len(layer.products) for layer in layers)
        self._is_transposed = not same(self._weight.stride(1), 1)
        is_wide = any(product.is_wide for layer in layers for product in layer.products)
        self._dtype_of_x = torch.float32 if is_wide else self._weight.dtype
        can_stream = same(self._rows, 1) and self._weight.is_floating_point() and 0 < self._depth <= _DEEPEST
        if is_wide and not can_stream:
            raise UnsupportedError(f"the kernel multiplies in float32 only one row of up to {_DEEPEST} channels")
        columns = sum(layer.columns * len(layer.products) for layer in layers)
        pays = isinstance(layers[0].x, Term) or few_rows.streams_faster(
            columns, self._depth, self._weight.element_size()
        )
        self._is_one_row = is_wide or (can_stream and pays and not self._is_transposed)
        targets.check_matmul(self._device)

    def launches(self, table: str) -> Iterator[Launch]:
        """A launch for each band that the rows may be in. Outside its band, a launch has no programs and is skipped.

        A tile for 16 rows is many times too slow for 8192, and a dynamic length must not recompile.
        """
        x, each = self._layers[0].x, [layer.arguments() for layer in self._layers]
        inputs = prologue(x, self._shape, self._device) if isinstance(x, Term) and self._is_one_row else None
        if inputs is None:
            if isinstance(x, Term):  # computing it in each program of a taller tile is slower than a launch
                computed, x = x, self._weight.new_empty(self._shape, dtype=self._dtype_of_x)
                yield from row_plans.plan([Write(computed, x)], "adaln")
            inputs = {"x": as_matrix(x, self._shape), "PROLOGUE": ()}
        shared: dict[str, Any] = {name: tuple(layer[name] for layer in each) for name in each[0]} | inputs
        shared |= {
            "rows": self._rows,
            "DEPTH": self._depth,
            "PRECISION": precision_for(self._weight.dtype, self._device),
        }

        tables = tuning.tables_for(table, self._device, (sum(layer.columns for layer in self._layers), self._depth))
        bands = [(low, high, tile) for low, high, tile in _bands(tables) if may_be_within(self._rows, low, high)]
        runs = [(own, list(run)) for own, run in itertools.groupby(bands, lambda band: self._divided(*band))]
        for (tile, splits), run in runs:
            low, high = run[0][0], run[-1][1]
            across = sum(blocks(layer.columns, tile.block_size_n) for layer in self._layers)
            tiles = blocks(self._rows, tile.block_size_m) * across * _one_if_within(self._rows, low, high)
            arguments, options = shared | self._tiling(tile, splits, tiles), _options(tile, self._device)
            yield Launch(fusewright_matmul, tiles * splits, tile.num_warps, arguments, True, options, len(runs) > 1)

    def _divided(self, low: int, high: int | None, given: MatmulTile) -> Division:
        weight, family = self._weight, targets.target_of(self._device).family
        typical = min(max(hint(self._rows), low), high or sys.maxsize)
        itemsizes = weight.element_size(), max(layer.write.out.element_size() for layer in self._layers)
        columns, units = sum(layer.columns for layer in self._layers), targets.compute_units(self._device)
        problem = Problem(typical, columns, self._depth, *itemsizes, self._side_by_side, self._is_transposed)
        if self._is_one_row:
            return few_rows.for_one_row(problem, family)
        if weight.is_floating_point() and (high or not may_be_within(self._rows, _MOST_SPLIT_ROWS + 1, None)):
            return few_rows.for_a_few_rows(problem, given, units, family)
        return Division(given.fitted(problem, units, family))

    def _tiling(self, tile: MatmulTile, splits: int, tiles: Size) -> dict[str, Any]:
        is_grouped = len(self._layers) == 1 and not self._weight.is_floating_point()  # the others are for few rows
        arguments: dict[str, Any] = {"SPLITS": splits, "GROUP_M": tile.group_size_m if is_grouped else None}
        arguments |= {"BLOCK_M": tile.block_size_m, "BLOCK_N": tile.block_size_n, "BLOCK_K": tile.block_size_k}
        arguments["scratch"] = ()
        if splits > 1:
            rows = min(self._rows, tile.block_size_m) if isinstance(self._rows, int) else tile.block_size_m
            count = tiles * splits * self._side_by_side * rows * tile.block_size_n
            sums = self._weight.new_empty((torch.sym_max(count, 1),), dtype=torch.float32)
            counters = self._weight.new_empty((torch.sym_max(tiles, 1),), dtype=torch.int32)
            arguments["scratch"] = Written(sums), Counters(counters), Constant(self._side_by_side), Constant(rows)
        return arguments


def _bands(tables: Sequence[tuning.Table]) -> list[tuple[int, int | None, Any]]:
    """The fewest and the most rows that each tile is for."""
    starts = sorted({0, *(bound + 1 for t in tables for bound in t.at_most), *(b for t in tables for b in t.at_least)})

    def tile_at(rows: int) -> Any:
        return tuning.listed(tables, rows) or MatmulTile()

    runs = [(next(run), tile) for tile, run in itertools.groupby(starts, tile_at)]
    ends = [*(start - 1 for start, _ in runs[1:]), None]
    return [(start, end, tile) for (start, tile), end in zip(runs, ends, strict=True)]


def _one_if_within(rows: Size, low: int, high: int | None) -> Size:
    margins = [rows + 1 - low] * (low > 0) + ([] if high is None else [high + 1 - rows])
    return math.prod(torch.sym_min(torch.sym_max(margin, 0), 1) for margin in margins)


def _options(tile: MatmulTile, device: torch.device) -> dict[str, int]:
    names = ["num_stages", *(_AMD_OPTIONS if targets.target_of(device).vendor == "amd" else ())]
    return {name: value for name in names if (value := getattr(tile, name)) is not None}
