"""Gives the layers of a shared expert to the launches of the routed ones, which for one token saves two."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from fusewright.common.sizes import same
from fusewright.ops.chains.chain import in_order, skeleton_of
from fusewright.ops.stages.experts.routed import Shared
from fusewright.ops.stages.linear import Linear
from fusewright.ops.stages.pointwise import Pointwise
from fusewright.ops.stages.stage import EXPERTS, Stage
from fusewright.passes.graph.values import Value
from fusewright.passes.merging.joins import edge_to, joined, openings
from fusewright.passes.merging.views import Reshape
from fusewright.passes.rewriting.operands import rebuilt
from fusewright.passes.sites.match import Draft


def is_routed(draft: Draft) -> bool:
    return skeleton_of(in_order(output.value for output in draft.outputs)) == EXPERTS


def with_a_shared_expert(routed: Draft, lone: Mapping[Value, Draft], gated: Mapping[Value, Draft]) -> Draft | None:
    """`lone` has each linear layer by its result, and `gated` each GLU with its projections."""
    for opening in openings(routed) if is_routed(routed) and same(routed.shape[0], 1) else ():
        edge = edge_to(opening.operand, lone.get)
        if edge and (both := _with_its_glu(edge.producer, gated)):
            return joined(routed, edge._replace(producer=both), opening.reader, is_exact=True)
    return None


def _with_its_glu(layer: Draft, gated: Mapping[Value, Draft]) -> Draft | None:
    (output,) = layer.outputs
    edge = edge_to(output.value.x, gated.get) if type(output.value) is Linear else None
    if edge is None or len(edge.producer.outputs) > 1 or not all(isinstance(view, Reshape) for view in edge.views):
        return None
    glu = edge.producer
    (value,) = rebuilt([dataclasses.replace(output.value, x=glu.outputs[0].value)], _as_shared)
    return dataclasses.replace(
        layer,
        outputs=[output._replace(value=value)],
        matches=[*glu.matches, *layer.matches],
        pinned=glu.pinned | layer.pinned,
        starts=[*glu.starts, *layer.starts],
        inside=glu.inside | layer.inside | {*edge.passed},
        absorbed=glu.absorbed | {*glu.outputs[0].roots},
        exact=glu.exact,
    )


def _as_shared(stage: Stage) -> Stage:
    if type(stage) is not Linear:
        return stage
    product = Shared(stage.x, stage.weight)
    return product if stage.bias is None else Pointwise("add", (product, stage.bias))
