"""Reads a node as a product of two matrices, or of two batches of them."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from torch.fx import Node

from fusewright.common.sizes import same, same_shape
from fusewright.passes.algebra.arithmetic import is_float
from fusewright.passes.graph import memo
from fusewright.passes.graph.values import argument, aten, dtype, op_of, shape, source

PRODUCTS = {aten.mm, aten.bmm, aten.sum}


class Product(NamedTuple):
    node: Node
    left: Node
    right: Node


@memo.per_node
def product_at(node: Node) -> Product | None:
    if node.target in (aten.mm.default, aten.bmm.default):
        return Product(node, *node.args) if is_float(node) else None  # type: ignore[arg-type]
    return _as_a_sum(node) if node.target is aten.sum.dim_IntList and is_float(node) else None


def _as_a_sum(node: Node) -> Product | None:
    """Which is what `coordinate_descent_tuning` makes of a product with one row."""
    terms: Any = source(node)
    rank = len(shape(terms))
    is_along_the_depth = rank in (3, 4) and [axis % rank for axis in argument(node, 1, "dim") or ()] == [rank - 2]
    if not is_along_the_depth or argument(node, 2, "keepdim") or terms.target is not aten.mul.Tensor:
        return None
    for first, second in itertools.permutations(terms.args):
        left, right = _without_axis(first, rank - 1, rank), _without_axis(second, rank - 3, rank)
        if left and right and len(terms.users) == 1 and dtype(left) == dtype(right) == dtype(node):
            fits = same(shape(left)[-1], shape(right)[-2]) and same_shape(shape(left)[:-2], shape(right)[:-2])
            return Product(node, left, right) if fits else None
    return None


def _without_axis(node: Any, axis: int, rank: int) -> Node | None:
    is_added = op_of(node) is aten.unsqueeze and len(shape(node)) == rank and node.args[1] % rank == axis
    return source(node) if is_added else None
