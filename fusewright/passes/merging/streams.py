"""Rounds a residual stream only at every second norm, for the same traffic.

The first of two chains need not write its sum if the second adds the same two tensors again. Inductor does likewise,
so a stream that each chain rounded would err more than under stock.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from torch.fx import Node

from fusewright.common.sizes import count
from fusewright.ops.chains.chain import in_order, leaves_of
from fusewright.ops.stages.stage import ROWS
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import is_tensor, shape
from fusewright.passes.merging.growth import with_inside
from fusewright.passes.merging.joins import edge_to, final_readers, joined, openings
from fusewright.passes.rewriting.fusion import Fusion, planned
from fusewright.passes.rewriting.region import DeclinedError
from fusewright.passes.sites.match import Draft


def without_a_rounding(taken: Sequence[Fusion], facts: GraphFacts) -> Iterator[dict[Fusion, Fusion]]:
    """Pairs of fusions, each with what can take its place."""
    norms = sorted((own for own in taken if _is_a_norm(own)), key=lambda own: own.at)
    inside, paired = {node: own for own in norms for node in own.region.inside}, set[Fusion]()
    roots = {match.root for own in taken for match in own.matches}
    for first in norms:
        if first in paired or (total := _written_sum(first)) is None:
            continue
        second, *others = {inside.get(reader) for reader in final_readers(total)} - {first} or [None]
        if second and not others and second not in paired and (recomputing := _adding_again(second, first, total)):
            try:
                unwritten = dataclasses.replace(first.draft, outputs=first.draft.outputs[1:], has_early_output=False)
                pair = {first: _replanned(unwritten, facts, roots), second: _replanned(recomputing, facts, roots)}
            except DeclinedError:
                continue
            paired |= pair.keys()
            yield pair


def _is_a_norm(fusion: Fusion) -> bool:
    is_forward = fusion.draft.saved is None and not fusion.region.shared
    return is_forward and fusion.chain.skeleton == ROWS and any(stage.reduces for stage in fusion.chain.stages)


def _written_sum(fusion: Fusion) -> Node | None:
    """If its first result is a 16-bit function of two full-size tensors, which its norm reads."""
    side, *others = fusion.draft.outputs
    stages = in_order([side.value])
    if side.value not in in_order(own.value for own in others) or any(stage.axes() for stage in stages):
        return None
    full = [x for x in leaves_of(stages) if is_tensor(x) and count(shape(x)) == count(fusion.draft.shape)]
    is_plain = len(side.roots) == 1 and side.into is None and fusion.region.dtypes[0].itemsize == 2
    return side.roots[0] if is_plain and len(full) == 2 else None


def _adding_again(second: Fusion, first: Fusion, total: Node) -> Draft | None:
    producer = Draft(first.draft.outputs[:1], first.draft.shape, pinned=first.draft.pinned, exact=first.draft.exact)
    draft = with_inside(second.draft, {*first.region.inside, *second.region.inside})
    producer_of = dict[Any, Draft]({total: producer}).get
    edges = [(edge, own.reader) for own in openings(draft) if (edge := edge_to(own.operand, producer_of))]
    return joined(draft, *edges[0], is_exact=False) if len(edges) == 1 else None


def _replanned(draft: Draft, facts: GraphFacts, roots: set[Node]) -> Fusion:
    """The sum is now inside both."""
    return planned(dataclasses.replace(draft, absorbed=frozenset()), facts, roots)
