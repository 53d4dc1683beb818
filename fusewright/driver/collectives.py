"""The collectives' way through the passes. Every rank must treat them alike, whatever becomes of the arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from torch.fx import Graph, Node

from fusewright.driver.observer import Observer
from fusewright.driver.settings import Settings
from fusewright.passes import families
from fusewright.passes.collectives.all_reduce import AllReduce
from fusewright.passes.collectives.collective import Collective, is_collective
from fusewright.passes.collectives.reduction import Reduction
from fusewright.passes.collectives.tails import TailFinder
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.rewriting.rewrite import undone_on_error
from fusewright.passes.sites.match import NearMiss, guarded
from fusewright.policy.collectives import choose
from fusewright.report import Site, source_of


def run(graph: Graph, settings: Settings, observer: Observer) -> dict[Node, Site]:
    if not any(map(is_collective, graph.nodes)):
        return {}
    facts = GraphFacts(graph)
    with facts.examples.planning():
        recognisers = (find for name, find in families.COLLECTIVES.items() if name in settings.families)
        found = [site for recognise in recognisers for site in recognise(facts)]
        # The last first: its residual may be a node that an earlier site replaces.
        calls = sorted((site for site in found if isinstance(site, Collective)), key=lambda s: s.root, reverse=True)
        left_out = _find_tails(calls, facts) if AllReduce.family in settings.families else {}
    misses = [miss for miss in found if isinstance(miss, NearMiss)]
    observer.replacing_collectives(facts)
    with facts.examples.tracing(), undone_on_error(graph):
        wishes = settings.policy == "always", settings.provider, settings.equal_splits
        choices = {site: choose(site, *wishes) for site in calls}
        taken = {site: choice for site, choice in choices.items() if not choice.objection}
        for site, choice in taken.items():
            misses += left_out.get(site, ())
            if choice.leaves_tails and isinstance(site, Reduction):
                misses += [_outside(tail.end, choice.leaves_tails) for tail in site.tails.values()]
                site.tails.clear()
        replaced = {site: site.rewrite(choice) for site, choice in taken.items()}
    dead: set[Node] = set()
    for site, old in replaced.items():
        observer.replaced_collective(site, _with_what_dies(old, dead, facts))
    for node in sorted(dead, reverse=True):
        graph.erase_node(node)

    sites = {miss.root: Site(miss.family, "declined", source_of(miss.root), miss.reason) for miss in misses}
    for site, choice in choices.items():
        how = choice.objection, site.op_name, choice.provider
        sites[site.root] = Site(site.family, "kept" if choice.objection else "fused", source_of(site.root), *how)
    return sites


def _find_tails(sites: Sequence[Collective], facts: GraphFacts) -> dict[Collective, list[NearMiss]]:
    """Gives each all-reduce its tails, and returns the norms that stay out. A fault here costs only the tail."""
    finder, left_out = TailFinder(facts), dict[Collective, list[NearMiss]]()
    for site in (site for site in sites if isinstance(site, Reduction) and site.can_have_tails):
        for which, totals in enumerate(site.totals()):
            found = guarded(AllReduce.family, site.root, finder.after, site.root, totals)
            if isinstance(found, NearMiss):
                continue
            if found.tail:
                site.tails[which] = found.tail
            if found.left_out:
                left_out.setdefault(site, []).append(_outside(*found.left_out))
    return left_out


def _outside(node: Node, reason: str) -> NearMiss:
    return NearMiss(AllReduce.family, node, f"it stays outside the all-reduce before it: {reason}")


def _with_what_dies(replaced: Sequence[Node], dead: set[Node], facts: GraphFacts) -> list[Node]:
    """These nodes and the old ones that only they need, which it also adds to `dead`."""
    found = list(replaced)
    dead.update(found)
    for user in found:
        for node in user.all_input_nodes:
            unused = [item for item in node.users if item.target is operator.getitem and not item.users]
            is_pure = node in facts.position and node.op == "call_function" and not kinds.has_effect(node)
            if is_pure and node not in dead and dead.issuperset(node.users.keys() - set(unused)):
                found += (dying := [node, *(item for item in unused if item not in dead)])
                dead.update(dying)
    return found
