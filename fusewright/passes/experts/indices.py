"""What is known of a mixture's integer tensors: their range, and which of them sort the pairs or undo that."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node

from fusewright.common.sizes import Size, may_be_within, same, same_shape
from fusewright.passes.algebra.arithmetic import holds
from fusewright.passes.algebra.axis_maps import AxisMap, moved_from, regrouped
from fusewright.passes.algebra.lanes import UntraceableError
from fusewright.passes.attention.readings import is_cast
from fusewright.passes.graph import kinds, memo
from fusewright.passes.graph.values import (
    MAX_VIEWS,
    argument,
    aten,
    dtype,
    example,
    is_tensor,
    op_of,
    prims,
    shape,
    source,
)

INDICES = (torch.int32, torch.int64)


@memo.per_node
def behind(node: Any) -> AxisMap:
    """Looks through views, repeats, widening casts, and the clamps and masks that provably change nothing."""
    path = [node]
    while len(path) <= MAX_VIEWS and (inner := _unchanged(path[-1]) or moved_from(path[-1])) and is_tensor(inner):
        path.append(inner)
    found = AxisMap.of(path.pop())
    for step in reversed(path):
        try:
            found = found if _unchanged(step) else found.moved(step)
        except UntraceableError:
            found = AxisMap.of(step)
    return found


def flattened(node: Node) -> Any:
    """The earliest tensor with the same elements in the same order."""
    return behind(node).base if behind(node).keeps_order else node


@memo.per_node
def _unchanged(node: Any) -> Node | None:
    op = op_of(node)
    if op in kinds.CASTS:
        inner = source(node)
        are_indices = (
            dtype(node) in INDICES and dtype(inner) in INDICES and example(node).device == example(inner).device
        )
        is_exact = holds(dtype(node), dtype(inner))
        return (
            inner if (is_cast(node) and is_exact) or (are_indices and (is_exact or _limit(inner) is not None)) else None
        )
    if op in (aten.clamp, aten.clamp_min, aten.clamp_max) and dtype(node) in INDICES:
        low, high = (example(argument(node, place, name)) for place, name in ((1, "min"), (2, "max")))
        low, high = (None, low) if op is aten.clamp_max else (low, high)
        is_idle = (low is None or (isinstance(low, int) and low <= 0)) and is_below(source(node), high, 1)
        return source(node) if is_idle else None
    if op in (aten.where, aten.masked_fill) and len(node.args) == 3:
        mask, kept = (node.args[0], node.args[2]) if op is aten.where else (node.args[1], node.args[0])
        is_whole = is_tensor(kept) and dtype(kept) == dtype(node) and same_shape(shape(kept), shape(node))
        return kept if is_whole and _is_never_true(mask) else None
    return None


def _is_never_true(mask: Node) -> bool:
    test: Any = behind(mask).base
    return op_of(test) in (aten.ge, aten.eq) and is_below(source(test), example(test.args[1]))


def is_below(index: Node, bound: Any, margin: int = 0) -> bool:
    """Whether every element is at least 0, and less than `bound + margin`. A bound of None is no bound."""
    if (limit := _limit(index)) is None or not isinstance(bound, int | torch.SymInt | None):
        return False
    return bound is None or not may_be_within(limit - bound - margin, 1, None)


def _limit(index: Node) -> Size | None:
    node: Any = behind(index).base
    if top := result_of(node, aten.topk, 1):
        return shape(source(top))[argument(top, 2, "dim", -1)]
    inner = result_of(node, aten.sort, 0) or (node if rows_taken(node) else None)
    return _limit(source(inner)) if inner else None


def result_of(node: Any, op: Any, place: int) -> Node | None:
    """The call to that op, if the node is its result at that place."""
    return (
        source(node)
        if op_of(node) is operator.getitem and op_of(source(node)) is op and node.args[1] == place
        else None
    )


def rows_taken(node: Any) -> tuple[Node, Node] | None:
    """A table and an index, for `table[index]`."""
    op = op_of(node)
    if op is aten.index and len(node.args[1]) == 1 and dtype(node.args[1][0]) in INDICES:
        return source(node), node.args[1][0]
    if op not in (aten.index_select, aten.gather) or node.args[1] not in (0, -len(shape(node))):
        return None
    if op is aten.index_select or len(shape(node)) == 1:
        return source(node), node.args[2]
    index = _for_whole_rows(node.args[2], node)
    is_whole = index is not None and same_shape(shape(node)[1:], shape(source(node))[1:])
    return (source(node), index) if is_whole and len(shape(index)) == 1 else None


def rows_put(node: Any) -> tuple[Node, Node, Node, bool] | None:
    """A table, an index, the rows that go there, and whether they are added."""
    op = op_of(node)
    if op is aten.index_put and len(node.args[1]) == 1 and node.args[1][0] is not None:
        table, (index,), rows = node.args[:3]
        is_added = bool(argument(node, 3, "accumulate"))
    elif op in (aten.index_add, aten.index_copy, aten.scatter, aten.scatter_add) and not node.kwargs:
        table, axis, index, rows, *more = node.args
        if more or not is_tensor(rows) or not shape(node) or axis not in (0, -len(shape(node))):
            return None
        is_added = op in (aten.index_add, aten.scatter_add)
        if op in (aten.scatter, aten.scatter_add) and (index := _for_whole_rows(index, rows)) is None:
            return None
    else:
        return None
    fits = dtype(index) in INDICES and len(shape(index)) == 1
    return (
        (table, index, rows, is_added) if fits and same_shape(shape(rows), [*shape(index), *shape(table)[1:]]) else None
    )


def _for_whole_rows(index: Node, rows: Node) -> Any:
    """A scatter's index has an element for each of the rows' elements."""
    if not same_shape(shape(index), shape(rows)):
        return None
    return index if len(shape(index)) == 1 else behind(index).base if runs_along(behind(index), 0) else None


def sort_of(order: Node, place: int = 1) -> Node | None:
    """The ascending sort of a vector, if these are its indices, or with `place` 0 its values."""
    sort = result_of(flattened(order), aten.sort, place)
    if sort is None or len(shape(source(sort))) != 1:
        return None
    return None if argument(sort, 2, "descending") else sort


def sort_undone_by(index: Node) -> Node | None:
    if (second := sort_of(index)) and (first := sort_of(source(second))):
        return first
    match rows_put(flattened(index)):
        case (table, order, places, False) if same_shape(shape(table), shape(order)):
            return sort_of(order) if is_a_count(flattened(places)) else None
    return None


def sort_of_tokens(index: Node, tokens: Size, choices: Size) -> Node | None:
    """The sort, if this holds the token of each sorted pair."""
    node = flattened(index)
    is_floored = op_of(node) is aten.floor_divide or (op_of(node) is aten.div and node.kwargs.get("rounding_mode"))
    if is_floored and not is_tensor(node.args[1]) and same(example(node.args[1]), choices):
        return sort_of(source(node))
    if taken := rows_taken(node):
        places = behind(taken[0])
        by_token, by_choice = regrouped(places.digits, [tokens, choices])
        is_repeated = places.with_axes([by_token]).keeps_order and not any(digit.place for digit in by_choice)
        return sort_of(taken[1]) if is_repeated and is_a_count(places.base) else None
    return sort_of(node) if same(choices, 1) else None


def is_a_count(node: Any) -> bool:
    """0, 1, 2 and so on."""
    if op_of(node) is prims.iota:
        return bool(node.kwargs["start"] == 0 and node.kwargs["step"] == 1)
    return bool(getattr(node, "target", None) is aten.arange.default)


def runs_along(places: AxisMap, axis: int) -> bool:
    """Whether that axis counts through the whole base in its order, and the others only repeat."""
    others = (digit for own, digits in enumerate(places.axes) if own != axis % len(places.axes) for digit in digits)
    return places.with_axes([places.axes[axis]]).keeps_order and not any(digit.place for digit in others)


def unsorted(numbers: Node, sort: Node | None = None) -> Node | None:
    """What was sorted to give these, by that sort or by any."""
    own = sort_of(numbers, place=0)
    taken = rows_taken(flattened(numbers))
    if taken and (by := sort_of(taken[1])) and flattened(source(by)) is flattened(taken[0]):
        own = by
    return flattened(source(own)) if own and sort in (None, own) else None
