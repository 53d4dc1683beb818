"""An all-reduce of one tensor of activations.

Whether a norm follows it may differ between ranks, as when only one of them computes the logits. So the all-reduce is a
site with or without one, and all ranks meet in the kernel either way.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from torch.fx import Node

from fusewright.passes.collectives.collective import Choice, Collective, is_collective, join_before
from fusewright.passes.collectives.reduction import Reduction
from fusewright.passes.gradients.clusters import is_tangent
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import source


@dataclasses.dataclass(eq=False)
class AllReduce(Reduction):
    family = "all_reduce"

    @property
    def inputs(self) -> list[Node]:
        return [source(self.root)]

    def totals(self) -> list[list[Node]]:
        return [[self.root]]

    def rewrite(self, choice: Choice) -> list[Node]:
        """The op is done when it returns, so nothing need wait for it."""
        (total,), finished = self._insert_with_tails(None, choice)
        replaced = [self.root]
        for node in replaced:
            replaced += [user for user in node.users if is_collective(user, "wait_tensor")]
        for node in reversed(replaced):
            node.replace_all_uses_with(total)
        return replaced + finished


def recognise(facts: GraphFacts) -> Iterator[Collective]:
    """A joined tensor is the dual all-reduce's. In a backward pass no norm follows, and Inductor buckets gradients."""
    if any(map(is_tangent, facts.nodes)):
        return
    for node in facts.nodes:
        if is_collective(node, "all_reduce") and not join_before(node) and (site := AllReduce(node)).can_have_tails:
            yield site
