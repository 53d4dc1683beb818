"""The built-in families, and the passes that find and merge them."""

from fusewright.passes import (
    a8w8,
    adaln,
    all_to_all,
    dual_all_reduce,
    glu,
    linear_gelu,
    merge_norm,
    merge_quantize,
    merge_rope,
    projections,
    quantize,
    residual_gate,
    rope,
)

# The order matters: `a + b * c` is also half of a rotation and the tail of a norm, and a scale is also a modulation.
_ARITHMETIC = (a8w8, quantize, rope, glu, adaln, residual_gate, linear_gelu, projections)

FAMILIES: tuple[str, ...] = ("rope", "glu", "adaln", "residual_gate", "a8w8", "quantize", "linear_gelu", "projections")
FAMILIES += ("dual_all_reduce", "all_to_all")
RECOGNISERS = tuple(family.recognise for family in _ARITHMETIC)
MERGES = (a8w8.merge, projections.merge, merge_rope.merge, merge_quantize.merge, merge_norm.merge)
COLLECTIVE_RECOGNISERS = (dual_all_reduce.recognise, all_to_all.recognise)
