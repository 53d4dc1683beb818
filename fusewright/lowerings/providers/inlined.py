"""The provider that lets Inductor compile an op's reference."""

from __future__ import annotations

from typing import Any

import sympy
from torch.fx.experimental.proxy_tensor import make_fx

from fusewright.common import private_torch
from fusewright.kernels.targets import Target
from fusewright.lowerings.inductor.stand_ins import stand_in_for
from fusewright.ops.definition.definition import Call
from fusewright.ops.definition.provider import ReferenceProvider


class InlinedProvider(ReferenceProvider):
    """Pays where Inductor cannot compile the original spelling, as with complex numbers."""

    name = "inductor"

    def serves(self, call: Call, target: Target) -> bool:
        return target.device_type == "cpu"

    def lower(self, call: Call) -> Any:
        leaves, structure = private_torch.pytree.tree_flatten(call.arguments)
        boxes = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, private_torch.ir.IRNode | sympy.Expr)}

        def reference(*tensors: Any) -> Any:
            if all(getattr(x, "ndim", None) == 0 for x in tensors):  # a scan's step is lowered for one element
                rows = reference(*(x[None] for x in tensors))
                return private_torch.pytree.tree_map(lambda row: row.squeeze().clone(), rows)  # and may return no view
            given = dict(zip(boxes, tensors, strict=True))
            result = Call(call.op, structure.unflatten([given.get(at, x) for at, x in enumerate(leaves)])).reference()
            return () if result is None else result  # it wrote in place

        with private_torch.V.fake_mode, private_torch.enable_python_dispatcher():
            traced = make_fx(reference, private_torch.inductor_decompositions())(*map(stand_in_for, boxes.values()))
        private_torch.view_to_reshape(traced)
        return private_torch.lowering.process_subgraph_nodes(traced, list(boxes.values()))
