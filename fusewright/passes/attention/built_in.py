"""Reads a call to `scaled_dot_product_attention`, or to any of its fused back ends."""

from __future__ import annotations

import operator
from typing import Any

from torch.fx import Node

from fusewright.common.sizes import hint
from fusewright.passes.algebra.lanes import symbols
from fusewright.passes.attention.readings import Reading
from fusewright.passes.graph import kinds
from fusewright.passes.graph.values import is_tensor, named_arguments, op_of, shape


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
