"""One graph's way through the passes."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from torch.fx import Graph, Node

from fusewright.driver import arithmetic, attention, collectives, patches
from fusewright.driver.observer import Observer
from fusewright.driver.settings import Settings
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.rewriting import exported
from fusewright.passes.sites.family import Phase
from fusewright.report import Site


def run(graph: Graph, phase: Phase, settings: Settings, observer: Observer) -> dict[Node, Site]:
    """Returns each site by its last node, in graph order."""
    observer.began(phase)
    in_order = list(graph.nodes)
    with _collector_paused(), exported.checks_set_aside(graph), exported.names_kept(graph):
        sites = collectives.run(graph, settings, observer) if phase is Phase.SPLIT else {}
        facts = GraphFacts(graph)
        long = attention.run(graph, facts, phase, settings, observer)
        facts = _facts_after(long, graph, facts)
        if phase is Phase.SPLIT and (spared := attention.spare_copies(graph, facts, settings, observer)):
            sites, facts = sites | spared, GraphFacts(graph)
        if phase is Phase.SPLIT and (embeddings := patches.run(graph, facts, settings, observer)):
            sites, facts = sites | embeddings, _facts_after(embeddings, graph, facts)
        sites |= long | arithmetic.run(graph, facts, settings.recognised_in(phase), settings, observer)
    return {root: sites[root] for root in in_order if root in sites}


def _facts_after(sites: dict[Node, Site], graph: Graph, before: GraphFacts) -> GraphFacts:
    return GraphFacts(graph) if any(site.outcome == "fused" for site in sites.values()) else before


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """What the passes allocate lives until they end. On a deep graph, collecting meanwhile adds a fifth in time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
