"""The gradient of a rotation, which is a rotation too, as the first stage of a norm's backward chain."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import Node

from fusewright.common.sizes import hint, same, same_shape
from fusewright.ops.stages.rotate_runs import RotateRuns
from fusewright.passes.algebra.moves import axis_order
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import (
    MAX_VIEWS,
    Value,
    argument,
    aten,
    call,
    op_of,
    reshape,
    shape,
    source,
    with_rank,
)
from fusewright.passes.merging.joins import earlier
from fusewright.passes.merging.views import CannotFollowError, Narrow, Permute, Reshape, View, shortened
from fusewright.passes.rope.rotations import Rotation


def turn_before(
    node: Node, rotations: Mapping[Node, Rotation], facts: GraphFacts
) -> tuple[Rotation, RotateRuns] | None:
    """If the node is a view of a rotation of whole heads."""
    path: list[Any] = [node]
    while path[-1] not in rotations:
        inner = source(path[-1]) if op_of(path[-1]) is aten.slice else earlier(path[-1])
        if inner is None or len(path) > MAX_VIEWS:
            return None
        path.append(inner)
    rotation = rotations[path[-1]]
    draft, pairing = rotation.draft(facts), rotation.pairing
    if pairing.rotary_dim < pairing.width or pairing.interleaved_out != pairing.interleaved:
        return None
    stage, sizes = draft.outputs[0].value, draft.shape
    if hint(sizes[-1]) * pairing.groups != pairing.width:  # one value for all lanes, as the gradient of a sum has
        return None
    x = stage.x
    tables = [
        _per_lane(with_rank(own, len(sizes)), hint(sizes[-1]), stage.interleaved) for own in (stage.cos, stage.sin)
    ]
    try:
        views = [_view_of(step) for step in reversed(path[:-1])]
        for view in shortened([Reshape(sizes, shape(path[-1])), *filter(None, views)]):
            x, tables = _followed(x, tables, view)
    except CannotFollowError:
        return None
    return rotation, RotateRuns(x, tables[0], tables[1], stage.interleaved, stage.inverse)


def _per_lane(table: Value, width: int, interleaved: bool) -> Value:
    """Inductor writes such a table once for all the layers."""
    if hint(shape(table)[-1]) == width:
        return table
    axis = -1 if interleaved else -2
    both = call(aten.cat.default, [call(aten.unsqueeze.default, table, axis)] * 2, axis)
    return reshape(both, [*shape(table)[:-1], width])


def _view_of(node: Node) -> View | None:
    if op_of(node) in kinds.PERMUTES:
        return Permute(axis_order(node))
    if op_of(node) in kinds.RESHAPES:
        return Reshape(shape(source(node)), shape(node))
    if op_of(node) is not aten.slice:
        return None
    axis, start = argument(node, 1, "dim", 0) % len(shape(node)) - len(shape(node)), argument(node, 2, "start") or 0
    start = start.meta["val"] if isinstance(start, Node) else start
    if argument(node, 4, "step", 1) != 1 or hint(start) < 0 or same(shape(source(node))[axis], 1):
        raise CannotFollowError
    return Narrow(axis, start, shape(node)[axis])


def _followed(x: Value, tables: Sequence[Value], view: View) -> tuple[Value, list[Value]]:
    """The heads of a token may become one row, if they share their tables."""
    if isinstance(view, Reshape) and hint(view.new[-1]) != hint(view.old[-1]):
        are_shared = all(same_shape(shape(own)[-2:-1], [1]) for own in tables)
        if not are_shared or not same_shape(view.new[:-1], view.old[:-2]):
            raise CannotFollowError
        return view.operand(x), [reshape(own, [*shape(own)[:-2], shape(own)[-1]]) for own in tables]
    if view.axes([-1]) != (-1,):
        raise CannotFollowError
    return view.operand(x), [with_rank(own, len(shape(view.operand(x)))) for own in map(view.operand, tables)]
