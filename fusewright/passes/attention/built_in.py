"""Reads a call to `scaled_dot_product_attention`, or to any of its fused back ends."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from fusewright.common.sizes import hint
from fusewright.passes.algebra.lanes import symbols
from fusewright.passes.attention.readings import Reading, constant_in, traced
from fusewright.passes.graph import kinds
from fusewright.passes.graph.values import Value, aten, dtype, is_tensor, named_arguments, op_of, shape

# So they give zeros for a row that is all `finfo.min`, where the others give the mean of the values.
_SCALE_BY_LOG2_E = {aten._scaled_dot_product_cudnn_attention, aten._scaled_dot_product_efficient_attention}
_HUGE = 1e38


def read(call: Node) -> Reading | None:
    if op_of(call) not in kinds.ATTENTIONS:
        return None
    given: dict[str, Any] = named_arguments(call)
    query, key, value = given["query"], given["key"], given["value"]
    outputs = [call] if is_tensor(call) else [user for user in call.users if user.target is operator.getitem]
    results = [output for output in outputs if output is call or output.args[1] == 0]
    if len(results) != 1 or not len(shape(query)) == len(shape(key)) == len(shape(value)):
        return None
    scores = *shape(results[0])[:-1], shape(key)[-2]
    reading = Reading(results[0], [call], scores, scores[:-1], query, key, value)
    reading.mask = given.get("attn_mask") or given.get("attn_bias")
    if op_of(call) in _SCALE_BY_LOG2_E and reading.mask and _may_be_huge(reading.mask):
        reading.options = {"overflows": True}
    if (scale := given["scale"]) is None:
        reading.scale, reading.pinned = max(hint(shape(query)[-1]), 1) ** -0.5, symbols(shape(query)[-1:])
    elif isinstance(scale, Node):
        reading.objection = "its scale is not a constant"
    else:
        reading.scale = float(scale)
    if given["dropout_p"]:
        reading.objection = "it has dropout"
    elif given["is_causal"]:
        reading.objection = "it is causal with no mask, and the back ends align that in different ways"
    elif any(output.users for output in outputs if output is not results[0]):
        reading.objection = "its softmax's statistics are used too, as by a backward pass"
    return reading


def overflows(call: Node, fill: float) -> bool:
    """Whether this call's back end makes an infinite bias of a finite one."""
    return op_of(call) in _SCALE_BY_LOG2_E and -fill * math.log2(math.e) > torch.finfo(torch.float32).max


def _may_be_huge(mask: Value) -> bool:
    base = traced(mask, ()).map.base
    fills = list(map(constant_in, base.args[1:])) if op_of(base) is aten.where else [None]
    return dtype(mask) != torch.float16 and any(fill is None or _HUGE < -fill < math.inf for fill in fills)
