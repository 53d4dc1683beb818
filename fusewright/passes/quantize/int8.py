"""Symmetric int8 quantisation of each row: `clamp(round(x / scale))`, with `scale = max(amax(|x|) / divisor, min)`."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable

import torch
from torch.fx import Node

from fusewright.common.sizes import count
from fusewright.ops.stages.operands import working_dtype
from fusewright.ops.stages.quantize import Quantize, RowScale
from fusewright.passes.algebra.activations import clamp_bounds
from fusewright.passes.algebra.arithmetic import holds, is_float
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import Value, aten, call, dtype, example, shape, source, widened
from fusewright.passes.quantize.quantizers import (
    OTHER_SCALE,
    Quantized,
    check_can_be_one_tensor,
    is_used_outside,
    quotient_at,
)
from fusewright.passes.quantize.row_scales import Power, as_magnitude, as_power, unwrapped
from fusewright.passes.rewriting.region import DeclinedError, between
from fusewright.passes.sites.match import Output


class Int8(Quantized):
    """Each of its scales is a power of the op's."""

    stage: Quantize

    @property
    def kind(self) -> Hashable:
        return self.stage.scale.dtype

    def scale_outputs(self, facts: GraphFacts) -> list[Output]:
        for wanted in dict.fromkeys(power._replace(base=self.x) for power in self.scales.values()):
            check_can_be_one_tensor([node for node, power in self.scales.items() if _is(power, wanted)], facts)
        derived = {node: functools.partial(_raised, wanted=power) for node, power in self.scales.items()}
        return [Output(self.stage.scale, [*derived], False, derived)]


def _is(left: Power, right: Power) -> bool:
    return left.power == right.power and math.isclose(left.gain, right.gain)


def _raised(scale: Value, wanted: Power) -> Value:
    if wanted.power != 1:
        scale = call(aten.reciprocal.default, widened(scale))
    return scale if math.isclose(wanted.gain, 1) else call(aten.mul.Tensor, widened(scale), wanted.gain)


def read(root: Node, facts: GraphFacts) -> Int8 | None:
    if (rounding := _rounding(source(root))) is None or (quotient := quotient_at(rounding[0], root)) is None:
        return None
    factor, (_, low, high) = as_power(quotient.per_row), rounding
    magnitude = as_magnitude(factor.base, facts)
    if magnitude is None or factor.power * quotient.power != -1:
        raise DeclinedError(OTHER_SCALE)
    if (values := quotient.of_rows(x := magnitude.x, root, facts)) is None:
        return None
    if (gain := values[0] * factor.gain**quotient.power) <= 0:  # the op's scale is `factor.base / gain`
        return None
    divisor = gain / magnitude.gain
    if (low < -128 and divisor > 128) or (high > 127 and divisor > 127):
        raise DeclinedError("its values can overflow int8")

    inside = between([x, values[1]], [], [root], facts)
    scales, scale_dtype = _scales(x, inside, Power(1 / gain, factor.base, 1.0), facts)
    scale = RowScale(x, divisor, magnitude.least / gain, scale_dtype)
    stage = Quantize(x, scale, int(max(low, -128)), int(min(high, 127)), dtype(root))
    return Int8(root, x, stage, inside, scales, quotient.precision)


def _rounding(node: Node) -> tuple[Node, float, float] | None:
    """Reads a rounding and clamps to whole numbers, in any order."""
    low, high, is_rounded = -math.inf, math.inf, False
    while is_float(node):
        node = unwrapped(node)
        if (bounds := clamp_bounds(node)) and all(bound is None or bound.is_integer() for bound in bounds):
            low = max(low, -math.inf if bounds[0] is None else bounds[0])
            high = min(high, math.inf if bounds[1] is None else bounds[1])
        elif node.target is aten.round.default:
            is_rounded = True
        else:
            return (node, low, high) if is_rounded and low <= 0 < high else None
        node = source(node)
    return None


def _scales(x: Node, inside: set[Node], scale: Power, facts: GraphFacts) -> tuple[dict[Node, Power], torch.dtype]:
    """The powers of the op's scale that are used outside the chain, and the dtype that the op rounds its scale to."""
    powers, rows = {}, count(shape(x)[:-1])
    for node in filter(is_float, sorted(inside)):
        if count(shape(node)) == rows and (own := as_power(node)).base is scale.base:
            powers[node] = own._replace(gain=own.gain / scale.gain**own.power)
    used = [node for node in powers if is_used_outside(node, inside)]
    plain = [node for node, own in powers.items() if _is(own, Power(1.0, scale.base, 1.0))]
    coarse = {node for node in filter(is_float, inside) if not holds(dtype(node), dtype(x))}

    kept = [node for node in plain if node in coarse] or [node for node in plain if node in used]
    working = working_dtype(example(x))
    scale_dtype = dtype(kept[0]) if kept else working
    if not holds(scale_dtype, working):  # what precedes a rounding cannot be had from its result
        used = [node for node in used if node >= kept[0]]
    for node in used if coarse else ():
        skipped = (coarse - set(plain)) & between([x], [], [node], facts)
        if not all(holds(dtype(step), dtype(node)) for step in skipped):
            raise DeclinedError("its scale is rounded on the way, below the precision of its input and its result")
    return {node: powers[node] for node in used}, scale_dtype
