"""Keeps a residual stream in float32 from one linear layer's kernel to the next.

Inductor adds up several branches before it rounds their sum. Rounding after each would err about as much as eager.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch.fx import Node

from fusewright.ops.chains.chain import Chain
from fusewright.ops.chains.naming import named
from fusewright.ops.stages.stage import MATMUL, flat
from fusewright.passes.graph import kinds
from fusewright.passes.graph.values import aten, call, dtype, is_tensor, nodes_in, op_of
from fusewright.passes.rewriting.fusion import Fusion


def unrounded(taken: Sequence[Fusion]) -> dict[Fusion, Fusion]:
    """Each fusion whose sum every reader would widen anyway, as one that stores it in float32."""
    layers = [own for own in taken if own.chain.skeleton == MATMUL and not own.op.is_named]
    inside = {node for own in layers if not own.region.shared for node in own.region.inside if not kinds.is_view(node)}
    stages = (stage for own in taken for stage in own.chain.stages)
    as_they_lie = set(nodes_in([flat(getattr(stage, name)) for stage in stages for name in stage.raw]))

    def is_only_widened(root: Node) -> bool:
        readers = kinds.readers(root)
        return root not in as_they_lie and all(reader in inside or _computes_in_float32(reader) for reader in readers)

    return {own: _in_float32(own) for own in layers if _is_a_narrow_sum(own) and is_only_widened(own.region.roots[0])}


def _is_a_narrow_sum(fusion: Fusion) -> bool:
    (root, *others), (stored, *_) = fusion.region.roots, fusion.region.dtypes
    return not others and op_of(root) is aten.add and stored == dtype(root) and stored.itemsize == 2


def _computes_in_float32(node: Node) -> bool:
    return is_tensor(node) and dtype(node) == torch.float32 and (op_of(node) in kinds.CASTS or kinds.is_pointwise(node))


def _in_float32(fusion: Fusion) -> Fusion:
    chain = Chain(dataclasses.replace(fusion.chain.outputs[0], dtype=torch.float32))
    op, arguments = named(chain, is_tensor)
    region = dataclasses.replace(fusion.region, dtypes=[torch.float32])
    return dataclasses.replace(fusion, chain=chain, call=call(op.overload, *arguments.values()), region=region)
