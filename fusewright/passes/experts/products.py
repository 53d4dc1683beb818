"""Reads a matmul as a product with the weights of chosen experts, be they gathered first or met by sorted rows."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from torch.fx import Node

from fusewright.common.sizes import count, same
from fusewright.passes.algebra.arithmetic import is_float
from fusewright.passes.algebra.axis_maps import AxisMap, regrouped, repeat, size_of
from fusewright.passes.algebra.lanes import UntraceableError
from fusewright.passes.experts.indices import behind, flattened, rows_taken
from fusewright.passes.experts.offsets import counted_by
from fusewright.passes.graph import kinds, memo
from fusewright.passes.graph.values import Value, argument, dtype, permute, shape
from fusewright.passes.matmul.linear_layers import is_parameter
from fusewright.passes.matmul.products import product_at
from fusewright.passes.rewriting.region import DeclinedError


@dataclasses.dataclass(frozen=True)
class RoutedMatmul:
    """Its result is `[pairs, columns]`, in whatever shape."""

    x: AxisMap  # [pairs, depth]
    weight: Value  # [experts, columns, depth]
    chosen: Node  # with the pairs in the tokens' order
    is_grouped: bool  # whether x and the result are in the experts' order instead


class WithVectors(NamedTuple):
    """A product in which each matrix meets one vector. Both maps are `[matrices, rows, depth]`."""

    matrices: AxisMap
    vectors: AxisMap


def with_vectors(node: Node) -> list[WithVectors]:
    if (product := product_at(node)) is None:
        return []
    left, right = ([(), *behind(side).axes][-3:] for side in (product.left, product.right))
    sides = behind(product.left).with_axes(left), behind(product.right).with_axes([right[0], right[2], right[1]])
    return [WithVectors(own, other) for own, other in (sides, sides[::-1]) if not other.axes[1]]


@memo.per_node
def routed_at(node: Node) -> RoutedMatmul | None:
    """Raises `DeclinedError` for a grouped matmul that cannot be read."""
    if kinds.is_grouped_matmul(node):
        return _grouped(node, *node.args[:2])
    for matrices, vectors in with_vectors(node):
        try:
            if found := _gathered(matrices, vectors):
                return found
        except UntraceableError:
            continue
    return None


def _grouped(node: Node, x: Any, weight: Any) -> RoutedMatmul | None:
    if (
        (len(shape(x)), len(shape(weight))) != (2, 3)
        or not is_float(x)
        or (offsets := argument(node, 2, "offs")) is None
    ):
        return None
    if argument(node, 3, "bias") is not None or dtype(node) != dtype(weight):
        raise DeclinedError("the grouped matmul has a bias or a dtype of its own")
    if (chosen := counted_by(offsets, shape(weight)[0])) is None:
        raise DeclinedError("the grouped matmul's offsets are no running count of the chosen experts")
    return RoutedMatmul(behind(x), permute(weight, [0, 2, 1]), chosen, is_grouped=True)


def _gathered(matrices: AxisMap, vectors: AxisMap) -> RoutedMatmul | None:
    taken = rows_taken(matrices.base)
    if taken is None or len(shape(taken[0])) != 3 or not is_parameter(taken[0]) or not count(shape(matrices.base)):
        return None
    (stacked, index), (batch, rows, depth) = taken, matrices.axes
    *outer, first, second = AxisMap.of(matrices.base).axes
    by_pair = tuple(digit for axis in outer for digit in axis)
    for order, (own_columns, own_depth) in (([0, 1, 2], (first, second)), ([0, 2, 1], (second, first))):
        if _are_alike(depth, own_depth) and _are_alike((*batch, *rows), (*by_pair, *own_columns)):
            sizes = [size_of(by_pair), size_of(own_columns)]
            for_pairs, for_columns = regrouped([*vectors.axes[0], *repeat(size_of(rows))], sizes)
            if not any(digit.place for digit in for_columns):
                x = vectors.with_axes([for_pairs, vectors.axes[2]])
                return RoutedMatmul(x, permute(stacked, order), flattened(index), is_grouped=False)
    return None


def _are_alike(digits: Any, whole: Any) -> bool:
    """Whether some digits count through whole axes of the base in their order, at most split by a view."""
    if not all(digit.place for digit in digits):
        return False
    places, axes = [digit.place for digit in digits], [digit.place[0] for digit in whole]
    in_order = all(axis in axes for axis, _ in places) and places == sorted(
        places, key=lambda place: (axes.index(place[0]), -place[1])
    )
    return in_order and same(size_of(tuple(digits)), size_of(tuple(whole)))
