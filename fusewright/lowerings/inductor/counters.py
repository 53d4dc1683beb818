"""The counters with which a kernel's programs find the last of them. One launch zeroes them for a whole graph."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from fusewright.common import private_torch
from fusewright.lowerings.inductor.stand_ins import as_number

_OF_GRAPH: weakref.WeakKeyDictionary[Any, dict[Any, str]] = weakref.WeakKeyDictionary()


def zeros_for(counters: Tensor) -> Any:
    """Inductor is told that a launch only reads them, since it leaves them as they were."""
    graph, size = private_torch.V.graph, as_number(counters.shape[0])
    stream = graph.current_node.meta.get("custom", {}).get("stream")  # launches on two streams may overlap
    known, key = _OF_GRAPH.setdefault(graph, {}), (size, counters.device, stream)
    if key not in known:
        zeros = private_torch.lowering.full([size], 0, dtype=counters.dtype, device=counters.device)
        known[key] = private_torch.ir.ExternKernel.require_contiguous(zeros).get_name()
    return private_torch.ir.TensorBox.create(graph.get_buffer(known[key]))
