"""Reads one node of a gradient as a stage, op for op. So a chain computes what autograd wrote, whatever that is."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from fusewright.common.sizes import Size, hint, same, same_shape
from fusewright.ops.chains.chain import in_order, leaves_of
from fusewright.ops.stages.pointwise import ROUNDINGS, Pointwise
from fusewright.ops.stages.stage import Operand, Stage
from fusewright.ops.stages.sums import ColumnSum, RowSum
from fusewright.passes.algebra.arithmetic import holds
from fusewright.passes.graph import kinds, memo
from fusewright.passes.graph.values import aten, dtype, example, is_tensor, named_arguments, op_of, shape, source
from fusewright.passes.merging import pointwise


@memo.per_node
def plain(node: Node) -> Node:
    """The first node with the same values. It may be narrower, or have one lane for all."""
    if node.op != "call_function" or not is_row(node) or not node.args or not is_row(given := source(node)):
        return node
    op, inner = op_of(node), plain(given)
    if op in kinds.CASTS:
        return inner if holds(dtype(node), dtype(inner)) and example(node).device == example(inner).device else node
    is_idle = op in kinds.RESHAPES | kinds.EXPANDS | {aten.alias} and share_rows(node, given)
    return inner if is_idle or (op is aten.pow and node.args[1] == 1) else node


@memo.per_node
def step_at(node: Node) -> Operand | None:
    """A stage whose operands are nodes, or for a copy or a rounding the node that it reads."""
    if node.op != "call_function" or not is_row(node) or plain(node) is not node:
        return None
    if op_of(node) is aten.clone:
        return source(node)
    if node.target is operator.getitem:
        return _moment(source(node), is_mean=bool(node.args[1])) if op_of(source(node)) is aten.var_mean else None
    if op_of(node) in (aten.sum, aten.mean, aten.var) and _is_along_rows(node):
        return RowSum(source(node)) if op_of(node) is aten.sum else _moment(node, is_mean=op_of(node) is aten.mean)
    return pointwise.unrounded(node)


@memo.per_node
def operands_of(node: Node) -> list[Node]:
    step = step_at(node)
    return list(dict.fromkeys(map(plain, leaves_of(in_order([step])) if isinstance(step, Stage) else [step])))


@memo.per_node
def column_sum_at(node: Node) -> ColumnSum | None:
    """A sum over rows that follow each other. A bias's gradient is found through the reshape before its matmul."""
    if op_of(node) is not aten.sum or not is_row(node) or not is_row(x := source(node)):
        return None
    outer = [axis for axis, size in enumerate(shape(x)[:-1]) if not same(size, 1)]
    summed = _axes_of(node, x)
    kept = [axis for axis in outer if axis not in summed]
    if len(shape(x)) - 1 in summed or kept == outer or kept != outer[: len(kept)] or has_one_lane(plain(x)):
        return None
    inner = plain(x)
    while not kept and op_of(inner) in kinds.RESHAPES and same_shape(shape(source(inner))[-1:], shape(x)[-1:]):
        inner = plain(source(inner))
    x = inner if step_at(inner) is not None and not has_one_lane(inner) else x
    return ColumnSum(plain(x), tuple(range(max(kept, default=-1) + 1 - len(shape(x)), -1)))


def is_row(value: Any) -> bool:
    return is_tensor(value) and dtype(value) in ROUNDINGS and bool(shape(value))


def share_rows(left: Node, right: Node) -> bool:
    return bool(shape(left)) and bool(shape(right)) and same_shape(shape(left)[:-1], shape(right)[:-1])


def has_one_lane(node: Node) -> bool:
    return same(shape(node)[-1], 1)


def _axes_of(reduction: Node, x: Node) -> Sequence[Size]:
    given, rank = named_arguments(reduction).get("dim"), len(shape(x))
    return sorted({axis % rank for axis in given}) if given else range(rank)


def _is_along_rows(reduction: Node) -> bool:
    x = source(reduction)
    if not is_row(x) or not named_arguments(reduction).get("keepdim") or has_one_lane(plain(x)):
        return False
    return [axis for axis in _axes_of(reduction, x) if not same(shape(x)[axis], 1)] == [len(shape(x)) - 1]


def _moment(reduction: Node, is_mean: bool) -> Stage | None:
    x = source(reduction)
    if not _is_along_rows(reduction) or not same(shape(x)[-1], width := hint(shape(x)[-1])):
        return None
    mean = Pointwise("div", (RowSum(x), float(width)))
    if is_mean:
        return mean
    if named_arguments(reduction).get("correction") != 0:
        return None
    return Pointwise("div", (RowSum(Pointwise("square", (Pointwise("sub", (x, mean)),))), float(width)))
