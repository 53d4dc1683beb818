"""The provider that runs cuBLAS's matmuls: with a GELU as the epilogue, and for low-rank adapters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fusewright.common import private_torch
from fusewright.common.errors import UnsupportedError
from fusewright.kernels.targets import Target, target_of
from fusewright.lowerings.inductor import adapters
from fusewright.ops.definition.definition import Call
from fusewright.ops.definition.provider import Provider
from fusewright.ops.stages.linear import Adapter

_ADDMM_ACTIVATION = torch.ops.aten._addmm_activation.default  # on the CPU, its GELU is the exact one


class CublasProvider(Provider):
    name = "cublas"

    def serves(self, call: Call, target: Target) -> bool:
        return target.vendor == "nvidia" and (call.op.name == "linear_gelu" or _is_an_adapters(call))

    def prepare(self, call: Call) -> Callable[[], Any]:
        if not self.serves(call, target_of(call.device)):
            raise UnsupportedError("cuBLAS runs only linear_gelu and an adapter's matmuls, on NVIDIA GPUs")
        if _is_an_adapters(call):
            return call.reference
        shape, (x, weight, bias) = call.allocate().shape, call.arguments.values()
        if x.element_size() != 2:
            raise UnsupportedError("cuBLASLt's GELU is accurate only to 16 bits")
        rows = x.unsqueeze(0).flatten(0, -2)
        return lambda: _ADDMM_ACTIVATION(bias, rows, weight.t(), use_gelu=True).view(shape)

    def lower(self, call: Call) -> Any:
        if _is_an_adapters(call):
            return call.packed([adapters.lower(call.chain.stages[0])])
        as_call = private_torch.lowering.fallback_handler(_ADDMM_ACTIVATION, add_to_fallback_set=False)
        x, weight, bias = call.arguments.values()
        return as_call(bias, x, private_torch.lowering.permute(weight, [1, 0]), use_gelu=True)


def _is_an_adapters(call: Call) -> bool:
    return not call.op.is_named and isinstance(call.chain.stages[0], Adapter)
