"""Reads the step with which a router, as DeepSeek's does, keeps to the experts of its best groups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from fusewright.common.sizes import hint, same, same_shape
from fusewright.ops.stages.experts.routing import InBestGroups
from fusewright.ops.stages.pointwise import ROUNDINGS
from fusewright.passes.algebra.arithmetic import number
from fusewright.passes.algebra.axis_maps import regrouped
from fusewright.passes.algebra.lanes import UntraceableError
from fusewright.passes.attention.readings import constant_in
from fusewright.passes.experts.indices import behind, flattened, is_a_count, result_of
from fusewright.passes.graph import kinds
from fusewright.passes.graph.values import argument, aten, dtype, example, is_tensor, op_of, shape, source


def is_along_lanes(node: Node, axes: Sequence[int] | None) -> bool:
    rank = len(shape(source(node)))
    return rank > 0 and [axis % rank for axis in axes or ()] == [rank - 1]


def takes_the_largest(top: Node) -> bool:
    return is_along_lanes(top, [argument(top, 2, "dim", -1)]) and bool(argument(top, 3, "largest", True))


def masking_at(node: Any) -> tuple[InBestGroups, set[Node]] | None:
    """The stage, and the other nodes that it stands for."""
    if op_of(node) is aten.masked_fill:
        x, hidden, fill = node.args
    elif op_of(node) is aten.where and len(node.args) == 3:
        hidden, fill, x = node.args
    else:
        return None
    if op_of(hidden) not in (aten.bitwise_not, aten.logical_not) or (filled := constant_in(fill, dtype(node))) is None:
        return None
    try:
        top = _choice_behind(source(hidden), shape(node))
    except UntraceableError:
        return None
    if top is None or not is_tensor(x) or dtype(x) not in ROUNDINGS or (scored := _scored(source(top))) is None:
        return None
    grouped, summed = scored
    *_, groups, size = shape(grouped)
    is_of_x = flattened(grouped) is flattened(x) and same_shape(shape(x), [*shape(grouped)[:-2], groups * size])
    if not is_of_x or not same_shape(shape(x), shape(node)) or not all(same(n, hint(n)) for n in (groups, size)):
        return None
    stage = InBestGroups(x, hint(groups), hint(size), summed, hint(example(top.args[1])), filled, dtype(x))
    return stage, _between(x, hidden)


def _choice_behind(shown: Node, sizes: Sequence[Any]) -> Node | None:
    """The `topk` of groups, if the mask shows each lane of the groups that it chose."""
    if op_of(shown) in kinds.CASTS:
        shown = source(shown)
    places = behind(shown)
    marks: Any = places.base
    while op_of(marks) in kinds.CASTS:
        marks = source(marks)
    *outer, groups = shape(marks)
    *by_group, by_lane = regrouped(places.digits, [*outer, groups, sizes[-1] // groups])
    if not places.with_axes(by_group).keeps_order or any(digit.place for digit in by_lane):
        return None
    top = result_of(_marked(marks), aten.topk, 1)
    return top if top and takes_the_largest(top) and same_shape(shape(source(top)), shape(marks)) else None


def _marked(marks: Any) -> Node | None:
    """The lanes at which a row of zeros has ones. Inductor makes a comparison of a scatter with one index."""
    if op_of(marks) is aten.scatter and len(marks.args) == 4 and not marks.kwargs:
        zeros, axis, lanes, one = marks.args
        return (
            lanes
            if number(zeros) == 0 and (one is True or number(one) == 1) and is_along_lanes(marks, [axis])
            else None
        )
    if (
        op_of(marks) is not aten.where
        or [*map(number, marks.args[1:])] != [1, 0]
        or op_of(source(marks)) is not aten.eq
    ):
        return None
    chosen, lanes = (behind(side).broadcast(shape(marks)) if is_tensor(side) else None for side in source(marks).args)
    if not chosen or not lanes or not is_a_count(lanes.base) or not lanes.with_axes(lanes.axes[-1:]).keeps_order:
        return None
    is_one_a_row = chosen.with_axes(chosen.axes[:-1]).keeps_order and not any(d.place for d in chosen.axes[-1])
    return chosen.base if is_one_a_row and isinstance(chosen.base, Node) else None


def _scored(scores: Any) -> tuple[Node, int] | None:
    """The groups, and how many of the largest in each are summed."""
    largest = result_of(scores, aten.max, 0) or scores
    axes = argument(largest, 1, "dim") if op_of(largest) in (aten.sum, aten.amax, aten.max) else None
    if (
        axes is None
        or argument(largest, 2, "keepdim")
        or not is_along_lanes(largest, axes if isinstance(axes, list) else [axes])
    ):
        return None
    if op_of(largest) is not aten.sum:
        return source(largest), 1
    top = result_of(source(largest), aten.topk, 0)
    return (source(top), hint(example(top.args[1]))) if top and takes_the_largest(top) else None


def _between(first: Node, last: Node) -> set[Node]:
    earlier = [last]
    for node in earlier:
        earlier += [own for own in node.all_input_nodes if own > first and own not in earlier]
    found = {first}
    for node in sorted(earlier):
        found |= set() if found.isdisjoint(node.all_input_nodes) else {node}
    return found - {first}
