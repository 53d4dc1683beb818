"""Teaches Inductor that an op is a collective.

It then keeps the op in source order with torch's own collectives, never drops it, and leaves an asynchronous op's
buffers alone until its `wait_tensor`.
"""

import functools
import warnings
from typing import Any

from fusewright.common import private_torch


@functools.cache
def register(overload: Any) -> None:
    with private_torch.disable_dispatch_modes():  # this may be what imports Inductor, in the middle of tracing
        ir, lowering = private_torch.ir, private_torch.lowering

    @lowering.register_lowering(overload, type_promotion_kind=None)
    def lower(*args: Any) -> Any:
        if private_torch.V.aot_compilation:
            warn_that_the_package_needs(overload.overloadpacket.__name__)
        dense = private_torch.pytree.tree_map_only(ir.IRNode, ir.ExternKernel.require_contiguous, args)
        return private_torch.pytree.tree_map(
            ir.TensorBox.create, ir._CollectiveKernel.create_out_of_place(overload, *dense)
        )


def warn_that_the_package_needs(op: str) -> None:
    warnings.warn(
        f"this AOTInductor package calls fusewright's {op}: import fusewright before loading it", stacklevel=1
    )
