"""One norm with several modulations, as before SD3.5's two attentions, as one chain that reads its input once."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from torch.fx import Node

from fusewright.common.sizes import same_shape
from fusewright.ops.stages.norm import Norm
from fusewright.ops.stages.pointwise import Pointwise
from fusewright.ops.stages.stage import Operand
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import MAX_VIEWS, Expr, op_of
from fusewright.passes.rewriting.region import DeclinedError
from fusewright.passes.sites.match import Draft

_MOST_MODULATIONS = 3


def sharing_a_norm(drafts: Iterable[Draft], facts: GraphFacts) -> list[list[Draft]]:
    groups = collections.defaultdict[Hashable, list[Draft]](list)
    for draft in drafts:
        if isinstance(norm := draft.outputs[-1].value, Norm):
            plain = _unmodulated(norm)
            groups[facts.key([*plain.options().values(), *plain.operands().values()])].append(draft)
    several = (group for group in groups.values() if 1 < len(group) <= _MOST_MODULATIONS)
    return [sorted(group, key=lambda draft: draft.matches[0].root) for group in several]


def side_by_side(drafts: Sequence[Draft], facts: GraphFacts) -> Draft:
    """It stands where the first did."""
    first, shared = drafts[0].matches[0].root, _unmodulated(drafts[0].outputs[-1].value)
    if not all(same_shape(draft.shape, drafts[0].shape) for draft in drafts):
        raise DeclinedError("the modulations differ in shape")
    outputs = [output for draft in drafts for output in draft.outputs]
    return Draft(
        [output._replace(value=_modulated(shared, output.value, first, facts)) for output in outputs],
        drafts[0].shape,
        [match for draft in drafts for match in draft.matches],
        frozenset().union(*(draft.pinned for draft in drafts)),
        early=first,
        inside=frozenset().union(*(draft.inside for draft in drafts)),
    )


def _unmodulated(norm: Norm) -> Norm:
    return dataclasses.replace(norm, scale=None, shift=None, scale_offset=0.0)


def _modulated(normed: Norm, like: Norm, first: Node, facts: GraphFacts) -> Operand:
    scale, shift = (_before(first, own, facts) for own in (like.scale, like.shift))
    scale = Pointwise("add", (scale, like.scale_offset)) if like.scale_offset else scale
    scaled = Pointwise("mul", (normed, scale))
    return scaled if shift is None else Pointwise("add", (scaled, shift))


def _before(first: Node, value: Any, facts: GraphFacts, views: int = MAX_VIEWS) -> Any:
    """The graph takes a view only just before its use, so a later one is planned anew."""
    if isinstance(value, list | tuple):
        return [_before(first, item, facts, views) for item in value]
    if not isinstance(value, Node | Expr) or (isinstance(value, Node) and value < first):
        return value
    is_a_size = isinstance(value, Node) and kinds.is_size(value)
    if not views or not (is_a_size or kinds.is_view(value) or op_of(value) in kinds.CASTS):
        raise DeclinedError("a modulation is computed only after the first is used")
    return Expr(value.target, tuple(_before(first, value.args, facts, views - 1)), dict(value.kwargs))  # type: ignore[arg-type]
