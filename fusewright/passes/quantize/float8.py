"""Float8 quantisation of each row: `clamp(x / scale)`, where the scale is a function of the row's largest magnitude.

The scale is read op for op, with each rounding, so that it has the recipe's bits.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from fusewright.common.sizes import count, same_shape
from fusewright.ops.stages.float8 import EXACT_IN_FLOAT64, Float8, Recipe, RowLargest, Step
from fusewright.passes.algebra.activations import clamp_bounds
from fusewright.passes.algebra.arithmetic import is_float, number, stored
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import aten, dtype, example, op_of, shape, source
from fusewright.passes.quantize.quantizers import (
    OTHER_SCALE,
    Quantized,
    Quotient,
    check_can_be_one_tensor,
    is_used_outside,
    quotient_at,
)
from fusewright.passes.quantize.row_scales import as_magnitude, unwrapped
from fusewright.passes.rewriting.region import DeclinedError, between
from fusewright.passes.sites.match import Output

Steps = tuple[Step, ...]

_MOST_NODES = 24  # of one recipe
_KEEPS_VALUES = kinds.CASTS | kinds.RESHAPES | kinds.COPIES
_FUNCTIONS = {aten.log2: "log2", aten.exp2: "exp2", aten.floor: "floor", aten.ceil: "ceil", aten.round: "round"}
_WITH_A_CONSTANT = {aten.mul: "mul", aten.add: "add", aten.maximum: "clamp_min", aten.minimum: "clamp_max"}


class InFloat8(Quantized):
    """Each of its scales has its steps from the row's largest magnitude."""

    stage: Float8

    def scale_outputs(self, facts: GraphFacts) -> list[Output]:
        equal, own = collections.defaultdict[Steps, list[Node]](list), self.stage.scale
        for node, steps in self.scales.items():
            equal[steps].append(node)
        for nodes in equal.values():
            check_can_be_one_tensor(nodes, facts)
        return [Output(own if steps == own.steps else Recipe(own.x, steps), equal[steps], False) for steps in equal]


def read(root: Node, facts: GraphFacts) -> InFloat8 | None:
    node, low, high = _clamped(source(root))
    if not is_float(node) or (quotient := quotient_at(node, root)) is None or not low <= 0 < high:
        return None
    largest = scale = stored(quotient.per_row)
    for _ in range(_MOST_NODES):
        if (step := _step_at(largest)) is None:
            break
        largest = step[0]
    magnitude = as_magnitude(largest, facts)
    if magnitude is None or (magnitude.gain, magnitude.least) != (1, 0) or abs(quotient.power) != 1:
        raise DeclinedError(OTHER_SCALE)
    if (values := quotient._replace(gain=1.0).of_rows(x := magnitude.x, root, facts)) is None:
        return None
    if any(_narrows(own) and dtype(own) != dtype(largest) for own in between([x], [], [largest], facts)):
        raise DeclinedError("its scale is taken from a rounded copy of its input")
    first: Step = "cast", None, min(dtype(x), dtype(largest), key=lambda own: own.itemsize)
    recipes = dict(_followers(largest, _then((first,), [("cast", None, dtype(largest))])))
    if scale not in recipes:
        raise DeclinedError(OTHER_SCALE)

    inside = between([x, values[1]], [], [root], facts)
    inside |= (followed := _up_to_their_use(recipes, inside))
    scales = {own: recipes[own] for own in sorted(followed) if is_used_outside(own, inside)}
    least, most = (None if math.isinf(bound) else bound for bound in (low, high))
    how = quotient.power < 0, values[0], least, most, quotient.gain, _rounding_before(root, quotient, facts)
    stage = Float8(x, Recipe(RowLargest(x), recipes[scale]), dtype(root), *how)
    return InFloat8(root, x, stage, inside, scales, quotient.precision)


def _rounding_before(root: Node, quotient: Quotient, facts: GraphFacts) -> torch.dtype | None:
    on_the_way = between([quotient.values], [quotient.per_row], [root], facts)
    narrow = {dtype(node) for node in filter(is_float, on_the_way) if dtype(node).itemsize == 2}
    if len(narrow) > 1:
        raise DeclinedError("its quotient is rounded to both 16-bit dtypes")
    return next(iter(narrow), None)


def _clamped(node: Node) -> tuple[Node, float, float]:
    low, high = -math.inf, math.inf
    while is_float(node) and (bounds := clamp_bounds(inner := unwrapped(node))):
        least, most = (
            usual if bound is None else bound for bound, usual in zip(bounds, (-math.inf, math.inf), strict=True)
        )
        node, low, high = source(inner), max(low, least), min(high, most)
    return node, low, high


def _narrows(node: Node) -> bool:
    return is_float(node) and op_of(node) in kinds.CASTS and dtype(node).itemsize <= dtype(source(node)).itemsize


def _followers(node: Node, steps: Steps, depth: int = _MOST_NODES) -> Iterator[tuple[Node, Steps]]:
    """The node, and all that steps lead to from it."""
    yield node, steps
    for user in node.users if depth else ():
        if (step := _step_at(user)) and step[0] is node and (step[1][0][0] != "exp2" or _is_whole(steps)):
            yield from _followers(user, _then(steps, step[1]), depth - 1)


def _is_whole(steps: Steps) -> bool:
    """A GPU's `exp2` is exact only for such a number."""
    return next((name for name, *_ in reversed(steps) if name != "cast"), None) in ("floor", "ceil", "round")


def _up_to_their_use(recipes: dict[Node, Steps], inside: set[Node]) -> set[Node]:
    """A step past the quotient's scale would cost Inductor a launch. A view there is left, since it costs nothing."""
    found: set[Node] = set()
    for node in sorted(recipes, reverse=True):
        is_a_step = op_of(node) not in kinds.RESHAPES | kinds.COPIES and dtype(node) != torch.float64
        if node in inside or is_a_step or not found.isdisjoint(node.users):
            found.add(node)
    return found


def _then(steps: Steps, more: list[Step]) -> Steps:
    return steps + tuple(step for step in more if step != ("cast", None, steps[-1][2]))


def _step_at(node: Node) -> tuple[Node, list[Step]] | None:
    """Its one operand, and what it does to that."""
    operands = [own for own in node.all_input_nodes if is_float(own) and number(own) is None]
    if node.op != "call_function" or not is_float(node) or len(operands) != 1:
        return None
    (x,) = operands
    if count(shape(x)) != count(shape(node)) or example(x).device != example(node).device:
        return None
    if op_of(node) in _KEEPS_VALUES:
        return (x, [("cast", None, dtype(node))]) if x is source(node) else None
    found = _arithmetic(node, x) if dtype(x) == dtype(node) and same_shape(shape(x), shape(node)) else []
    if not found or (dtype(node) == torch.float64 and not all(name in EXACT_IN_FLOAT64 for name, _ in found)):
        return None
    return x, [(name, constant, dtype(node)) for name, constant in found]


def _arithmetic(node: Node, x: Node) -> list[tuple[str, float | None]]:
    op, others = op_of(node), [own for own in node.args if own is not x]
    if bounds := clamp_bounds(node):
        return [pair for pair in zip(("clamp_min", "clamp_max"), bounds, strict=True) if pair[1] is not None]
    if any(value is not None for value in node.kwargs.values()) or len(node.args) != len(others) + 1:
        return []
    if not others:
        return [("over", 1.0)] if op is aten.reciprocal else [(_FUNCTIONS[op], None)] if op in _FUNCTIONS else []
    if len(others) > 1 or (constant := number(others[0])) is None or not _is_in_range(constant, node):
        return []
    if x is not source(node) and dtype(node).itemsize == 2 and not (math.frexp(constant)[0] * 256).is_integer():
        return []  # torch rounds a constant on the left to 16 bits
    if op in (aten.div, aten.true_divide):
        return [("over", constant) if x is not source(node) else _division(constant, others[0], node)]
    if op is aten.pow:
        return [("exp2", None)] if constant == 2 and x is not source(node) else []
    return [(_WITH_A_CONSTANT[op], constant)] if op in _WITH_A_CONSTANT else []


def _is_in_range(constant: float, node: Node) -> bool:
    return dtype(node) == torch.float64 or 2.0**-126 <= abs(constant) <= 2.0**126


def _division(constant: float, divisor: Any, node: Node) -> tuple[str, float]:
    """On a GPU, torch divides by a Python number by multiplying with its reciprocal."""
    if isinstance(divisor, Node) or example(node).device.type == "cpu" or not constant:
        return "div", constant
    return "mul", 1 / constant
