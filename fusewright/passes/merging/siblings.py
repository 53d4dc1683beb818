"""Chains that are not joined by an edge, but read the same tables: a query's rotation and a key's."""

from __future__ import annotations

from collections.abc import Hashable

from fusewright.common.sizes import count, same
from fusewright.ops.chains.chain import in_order
from fusewright.ops.stages.cat import Cat
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import aten, op_of
from fusewright.passes.sites.match import Draft


def launch_key(draft: Draft, facts: GraphFacts) -> Hashable | None:
    """Equal for chains that can share a launch."""
    result = draft.outputs[-1].value
    shared = [stage for stage in in_order([result]) if stage.shares_a_launch]
    fields = [
        value
        for stage in shared
        for name, value in (stage.options() | stage.operands()).items()
        if name not in stage.activations
    ]
    joins = (result.axis, len(result.parts)) if isinstance(result, Cat) else None
    return (len(draft.shape), joins, facts.key(fields)) if shared else None


def side_by_side(first: Draft, second: Draft) -> Draft | None:
    """They may differ in their heads alone. Their widths are equal already, though perhaps in different symbols."""
    differing = sum(not same(*sizes) for sizes in zip(first.shape[:-1], second.shape[:-1], strict=True))
    if differing > 1 or not {*first.matches}.isdisjoint(second.matches):
        return None
    if _is_reordered(first) != _is_reordered(second):  # a launch writes all its results in one order
        return None
    return Draft(
        [*first.outputs, *second.outputs],
        max(first.shape, second.shape, key=count),
        [*first.matches, *second.matches],
        first.pinned | second.pinned,
        inside=first.inside | second.inside,
        absorbed=first.absorbed | second.absorbed,
        exact=first.exact | second.exact,
        has_early_output=True,
    )


def _is_reordered(draft: Draft) -> bool:
    return any(op_of(root) is aten.clone for root in draft.outputs[-1].roots)
