"""The family: attention of a few query tokens, whose keys and values are read where they lie."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from fusewright.common import private_torch
from fusewright.common.sizes import Size, can_guard_on, count, hint, is_data_dependent, same
from fusewright.ops.stages import attention as stages
from fusewright.ops.stages.stage import Operand, Stage
from fusewright.passes.algebra.arithmetic import holds
from fusewright.passes.algebra.axis_maps import AxisMap, Digit, regrouped, repeat, size_of
from fusewright.passes.algebra.lanes import UntraceableError
from fusewright.passes.attention import built_in, written_out
from fusewright.passes.attention.readings import Reading, Traced, is_cast, traced
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import Value, aten, broadcast, dtype, op_of, shape, source
from fusewright.passes.matmul.linear_layers import MOST_ROWS
from fusewright.passes.matmul.products import PRODUCTS
from fusewright.passes.merging.views import CannotFollowError, Permute, viewed
from fusewright.passes.rewriting.region import DeclinedError
from fusewright.passes.sites.family import Family, Precedence
from fusewright.passes.sites.match import Draft, Match, NearMiss, Output, guarded


@dataclasses.dataclass(eq=False)
class Attention(Match):
    family = "attention"
    grows = False

    reading: Reading
    operands: Sequence[Traced]  # the query, the key and the value

    def claims(self, facts: GraphFacts) -> Collection[Node]:
        skipped = (node for operand in self.operands for node in operand.passed if not kinds.is_view(node))
        return {self.root, *self.reading.starts, *self.reading.inside, *skipped}

    def draft(self, facts: GraphFacts) -> Draft:
        reading, (query, key, value) = self.reading, (operand.map for operand in self.operands)
        if len({dtype(operand.base) for operand in (query, key, value)}) > 1:
            raise DeclinedError("its query, key and value are stored in different dtypes")
        key = key.with_axes([*key.axes[:-2], *key.axes[:-3:-1]]) if reading.is_key_transposed else key
        try:
            frame = _frame(key, reading)
            asked = broadcast(_rows_in(frame, query), [*frame, size_of(query.axes[-1])])
            keys, values = _cache_in(frame, key, reading.rows), _cache_in(frame, value, shape(self.root)[:-1])
            mask = _mask_in(frame, reading, facts)
        except UntraceableError:
            raise DeclinedError("its heads cannot be matched with the key's") from None
        if _may_be_lengths([shape(keys)[-1], shape(values)[-1]], [*frame, shape(keys)[-2]]):
            raise DeclinedError("the size of its heads may be a length, and each new one would need a compilation")
        scale = reading.scale * self.operands[0].factor * self.operands[1].factor
        stage = stages.Attention(asked, keys, values, mask, scale, **reading.options)
        result, root, sizes = _as_it_is_used(stage, self.root, [*frame, shape(self.root)[-1]])
        if not holds(dtype(value.base), dtype(root)):
            raise DeclinedError("its result is wider than its values, and the kernel rounds the weights like those")
        equal = _if_unproved(shape(keys)[-2], shape(values)[-2])
        output = Output(result, [root], takes_dtype=False)
        return Draft([output], sizes, [self], reading.pinned, reading.starts, checked=_is_a_test, provided=equal)


def recognise(facts: GraphFacts, rotations: Sequence[Match]) -> Iterator[Match | NearMiss]:
    rotated = {node for rotation in rotations for node in rotation.claims(facts)}
    ends = [node for node in facts.calls(kinds.ATTENTIONS | PRODUCTS) if not _has_many_rows(node)]
    return filter(None, (guarded(Attention.family, node, _at, node, rotated, facts) for node in ends))


FAMILY = Family(Attention.family, recognise, Precedence.ATTENTION, builds_on=("rope",))


def _has_many_rows(node: Node) -> bool:
    """Such a matmul is a layer, or has keys that all its rows share, which cuBLAS reads once already."""
    return op_of(node) is aten.mm and hint(shape(node)[0]) > MOST_ROWS


def _at(node: Node, rotated: Collection[Node], facts: GraphFacts) -> Attention | NearMiss | None:
    reading = built_in.read(node) or written_out.read(node, facts)
    if reading is None or not is_for_few_queries(reading):
        return None
    if reading.objection:
        return NearMiss(Attention.family, reading.result, reading.objection)
    query = traced(reading.query, rotated, skips_copies=False, may_scale=True)
    key, value = traced(reading.key, rotated, may_scale=True), traced(reading.value, rotated)
    return Attention(reading.result, reading, (query, key, value))


def is_for_few_queries(reading: Reading) -> bool:
    """A short prompt that attends to itself has no cache, and may be a long one next time."""
    *_, tokens, keys = reading.scores
    if not count(reading.scores) or is_data_dependent(tokens):
        return False
    return same(tokens, 1) or (hint(tokens) <= stages.MOST_TOKENS and not same(tokens, keys))


def _frame(key: AxisMap, reading: Reading) -> list[Size]:
    """The scores' outer axes, split where the key starts or stops repeating. The last holds the tokens."""
    *outer, tokens = regrouped(_outer_digits(key, reading.rows), reading.scores[:-1])
    if any(digit.place for digit in tokens):
        raise UntraceableError
    return [*(digit.size for axis in outer for digit in axis), reading.scores[-2]]


def _outer_digits(cache: AxisMap, rows: Sequence[Size]) -> list[Digit]:
    """For each row of its product. Where a cache has fewer heads, those that share one follow each other."""
    digits: list[Digit] = []
    for axis, size in zip(cache.axes[:-2], rows, strict=False):
        digits += axis if hint(size_of(axis)) == hint(size) else (*axis, *repeat(size // size_of(axis)))
    return [*digits, *repeat(rows[-1])]


def _cache_in(frame: Sequence[Size], cache: AxisMap, rows: Sequence[Size]) -> Value:
    *outer, tokens = regrouped(_outer_digits(cache, rows), frame)
    if any(digit.place for digit in tokens):
        raise UntraceableError
    view = cache.with_axes([*outer, *cache.axes[-2:]]).view()
    return broadcast(view, [*shape(view)[:-2], *map(size_of, cache.axes[-2:])])


def _rows_in(frame: Sequence[Size], x: AxisMap) -> Value:
    return x.with_axes([*regrouped([digit for axis in x.axes[:-1] for digit in axis], frame), x.axes[-1]]).view()


def _mask_in(frame: Sequence[Size], reading: Reading, facts: GraphFacts) -> Value | None:
    """Each layer has its own copy of the nodes that make the mask, and the first is enough for all."""
    if reading.mask is None:
        return None
    own = traced(reading.mask, ()).map.broadcast(reading.scores)
    return _rows_in(frame, AxisMap(facts.canonical(own.base) if isinstance(own.base, Node) else own.base, own.axes))


def _as_it_is_used(stage: Stage, result: Node, sizes: Sequence[Size]) -> tuple[Operand, Node, Sequence[Size]]:
    """Takes in the cast and the copy that follow, as when heads are put back beside each other."""
    found, node = (stage, result, sizes), result
    own = [Digit(size, (axis, 1)) for axis, size in enumerate(sizes) if not same(size, 1)]
    with contextlib.suppress(UntraceableError, CannotFollowError):
        places = AxisMap(result, regrouped(own, shape(result)))
        while len(readers := kinds.readers(node)) == 1 and _only_rearranges(node := readers[0]):
            places = places if is_cast(node) else places.moved(node)
            order = [digit.place[0] for digit in places.digits if digit.place]
            if not kinds.is_view(node) and len(order) == len(own):
                ones = [axis for axis in range(len(sizes)) if axis not in order]
                order = sorted(ones + order) if order == sorted(order) else ones + order
                found = viewed([stage], Permute(order))[0], node, [sizes[axis] for axis in order]
    return found


def _may_be_lengths(widths: Sequence[Size], others: Sequence[Size]) -> bool:
    """Without `dynamic=True`, a size is symbolic only if it has changed or was marked."""
    symbolic = [size for size in widths if not same(size, hint(size))]
    if not symbolic or private_torch.dynamo.config.assume_static_by_default:
        return bool(symbolic)
    return any(same(width, other) for width in symbolic for other in others)


def _if_unproved(keys: Size, values: Size) -> tuple[Any, ...]:
    """Attention fails on other lengths anyway. With one symbol for both, all layers can share their kernels too."""
    difference = keys - values
    return () if same(difference, 0) or not can_guard_on(difference) else (keys == values,)


def _is_a_test(node: Node) -> bool:
    """Of whether a query sees anything."""
    return dtype(node) == torch.bool


def _only_rearranges(node: Node) -> bool:
    if is_cast(node):
        return not holds(dtype(node), dtype(source(node)))
    return op_of(node) in kinds.RESHAPES | kinds.PERMUTES | {aten.clone}
