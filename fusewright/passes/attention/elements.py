"""Runs the nodes that make a tensor on one element whose index is a variable.

Wherever the element depends on a comparison, the run forks. It ends with regions that cover every index and every size,
and with the element in each: a number, a linear form, or None for any value at all.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from fusewright.common import private_torch
from fusewright.passes.attention import places
from fusewright.passes.attention.inequalities import ZERO, Linear, Region, within
from fusewright.passes.attention.places import Index
from fusewright.passes.attention.unknowns import Unknowns
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import (
    argument,
    aten,
    dtype,
    example,
    is_tensor,
    named_arguments,
    op_of,
    prims,
    shape,
    source,
)

Element: TypeAlias = Linear | float | None
Cases: TypeAlias = Iterator[tuple[Region, Element]]

_COMPARISONS = {aten.lt: operator.lt, aten.le: operator.le, aten.gt: operator.gt, aten.ge: operator.ge}
_COMPARISONS |= {aten.eq: operator.eq, aten.ne: operator.ne}
_DECIDED_BY = dict.fromkeys([aten.bitwise_and, aten.logical_and, aten.__and__], False)
_DECIDED_BY |= dict.fromkeys([aten.bitwise_or, aten.logical_or, aten.__or__], True)
_FILLED_WITH = dict.fromkeys([aten.zeros, aten.zeros_like, aten.new_zeros], 0)
_FILLED_WITH |= dict.fromkeys([aten.ones, aten.ones_like, aten.new_ones], 1)
_FILL_IS_AT = {aten.scalar_tensor: 0, aten.full: 1, aten.full_like: 1, aten.fill: 1, aten.new_full: 2}


class Elements:
    def __init__(self, facts: GraphFacts) -> None:
        self.unknowns, self._facts = Unknowns(), facts

    def at(self, value: Any, index: Index, region: Region) -> Cases:
        """A tensor is broadcast to the index."""
        if not is_tensor(value):
            return iter([(region, self._scalar(example(value)))])
        self.unknowns.spend(1)
        index = places.broadcast(index, shape(value))
        if self._facts.writes.touch(value):
            return self._as_stored(value, self._unknown(value, self.unknowns.fresh()), region)
        cases = self._followed(value, index, region)
        name = self._facts.canonical(value), tuple(index)
        return (
            case
            for part, element in cases or [(region, None)]
            for case in self._as_stored(
                value, self._unknown(value, self.unknowns.named(name)) if element is None else element, part
            )
        )

    def _followed(self, node: Node, index: Index, region: Region) -> Cases | None:
        op = op_of(node)
        if node.op != "call_function" or dtype(node).is_complex:
            return None
        if op is aten.lift_fresh_copy and source(node).op == "get_attr":
            return iter([(region, _literal(source(node)))])
        if op in _FILLED_WITH or op in _FILL_IS_AT:
            fill = _FILLED_WITH[op] if op in _FILLED_WITH else argument(node, _FILL_IS_AT[op], "fill_value")
            return self.at(fill, index, region)
        if (origins := places.origins(node, index, region, self.unknowns)) is not None:
            return (case for part, value, own in origins for case in self.at(value, own, part))
        if follow := _FOLLOWERS.get(op):
            return follow(self, node, index, region)
        return self._pointwise(node, index, region) if kinds.is_pointwise(node) or op is aten.floor_divide else None

    def _scalar(self, value: Any) -> Element:
        if isinstance(value, torch.SymInt):
            return self.unknowns.size(value)
        return value if isinstance(value, int | float) else None

    def _unknown(self, node: Node, variable: Linear) -> Element:
        return None if dtype(node).is_floating_point or dtype(node).is_complex else variable

    def _as_stored(self, node: Node, element: Element, region: Region) -> Cases:
        """In the node's dtype. A truth value is always a number, so the run forks on one that is not known."""
        if not isinstance(element, Linear):
            yield region, None if element is None else _converted(element, dtype(node))
        elif not element.terms:
            yield region, _converted(element.constant, dtype(node))
        elif dtype(node) == torch.bool:
            yield from self._compared(operator.ne, element, region)
        elif self._holds(dtype(node), element, region):
            yield region, element
        else:
            yield region, self._unknown(node, self.unknowns.fresh())

    def _holds(self, kind: torch.dtype, form: Linear, region: Region) -> bool:
        """Indices are taken not to overflow 32 bits, but a bfloat16 cannot count to 257."""
        if kind in (torch.int32, torch.int64, torch.float64):
            return True
        if kind.is_floating_point:
            low, high = -2 / torch.finfo(kind).eps, 2 / torch.finfo(kind).eps
        else:
            low, high = torch.iinfo(kind).min, torch.iinfo(kind).max
        return self.unknowns.least(form, region) >= low and -self.unknowns.least(-form, region) <= high

    def _compared(self, holds: Callable[[int, int], bool], difference: Linear, region: Region) -> Cases:
        below, at, above = (holds(sign, 0) for sign in (-1, 0, 1))
        for part, is_below in self.unknowns.by_sign(difference, region) if below != at else [(region, False)]:
            if is_below or at == above:
                yield part, below if is_below else at
            else:
                yield from (
                    (own, above if is_above else at) for own, is_above in self.unknowns.by_sign(-difference, part)
                )

    def _each(self, operands: Sequence[tuple[Any, Index]], region: Region) -> Iterator[tuple[Region, list[Element]]]:
        if not operands:
            yield region, []
            return
        for part, first in self.at(*operands[0], region):
            yield from ((own, [first, *others]) for own, others in self._each(operands[1:], part))

    def _pointwise(self, node: Node, index: Index, region: Region) -> Cases:
        operands = [(item, index) for item in node.args]
        decisive = _DECIDED_BY.get(op_of(node)) if dtype(node) == torch.bool else None
        for first_part, first in self.at(*operands[0], region):
            if decisive is not None and first is decisive:
                yield first_part, first
                continue
            for part, others in self._each(operands[1:], first_part):
                yield from self._applied(node, [first, *others], part)

    def _applied(self, node: Node, given: list[Element], region: Region) -> Cases:
        op, present = op_of(node), [item for item, own in zip(given, node.args, strict=True) if own is not None]
        if any(isinstance(item, Node) for item in node.kwargs.values()) or None in present:
            yield region, None
        elif not any(isinstance(item, Linear) for item in given):
            yield region, _computed(node, given)
        elif len(forms := [form for form in map(_linear, present) if form]) < len(present):
            yield region, None
        elif op in _COMPARISONS:
            kind = torch.result_type(*map(_stand_in, node.args))  # both sides are converted to it first
            is_exact = all(self._holds(kind, form, region) for form in forms) if kind != torch.bool else False
            yield from self._compared(_COMPARISONS[op], forms[0] - forms[1], region) if is_exact else [(region, None)]
        elif dtype(node) == torch.bool or not all(self._holds(dtype(node), form, region) for form in forms):
            yield region, None
        elif op in (aten.minimum, aten.clamp_max, aten.maximum, aten.clamp_min, aten.abs):
            first, second = forms if op is not aten.abs else (forms[0], -forms[0])
            for part, is_less in self.unknowns.by_sign(first - second, region):
                yield part, first if is_less == (op in (aten.minimum, aten.clamp_max)) else second
        else:
            yield region, self._arithmetic(node, *forms)

    def _arithmetic(self, node: Node, first: Linear, second: Linear = ZERO, *others: Linear) -> Element:
        op, is_plain = op_of(node), not others and node.kwargs.get("alpha", 1) == 1
        if op in (aten.add, aten.sub, aten.rsub, aten.neg) and is_plain:
            return first + second if op is aten.add else first - second if op is aten.sub else second - first
        if op is aten.mul and not (first.terms and second.terms):
            return first * second.constant if first.terms else second * first.constant
        divides = op in (aten.floor_divide, aten.remainder) or node.kwargs.get("rounding_mode") == "floor"
        if divides and not second.terms and second.constant > 0:
            quotient = self.unknowns.quotient(first, second.constant)
            return first - quotient * second.constant if op is aten.remainder else quotient
        return None

    def _chosen(self, node: Node, index: Index, region: Region) -> Cases:
        if op_of(node) is aten.where:
            test, if_true, if_false = node.args
        else:
            if_false, test, if_true = node.args
        for part, holds in self.at(test, index, region):
            yield from self.at(if_true if holds else if_false, index, part)

    def _put(self, node: Node, index: Index, region: Region) -> Cases:
        """`x[mask] = number`"""
        base, (test, *others), fill, accumulates = named_arguments(node).values()
        is_a_mask = not others and dtype(test) == torch.bool and len(shape(test)) == len(index)
        if not is_a_mask or shape(fill) or accumulates:
            return iter([(region, None)])
        return (
            case for part, own in self.at(test, index, region) for case in self.at(fill if own else base, index, part)
        )

    def _counted(self, node: Node, index: Index, region: Region) -> Cases:
        if op_of(node) is prims.iota:
            given = node.kwargs["start"], node.kwargs["step"]
        else:
            given = node.args[0] if len(node.args) > 1 else 0, argument(node, 2, "step", 1)
        start, step = (_linear(self._scalar(example(item))) for item in given)
        yield region, start + index[0] * step.constant if start and step and not step.terms else None

    def _indexed(self, node: Node, index: Index, region: Region) -> Cases:
        if (lookup := places.lookup(node, index)) is None:
            yield region, None
            return
        for part, picks in self._each(lookup.indices, region):
            own = list(lookup.place)
            for axis, pick in zip(lookup.axes, picks, strict=True):
                size, form = self.unknowns.size(shape(source(node))[axis]), _linear(pick)
                own[axis] = form if form and not self.unknowns.is_possible(part, -form - 1) else self.unknowns.fresh()
                part = (*part, *within(own[axis], size))  # or the graph fails
            yield from self.at(source(node), own, part)

    def _summed_up(self, node: Node, index: Index, region: Region) -> Cases:
        """A running sum, if all its terms but the first are one number."""
        if not index or node.kwargs.get("dtype") not in (None, torch.int32, torch.int64):
            return iter([(region, None)])
        axis, term = argument(node, 1, "dim") % len(index), self.unknowns.fresh()
        later = (*region, term - 1, index[axis] - term)
        steps = {step for _, step in self.at(source(node), places.replaced(index, axis, term), later)} or {0}
        if len(steps) > 1 or not (step := _linear(steps.pop())) or step.terms:
            return iter([(region, None)])
        firsts = self.at(source(node), places.replaced(index, axis, ZERO), region)
        return ((part, (form := _linear(first)) and form + index[axis] * step.constant) for part, first in firsts)

    def _any(self, node: Node, index: Index, region: Region) -> Cases:
        """Along one axis, as where a row that sees nothing is looked for. The first column or the diagonal may tell."""
        inner, axis, decisive = source(node), argument(node, 1, "dim"), op_of(node) is aten.any
        if isinstance(axis, int) and index and dtype(inner) == torch.bool:
            axis %= len(shape(inner))
            outer = index if len(index) == len(shape(inner)) else [*index[:axis], ZERO, *index[axis:]]
            size = self.unknowns.size(shape(inner)[axis])
            for witness in (ZERO, outer[axis - 1]):
                exists = not any(self.unknowns.is_possible(region, -side - 1) for side in within(witness, size))
                cases = self.at(inner, places.replaced(outer, axis, witness), region) if exists else ()
                if exists and all(element is decisive for _, element in cases):
                    return iter([(region, decisive)])
        return iter([(region, None)])


_FOLLOWERS: dict[Any, Callable[[Elements, Node, Index, Region], Cases]] = {
    **dict.fromkeys([aten.where, aten.masked_fill], Elements._chosen),
    **dict.fromkeys([prims.iota, aten.arange], Elements._counted),
    **dict.fromkeys([aten.index, aten._unsafe_index, aten.index_select, aten.gather], Elements._indexed),
    **dict.fromkeys([aten.any, aten.all], Elements._any),
    aten.index_put: Elements._put,
    aten.cumsum: Elements._summed_up,
}


def _linear(element: Element) -> Linear | None:
    if element is None or isinstance(element, Linear):
        return element
    return ZERO + int(element) if math.isfinite(element) and element == int(element) else None


def _literal(attribute: Node) -> Element:
    """`torch.tensor(0.0)` in the traced code."""
    owner = attribute.graph.owning_module
    with private_torch.disable_dispatch_modes():
        value = operator.attrgetter(str(attribute.target))(owner) if owner is not None else None
        return value.item() if type(value) is torch.Tensor and value.numel() == 1 and not value.is_meta else None


@functools.lru_cache(maxsize=256, typed=True)
def _converted(number: float, kind: torch.dtype) -> float:
    with private_torch.disable_dispatch_modes():
        exact = torch.float64 if isinstance(number, float) else torch.int64
        return torch.tensor(number, dtype=exact, device="cpu").to(kind).item()


def _stand_in(operand: Any, number: Any = 1) -> Any:
    """A real value that takes part in type promotion as the operand does."""
    if not is_tensor(operand):
        return float(number) if isinstance(operand, float) else number
    with private_torch.disable_dispatch_modes():
        return torch.tensor([number] if shape(operand) else number, dtype=dtype(operand), device="cpu")


def _computed(node: Node, numbers: Sequence[Any]) -> Element:
    assert callable(node.target)
    operands = [_stand_in(*pair) for pair in zip(node.args, numbers, strict=True)]
    try:
        with private_torch.disable_dispatch_modes():
            return node.target(*operands, **node.kwargs).item()
    except RuntimeError:  # a division by zero, in a region that may be empty
        return None
