"""Reads the offsets of a grouped matmul as a running count of the chosen experts."""

from __future__ import annotations

import itertools
from typing import Any

from torch.fx import Node

from fusewright.common.sizes import Size, hint, same, same_shape
from fusewright.passes.algebra.arithmetic import number
from fusewright.passes.experts.indices import (
    INDICES,
    behind,
    flattened,
    is_a_count,
    is_below,
    rows_put,
    runs_along,
    unsorted,
)
from fusewright.passes.graph import kinds
from fusewright.passes.graph.values import (
    argument,
    aten,
    dtype,
    example,
    is_tensor,
    op_of,
    shape,
    source,
)


def counted_by(offsets: Node, experts: Size) -> Node | None:
    """The experts' numbers before any sort, if the offsets are where each expert's sorted pairs end."""
    running = _uncast(offsets)
    if op_of(running) is aten.searchsorted:
        return _searched(running, experts)
    if op_of(running) is not aten.cumsum or not same_shape(shape(running), [experts]) or not _counts_exactly(running):
        return None
    counts = _uncast(source(running))
    if op_of(counts) is aten.histc:
        numbers = _uncast(source(counts))
        low, high = example(argument(counts, 2, "min", 0)), example(argument(counts, 3, "max", 0))
        ends_at_the_last = same(high, experts - 1) or (same(high, experts) and is_below(numbers, experts))
        fits = same(low, 0) and ends_at_the_last and hint(experts) > 1
    elif put := rows_put(counts):
        zeros, numbers, ones, is_added = put
        fits = is_added and number(zeros) == 0 and number(behind(ones).base) == 1
    elif op_of(counts) is aten.sum and not argument(counts, 2, "keepdim"):
        if (numbers := _compared_with_each(counts, experts)) is None:
            return None
        fits = True
    else:
        return None
    if not fits or dtype(numbers) not in INDICES or not _counts_exactly(counts):
        return None
    return unsorted(numbers) or flattened(numbers)


def _searched(offsets: Any, experts: Size) -> Node | None:
    """For `searchsorted(sorted_numbers, arange(experts), right=True)`."""
    numbers, each = offsets.args[:2]
    is_right = offsets.kwargs.get("right") or offsets.kwargs.get("side") == "right"
    fits = is_tensor(each) and is_a_count(flattened(each)) and same_shape(shape(offsets), [experts])
    return unsorted(numbers) if fits and is_right and offsets.kwargs.get("sorter") is None else None


def _compared_with_each(counts: Node, experts: Size) -> Any:
    """The numbers, for `(numbers[:, None] == arange(experts)).sum(0)`, which is also how `one_hot` decomposes."""
    test = source(counts)
    while op_of(test) in kinds.CASTS:
        test = source(test)
    is_down_the_pairs = len(shape(test)) == 2 and list(argument(counts, 1, "dim") or ()) in ([0], [-2])
    if op_of(test) is not aten.eq or not is_down_the_pairs or not all(map(is_tensor, test.args)):
        return None
    for numbers, each in itertools.permutations(behind(side).broadcast(shape(test)) for side in test.args):
        if is_a_count(each.base) and runs_along(each, 1) and runs_along(numbers, 0) and same(shape(test)[1], experts):
            return numbers.base
    return None


def _uncast(node: Node) -> Any:
    while op_of(node := flattened(node)) in kinds.CASTS and _counts_exactly(node):
        node = source(node)
    return node


def _counts_exactly(node: Node) -> bool:
    return dtype(node).itemsize >= 4
