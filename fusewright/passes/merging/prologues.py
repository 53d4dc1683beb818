"""Lets linear layers compute the norm that they all read, which is then never written."""

from __future__ import annotations

import dataclasses

from fusewright.ops.chains.chain import in_order
from fusewright.ops.stages.stage import Stage
from fusewright.passes.merging.growth import Growth
from fusewright.passes.merging.joins import edge_to
from fusewright.passes.merging.views import CannotFollowError, viewed
from fusewright.passes.rewriting.operands import rebuilt
from fusewright.passes.sites.match import Draft


def with_norm(draft: Draft, growth: Growth) -> Draft | None:
    """Whether anything else reads the norm is found out when the draft is planned."""
    results = [output.value for output in draft.outputs]
    inputs = {getattr(stage, name) for stage in in_order(results) for name in stage.prologue}
    if len(inputs) != 1 or (edge := edge_to(x := inputs.pop(), growth.plain)) is None:
        return None
    norm = growth.with_parameters(edge.producer)
    (output,) = norm.outputs
    if not output.value.reduces:
        return None
    values = [output.value]
    try:
        for view in edge.views:
            values = viewed(values, view)
    except CannotFollowError:
        return None

    def reading_the_norm(stage: Stage) -> Stage:
        return stage.with_operands(lambda own: values[0] if own is x else own) if stage.prologue else stage

    outputs = [
        old._replace(value=new) for old, new in zip(draft.outputs, rebuilt(results, reading_the_norm), strict=True)
    ]
    return dataclasses.replace(
        draft,
        outputs=outputs,
        pinned=draft.pinned | norm.pinned,
        inside=draft.inside | norm.inside | {*edge.passed},
        absorbed=draft.absorbed | norm.absorbed | {*output.roots},
        exact=draft.exact | norm.exact,
    )
