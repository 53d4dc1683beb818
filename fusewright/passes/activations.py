"""Names a function of one tensor by its values, so that every way to write an activation is the same one.

Only smooth ops are evaluated, and ReLU of the variable itself. Two such formulas that agree at all the probes are,
for any formula that a model holds, the same function.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusewright._sizes import count
from fusewright.passes import kinds, memo
from fusewright.passes.arithmetic import is_float, number, stored, terms
from fusewright.passes.facts import GraphFacts
from fusewright.passes.values import argument, aten, op_of, shape, source

# A small offset shows at 0 and in the far tail, and a steep slope just beside 0.
PROBES = (-40.0, -11.0, -6.1, -3.7, -1.4, -0.8, -0.05, -1e-4, -1e-9, 0.0, 1e-4, 0.4, 1.0, 1.7, 2.9, 4.3, 7.1, 12.0)
_TOLERANCE = 1e-6  # relative; lets constants be cut off at float32's digits
_FLOAT64_TOLERANCE = 1e-13
_CANCELLATION = 1e-15  # what a tail such as `1 + tanh(x)` loses when it is evaluated here
_MAX_DEPTH = 12
_TRANSPARENT = kinds.CASTS | kinds.COPIES | kinds.RESHAPES


def _exp(x: float) -> float:
    return math.exp(x) if x < 700 else math.inf


def _sigmoid(x: float) -> float:
    return 1 / (1 + _exp(-x))


_KNOWN: dict[str, Callable[[float], float]] = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "sigmoid": _sigmoid,
    "tanh": math.tanh,
    "relu": lambda x: max(x, 0.0),
    "relu2": lambda x: max(x, 0.0) ** 2,
}
_SMOOTH: dict[Any, Callable[[float], float]] = {aten.exp: _exp, aten.erf: math.erf, aten.erfc: math.erfc}
_SMOOTH |= {aten.tanh: math.tanh, aten.sigmoid: _sigmoid, aten.silu: _KNOWN["silu"]}


class Activation(NamedTuple):
    name: str
    slope: float
    gain: float  # the formula is this multiple of the activation


@memo.per_node
def nonlinearity(node: Node) -> Callable[[float], float] | None:
    op = op_of(node)
    if op is aten.gelu:
        return _KNOWN["gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu"]
    if op is aten.relu or (op in (aten.clamp_min, aten.clamp) and clamp_bounds(node) == (0, None)):
        return _KNOWN["relu"]
    return _SMOOTH.get(op)


def clamp_bounds(node: Any) -> tuple[float | None, float | None] | None:
    """A clamp's constant bounds, each None if it has none on that side."""
    if op_of(node) is aten.clamp:
        given = argument(node, 1, "min"), argument(node, 2, "max")
    elif op_of(node) in (aten.clamp_min, aten.clamp_max):
        given = (node.args[1], None) if op_of(node) is aten.clamp_min else (None, node.args[1])
    else:
        return None
    low, high = map(number, given)
    return (low, high) if [low is None, high is None] == [bound is None for bound in given] else None


@memo.per_node
def operands(node: Node) -> list[Node]:
    """The inputs of an op that can be evaluated at the probes."""
    if nonlinearity(node) or op_of(node) in _TRANSPARENT:
        return [source(node)]
    return [factor for term in terms(node) or () for factor, _ in term.factors]


class FunctionsOf:
    """Evaluates nodes that depend on one variable alone."""

    def __init__(self, variable: Node, facts: GraphFacts) -> None:
        self._facts = facts
        self._values: dict[Node, Sequence[float] | None] = {variable: PROBES}

    def __call__(self, node: Node, depth: int = _MAX_DEPTH) -> Sequence[float] | None:
        node = self._facts.canonical(stored(node))
        if node not in self._values and depth:
            try:
                self._values[node] = self._evaluate(node, depth - 1) if is_float(node) else None
            except (ArithmeticError, ValueError):
                self._values[node] = None
        return self._values.get(node)

    def _evaluate(self, node: Node, depth: int) -> Sequence[float] | None:
        inputs = {}
        for operand in operands(node):
            if (values := self(operand, depth)) is None:
                return None
            inputs[operand] = values
        if not inputs or any(count(shape(operand)) != count(shape(node)) for operand in inputs):
            return None  # a broadcast mixes elements
        if (found := terms(node)) is not None:
            products = [product(term.coefficient, [(inputs[f], power) for f, power in term.factors]) for term in found]
            return [sum(at_probe) for at_probe in zip(*products, strict=True)]
        function, values = nonlinearity(node), inputs[source(node)]
        if function is _KNOWN["relu"] and tuple(values) != PROBES:
            return None  # its corner could lie beyond the probes
        return [function(value) for value in values] if function else values


def product(coefficient: float, factors: Sequence[tuple[Sequence[float], float]]) -> list[float]:
    result = [coefficient] * len(PROBES)
    for values, power in factors:
        result = [so_far * math.pow(value, power) for so_far, value in zip(result, values, strict=True)]
    return result


def identify(values: Sequence[float], precision: torch.dtype) -> Activation | None:
    return _identify(tuple(values), _FLOAT64_TOLERANCE if precision == torch.float64 else _TOLERANCE)


@functools.lru_cache(maxsize=64)
def _identify(values: tuple[float, ...], tolerance: float) -> Activation | None:
    at_one = values[PROBES.index(1.0)]
    options = [(name, 1.0, function) for name, function in _KNOWN.items()]
    if 0.5 < at_one < 1:  # x * sigmoid(slope * x) is sigmoid(slope) there
        slope = round(math.log(at_one / (1 - at_one)), 14)
        options.append(("silu", slope, lambda x: x * _sigmoid(slope * x)))
    for name, own_slope, function in options:
        gain = at_one / function(1.0)
        if gain and all(_agrees(value / gain, function, x, tolerance) for x, value in zip(PROBES, values, strict=True)):
            return Activation(name, own_slope, 1.0 if abs(gain - 1) <= tolerance else gain)
    return None


def _agrees(value: float, function: Callable[[float], float], x: float, tolerance: float) -> bool:
    """Allows a relative error in the function's value and in its argument."""
    exact = function(x)
    allowed = tolerance * abs(exact) + abs(function(x * (1 + tolerance)) - exact) + _CANCELLATION * abs(function(-x))
    return abs(value - exact) <= allowed


def looks_like_a_rectifier(values: Sequence[float]) -> bool:
    """Flat, and then about linear."""
    low, high = abs(values[PROBES.index(-11.0)]), abs(values[PROBES.index(12.0)])
    return low < 0.01 * high and 6 < high < 24
