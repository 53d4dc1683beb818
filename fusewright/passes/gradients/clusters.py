"""Divides the backward pass into clusters: steps over the same rows, with no other op between any two of them."""

from __future__ import annotations

import collections
from collections.abc import Collection, Hashable

from torch.fx import Node

from fusewright.passes.gradients.steps import column_sum_at, is_row, operands_of, plain, share_rows, step_at
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts


def is_tangent(node: Node) -> bool:
    return node.op == "placeholder" and node.name.startswith("tangents")


class Clusters:
    """A node's depth counts the other ops on its way from the tangents. A path that leaves a cluster gets deeper."""

    def __init__(self, facts: GraphFacts, barred: Collection[Node]) -> None:
        self.depths: dict[Node, int] = {}  # of all that depends on a tangent
        self._leaders: dict[Hashable, Hashable] = {}
        self._steps: dict[Node, None] = {}
        for node in facts.nodes:
            if is_tangent(node):
                self.depths[node] = 0
            elif not kinds.is_size(node) and (given := [own for own in node.all_input_nodes if own in self.depths]):
                self._add(node, given, node in barred)

    def each(self) -> list[list[Node]]:
        found = collections.defaultdict[Hashable, list[Node]](list)
        for node in self._steps:
            found[self._leader((node, self.depths[node]))].append(node)
        return list(found.values())

    def _add(self, node: Node, given: list[Node], is_barred: bool) -> None:
        if is_row(node) and plain(node) is not node:
            self.depths[node] = self.depths[plain(node)]
            return
        total = column_sum_at(node)
        if is_barred or (total is None and step_at(node) is None):
            self.depths[node] = 1 + max(map(self.depths.__getitem__, given))
            return
        operands = [total.x] if total else [own for own in operands_of(node) if own in self.depths]
        linked = [own for own in operands if total or (share_rows(own, node) and not column_sum_at(own))]
        depth = self.depths[node] = max((self.depths[own] + (own not in linked) for own in operands), default=0)
        self._steps[node] = None
        for own in linked:  # which also joins the steps that read one tensor
            self._leaders[self._leader((own, depth))] = self._leader((node, depth))

    def _leader(self, key: Hashable) -> Hashable:
        while (above := self._leaders.get(key, key)) != key:
            self._leaders[key] = self._leaders.get(above, above)
            key = above
        return key
