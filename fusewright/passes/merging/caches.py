"""Finds the writes of new tokens into a cache, and lets the chain that computes a key make them."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Node

from fusewright.common.sizes import count
from fusewright.ops.chains.chain import in_order, skeleton_of
from fusewright.ops.stages.cat import Cat
from fusewright.ops.stages.operands import listed
from fusewright.ops.stages.scatter import Scatter
from fusewright.passes.algebra.arithmetic import is_float
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import (
    Value,
    argument,
    aten,
    dtype,
    example,
    is_tensor,
    op_of,
    permute,
    prims,
    reshape,
    shape,
)
from fusewright.passes.merging.joins import edge_to, final_readers
from fusewright.passes.merging.views import Permute
from fusewright.passes.sites.match import Draft, InSlots, Output


class _Write(NamedTuple):
    node: Node
    cache: Node
    value: Value
    slots: Value
    axis: int

    def output(self, value: Any, order: tuple[int, ...]) -> Output:
        slots = InSlots(self.slots, order.index(self.axis), order)
        return Output(value, [self.node], takes_dtype=False, into=self.cache, in_slots=slots)


class Writes:
    def __init__(self, facts: GraphFacts) -> None:
        self._facts = facts
        self._all = {node: write for node in facts.calls([aten.index_put]) if (write := _write_at(node, facts))}
        self._alike = collections.defaultdict[Hashable, list[_Write]](list)
        for write in self._all.values():
            self._alike[self._key(write)].append(write)

    def of_chain(self, root: Node, draft: Draft) -> Draft | None:
        """The chain keeps the order of its axes, which the query's has too."""
        readers, (*sides, result) = list(final_readers(root)) if self._all else [], draft.outputs
        if len(readers) != 1 or (write := self._all.get(readers[0])) is None or sides or isinstance(result.value, Cat):
            return None
        edge = edge_to(write.value, dict[Any, Draft]({root: draft}).get)
        if edge is None or skeleton_of(in_order([result.value])) not in Scatter.skeletons:
            return None
        match edge.views:
            case []:
                order = tuple(range(len(draft.shape)))
            case [Permute(turned)]:
                order = tuple(turned.index(axis) for axis in range(len(turned)))
            case _:
                return None
        inside, absorbed = draft.inside | {*edge.passed, write.node}, draft.absorbed | {root}
        return dataclasses.replace(draft, outputs=[write.output(result.value, order)], inside=inside, absorbed=absorbed)

    def with_its_value(self, key: Draft) -> Draft:
        """That is the nearest other write of that shape to the same slots."""
        (output,), position = key.outputs, self._facts.position
        own, order = self._all[output.roots[0]], output.in_slots.order if output.in_slots else ()
        others = (write for write in self._alike[self._key(own)] if write is not own)
        value = min(others, key=lambda write: abs(position[write.node] - position[own.node]), default=None)
        if value is None:
            return key
        outputs = [value.output(permute(value.value, order), order), output]
        return dataclasses.replace(key, outputs=outputs, inside=key.inside | {value.node}, has_early_output=True)

    def _key(self, write: _Write) -> Hashable:
        return self._facts.key([write.slots, write.axis, list(shape(write.value)[:-1])])


def _write_at(node: Node, facts: GraphFacts) -> _Write | None:
    if node.target is not aten.index_put.default or argument(node, 3, "accumulate"):
        return None
    cache, indices, value = cast(tuple[Node, Any, Node], node.args[:3])
    (axis, index), *others = ((axis, index) for axis, index in enumerate(indices) if index is not None)
    if others or dtype(index) not in (torch.int32, torch.int64) or len(shape(index)) != 1 or not is_float(value):
        return None
    window = [*shape(cache)[:axis], *shape(index), *shape(cache)[axis + 1 :]]
    given = [1] * (len(window) - len(shape(value))) + list(shape(value))  # an assignment drops leading axes of size 1
    is_whole = axis < len(window) - 1 and listed(window) == listed(given) and count(shape(cache)) > 0
    is_here = example(index).device == example(value).device == example(cache).device
    if not (is_whole and is_here and example(cache).is_contiguous()):
        return None
    return _Write(node, cache, reshape(value, given), facts.canonical(_first_of_a_run(index) or index), axis)


def _first_of_a_run(index: Node) -> Node | None:
    """The scalar in `arange(n) + first`. Read as it is, it needs no launch before ours."""
    if index.target is not aten.add.Tensor or index.kwargs:
        return None
    operands: Any = index.args
    for run, first in (operands, operands[::-1]):
        counts_up = op_of(run) is prims.iota and (run.kwargs["start"], run.kwargs["step"]) == (0, 1)
        is_scalar = isinstance(first, Node) and is_tensor(first) and not shape(first)
        if counts_up and is_scalar and (dtype(first), example(first).device) == (dtype(index), example(index).device):
            return first
    return None
