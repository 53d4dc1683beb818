"""Finds the repeats of one table's copy to the device.

diffusers moves its tables for each rotation. If they are on the host, each copy takes longer than the rotation.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from torch.fx import Node

from fusewright.common.sizes import count
from fusewright.passes.graph import aliases, kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import is_tensor, nodes_in, prims, shape, source
from fusewright.passes.rewriting.fusion import Fusion


def repeated(fusions: Iterable[Fusion], facts: GraphFacts) -> dict[Node, Node]:
    """Each repeat that these chains read, with its first."""
    if len(uploads := facts.calls([prims.device_put])) < 2:
        return {}
    tables, firsts, found = _tables_behind(fusions), dict[Hashable, Node](), {}
    for node in (own for own in uploads if own in tables and not _could_be_told(own, facts)):
        key = facts.key([*node.args, *node.kwargs.items(), node.meta.get("custom")])  # which names its stream
        if (first := firsts.setdefault(key, node)) is not node:
            found[node] = first
    return found


def _tables_behind(fusions: Iterable[Fusion]) -> set[Node]:
    """Only what is smaller than a chain's result, since the first copy stays in memory until its last reader."""
    found: set[Node] = set()
    for fusion in fusions:
        pending, full_size = list(nodes_in(fusion.call.args)), count(fusion.draft.shape)
        while pending:
            node = pending.pop()
            if node not in found and (not is_tensor(node) or count(shape(node)) < full_size):
                found.add(node)
                pending += node.all_input_nodes if node.op == "call_function" and kinds.is_fusible(node) else ()
    return found


def _could_be_told(upload: Node, facts: GraphFacts) -> bool:
    return aliases.is_returned(upload) or facts.writes.touch(upload) or facts.writes.touch(source(upload))
