"""The one way in which a chain grows: an operand that it would read from memory is computed inside it instead."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from fusewright.common.sizes import count, same_shape
from fusewright.ops.chains.chain import in_order, skeleton_of
from fusewright.ops.stages.cat import Cat
from fusewright.ops.stages.operands import listed
from fusewright.ops.stages.pointwise import ROUNDINGS, Pointwise
from fusewright.ops.stages.stage import ROWS, Operand, Stage, flat, mapped
from fusewright.passes.algebra.arithmetic import holds, is_float
from fusewright.passes.algebra.moves import axis_order
from fusewright.passes.graph import aliases, kinds, memo
from fusewright.passes.graph.values import MAX_VIEWS, Value, aten, dtype, example, op_of, shape, source
from fusewright.passes.merging.views import CannotFollowError, Narrow, Permute, Reshape, View, shortened, viewed
from fusewright.passes.rewriting.region import same_layout
from fusewright.passes.sites.match import Draft, Output

_MOST_STAGES = 64
_SAME_ELEMENTS = kinds.RESHAPES | kinds.PERMUTES | kinds.CASTS | kinds.COPIES


class Edge(NamedTuple):
    """From a value that another chain computes to an operand, through views, casts and copies."""

    operand: Value
    start: Value
    producer: Draft
    views: Sequence[View]
    passed: Sequence[Node]

    def keeping_roundings(self) -> Edge:
        """Without this, the casts on the way are skipped, where the chain's precision allows."""
        casts = [node for node in reversed(self.passed) if not holds(dtype(node), dtype(_copied(node)))]
        *sides, result = self.producer.outputs
        if not casts or isinstance(result.value, Cat) or not all(dtype(node) in ROUNDINGS for node in casts):
            return self
        rounded = functools.reduce(lambda x, cast: Pointwise(ROUNDINGS[dtype(cast)], (x,)), casts, result.value)
        outputs, exact = [*sides, result._replace(value=rounded)], self.producer.exact | {*casts}
        return self._replace(producer=dataclasses.replace(self.producer, outputs=outputs, exact=exact))


class Opening(NamedTuple):
    """An operand that could be computed, and the stage that reads it."""

    operand: Value
    reader: Stage | None
    is_activation: bool


def openings(draft: Draft) -> list[Opening]:
    found: dict[Any, Opening] = {}
    seen: set[Stage] = set()

    def visit(operand: Operand, reader: Stage | None, is_activation: bool) -> None:
        if not isinstance(operand, Stage):
            if shape(operand):
                found.setdefault(operand, Opening(operand, reader, is_activation))
        elif operand not in seen:
            seen.add(operand)
            for name in _open_names(operand):
                for item in flat(getattr(operand, name)):
                    visit(item, operand, is_activation and name in operand.activations)

    for output in reversed(draft.outputs):
        for part in _parts(output.value):
            visit(part, None, True)
    return list(found.values())


@memo.per_node
def earlier(value: Value) -> Value | None:
    """The value whose elements this one holds, at most rounded."""
    inner = _copied(value)
    return inner if is_float(inner) and is_float(value) and example(inner).device == example(value).device else None


def _copied(value: Any) -> Any:
    if op_of(value) is aten.copy and is_float(copied := value.args[1]):
        return copied if same_shape(shape(value), shape(copied)) else None
    is_idle = op_of(value) in kinds.EXPANDS and same_shape(shape(value), shape(source(value)))
    return source(value) if is_idle or op_of(value) in _SAME_ELEMENTS else None


def edge_to(operand: Value, producer_of: Callable[[Value], Draft | None]) -> Edge | None:
    path = [operand]
    while (producer := producer_of(path[-1])) is None:
        if len(path) > MAX_VIEWS or (inner := earlier(path[-1])) is None:
            return None
        path.append(inner)
    views: list[View] = [Reshape(producer.shape, shape(path[-1]))]
    for inner, outer in itertools.pairwise(reversed(path)):
        if op_of(outer) in kinds.PERMUTES | kinds.RESHAPES:
            is_turned = op_of(outer) in kinds.PERMUTES
            views.append(Permute(axis_order(outer)) if is_turned else Reshape(shape(inner), shape(outer)))
    return Edge(operand, path[-1], producer, shortened(views), [node for node in path[:-1] if isinstance(node, Node)])


def joined(draft: Draft, edge: Edge, reader: Stage | None, is_exact: bool) -> Draft | None:
    """If others need the producer's result too, it is written on the way, but only before a reduction."""
    *sides, result = edge.producer.outputs
    edge = edge.keeping_roundings() if is_exact else edge
    producer = edge.producer
    if isinstance(edge.start, Node) and not _is_only_read_by(edge.start, draft.inside):
        is_light = not any(stage.axes() for stage in in_order([result.value])) and not sides
        if not (reader and reader.reduces and is_light and _is_full_size(edge.operand, draft)):
            return None
        sides = [result]
    written = {root for output in draft.outputs for root in output.roots}
    sides = [side for side in sides if written.isdisjoint(side.roots)]
    try:
        grown = _with_producer(draft, edge, sides)
    except CannotFollowError:
        return None
    stages = in_order(output.value for output in grown.outputs)
    skeleton = skeleton_of(stages)
    if skeleton is None or len(stages) > _MOST_STAGES or (sides and skeleton != ROWS):
        return None
    return dataclasses.replace(
        grown,
        matches=list(dict.fromkeys([*producer.matches, *draft.matches])),
        pinned=draft.pinned | producer.pinned,
        starts=[*draft.starts, *producer.starts],
        inside=draft.inside | producer.inside | {*edge.passed},
        absorbed=draft.absorbed | producer.absorbed | {*result.roots},
        exact=draft.exact | producer.exact,
        has_early_output=draft.has_early_output or bool(sides),
    )


def _with_producer(draft: Draft, edge: Edge, sides: Sequence[Output]) -> Draft:
    """The views between the two are taken of the producer's operands, or else undone on the consumer's."""
    own = [output.value for output in draft.outputs]
    values = [*(side.value for side in sides), edge.producer.outputs[-1].value]
    are_reshapes, sizes = all(isinstance(view, Reshape) for view in edge.views), draft.shape
    if sides and not are_reshapes:
        raise CannotFollowError
    try:
        moved = values
        for view in edge.views:
            moved = viewed(moved, view)
    except CannotFollowError:
        if not are_reshapes or not _is_full_size(edge.operand, draft) or draft.outputs[-1].into:
            raise
        moved, sizes = values, edge.producer.shape
        own = viewed(own, Reshape(draft.shape, sizes), {edge.operand: edge.operand})

    result, is_bare = moved[-1], own[-1] is edge.operand
    is_in_parts = isinstance(result, Cat) and (result.axis != -1 or any(isinstance(x, Stage) for x in result.parts))
    if is_in_parts and not is_bare:
        if not _is_full_size(edge.operand, draft) or result.axis == -1:
            raise CannotFollowError
        own = _part_by_part(own, edge.operand, result)
    else:
        own = substituted(own, {edge.operand: result})
    outputs = (old._replace(value=new) for old, new in zip([*sides, *draft.outputs], moved[:-1] + own, strict=True))
    return dataclasses.replace(draft, outputs=list(outputs), shape=sizes)


def _part_by_part(results: Sequence[Operand], operand: Value, cat: Cat) -> list[Operand]:
    """A chain that reads a cat along an outer axis is a cat of that chain on each part."""
    if any(isinstance(x, Stage) for x in cat.parts) or any(isinstance(x, Cat) for x in results):
        raise CannotFollowError
    lengths = [shape(part)[cat.axis] for part in cat.parts]
    spans = zip(cat.parts, itertools.accumulate(lengths, initial=0), lengths, strict=False)
    each = [viewed(results, Narrow(cat.axis, start, length), {operand: part}) for part, start, length in spans]
    return [Cat(parts, cat.axis) for parts in zip(*each, strict=True)]


def substituted(results: Sequence[Operand], by: Mapping[Any, Operand]) -> list[Operand]:
    known = dict(by)

    def new(operand: Operand) -> Operand:
        if isinstance(operand, Stage) and operand not in known:
            changes = {name: mapped(getattr(operand, name), new) for name in _open_names(operand)}
            known[operand] = dataclasses.replace(operand, **changes)
        return known.get(operand, operand)

    return [dataclasses.replace(x, parts=tuple(map(new, x.parts))) if isinstance(x, Cat) else new(x) for x in results]


def _parts(value: Operand) -> Sequence[Operand]:
    return value.parts if isinstance(value, Cat) else [value]


def _open_names(stage: Stage) -> Iterator[str]:
    return (name for name in stage.operand_names if name not in stage.raw and name not in stage.in_memory)


def _is_full_size(operand: Value, draft: Draft) -> bool:
    return listed(shape(operand)) == listed(draft.shape) and count(draft.shape) > 0


def _is_only_read_by(node: Node, inside: Collection[Node]) -> bool:
    return all(reader in inside for twin in aliases.twins(node) for reader in final_readers(twin, inside))


def final_readers(node: Node, stops: Collection[Node] = ()) -> Iterator[Node]:
    """Those beyond any views, casts and copies of it. An idle copy is no stop, since no chain ends there."""
    pending = [node]
    while pending:
        for reader in kinds.readers(viewed_node := pending.pop()):
            if (reader not in stops or is_an_idle_copy(reader)) and earlier(reader) is viewed_node:
                pending.append(reader)
            else:
                yield reader


def is_an_idle_copy(node: Node) -> bool:
    return op_of(node) is aten.clone and same_layout(example(node), example(source(node)))
