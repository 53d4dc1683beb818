"""Puts an adapter's matmuls into Inductor's graph."""

from __future__ import annotations

from typing import Any

import torch

from fusewright.common import private_torch
from fusewright.lowerings.inductor import in_place
from fusewright.ops.stages.linear import Accumulated, Stacked
from fusewright.ops.stages.stage import Stage

aten = torch.ops.aten


def lower(stage: Stage) -> Any:
    lowering, node = private_torch.lowering, private_torch.V.graph.current_node
    if isinstance(stage, Stacked):
        return lowering.lowerings[aten.mm.default](stage.x, lowering.permute(stage.weight, [1, 0]))
    assert isinstance(stage, Accumulated)
    operands = stage.total, stage.x, lowering.permute(stage.weight, [1, 0])
    stage.total.realize()
    if not in_place.take_over(node, node.args[1][-1], 0, stage.total):
        return lowering.lowerings[aten.addmm.default](*operands, alpha=stage.gain)
    # Inductor's own `addmm` would copy the total first.
    lowering.fallback_handler(aten.addmm_.default, add_to_fallback_set=False)(*operands, alpha=stage.gain)
    return stage.total
