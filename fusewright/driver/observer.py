"""Who is told of each step. Only a report listens, so that no other compilation pays for its details."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from torch.fx import Graph, Node

from fusewright.passes.collectives.collective import Collective
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import Value
from fusewright.passes.rewriting.fusion import Fusion
from fusewright.passes.sites.family import Phase
from fusewright.passes.sites.match import Match
from fusewright.policy.choice import Choice
from fusewright.report import Site


class Observer:
    def began(self, phase: Phase) -> None:
        pass

    def replacing_collectives(self, facts: GraphFacts) -> None:
        pass

    def replaced_collective(self, site: Collective, old: Sequence[Node]) -> None:
        pass

    def rewiring(self, facts: GraphFacts) -> None:
        pass

    def rewired(self, root: Node, old: Sequence[Node], new: Sequence[Node]) -> None:
        pass

    def chose(self, facts: GraphFacts, alone: Mapping[Match, Fusion], choice: Choice) -> None:
        """The graph is still as it was."""

    def replaced(self, by: Mapping[Value, Node]) -> None:
        pass

    def failed(self, cause: str) -> None:
        pass


class Recording(Protocol):
    latest: Graph | None

    def record(self, graph: Graph, rewrite: Callable[[Graph, Observer], dict[Node, Site]]) -> dict[Node, Site]:
        """Runs `rewrite` with an observer of its own."""
