"""Puts the stages that a vendor's matmuls run into Inductor's graph."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from fusewright.common import private_torch
from fusewright.lowerings.inductor import in_place
from fusewright.ops.stages.linear import Accumulated, LinearGelu, LinearOfParts, Stacked
from fusewright.ops.stages.stage import Stage

aten = torch.ops.aten
ADDMM_ACTIVATION = aten._addmm_activation.default  # on the CPU, its GELU is the exact one


def lower(stage: Stage) -> Any:
    if isinstance(stage, LinearGelu):
        return _with_its_gelu(stage)
    if isinstance(stage, LinearOfParts):
        return _part_by_part(stage)
    if isinstance(stage, Stacked):
        return _product(stage.x, stage.weight)
    assert isinstance(stage, Accumulated)
    node = private_torch.V.graph.current_node
    stage.total.realize()
    if in_place.take_over(node, node.args[1][-1], 0, stage.total):
        return _added_in_place(stage.total, stage.x, stage.weight, alpha=stage.gain)
    return _product(stage.x, stage.weight, stage.total, alpha=stage.gain)


def _with_its_gelu(stage: LinearGelu) -> Any:
    """Into a buffer of Inductor's, so that memory is planned as for stock's matmul. Its C++ has no such call."""
    ir, operands = private_torch.ir, (stage.bias, stage.x, _transposed(stage.weight))
    if private_torch.V.graph.cpp_wrapper or private_torch.V.graph.fx_wrapper:
        return _as_a_call(ADDMM_ACTIVATION, *operands, use_gelu=True)
    (rows, _), (columns, _) = stage.x.get_size(), stage.weight.get_size()
    layout = ir.FixedLayout(stage.x.get_device(), stage.x.get_dtype(), [rows, columns], [columns, 1])
    inputs = list(map(ir.ExternKernel.realize_input, operands))
    named = {"kwargs": {"use_gelu": True}, "python_kernel_name": "torch._addmm_activation"}
    return ir.TensorBox.create(ir.ExternKernelOut(layout, inputs, **named))


def _part_by_part(stage: LinearOfParts) -> Any:
    parts = [lower(part) if isinstance(part, Stage) else part for part in stage.x]
    spans = itertools.pairwise(itertools.accumulate((part.get_size()[-1] for part in parts), initial=0))
    weights = [private_torch.lowering.slice_(stage.weight, 1, *span) for span in spans]
    # The widest goes last, so that the sums that are rounded on the way are small.
    first, *others = sorted(zip(parts, weights, strict=True), key=lambda pair: int(pair[0].get_size()[-1]))
    total = _product(*first, stage.bias)
    total.realize()
    for x, weight in others:
        _added_in_place(total, x, weight)
    return total


def _product(x: Any, weight: Any, addend: Any = None, **factors: float) -> Any:
    lowerings = private_torch.lowering.lowerings
    if addend is None:
        return lowerings[aten.mm.default](x, _transposed(weight))
    return lowerings[aten.addmm.default](addend, x, _transposed(weight), **factors)


def _added_in_place(total: Any, x: Any, weight: Any, **factors: float) -> Any:
    """Inductor's own `addmm` would copy the total first."""
    _as_a_call(aten.addmm_.default, total, x, _transposed(weight), **factors)
    return total


def _as_a_call(op: Any, *args: Any, **kwargs: Any) -> Any:
    return private_torch.lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)


def _transposed(weight: Any) -> Any:
    return private_torch.lowering.permute(weight, [1, 0])
