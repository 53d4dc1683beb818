"""Writes a chain, lane by lane, as a sum of products with one tensor: `out[d] = Σ x[a(d)] · table[f(d)]`."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from fusewright.common.sizes import same
from fusewright.passes.algebra.arithmetic import number, terms
from fusewright.passes.algebra.lanes import Read, UntraceableError
from fusewright.passes.algebra.moves import step
from fusewright.passes.graph import kinds, memo
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import (
    Value,
    argument,
    aten,
    call,
    dtype,
    is_tensor,
    layout,
    op_of,
    shape,
    source,
    widened,
)

_MAX_DEPTH = 24
_MAX_SOURCES = 128


class Product(NamedTuple):
    read: Read  # of x; it carries the coefficient
    factors: tuple[Read, ...]  # each covers at least the lanes of `read`


def summed_pair(node: Node) -> int | None:
    """The axis that a node sums over, if that has size 2."""
    axes = argument(node, 1, "dim") if op_of(node) is aten.sum else None
    if axes is None or len(axes) != 1 or not shape(source(node)):
        return None
    return axes[0] % len(shape(source(node))) if same(shape(source(node))[axes[0]], 2) else None


def multiplies_pairs(node: Node) -> bool:
    return op_of(node) is aten.bmm and same(shape(source(node))[-1], 2)


@memo.per_node
def summands(node: Node) -> list[list[Node]]:
    """The parts other than zeros that a node is added or assembled from, each as the factors that it is linear in."""
    return [part for part in _all_summands(node) if not _is_zero(part)] if is_tensor(node) else []


def _all_summands(node: Node) -> list[list[Node]]:
    op = op_of(node)
    if (found := terms(node)) is not None:
        return [[factor for factor, power in term.factors if power == 1] for term in found]
    if multiplies_pairs(node):
        return [node.all_input_nodes]
    if op in kinds.JOINS:
        return [[part] for part in node.all_input_nodes]
    if op is aten.where:
        return [[part] for part in node.args[1:] if isinstance(part, Node)]
    if op in kinds.SCATTERS and _are_zeros(argument(node, 1, "src")):
        return [[source(node)]]  # the gradient of a write into a slice
    if op in kinds.SCATTERS or op is aten.copy:
        return [[argument(node, 1, "src")]]  # the base may be overwritten whole
    if kinds.is_move(node) or summed_pair(node) is not None:
        return [[source(source(node) if op is operator.getitem else node)]]
    return []


class LinearChain:
    """The nodes behind a graph's results."""

    def __init__(self, facts: GraphFacts) -> None:
        self._facts = facts
        self._sources: dict[Node, set[Node]] = {}

    def sources(self, root: Node) -> set[Node]:
        """The nodes that every part of this one is a multiple of."""
        known, pending = self._sources, [root]  # not by recursion: a residual stream is as deep as the model
        while root not in known:
            parts = summands(pending[-1])
            if unknown := [factor for part in parts for factor in part if factor not in known]:
                pending += unknown
                continue
            found = [set().union(*[known[factor] for factor in part]) for part in parts]
            common = set.intersection(*found) if found else set()
            if len(common) > _MAX_SOURCES:
                common = set(sorted(common)[-_MAX_SOURCES:])
            node = pending.pop()
            known[node] = common | {self._facts.canonical(node)}
        return known[root]

    def form(self, root: Node, x: Node) -> Hashable:
        """Equal for chains that do the same, with the same tables, to tensors that are laid out like `x`."""
        places: dict[Node, int] = {x: 0}
        steps: list[Hashable] = [layout(x)]

        def named(value: Any, depth: int) -> Hashable:
            if isinstance(value, (list, tuple)):
                return tuple(named(item, depth) for item in value)
            if not isinstance(value, Node):
                return layout(value)
            node = self._facts.canonical(value)
            if node not in places:
                if x not in self.sources(value) and op_of(value) not in kinds.SPLITS:
                    return self._facts.key(value)
                if depth > 2 * _MAX_DEPTH:  # a piece of a split is two nodes
                    raise UntraceableError
                steps.append((value.target, *value.kwargs, named([*value.args, *value.kwargs.values()], depth + 1)))
                places[node] = len(places)
            return Node, places[node]

        named(root, 0)
        return tuple(steps)

    def products(self, read: Read, x: Node, factors: tuple[Read, ...] = (), depth: int = 0) -> Iterator[Product]:
        """Raises `UntraceableError` unless the read is linear in `x`."""
        if self._facts.canonical(read.node) is x:
            yield Product(read.at(x), factors)
        elif depth > _MAX_DEPTH or self._facts.position[read.node] < self._facts.position[x]:
            if number(read.node) != 0:
                raise UntraceableError
        elif number(read.node) != 0:
            for earlier, *others in self._parts(read, x):
                yield from self.products(earlier, x, (*factors, *others), depth + 1)

    def _parts(self, read: Read, x: Node) -> list[list[Read]]:
        """One step back. In each part, the first read leads to `x` and the others multiply it."""
        node = read.node
        if (axis := summed_pair(node)) is not None:
            insert = not argument(node, 2, "keepdim", False)
            return [[read.indexed(source(node), axis, _all(read, k), insert)] for k in (0, 1)]
        if multiplies_pairs(node):
            left, right = node.args
            rows, columns = (
                [read.indexed(m, axis, _all(read, k)) for k in (0, 1)] for m, axis in ((left, 2), (right, 1))
            )
            return [self._x_first(list(pair), x, 1) for pair in zip(rows, columns, strict=True)]
        found = terms(node)
        if found is None:
            return [[earlier] for earlier in step(read)]
        parts = []
        for term in found:
            if any(power != 1 and x in self.sources(factor) for factor, power in term.factors):
                raise UntraceableError  # as a table, it would be this x's alone, and `form` could not tell
            reads = [read.broadcast_from(_multiplier(factor, power, node)) for factor, power in term.factors]
            part = self._x_first(reads, x, term.coefficient)
            parts += _complex_product(part) if dtype(node).is_complex and len(part) > 1 else [part]
        return parts

    def _x_first(self, reads: list[Read], x: Node, coefficient: float) -> list[Read]:
        nodes = [read for read in reads if isinstance(read.node, Node)]
        leading = [read for read in nodes if len(reads) == 1 or x in self.sources(read.node)]
        if len(leading) != 1:
            raise UntraceableError
        others = [dataclasses.replace(read, coefficient=1.0) for read in reads if read is not leading[0]]
        return [leading[0].scaled(coefficient), *others]


def _multiplier(factor: Node, power: float, node: Node) -> Value:
    """What a node's factor multiplies the others by."""
    if not is_tensor(factor) or dtype(factor).is_complex != dtype(node).is_complex:
        raise UntraceableError
    if power == -1 and not dtype(factor).is_complex:
        return call(aten.reciprocal.default, widened(factor))
    if power != 1:
        raise UntraceableError
    return factor


def _is_zero(part: list[Node]) -> bool:
    return len(part) == 1 and number(part[0]) == 0


def _are_zeros(node: Node) -> bool:
    return number(node.args[1] if op_of(node) is aten.copy else node) == 0


def _all(read: Read, index: int) -> Iterator[int]:
    return itertools.repeat(index, len(read.lanes))


def _complex_product(part: list[Read]) -> list[list[Read]]:
    """`(a + bi)(c + di) = (ac - bd) + (bc + ad)i`"""
    if len(part) != 2:
        raise UntraceableError
    x, table = part
    axis = len(x.axes) - 1
    real, imaginary = (table.indexed(table.node, len(table.axes) - 1, _all(table, k)) for k in (0, 1))
    crossed = [
        [own.indexed(own.node, axis, _all(own, 1 - k)).scaled(sign), imaginary]
        for k, sign in ((0, -1), (1, 1))
        for own in x.where(axis, lambda index, k=k: index == k)  # type: ignore[misc]
    ]
    return [[x, real], *crossed]
