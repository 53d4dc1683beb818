"""Teaches Inductor to hand each fused op to the provider that the pass chose."""

from __future__ import annotations

import functools
from typing import Any

from fusewright import _torch
from fusewright.kernels.launch import UnsupportedError
from fusewright.lowerings.registry import provider_named
from fusewright.ops._define import FusedOp


@functools.cache
def register(op: FusedOp) -> None:
    as_call = _torch.lowering.fallback_handler(op.overload, add_to_fallback_set=False)

    @_torch.lowering.register_lowering(op.overload, type_promotion_kind=None)
    def lower(*args: Any, provider: str | None = None, **kwargs: Any) -> Any:
        if isinstance(_torch.V.graph, _torch.PointwiseSubgraph):  # such as a scan's step, which can launch nothing
            return provider_named("inductor").lower(op, op.bind(*args, **kwargs), None)
        # An op that was called by hand has no provider. It stays a call, since no cache key covers our kernels then.
        lowered = None
        if provider is not None:
            try:
                outputs = _torch.V.graph.current_node.meta["val"]
                lowered = provider_named(provider).lower(op, op.bind(*args, **kwargs), outputs)
            except UnsupportedError:  # Inductor chose layouts that the provider was not asked about
                provider = None
        return as_call(*args, **kwargs, provider=provider) if lowered is None else lowered
