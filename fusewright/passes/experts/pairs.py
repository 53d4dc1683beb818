"""Reads the nodes between a mixture's matmuls as stages on `[tokens, choices, lanes]`.

A pair is a token with one of its choices. A graph holds pairs in the tokens' order, or around a grouped matmul in the
order of a `sort`. The stages hold them in the tokens' order throughout, so the sort and its undoing drop out.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from fusewright.common import private_torch
from fusewright.common.sizes import Size, count, hint, same
from fusewright.ops.stages.experts.routed import ExpertVector, Routed
from fusewright.ops.stages.pointwise import Pointwise
from fusewright.ops.stages.stage import Operand, Stage
from fusewright.passes.algebra.arithmetic import is_float, number
from fusewright.passes.algebra.axis_maps import AxisMap, regrouped, size_of
from fusewright.passes.algebra.lanes import symbols
from fusewright.passes.experts import indices
from fusewright.passes.experts.indices import behind, flattened, rows_put, rows_taken
from fusewright.passes.experts.products import RoutedMatmul, routed_at
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import (
    Expr,
    Value,
    argument,
    aten,
    call,
    cast,
    dtype,
    example,
    is_tensor,
    op_of,
    reshape,
    shape,
    source,
    take,
)
from fusewright.passes.merging import pointwise
from fusewright.passes.rewriting.region import DeclinedError

Sort = Node | None


class Pairs:
    """`carried` holds the nodes that depend on the products. Any other is an operand in memory."""

    def __init__(
        self, tokens: Size, choices: Size, like: RoutedMatmul, carried: Collection[Node], facts: GraphFacts
    ) -> None:
        self._sizes, self._pairs = [tokens, choices], hint(tokens) * hint(choices)
        self._like, self._carried, self._facts = like, carried, facts
        self._chosen, self._read = reshape(like.chosen, self._sizes), functools.cache(self._computed)
        self._inputs: dict[Any, Operand] = {}
        self.starts: list[Node] = []  # the matmuls, and what undoes the sort
        self.pinned = symbols([choices])

    def of(self, places: AxisMap, sort: Sort = None, lanes: range | None = None) -> Operand:
        """For a tensor whose elements are the lanes of one pair after another."""
        places = self._by_pair(places)
        lanes = range(hint(size_of(places.axes[-1]))) if lanes is None else lanes
        if places.base not in self._carried:
            return self._vector(places, sort, lanes) or _taken(self._in_memory(places, sort), lanes)
        if not places.keeps_order:
            raise DeclinedError("the experts' results are rearranged, or reduced along their lanes")
        return self._read(places.base, sort, lanes)

    def _by_pair(self, places: AxisMap) -> AxisMap:
        total = size_of(tuple(places.digits))
        return places.with_axes(regrouped(places.digits, [*self._sizes, total // (self._sizes[0] * self._sizes[1])]))

    def _computed(self, node: Node, sort: Sort, lanes: range) -> Operand:
        if product := routed_at(node):
            return self._product(node, product, sort, lanes)
        if kinds.is_view(node):
            whole, span = self._part(node)
            return self.of(behind(whole), sort, span[lanes.start : lanes.stop : lanes.step])
        if found := None if sort else unsorting(node):
            self.starts.append(node)
            return self.of(behind(found[0]), found[1], lanes)

        def operand(x: Any) -> Operand:
            if isinstance(x, Stage):
                return x.with_operands(operand)
            return self.of(behind(x).broadcast(shape(node)), sort, lanes)

        if op_of(node) is aten.where and (mask := source(node)) not in self._carried:
            shown = _taken(self._in_memory(self._by_pair(behind(mask).broadcast(shape(node))), sort), lanes)
            sides = (operand(x) if (constant := number(x)) is None else constant for x in node.args[1:])
            return Pointwise("where", (cast(shown, torch.float32), *sides))
        if not pointwise.is_readable(node):
            raise DeclinedError(f"the kernels have no step for {op_of(node).__name__} between the experts' matmuls")
        return operand(pointwise.stage_at(node, {dtype(self._like.weight)}))

    def _product(self, node: Node, product: RoutedMatmul, sort: Sort, lanes: range) -> Routed:
        is_sorted_alike = sort is None or self._is_chosen(source(sort), None)
        if product.is_grouped != (sort is not None) or not is_sorted_alike or not self._is_chosen(product.chosen, None):
            raise DeclinedError("the rows of its matmuls are not in the order of the same choices")
        is_decomposed = op_of(node) is aten.sum and private_torch.inductor_config.coordinate_descent_tuning
        if {dtype(product.x.base), dtype(product.weight if is_decomposed else node)} != {dtype(product.weight)}:
            raise DeclinedError("its input or its product is wider than its weights")
        self.starts.append(node)
        self.pinned |= symbols(shape(product.weight))
        key = self._facts.key(product.x.base), sort, tuple(digit.place for digit in product.x.digits)
        if key not in self._inputs:
            self._inputs[key] = self._input(product.x, sort)
        weight = self._inputs.setdefault(self._facts.key(product.weight), product.weight)
        may_be_absent = product.is_grouped and not indices.is_below(product.chosen, shape(weight)[0])
        return Routed(self._inputs[key], weight, self._chosen, _bounds(lanes), may_be_absent)

    def _input(self, x: AxisMap, sort: Sort) -> Operand:
        """In the tokens' order, what no stage can compute is read from memory."""
        known = len(self.starts)
        try:
            if x.base in self._carried:
                return self.of(x, sort)
        except DeclinedError:
            if sort:
                raise
            del self.starts[known:]
        return self._in_memory(self._by_pair(x), sort)

    def _part(self, node: Node) -> tuple[Node, range]:
        """For a slice or a piece of the lanes: the whole, and which of its lanes."""
        whole, axis, start, step = _cut(node)
        self.pinned |= symbols([start, step])
        sizes = shape(whole)
        outer, size, inner = count(sizes[:axis]), hint(sizes[axis]), count(sizes[axis:][1:])
        length, first = count(shape(node)) // (outer * inner), slice(hint(start), None).indices(size)[0]
        if outer == self._pairs and (inner == 1 or hint(step) == 1):
            return whole, range(first * inner, size * inner, hint(step))[: length * inner]
        if outer % self._pairs == 0 and inner == length == 1:
            return whole, range(first, outer // self._pairs * size, size)
        raise DeclinedError("it takes other parts of a result than runs of its columns")

    def _is_chosen(self, node: Node, sort: Sort) -> bool:
        own = indices.unsorted(node, sort) if sort else flattened(node)
        return own is not None and self._facts.canonical(own) is self._facts.canonical(self._like.chosen)

    def _vector(self, places: AxisMap, sort: Sort, lanes: range) -> ExpertVector | None:
        taken = rows_taken(places.base)
        if not taken or not places.keeps_order or not is_float(taken[0]) or not self._is_chosen(taken[1], sort):
            return None
        fits = len(shape(taken[0])) == 2 and same(shape(taken[0])[0], shape(self._like.weight)[0])
        return ExpertVector(taken[0], self._chosen, _bounds(lanes)) if fits else None

    def _in_memory(self, places: AxisMap, sort: Sort) -> Value:
        """In the tokens' order, with size 1 along the axes that only repeat."""
        *by_pair, by_lane = places.axes
        if sort is None or not any(digit.place for axis in by_pair for digit in axis):
            return places.view()
        has_lanes = any(digit.place for digit in by_lane)
        if not places.with_axes(places.axes if has_lanes else by_pair).keeps_order:
            raise DeclinedError("an operand is rearranged after the sort")
        return self._unsorted(places.base, sort)

    def _unsorted(self, node: Any, sort: Node) -> Value:
        """Plans a tensor of sorted pairs anew, as it would be without the sort."""

        def plain(x: Node, order: Sort, sizes: Any = None) -> Value:
            return self._in_memory(self._by_pair(behind(x).broadcast(sizes or shape(x))), order)

        def operand(x: Any) -> Any:
            return cast(plain(x, sort, shape(node)), dtype(x)) if is_tensor(x) and shape(x) else x

        if indices.sort_of(node, place=0) is sort:
            return plain(source(sort), None)
        if (taken := rows_taken(node)) and count(shape(taken[1])) == self._pairs:
            (table, index), tokens = taken, self._sizes[0]
            if indices.sort_of(index) is sort and same(shape(table)[0], shape(index)[0]):
                return cast(plain(table, None), dtype(table))
            if indices.sort_of_tokens(index, *self._sizes) is sort and hint(shape(table)[0]) == hint(tokens):
                return reshape(table, [tokens, 1, size_of(tuple(AxisMap.of(table).digits)) // tokens])
            rows = call(aten.index.Tensor, table, [call(aten.squeeze.dim, plain(index, sort), -1)])
            return reshape(rows, [*shape(rows)[:2], count(shape(table)[1:])])
        if kinds.is_pointwise(node) or op_of(node) in kinds.CASTS:
            return Expr(node.target, tuple(map(operand, node.args)), dict(node.kwargs))
        raise DeclinedError("an operand of the grouped matmuls is not known to follow their sort")


def unsorting(node: Node) -> tuple[Node, Node] | None:
    """The rows and their sort, if the node puts them back in the tokens' order."""
    if taken := rows_taken(node):
        rows, sort = taken[0], indices.sort_undone_by(taken[1])
    elif (put := rows_put(node)) and not put[3]:
        rows, sort = put[2], indices.sort_of(put[1])
    else:
        return None
    return (rows, sort) if sort and count(shape(rows)) == count(shape(node)) else None


def _cut(node: Any) -> tuple[Node, int, Size, Size]:
    """The tensor, the axis, the start and the step."""
    if op_of(node) is operator.getitem:
        pieces, place = node.args
        if op_of(pieces) is aten.unbind:
            return source(pieces), argument(pieces, 1, "dim", 0), place, 1
        axis = argument(pieces, 2, "dim", 0)
        return source(pieces), axis, sum(piece.shape[axis] for piece in example(pieces)[:place]), 1
    if op_of(node) not in kinds.SLICES:
        raise DeclinedError("the experts' results are rearranged")
    start = example(argument(node, 2, "index" if op_of(node) is aten.select else "start"))
    step = example(argument(node, 4, "step", 1))
    return source(node), argument(node, 1, "dim", 0), 0 if start is None else start, step


def _taken(value: Value, lanes: range) -> Value:
    return value if same(shape(value)[-1], 1) else take(value, lanes)


def _bounds(lanes: range) -> tuple[int, int, int]:
    return lanes.start, lanes[-1] + 1, lanes.step
