"""Merges a residual sum with the norm that follows it."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence

from torch.fx import Node

from fusewright._sizes import same_shape
from fusewright.passes.adaln import Normed
from fusewright.passes.arithmetic import computed
from fusewright.passes.facts import GraphFacts
from fusewright.passes.region import DeclinedError
from fusewright.passes.residual_gate import Residual, plain_sum
from fusewright.passes.schedule import check_can_share_a_launch
from fusewright.passes.site import Fusion, Match, fuse
from fusewright.passes.values import call, shape


def merge(matches: Sequence[Match], facts: GraphFacts, taken: set[Node]) -> Iterator[Fusion]:
    gates = {match.root: match for match in matches if isinstance(match, Residual)}
    roots = {match.root for match in matches}
    # Of the nodes that one plain norm passes through, the last takes in the most.
    plain = {norm.norm.x: norm for norm in facts.norms.values() if computed(norm.root) is norm.root}
    modulated = [match for match in matches if isinstance(match, Normed)]
    norms = modulated + [norm for norm in plain.values() if norm.root not in facts.claimed]
    # In graph order: whether a sum pays depends on whether the one before it is in memory.
    for normed in sorted(norms, key=lambda norm: facts.position[norm.root]):
        if not isinstance(normed.norm.x, Node):
            continue
        total = computed(normed.norm.x)
        residual = gates.get(total) or (plain_sum(total) if normed.scale and total not in facts.claimed else None)
        if residual is not None and total not in taken and same_shape(shape(residual.like), shape(normed.root)):
            try:
                yield _merged(residual, normed, roots, facts)
            except DeclinedError:
                continue


def _merged(residual: Residual, normed: Normed, roots: set[Node], facts: GraphFacts) -> Fusion:
    frame = normed.frame()
    fusion = fuse(
        facts,
        "residual_adaln",
        residual.arguments(frame, facts, "gate_index") | normed.arguments(frame, facts),
        matches=[match for match in (residual, normed) if match.root in roots],
        roots=[residual.root, normed.root],
        activations=[residual.residual, residual.branch],
        results=lambda outputs: [frame.result(call(operator.getitem, outputs, place)) for place in (0, 1)],
        dtype_names=("sum_dtype", "out_dtype"),
        pinned=normed.norm.pinned,
    )
    check_can_share_a_launch(fusion, roots, facts)
    return fusion
