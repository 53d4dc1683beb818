"""Reads arithmetic as polynomials, so that operand order, grouping and spelling drop out."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusewright.common import private_torch
from fusewright.ops.stages.operands import FLOATS
from fusewright.passes.graph import kinds, memo
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import argument, aten, dtype, example, is_tensor, op_of, prims, source

Monomial = frozenset[tuple[Any, float]]  # atoms and their powers
Polynomial = dict[Monomial, float]

ONE: Monomial = frozenset()
SUMS = {aten.add, aten.sub, aten.rsub, aten.addcmul, private_torch.fma}
_MAX_DEPTH, _MAX_TERMS = 12, 64
_MAX_GAIN = 2.0**40
_STAYS_ON_ITS_DEVICE = kinds.COPIES | kinds.EXPANDS | {prims.convert_element_type}
_POWERS = {aten.square: 2.0, aten.reciprocal: -1.0, aten.sqrt: 0.5, aten.rsqrt: -0.5}


class Term(NamedTuple):
    coefficient: float
    factors: tuple[tuple[Node, float], ...]


@memo.per_node
def is_float(value: Any) -> bool:
    return is_tensor(value) and dtype(value) in FLOATS


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of one dtype is a value of the other."""
    return wide == narrow or wide.itemsize > narrow.itemsize


def number(value: Any) -> float | None:
    """A constant, whether it is a Python number or a filled tensor."""
    if isinstance(value, (int, float)):
        return float(value) if math.isfinite(value) else None
    if op_of(value) in kinds.FILLS:
        position = {aten.full: 1, aten.full_like: 1, aten.scalar_tensor: 0}.get(op_of(value))
        fill = 0.0 if position is None else number(argument(value, position, "fill_value"))
        return None if fill is None else _as_stored(fill, dtype(value))
    return None


def _as_stored(fill: float, kind: torch.dtype) -> float | None:
    """A tensor rounds its fill value."""
    if kind == torch.float32 and abs(fill) <= torch.finfo(kind).max:
        return float(struct.unpack("f", struct.pack("f", fill))[0])
    is_exact = fill in (0, 1) or (kind in FLOATS and fill in (0.5, -1, 2)) or kind in (torch.float64, torch.complex128)
    return fill if is_exact or (kind in (torch.int32, torch.int64) and fill.is_integer()) else None


@memo.per_node
def terms(node: Node) -> list[Term] | None:
    """One arithmetic op as a sum of products of its operands."""
    op, args = op_of(node), node.args
    if op in (aten.add, aten.sub, aten.rsub):
        left, right = (args[1], args[0]) if op is aten.rsub else args[:2]
        sign = 1 if op is aten.add else -1
        found = [[(left, 1)], [(sign, 1), (argument(node, 2, "alpha", 1), 1), (right, 1)]]
    elif op is aten.addcmul:
        found = [[(args[0], 1)], [(argument(node, 3, "value", 1), 1), (args[1], 1), (args[2], 1)]]
    elif op is private_torch.fma:
        found = [[(args[0], 1), (args[1], 1)], [(args[2], 1)]]
    elif op is aten.mul:
        found = [[(args[0], 1), (args[1], 1)]]
    elif op in (aten.div, aten.true_divide) and node.kwargs.get("rounding_mode") is None:
        found = [[(args[0], 1), (args[1], -1)]]
    elif op is aten.neg:
        found = [[(-1, 1), (args[0], 1)]]
    elif op in _POWERS or (op is aten.pow and number(args[1])):
        found = [[(args[0], _POWERS.get(op) or number(args[1]))]]  # type: ignore[list-item]
    else:
        return None
    products = [_term(factors) for factors in found]
    return None if None in products else [term for term in products if term and (term.coefficient or term.factors)]


def is_moderate(gain: float) -> bool:
    """Whether a constant factor may be moved. Another is there to overflow or underflow, and where it stands counts."""
    return 1 / _MAX_GAIN <= abs(gain) <= _MAX_GAIN


def _term(factors: Iterable[tuple[Any, Any]]) -> Term | None:
    coefficient, nodes = 1.0, []
    for factor, power in factors:
        constant = number(factor)
        if constant is None and isinstance(factor, Node):
            nodes.append((factor, float(power)))
        elif constant is not None and (power == 1 or _can_raise(constant, power)):
            coefficient *= constant**power
        else:
            return None
    return Term(coefficient, tuple(nodes)) if not nodes or not coefficient or is_moderate(coefficient) else None


def _can_raise(constant: float, power: float) -> bool:
    is_real = constant > 0 or (constant < 0 and float(power).is_integer())
    return is_real and abs(power * math.log(abs(constant))) <= math.log(_MAX_GAIN)


def _alias_of(node: Node, rounding: bool) -> Node | None:
    """The input whose values a node repeats: through a copy, a broadcast, a cast or `x * 1`."""
    op = op_of(node)
    if op in kinds.COPIES or op in kinds.EXPANDS or op in kinds.CASTS:
        inner = source(node)
    elif (found := terms(node)) and len(found) == 1 and found[0].coefficient == 1 and len(found[0].factors) == 1:
        inner = found[0].factors[0][0] if found[0].factors[0][1] == 1 else None
    else:
        return None
    if not (is_float(node) and is_float(inner)):
        return None
    outer_value, inner_value = example(node), example(inner)
    if op not in _STAYS_ON_ITS_DEVICE and outer_value.device != inner_value.device:
        return None
    if rounding:
        return inner
    # Stop at float64, which ops compute in only if an operand has it, and at a copy that makes rows contiguous.
    exact = holds(outer_value.dtype, inner_value.dtype) and (
        dtype(node) != torch.float64 or dtype(inner) == dtype(node)
    )
    return inner if exact and (op not in kinds.COPIES or lanes_are_dense(inner_value)) else None


def lanes_are_dense(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 0 or (isinstance(tensor.stride(-1), int) and tensor.stride(-1) <= 1)


@memo.per_node
def stored(node: Node) -> Node:
    """The node to read for a value: the same numbers, before any widening, copy or broadcast."""
    while inner := _alias_of(node, rounding=False):
        node = inner
    return node


@memo.per_node
def computed(node: Node) -> Node:
    """The node that computes a value, before any cast. Whoever skips a rounding must check that it may."""
    while inner := _alias_of(node, rounding=True):
        node = inner
    return node


def is_kept_in(node: Node, precision: torch.dtype) -> bool:
    """Whether nothing from `computed(node)` to the node rounds below a precision."""
    step: Node | None = node
    while step and holds(dtype(step), precision):
        step = _alias_of(step, rounding=True)
    return step is None


def expand(node: Node, opens: Callable[[Node], bool], facts: GraphFacts, depth: int = _MAX_DEPTH) -> Polynomial:
    """Multiplies out the nodes that `opens` accepts. Every other value is an atom.

    `opens` sees a node as it is used, with any casts after its arithmetic, which opening it skips.
    """
    inner = computed(node)
    found = terms(inner) if depth and is_float(inner) and opens(node) else None
    shut = {monomial(facts.canonical(stored(node))): 1.0}
    total: Polynomial = {}
    for term in found or ():
        product = {ONE: term.coefficient}
        for factor, power in term.factors:
            whole = {frozenset({(facts.canonical(stored(factor)), power)}): 1.0}
            product = multiply(product, raised(expand(factor, opens, facts, depth - 1), power) or whole)
        total = add(total, product)
    return shut if found is None or len(total) > _MAX_TERMS else total


def raised(base: Polynomial, power: float) -> Polynomial | None:
    """A whole power of one product, or else None."""
    if power == 1:
        return base
    (atoms, coefficient), *others = base.items() or [(ONE, 0.0)]
    if others or not float(power).is_integer() or not _can_raise(coefficient, power):
        return None
    return {frozenset((atom, _exact(atom, own, own * power)) for atom, own in atoms): coefficient**power}


def monomial(*atoms: Node | None) -> Monomial:
    return frozenset([(atom, float(atoms.count(atom))) for atom in atoms if atom is not None])


def add(left: Polynomial, right: Polynomial) -> Polynomial:
    """Nothing cancels, because `2 * inf - inf` is not `inf`. Such a term gets the coefficient NaN."""
    total = dict(left)
    for atoms, coefficient in right.items():
        so_far = total.get(atoms, 0.0)
        total[atoms] = math.nan if atoms and so_far * coefficient < 0 else so_far + coefficient
    return total


def multiply(left: Polynomial, right: Polynomial) -> Polynomial:
    """Nothing cancels, because `0 * 0 / 0` is not 0. Such an atom gets the power NaN."""
    total: Polynomial = {}
    for (first, a), (second, b) in itertools.product(left.items(), right.items()):
        powers = dict(first)
        for atom, power in second:
            if (so_far := powers.get(atom)) is not None:
                power = math.nan if so_far * power < 0 else _exact(atom, so_far, _exact(atom, power, so_far + power))
            powers[atom] = power
        total = add(total, {frozenset(powers.items()): a * b})
    return total


def _exact(atom: Any, before: float, after: float) -> float:
    """A root cannot be undone, as it is NaN below zero, unless it is the root of a variance or of a sum of squares."""
    if before.is_integer() or op_of(atom) is aten.var:
        return after
    if op_of(atom) in (aten.sum, aten.mean):
        match terms(computed(source(atom))):
            case [Term(1.0, ((_, 2.0),))]:
                return after
    return math.nan


def close(left: float, right: float, precision: torch.dtype) -> bool:
    """Equal to the digits that a chain in this dtype computes with."""
    return math.isclose(left, right, rel_tol=1e-15 if precision == torch.float64 else 2e-7)


def equal(left: Polynomial, right: Polynomial, precision: torch.dtype) -> bool:
    return left.keys() == right.keys() and all(close(left[atoms], right[atoms], precision) for atoms in left)


def split_offset(node: Node) -> tuple[float, Node] | None:
    """Reads `constant + x`, for a floating-point x."""
    match terms(node):
        case [Term(offset, ()), Term(1.0, ((x, 1.0),))] | [Term(1.0, ((x, 1.0),)), Term(offset, ())]:
            return (offset, x) if is_float(x) else None
    return None
