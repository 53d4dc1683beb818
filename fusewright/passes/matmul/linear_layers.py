"""Reads a matmul as a linear layer, and a view of its result as some of its columns."""

from __future__ import annotations

import dataclasses
from typing import Any, cast

import torch
from torch.fx import Node

from fusewright.common.sizes import count, hint, is_data_dependent, same, same_shape
from fusewright.ops.stages import linear as stages
from fusewright.passes.algebra.arithmetic import Term, holds, is_float, terms
from fusewright.passes.algebra.lanes import Lanes, Read, UntraceableError
from fusewright.passes.algebra.moves import step
from fusewright.passes.graph import kinds, memo
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import (
    MAX_VIEWS,
    Expr,
    Value,
    aten,
    dtype,
    example,
    layout,
    op_of,
    permute,
    prims,
    shape,
    source,
)
from fusewright.passes.matmul.products import PRODUCTS, Product, product_at
from fusewright.passes.rewriting.region import DeclinedError

MOST_ROWS = 128  # with more, a matmul is bound by arithmetic, and a launch of ours saves nothing


@dataclasses.dataclass(frozen=True)
class Linear:
    matmul: Node
    result: Node  # the matmul's, with the bias added
    x: Node
    transposed_weight: Node
    bias: Any = None

    @property
    def weight(self) -> Value:
        """`[columns, depth]`"""
        return permute(self.transposed_weight, [1, 0])

    @property
    def has_fixed_sizes(self) -> bool:
        """As a module's parameter has, even with `dynamic=True`."""
        return all(same(size, hint(size)) for size in shape(self.transposed_weight))

    @property
    def stage(self) -> type[stages.Linear]:
        is_narrow = dtype(self.x) == dtype(self.transposed_weight) == dtype(self.matmul)
        return stages.Linear if is_narrow else stages.WideLinear


def linears(facts: GraphFacts) -> list[Linear]:
    return list(filter(None, map(linear_at, facts.calls({aten.addmm, *PRODUCTS}))))


@memo.per_node
def linear_at(matmul: Node) -> Linear | None:
    if matmul.target is aten.addmm.default and all(factor == 1 for factor in matmul.kwargs.values()):
        bias, x, weight = cast(tuple[Node, Node, Node], matmul.args)
        return Linear(matmul, matmul, x, weight, bias) if _is_bias(bias, matmul) else None
    if (found := product_at(matmul)) is None or len(shape(matmul)) != 2:
        return None
    if matmul.target is not aten.mm.default:
        if not same(shape(matmul)[0], 1):
            return None
        found = _without_its_casts(found)
    matmul, x, weight = found
    total = product = matmul
    while len(product.users) == 1 and op_of(total := next(iter(product.users))) in kinds.RESHAPES:
        product = total
    match terms(total):
        case [Term(1.0, ((left, 1.0),)), Term(1.0, ((right, 1.0),))] if same_shape(shape(product), shape(total)):
            bias = right if left is product else left
            if _is_bias(bias, matmul) and dtype(bias) == dtype(weight) and same_shape(shape(total)[-1:], shape(bias)):
                return Linear(matmul, total, x, weight, bias)
    return Linear(matmul, matmul, x, weight)


def _without_its_casts(product: Product) -> Product:
    """A product that became a sum is in float32. Inductor drops a cast that another undoes, so some may be missing."""
    node, x, weight = product
    if dtype(node) != torch.float32 or op_of(weight) not in kinds.CASTS or not is_float(inner := source(weight)):
        return product
    if not holds(torch.float32, narrow := dtype(inner)) or example(inner).device != example(node).device:
        return product
    x = source(x) if x.target is prims.convert_element_type.default and dtype(source(x)) == narrow else x
    (reader, *others) = kinds.readers(node) or [node]
    is_rounded = not others and reader.target is prims.convert_element_type.default and dtype(reader) == narrow
    return Product(reader if is_rounded else node, x, inner)


def _is_bias(bias: Any, matmul: Node) -> bool:
    return is_float(bias) and same_shape(shape(bias), shape(matmul)[1:]) and dtype(bias) == dtype(matmul)


def is_parameter(value: Any, views: int = MAX_VIEWS) -> bool:
    """Whether a value is an input of the graph, at most viewed and cast."""
    if not isinstance(value, (Node, Expr)):
        return not isinstance(value, (list, tuple)) or all(is_parameter(item, views) for item in value)
    if isinstance(value, Node) and (value.op in ("placeholder", "get_attr") or kinds.is_size(value)):
        return True
    is_plain = views > 0 and (kinds.is_view(value) or op_of(value) in kinds.CASTS)
    has_no_other_input = not any(isinstance(item, Node) for item in value.kwargs.values())
    return is_plain and has_no_other_input and is_parameter(value.args, views - 1)


def available_at(first: Node, value: Any, facts: GraphFacts) -> Any:
    """A parameter, planned anew from the graph's inputs, since the graph takes its views only before their use."""
    if isinstance(value, (list, tuple)):
        return [available_at(first, item, facts) for item in value]
    if isinstance(value, Node) and kinds.is_size(value):
        size = example(value)
        if facts.position[value] < facts.position[first]:
            return value
        if is_data_dependent(size) or not size.node.expr.is_polynomial():
            raise DeclinedError("which part of a weight is used is known only after the first matmul")
        return size
    if isinstance(value, Node) and value.op != "call_function" and facts.position[value] > facts.position[first]:
        raise DeclinedError("a weight is fetched only after the first matmul")
    if isinstance(value, Expr) or (isinstance(value, Node) and value.op == "call_function"):
        return Expr(value.target, tuple(available_at(first, value.args, facts)), dict(value.kwargs))  # type: ignore[arg-type]
    return value


def check_has_no_length(weight: Value, x: Value) -> None:
    """A kernel guards on the weight's sizes, and the right side of a matmul may be keys or gradients instead.

    With `dynamic=True` the widths of an input are symbolic too, but then so are all its sizes, and the rows of x.
    """
    rows, varies = shape(x)[0], [not same(size, hint(size)) for size in shape(weight)]
    is_own = not any(is_data_dependent(size) or same(size, rows) for size in shape(weight))
    if any(varies) and not (all(varies) and is_own and not same(rows, hint(rows)) and is_parameter(weight)):
        raise DeclinedError("the weight's size may be a length, and each new one would need a compilation")


@dataclasses.dataclass(frozen=True)
class Columns:
    """`linear.result[..., span]`, with every row in its place."""

    linear: Linear
    span: range
    pinned: frozenset[Any]


def columns_of(value: Value, by_result: dict[Node, Linear]) -> Columns | None:
    """Following lanes is slow, so views that an earlier layer had too are not followed again."""
    node, form = value, []
    while node not in by_result:
        if not (kinds.is_view(node) or op_of(node) in kinds.CASTS | kinds.COPIES):
            return None
        form.append((node.target, layout(node.args), *node.kwargs.items()))
        node = source(node)
    known, key = memo.table(columns_of), (layout(value), *form)
    if key not in known:
        known[key] = _follow(value, node)
    return known[key] and Columns(by_result[node], *known[key])  # type: ignore[index]


def _follow(value: Value, result: Value) -> tuple[range, frozenset[Any]] | None:
    try:
        read = start = Read.of(value, 1)
        while read.node is not result:
            (read,) = step(read)
    except (UntraceableError, ValueError):
        return None
    rows, lanes = read.digits[:-1], next(reversed(read.digits), None)
    in_place = rows == start.digits[:-1] and count(shape(result)[:-1]) == count(shape(value)[:-1])
    if not in_place or not isinstance(lanes, Lanes) or lanes.size != hint(shape(result)[-1]):
        return None
    is_one_of_many = lanes.is_constant and lanes.size > 1  # its span does not say which column it is
    return (read.span, read.pinned) if read.span and not is_one_of_many else None
