"""Reads attention that is two products around a softmax, as people write it and as SDPA's math back end decomposes."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from fusewright.common.sizes import Size, count, hint, same, same_shape
from fusewright.passes.algebra.arithmetic import Term, computed, is_float, terms
from fusewright.passes.algebra.axis_maps import AxisMap
from fusewright.passes.algebra.lanes import UntraceableError
from fusewright.passes.attention.readings import Reading, constant_in, factor_of, is_cast, scaled
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import (
    MAX_VIEWS,
    Value,
    argument,
    aten,
    call,
    dtype,
    example,
    named_arguments,
    op_of,
    shape,
    source,
    widened,
)
from fusewright.passes.matmul.products import Product, product_at
from fusewright.passes.rewriting.region import between

_MOST_STEPS = 16  # between the first product and the softmax
_REARRANGEMENTS = kinds.RESHAPES | kinds.PERMUTES | kinds.EXPANDS | kinds.COPIES


@dataclasses.dataclass(frozen=True)
class _Scores:
    """`product * scale`, or with a cap `cap * tanh(product * scale)`; and then the mask."""

    product: Product
    map: AxisMap
    scale: float = 1.0
    cap: float | None = None
    mask: Value | None = None
    replacing: float | None = None
    dynamic_scale: Node | None = None

    def times(self, factor: float) -> _Scores | None:
        is_plain = self.mask is self.cap is None
        if factor != 1 and not is_plain and (factor < 0 or self.replacing not in (None, -math.inf)):
            return None
        own = {"scale": self.scale * factor} if self.cap is None else {"cap": self.cap * factor}
        return dataclasses.replace(self, mask=self.mask and _times(self.mask, factor), **own)  # type: ignore[arg-type]


def _times(mask: Value, factor: float) -> Value:
    return mask if factor == 1 else call(aten.mul.Tensor, widened(mask), factor)


def read(node: Node, facts: GraphFacts) -> Reading | None:
    if (second := product_at(node)) is None:
        return None
    weights, rearranged = _unmoved(second.left)
    is_safe = op_of(weights) is aten._safe_softmax
    inner, seen = _under_its_guard(weights)
    if (softmax := _softmax_of(inner)) is None:
        return _near_miss(second, weights)
    each = [(_scores_at(logits, _MOST_STEPS), factor) for logits, factor in softmax]
    found = [scores and scores.times(factor) for scores, factor in each]
    if (scores := found[0]) is None or not all(other and _are_alike(scores, other, facts) for other in found):
        return _near_miss(second, weights)

    first, sizes = scores.product, shape(weights)
    reading = _reading(first, second, sizes, scores.mask)
    reading.scale = scores.scale * (scores.cap or 1)
    reading.options = {"soft_cap": scores.cap, "replacing": scores.replacing, "is_safe": is_safe or seen is not None}
    reading.options["dynamic_scale"] = scores.dynamic_scale
    reading.inside = between([first.node], [], [node], facts) - {node}
    is_in_order = scores.map.keeps_order and rearranged and same(sizes[-1], shape(first.node)[-1])
    if seen is not None and not any(seen is logits for logits, _ in softmax):
        return None
    if not is_in_order or hint(shape(second.left)[-1]) != hint(sizes[-1]):
        reading.objection = "its scores are reordered between the two products"
    elif not {*reading.inside, node}.issuperset(_readers(reading)):
        reading.objection = "its weights or scores are used elsewhere too"
    return reading


def _reading(first: Product, second: Product, sizes: Sequence[Size], mask: Value | None) -> Reading:
    rows = shape(first.node)[:-1]
    if len(sizes) < 2 or (same(rows[-1], 1) and not same(sizes[-2], 1)):  # a single token needs no axis
        sizes = *sizes[:-1], 1, sizes[-1]
        mask = call(aten.unsqueeze.default, mask, -2) if mask and shape(mask) else mask
    return Reading(
        second.node, [first.node, second.node], sizes, rows, first.left, first.right, second.right, True, mask
    )


def _readers(reading: Reading) -> list[Node]:
    return [user for own in (reading.starts[0], *reading.inside) for user in kinds.readers(own)]


def _unmoved(node: Any) -> tuple[Node, bool]:
    """The node behind views and casts, and whether those keep its elements in order."""
    path = [node]
    while len(path) <= MAX_VIEWS and (op_of(path[-1]) in _REARRANGEMENTS or is_cast(path[-1])):
        path.append(source(path[-1]))
    found = AxisMap.of(path[-1])
    try:
        for step in reversed(path[:-1]):
            found = found if is_cast(step) else found.moved(step)
    except UntraceableError:
        return path[-1], False
    return path[-1], found.keeps_order


def _under_its_guard(weights: Node) -> tuple[Node, Node | None]:
    """`where((scores == -inf).all(-1, keepdim=True), 0, softmax)`: the softmax and the scores."""
    if op_of(weights) is not aten.where or constant_in(weights.args[1]) != 0:
        return weights, None
    test: Any = weights.args[0]
    for op in (aten.logical_not, aten.any, aten.logical_not):
        if op_of(test) is not op or (op is aten.any and not _is_along_rows(test)):
            return weights, None
        test = source(test)
    is_hidden = op_of(test) is aten.isneginf or (op_of(test) is aten.eq and constant_in(test.args[1]) == -math.inf)
    return (weights.args[2], source(test)) if is_hidden else (weights, None)  # type: ignore[return-value]


def _softmax_of(weights: Any) -> list[tuple[Node, float]] | None:
    """Logits with their factor. Inductor may compute them in two ways, and choose by whether they are finite."""
    if op_of(weights) in kinds.SOFTMAXES:
        return [(source(weights), 1.0)] if weights.args[1] in (-1, len(shape(weights)) - 1) else None
    if (powers := _powers_of(weights)) is None:
        return None
    shifted = source(powers)
    found = list(map(_unshifted, shifted.args[1:] if op_of(shifted) is aten.where else [shifted]))
    return [own for own in found if own] if all(found) else None


def _powers_of(weights: Any) -> Node | None:
    """The exponentials that a node divides by their sum along each row."""
    if weights.target is not aten.div.Tensor or op_of(powers := source(weights)) is not aten.exp:
        return None
    total = weights.args[1]
    return powers if op_of(total) is aten.sum and source(total) is powers and _is_along_rows(total) else None


def _unshifted(node: Any) -> tuple[Node, float] | None:
    factor = factor_of(node)
    node = scaled(node) if factor else node
    match terms(node) if isinstance(node, Node) else None:
        case [Term(1.0, ((logits, 1.0),)), Term(-1.0, ((largest, 1.0),))] if op_of(largest) is aten.amax:
            is_shift = source(largest) is logits and _is_along_rows(largest) and (factor or 1) > 0
            return (logits, factor or 1.0) if is_shift else None
    return None


def _is_along_rows(reduction: Node) -> bool:
    axes = argument(reduction, 1, "dim")
    is_last = (axes if isinstance(axes, list) else [axes]) in ([-1], [len(shape(reduction)) - 1])
    return is_last and bool(argument(reduction, 2, "keepdim"))


def _scores_at(node: Any, steps: int) -> _Scores | None:
    if not steps or not isinstance(node, Node) or not is_float(node):
        return None
    if product := product_at(node):
        return _Scores(product, AxisMap.of(node))
    if node.target is aten.baddbmm.default:
        addend, left, right, beta, alpha = named_arguments(node).values()
        if isinstance(beta, Node) or isinstance(alpha, Node):
            return None
        mask = _times(addend, beta) if beta else None
        return _Scores(Product(node, left, right), AxisMap.of(node), float(alpha), mask=mask)
    if is_cast(node):
        return _scores_at(source(node), steps - 1)
    if factor := factor_of(node):
        scores = _scores_at(scaled(node), steps - 1)
        return scores and scores.times(factor)
    if scalar := _scalar_factor(node):
        scores = _scores_at(scalar[0], steps - 1)
        is_first = scores and scores.cap is scores.mask is scores.dynamic_scale is None
        return dataclasses.replace(scores, dynamic_scale=scalar[1]) if scores and is_first else None
    if op_of(node) in _REARRANGEMENTS | {aten.tanh}:
        scores = _scores_at(source(node), steps - 1)
        return scores and _after(scores, node)
    for inner, operand, is_shown in _maskings(node):
        if is_float(inner) and same_shape(shape(inner), shape(node)) and (scores := _scores_at(inner, steps - 1)):
            return _masked(scores, node, operand, is_shown)
    return None


def _scalar_factor(node: Node) -> tuple[Node, Node] | None:
    """Under `dynamic=True`, a module's Python float becomes an input on the host."""
    for scores, factor in itertools.permutations(node.args) if node.target is aten.mul.Tensor else ():
        if isinstance(scores, Node) and isinstance(factor, Node) and is_float(factor) and not shape(factor):
            is_an_input = (given := computed(factor)).op == "placeholder" and example(given).device.type == "cpu"
            if is_an_input or example(factor).device == example(node).device:
                return scores, given if is_an_input else factor
    return None


def _after(scores: _Scores, node: Node) -> _Scores | None:
    """After a view, or a tanh."""
    if op_of(node) is aten.tanh:
        return dataclasses.replace(scores, cap=1.0) if scores.cap is None and scores.mask is None else None
    mask = scores.mask
    if mask is not None and op_of(node) not in kinds.COPIES:
        if op_of(node) not in kinds.RESHAPES:
            return None
        mask = call(aten.reshape.default, call(aten.expand.default, mask, list(shape(source(node)))), list(shape(node)))
    try:
        return dataclasses.replace(scores, map=scores.map.moved(node), mask=mask)
    except UntraceableError:
        return None


def _maskings(node: Any) -> list[tuple[Any, Any, tuple[Node, bool] | None]]:
    """Each way to read a node as scores with an addend, or with a fill and the condition under which they are shown."""
    if op_of(node) is aten.where:
        condition, left, right = node.args
        return [(left, right, (condition, True)), (right, left, (condition, False))]
    if op_of(node) is aten.masked_fill:
        return [(node.args[0], node.args[2], (node.args[1], False))]
    match terms(node):
        case [Term(1.0, ((left, 1.0),)), Term(factor, ((right, 1.0),))] if is_float(left) and is_float(right):
            return [(left, _times(right, factor), None), *[(right, left, None)] * (factor == 1)]
    return []


def _masked(scores: _Scores, node: Node, operand: Any, is_shown: tuple[Node, bool] | None) -> _Scores | None:
    if is_shown is None:
        if scores.replacing is not None or not is_float(operand) or example(operand).device != example(node).device:
            return None
        total = operand if scores.mask is None else call(aten.add.Tensor, widened(scores.mask), operand)
        return dataclasses.replace(scores, mask=total)
    if (fill := constant_in(operand, dtype(node))) is None or not fill < 0 or scores.replacing not in (None, fill):
        return None
    condition, when = is_shown
    how: dict[str, Any] = {"dtype": torch.promote_types(dtype(node), torch.float32), "device": example(node).device}
    shown = call(aten.full.default, [], 0.0, **how) if scores.mask is None else widened(scores.mask)
    hidden = call(aten.full.default, [], fill, **how)
    mask = call(aten.where.self, condition, *((shown, hidden) if when else (hidden, shown)))
    return dataclasses.replace(scores, mask=mask, replacing=fill)


def _are_alike(first: _Scores, second: _Scores, facts: GraphFacts) -> bool:
    def rest(scores: _Scores) -> Any:
        places = [digit.place for digit in scores.map.digits]
        return scores.product.node, scores.cap, facts.key([scores.mask, scores.dynamic_scale]), places

    return math.isclose(first.scale, second.scale) and rest(first) == rest(second)


def _near_miss(second: Product, weights: Node) -> Reading | None:
    """If the weights come from a softmax of a product after all, by steps that no stage has."""
    pending, seen, has_softmax = [(weights, False)], {weights}, False
    for node, is_under_a_softmax in itertools.islice(pending, 4 * _MOST_STEPS):
        if first := product_at(node):
            if has_softmax := is_under_a_softmax and count(shape(node)[:-1]) == count(shape(second.node)[:-1]):
                break
        elif kinds.is_fusible(node) or op_of(node) in kinds.SOFTMAXES:
            is_softmax = op_of(node) in kinds.SOFTMAXES or _powers_of(node) is not None
            earlier = [own for own in node.all_input_nodes if is_float(own) and own not in seen]
            pending += [(own, is_under_a_softmax or is_softmax) for own in earlier]
            seen.update(earlier)
    if not has_softmax or first is None:
        return None
    reading = _reading(first, second, shape(first.node), None)
    reading.objection = "between its two products is more than a scale, a soft cap, a mask and a softmax"
    return reading
