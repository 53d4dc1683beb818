"""The provider that runs cuBLAS's matmuls: with a GELU as the epilogue, on a cat's parts, and for adapters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fusewright.common.errors import UnsupportedError
from fusewright.kernels.targets import Target, target_of
from fusewright.lowerings.inductor import vendor_matmuls
from fusewright.ops.definition.definition import Call
from fusewright.ops.definition.provider import Provider
from fusewright.ops.stages.linear import Adapter, LinearOfParts


class CublasProvider(Provider):
    name = "cublas"

    def serves(self, call: Call, target: Target) -> bool:
        return target.vendor == "nvidia" and (call.op.name == "linear_gelu" or _is_plain_matmuls(call))

    def prepare(self, call: Call) -> Callable[[], Any]:
        if not self.serves(call, target_of(call.device)):
            raise UnsupportedError("cuBLAS runs only linear_gelu and plain matmuls, on NVIDIA GPUs")
        if _is_plain_matmuls(call):
            return call.reference
        shape, (x, weight, bias) = call.allocate().shape, call.arguments.values()
        if x.element_size() != 2:
            raise UnsupportedError("cuBLASLt's GELU is accurate only to 16 bits")
        rows = x.unsqueeze(0).flatten(0, -2)
        return lambda: vendor_matmuls.ADDMM_ACTIVATION(bias, rows, weight.t(), use_gelu=True).view(shape)

    def lower(self, call: Call) -> Any:
        return call.packed([vendor_matmuls.lower(call.chain.outputs[0].value)])


def _is_plain_matmuls(call: Call) -> bool:
    return not call.op.is_named and isinstance(call.chain.outputs[0].value, Adapter | LinearOfParts)
