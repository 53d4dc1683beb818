"""Gives a linear layer with its GELU to the layer that reads it as part of a cat, as in Flux's single blocks.

Alone it gains nothing, since Inductor computes the GELU while it copies. Together, nothing is copied.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch.fx import Node

from fusewright.common.sizes import hint, same, same_shape
from fusewright.ops.stages.linear import Linear, LinearGelu, LinearOfParts
from fusewright.passes.graph import kinds
from fusewright.passes.graph.values import aten, dtype, op_of, reshape, shape, source
from fusewright.passes.matmul.linear_layers import MOST_ROWS, linear_at
from fusewright.passes.merging import placement
from fusewright.passes.sites.match import Draft, Output

_COLUMNS_KEPT = kinds.RESHAPES | kinds.CASTS


def with_the_next_layer(first: Draft, owned: Collection[Node]) -> Draft | None:
    """Only in bfloat16: a part of the sum may overflow float16 where the whole does not."""
    if not isinstance(gelu := first.outputs[0].value, LinearGelu) or hint(first.shape[0]) <= MOST_ROWS:
        return None
    (root,) = first.outputs[0].roots
    *to_the_cat, cat = _way_on(root) or [root]
    if (copy := placement.cat_at(cat)) is None or (joined := copy.outputs[0].value).axis != -1:
        return None
    *to_the_layer, matmul = _way_on(cat) or [cat]
    layer = linear_at(matmul) if matmul.target in (aten.mm.default, aten.addmm.default) else None
    if layer is None or matmul in owned or layer.x is not to_the_layer[-1] or not layer.has_fixed_sizes:
        return None
    tensors = *joined.parts, *to_the_cat[1:], *to_the_layer, matmul
    is_whole = same_shape(shape(to_the_cat[-1])[-1:], first.shape[-1:]) and same(shape(layer.x)[-1], shape(cat)[-1])
    if layer.stage is not Linear or not is_whole or {*map(dtype, tensors)} != {torch.bfloat16}:
        return None
    if not all(same(shape(part)[-1], hint(shape(part)[-1])) for part in joined.parts):
        return None
    rows = shape(matmul)[0]
    parts = [gelu if own is to_the_cat[-1] else reshape(own, [rows, shape(own)[-1]]) for own in source(cat)]
    stage = LinearOfParts(tuple(parts), layer.weight, layer.bias if layer.result is matmul else None)
    passed = frozenset({*to_the_cat, *to_the_layer})
    output, starts = Output(stage, [matmul], takes_dtype=False), [*first.starts, matmul]
    return Draft([output], shape(matmul), first.matches, starts=starts, inside=first.inside | passed, absorbed=passed)


def _way_on(node: Node) -> list[Node]:
    """The node, the reshapes and casts that are each other's only use, and the reader of the last."""
    way = [node]
    while len(readers := kinds.readers(way[-1])) == 1:
        way += readers
        if op_of(way[-1]) not in _COLUMNS_KEPT:
            return way
    return []
