"""Rotary embeddings: any chain in which lanes pair up as `(a, b) -> (a * cos - b * sin, b * cos + a * sin)`."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Collection
from typing import Any, NamedTuple

from torch.fx import Node

from fusewright.common import private_torch
from fusewright.common.sizes import count, hint, is_data_dependent
from fusewright.ops.stages.rotate import Rotate
from fusewright.passes.algebra.arithmetic import is_float, lanes_are_dense, terms
from fusewright.passes.algebra.lanes import Read, UntraceableError
from fusewright.passes.algebra.moves import earliest
from fusewright.passes.graph import aliases, kinds, memo
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import Value, aten, dtype, example, is_tensor, op_of, reshape, shape, source
from fusewright.passes.rewriting.region import DeclinedError, between
from fusewright.passes.rope.lane_products import LinearChain, multiplies_pairs, summands, summed_pair
from fusewright.passes.rope.pairing import MIN_ROTARY, Halves, Pairing, read_rotation
from fusewright.passes.rope.tables import TableBuilder
from fusewright.passes.sites.family import Family, Precedence
from fusewright.passes.sites.match import Draft, Match, NearMiss, Output, guarded

_MAX_PRODUCTS = 4
_MAX_CANDIDATES = 10
_MAX_WIDTH = 1 << 14


@dataclasses.dataclass(eq=False)
class Rotation(Match):
    family = "rope"

    x: Read
    cos: Value
    sin: Value
    inverse: bool
    pairing: Pairing
    outer_rank: int
    pinned: frozenset[Any]
    _inside: set[Node] | None = None

    def claims(self, facts: GraphFacts) -> Collection[Node]:
        if self._inside is None:
            self._inside = between([self.x.node], [], [self.root], facts)
        return self._inside

    def draft(self, facts: GraphFacts) -> Draft:
        pairing, x = self.pairing, self.x.view(self.outer_rank)
        if pairing.groups > 1:  # they get an axis of their own
            x = reshape(x, [*shape(x)[:-1], pairing.groups, pairing.width // pairing.groups])
        options = pairing.rotary_dim // pairing.groups, pairing.offset, self.inverse, pairing.interleaved_out
        stage = Rotate(x, self.cos, self.sin, pairing.interleaved, *options)
        return Draft([Output(stage, [self.root])], shape(x), [self], self.pinned)


class _Mark(NamedTuple):
    """What reaches a node through sums and moves alone."""

    products: int
    rotations: frozenset[Rotation] = frozenset()


def recognise(facts: GraphFacts) -> list[Match | NearMiss]:
    chain = LinearChain(facts)
    marks: dict[Node, _Mark] = {}
    found: dict[Node, Rotation | NearMiss] = {}
    for node in facts.nodes:
        mark = _mark(node, marks)
        if mark is None:
            continue
        if mark.products > 1 and (first := aliases.twins(node)[0]) is not node:
            mark = marks[first]
        elif _may_be_root(node, mark) and (match := guarded("rope", node, _match, node, chain, facts)):
            if not mark.rotations:
                found[node] = match
            elif isinstance(match, Rotation) and _supersedes(match, mark.rotations, facts):
                for part in mark.rotations:
                    found.pop(part.root, None)
                found[node] = match
            if isinstance(match, Rotation) and node in found:
                mark = _Mark(mark.products, frozenset({match}))
        marks[node] = mark
    return list(found.values())


FAMILY = Family(Rotation.family, recognise, Precedence.ROTATION)


def _mark(node: Node, marks: dict[Node, _Mark]) -> _Mark | None:
    """Counts products, to find cheaply the few nodes in which each lane may be a sum of two."""
    op = op_of(node)
    inputs = (source(node) if op is operator.getitem else node).all_input_nodes
    if op not in (aten.mul, aten.addcmul, aten.bmm, private_torch.fma) and marks.keys().isdisjoint(inputs):
        return None
    if not is_tensor(node):
        return None
    parts = summands(node)
    if multiplies_pairs(node) or (op is aten.mul and dtype(node).is_complex):
        return _Mark(2)
    reaching = [_Mark(1) if len(part) > 1 else marks.get(part[0]) if part else None for part in parts]
    if op in kinds.SCATTERS:
        reaching.append(marks.get(node.all_input_nodes[0]))
    known = [mark for mark in reaching if mark is not None]
    if not known:
        return None
    rotations = frozenset().union(*[mark.rotations for mark in known])
    if terms(node) is None and summed_pair(node) is None:
        return _Mark(max(mark.products for mark in known), rotations)
    products = sum(mark.products for mark in known) * (1 if summed_pair(node) is None else 2)
    return _Mark(products) if len(known) == len(parts) and products <= _MAX_PRODUCTS and not rotations else None


def _may_be_root(node: Node, mark: _Mark) -> bool:
    if mark.products < 2 or not is_float(node) or not count(shape(node)):
        return False
    joins = op_of(node) in kinds.JOINS | kinds.SCATTERS
    if mark.rotations:
        return joins and (len(mark.rotations) == 1 or _may_be_halves(mark.rotations))
    return joins or not kinds.is_move(node) or op_of(node) in kinds.RESHAPES | kinds.COMPLEX_VIEWS | kinds.PERMUTES


def _may_be_halves(parts: frozenset[Rotation]) -> bool:
    """With two heads, `a * cos - b * sin` by itself reads as a rotation too: of (cos, sin), by a matrix of heads."""
    return len(parts) == 2 and all(len(shape(part.root)) == part.outer_rank + 2 for part in parts)


def _supersedes(whole: Rotation, parts: frozenset[Rotation], facts: GraphFacts) -> bool:
    """Whether a rotation is the better reading of those that it was joined from."""
    if len(parts) == 1:
        return whole.pairing.rotary_dim < whole.pairing.width  # the same, now with the channels that pass through
    from_x = between([whole.x.node], [], [whole.root], facts) | {whole.x.node}
    return {facts.canonical(node) for node in from_x}.isdisjoint(facts.canonical(part.x.node) for part in parts)


def _match(root: Node, chain: LinearChain, facts: GraphFacts) -> Rotation | NearMiss | None:
    """Tries as x each node that the whole chain is a multiple of, the nearest first."""
    size = count(shape(root))
    sources = [node for node in chain.sources(root) if is_float(node)]
    sources.sort(key=lambda node: (count(shape(node)) < size, -facts.position[node]))
    reason = None
    for lane_axes, x in itertools.product(_lane_axes(root), sources[:_MAX_CANDIDATES]):
        try:
            if rotation := _rotation(root, lane_axes, x, chain, facts):
                return rotation
        except UntraceableError:
            continue
        except DeclinedError as error:
            reason = reason or str(error)
    reason = reason or _untraceable(root, sources, facts)
    return NearMiss("rope", root, reason, blocks=True) if reason else None  # nor is a failed rotation a gate


def _lane_axes(root: Node) -> list[int]:
    """Pairs lie along the last axis, or along the last two before they are flattened."""
    sizes = [hint(size) for size in shape(root)]
    options = [1] * bool(sizes) + [2] * (len(sizes) > 1 and 2 in sizes[-2:])
    return [axes for axes in options if MIN_ROTARY <= count(sizes[-axes:]) <= _MAX_WIDTH]


def _rotation(root: Node, lane_axes: int, x: Node, chain: LinearChain, facts: GraphFacts) -> Rotation | None:
    """Following lanes is slow, so a chain that an earlier layer had too is not followed again."""
    known, form = memo.table(_rotation), (lane_axes, chain.form(root, x))
    if form not in known:
        known[form] = _fit(Read.of(root, lane_axes), x, chain), {}
    fit, tables_by_precision = known[form]
    if fit is None:
        return None
    direct, pairing, cos_entries, sin_entries = fit

    def holds_all_of_x(earlier: Read) -> bool:
        whole = earlier.coefficient == 1 and earlier.outer_axes == direct.outer_axes
        is_no_repeat = len(set(earlier.flat)) == len(set(direct.flat))
        return whole and is_no_repeat and is_float(earlier.node) and lanes_are_dense(example(earlier.node))

    read, outer_rank = earliest(direct.at(x), holds_all_of_x), len(shape(root)) - lane_axes
    if (precision := dtype(read.node)) not in tables_by_precision:
        build = TableBuilder(pairing, outer_rank, precision, facts).build
        tables_by_precision[precision] = build(cos_entries, may_negate=False), build(sin_entries, may_negate=True)
    cos, sin = tables_by_precision[precision]
    return Rotation(
        root, read, cos.value, sin.value, sin.negated, pairing, outer_rank, read.pinned | cos.pinned | sin.pinned
    )


def _fit(start: Read, x: Node, chain: LinearChain) -> tuple[Read, Pairing, Halves, Halves] | None:
    try:
        fit = read_rotation(list(chain.products(start, x)), len(start.lanes))
    except UntraceableError:
        return None
    if fit is not None and fit[0].outer_axes != start.outer_axes:
        raise DeclinedError("the tensor that rotates is broadcast against larger tables")
    return fit


def _untraceable(root: Node, sources: list[Node], facts: GraphFacts) -> str | None:
    """Names a sum of two products of one tensor that is shuffled in a way the lanes cannot follow."""
    shuffles = kinds.JOINS | kinds.SHUFFLES | kinds.SCATTERS
    x = next((node for node in sources if node is not facts.canonical(root)), None)
    if x is None or len(terms(root) or ()) != 2 or count(shape(x)) != count(shape(root)):
        return None
    if not shape(root) or not any(op_of(node) in shuffles for node in between([x], [], [root], facts)):
        return None
    if is_data_dependent(width := shape(root)[-1]):
        return "the number of channels depends on the data"
    if not _lane_axes(root):
        return f"it has {hint(width)} channels, and rotations are recognised on {MIN_ROTARY} to {_MAX_WIDTH}"
    return "it mixes elements along an axis other than the last, or by indices that depend on the data"
