"""Whether a chain with matmuls beats the vendor's matmuls and Inductor's code after them.

Stock Inductor has a matmul's operands and result in memory too, so no fusion with a neighbour is lost. The bounds are
from the measurements in docs/kernels.md.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusewright.common.sizes import Size, count, hint, may_be_within, same
from fusewright.ops.definition.definition import Call
from fusewright.ops.stages.linear import LinearOfParts, Matmul, WideLinear
from fusewright.passes.matmul.linear_gelu import IN_A_TEMPLATE, inductor_writes_matmuls
from fusewright.passes.rewriting.neighbours import Surroundings
from fusewright.policy.costs import NEIGHBOURS, UNALIGNED, VECTOR_BYTES, Saving, has_rival_timings
from fusewright.policy.interface import Bound, Gain, Refusal, provided_at_most

_FEW_ROWS_ALONE, FEW_ROWS, _FEW_ROWS_IF_SMALL, _SMALL_BYTES = 32, 64, 128, 32 << 20
_EPILOGUE_ROWS, _EPILOGUE_DEPTH = 16, 5120

UNMEASURED = "the kernel has not been timed against the vendor's matmul on this GPU"


def as_a_kernel(call: Call, around: Surroundings) -> Gain | Refusal:
    x, weights = _operands(call)
    are_floats, is_wide = weights[0].is_floating_point(), any(isinstance(own, WideLinear) for own in call.chain.stages)
    may_be_transposed = are_floats and not is_wide
    if not all(has_whole_vectors(own) or (may_be_transposed and has_whole_vectors(own.T)) for own in weights):
        return Refusal(UNALIGNED)
    if isinstance(x, Tensor) and not has_whole_vectors(x):
        return Refusal(UNALIGNED)
    if not has_rival_timings(call.device) or not (are_floats or call.op.is_named):
        return Refusal(UNMEASURED)
    if not are_floats:
        return Gain(saving(call, around).microseconds)
    if weights[0].element_size() != 2:
        return Refusal("in float32 the vendor's matmul is faster")
    if not isinstance(x, Tensor) and not (same(x.shape[0], 1) and all(map(has_whole_vectors, weights))):
        return Refusal("the norm would need a launch of its own, and Inductor's is as fast")
    return _with_few_rows(x.shape[0], weights, saving(call, around).microseconds, around)


def _with_few_rows(rows: Size, weights: Sequence[Tensor], gain: float, around: Surroundings) -> Gain | Refusal:
    """Every site of a dynamic graph has the same guard, so that more rows cost one compilation and not several."""
    are_small = sum(count(weight.shape) for weight in weights) * 2 <= _SMALL_BYTES
    most = _FEW_ROWS_ALONE if len(weights) == 1 else _FEW_ROWS_IF_SMALL if are_small else FEW_ROWS
    is_dynamic = hint(rows) <= most and may_be_within(rows, most + 1, None)
    return provided_at_most(rows, FEW_ROWS if is_dynamic else most, "rows", gain, may_guard=not around.is_a_prompt)


def few_tokens(call: Call, around: Surroundings) -> Bound | None:
    x, weights = _operands(call)
    return Bound(x.shape[0], FEW_ROWS, "rows") if call.chain.skeleton and weights[0].is_floating_point() else None


def as_an_epilogue(call: Call, around: Surroundings) -> Gain | Refusal:
    x, (weight, *_) = _operands(call)
    rows, (columns, depth), widths = count(x.shape[:-1]), map(hint, weight.shape), _widths_of_parts(call)
    if (around.extra_bytes and not widths) or saving(call, around).bytes < 0:
        return Refusal(NEIGHBOURS)
    if inductor_writes_matmuls():
        return Refusal(IN_A_TEMPLATE)
    if any(size * x.element_size() % VECTOR_BYTES for size in (columns, depth, *widths)):
        return Refusal(UNALIGNED)
    if rows < _EPILOGUE_ROWS or depth > _EPILOGUE_DEPTH or not has_rival_timings(x.device):
        return Refusal("the epilogue is not known to be faster at this size on this GPU")
    return Gain(saving(call, around).microseconds)


def saving(call: Call, around: Surroundings) -> Saving:
    """Products with work after them are no longer written and read back, and that work needs no launch."""
    x, weights = _operands(call)
    if widths := _widths_of_parts(call):  # each further matmul reads and writes the sum
        activated, summed = (hint(weight.shape[0]) for weight in weights)
        return Saving(
            2 * count(x.shape[:-1]) * (activated - (len(widths) - 1) * summed) * x.element_size(), 2 - len(widths)
        )
    normed = not isinstance(x, Tensor) and count(x.shape[:-1]) == 1
    if all(isinstance(output.value, Matmul) and output.value.is_bare for output in call.chain.outputs):
        return Saving(0, len(weights) - 1 + normed)
    products = count(x.shape[:-1]) * sum(hint(weight.shape[0]) for weight in weights)
    return Saving(
        2 * products * (weights[0].element_size() if weights[0].is_floating_point() else 4), len(weights) + normed
    )


def _widths_of_parts(call: Call) -> list[int]:
    last, described = call.chain.outputs[0].value, call.chain.described
    return [hint(described.get(x, x).shape[-1]) for x in last.x] if isinstance(last, LinearOfParts) else []


def _operands(call: Call) -> tuple[Any, list[Tensor]]:
    """x, or what it is like if a prologue computes it, and the weights."""
    layers = [stage for stage in call.chain.stages if isinstance(stage, Matmul)]
    return call.chain.described.get(layers[0].x) or layers[0].x, [layer.weight for layer in layers]


def has_whole_vectors(matrix: Tensor) -> bool:
    steps = matrix.shape[-1], matrix.stride(0), matrix.storage_offset()
    return hint(matrix.stride(-1)) == 1 and all(hint(n) * matrix.element_size() % VECTOR_BYTES == 0 for n in steps)
