"""Reads one pointwise node of the graph as a stage, op for op and with no algebra."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Node

from fusewright.common import private_torch
from fusewright.common.sizes import hint
from fusewright.ops.chains.chain import in_order, leaves_of
from fusewright.ops.stages.operands import listed
from fusewright.ops.stages.pointwise import OPERATIONS, ROUNDINGS, Pointwise
from fusewright.ops.stages.stage import Operand
from fusewright.passes.algebra.arithmetic import holds, number, stored
from fusewright.passes.graph import kinds, memo
from fusewright.passes.graph.values import Expr, Value, argument, aten, dtype, example, is_tensor, op_of, shape, source

_MAX_FLOAT32 = torch.finfo(torch.float32).max
_MAX_CONDITIONS = 4  # in one mask
_MASKS = ("lt", "le", "gt", "ge", "eq", "ne", "logical_and", "logical_or", "logical_not")
_OTHER_NAMES = {"true_divide": "div", "bitwise_and": "logical_and", "bitwise_or": "logical_or"}
_OTHER_NAMES |= {"bitwise_not": "logical_not"}


class _UnreadableError(Exception):
    pass


def stage_at(node: Node, precisions: Collection[torch.dtype]) -> Operand:
    """It computes in float32, so it keeps an explicit rounding, and any that is not to one of the `precisions`."""
    stage = unrounded(node)
    is_kept = op_of(node) in kinds.CASTS or dtype(node) not in (torch.float32, *precisions)
    return _of(ROUNDINGS[dtype(node)], stage) if is_kept else stage


def planned_product(value: Expr) -> Pointwise | None:
    """A recogniser leaves the factors that its stage has no room for as a product of their own."""
    if value.target is not aten.mul.Tensor or dtype(value) != torch.float32:
        return None
    try:
        return _of("mul", *(_operand(factor, value, depth=0) for factor in value.args))
    except _UnreadableError:
        return None


def is_readable(node: Node) -> bool:
    return unrounded(node) is not None


def masks_of(node: Node) -> list[Node]:
    """The boolean nodes that its stage computes too."""
    own = [item for item in node.all_input_nodes if is_tensor(item) and dtype(item) == torch.bool]
    return [*own, *(mask for item in own for mask in masks_of(item))]


@memo.per_node
def unrounded(node: Node) -> Operand | None:
    """For a cast that narrows, that is the node before it."""
    if node.op != "call_function" or not is_tensor(node) or dtype(node) not in ROUNDINGS:
        return None
    try:
        if op_of(node) in kinds.CASTS:
            inner = _operand(source(node), node, depth=0)
            return inner if isinstance(inner, Node) and not holds(dtype(node), dtype(inner)) else None
        stage = _arithmetic(node, _MAX_CONDITIONS)
    except _UnreadableError:
        return None
    # A filled tensor is read as a number, so it must not be what gives the result its shape.
    columns = itertools.zip_longest(*(reversed(shape(x)) for x in leaves_of(in_order([stage]))), fillvalue=1)
    return stage if [math.prod({*map(hint, sizes)}) for sizes in columns][::-1] == listed(shape(node)) else None


def _arithmetic(node: Node, depth: int) -> Operand:
    op, read = op_of(node), functools.partial(_operand, user=node, depth=depth)
    if not kinds.is_pointwise(node) or node.kwargs.get("rounding_mode"):
        raise _UnreadableError
    if dtype(node) == torch.bool and _name_of(op) not in _MASKS:
        raise _UnreadableError
    if op is private_torch.fma:
        return _of("add", _of("mul", *map(read, node.args[:2])), read(node.args[2]))
    if op in _SPELLED_OUT:
        return _SPELLED_OUT[op](node, read)
    name = _name_of(op)
    if name not in OPERATIONS or len(node.args) != OPERATIONS[name].arity or any(node.kwargs.values()):
        raise _UnreadableError
    if name.startswith("clamp") and isinstance(node.args[1], Node):  # a bound that is NaN would be ignored
        name = "maximum" if name == "clamp_min" else "minimum"
    operands = list(map(read, node.args))
    if name in ("eq", "ne") and not any(isinstance(item, float) for item in operands):
        raise _UnreadableError  # the gradient of a maximum finds it so, and needs the very bits that it had
    if dtype(node) == torch.bool:  # a comparison rounds a number or a scalar to the other operand's dtype
        if len({dtype(item) for item in node.all_input_nodes}) > 1:
            raise _UnreadableError
        operands = [_as_compared(item, node) if isinstance(item, float) else item for item in operands]
    return _of(name, *operands)


def _name_of(op: Any) -> str:
    return _OTHER_NAMES.get(op.__name__, op.__name__)


def _as_compared(constant: float, comparison: Node) -> float:
    is_exact_in_16_bits = (constant * 4).is_integer() and abs(constant) <= 64
    if is_exact_in_16_bits or all(dtype(item) == torch.float32 for item in comparison.all_input_nodes):
        return constant
    raise _UnreadableError


def _operand(value: Any, user: Value, depth: int) -> Operand:
    if (constant := number(value)) is not None and abs(constant) <= _MAX_FLOAT32 and not 0 < abs(constant) < 1e-37:
        return constant
    if is_tensor(value) and example(value).device == example(user).device:
        if dtype(value) in ROUNDINGS:
            return inner if op_of(value) in kinds.CASTS and (inner := stored(value)).op == "placeholder" else value
        if dtype(value) == torch.bool and depth and value.op == "call_function":
            return _arithmetic(value, depth - 1)
    raise _UnreadableError


def _of(operation: str, *inputs: Operand) -> Pointwise:
    if all(isinstance(item, float) for item in inputs):
        raise _UnreadableError
    return Pointwise(operation, inputs)


def _times(factor: Operand, value: Operand) -> Operand:
    if isinstance(factor, float) and isinstance(value, float):
        return factor * value
    return value if isinstance(factor, float) and factor == 1 else _of("mul", value, factor)


def _sum(node: Node, read: Callable[[Any], Operand]) -> Operand:
    left, right = map(read, node.args[1::-1] if op_of(node) is aten.rsub else node.args[:2])
    return _of("add" if op_of(node) is aten.add else "sub", left, _times(read(argument(node, 2, "alpha", 1)), right))


def _sum_of_a_product(node: Node, read: Callable[[Any], Operand]) -> Operand:
    addend, left, right = map(read, node.args[:3])
    return _of("add", addend, _of("mul", _times(read(argument(node, 3, "value", 1)), left), right))


def _power(node: Node, read: Callable[[Any], Operand]) -> Operand:
    base, exponent = map(read, node.args)
    names = {2.0: "square", 0.5: "sqrt", -0.5: "rsqrt", -1.0: "reciprocal"}
    if isinstance(exponent, float) and exponent == 3:
        return _of("mul", _of("square", base), base)
    if not isinstance(node.args[1], int | float) or exponent not in names:
        raise _UnreadableError
    return _of(names[exponent], base)


def _clamp(node: Node, read: Callable[[Any], Operand]) -> Operand:
    value = read(source(node))
    for place, bound, by_tensor in ((1, "min", "maximum"), (2, "max", "minimum")):
        if (limit := argument(node, place, bound)) is not None:
            value = _of(by_tensor if isinstance(limit, Node) else f"clamp_{bound}", value, read(limit))
    return value


def _gelu(node: Node, read: Callable[[Any], Operand]) -> Operand:
    return _of("gelu_tanh" if argument(node, 1, "approximate") == "tanh" else "gelu", read(source(node)))


_SPELLED_OUT = {aten.add: _sum, aten.sub: _sum, aten.rsub: _sum, aten.addcmul: _sum_of_a_product}
_SPELLED_OUT |= {aten.pow: _power, aten.clamp: _clamp, aten.gelu: _gelu}
