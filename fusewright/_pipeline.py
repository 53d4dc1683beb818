"""One graph's way through the passes: recognise, merge, choose, rewrite.

Collectives take that way first and alone. Every rank must treat them alike, whatever becomes of the arithmetic.
"""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.fx import Graph, Node

from fusewright import _collective_choice
from fusewright._settings import Settings
from fusewright.kernels.launch import UnsupportedError
from fusewright.lowerings import inductor, profit, registry
from fusewright.ops._define import FusedOp
from fusewright.passes import (
    adaln,
    all_to_all,
    dual_all_reduce,
    glu,
    linear_gelu,
    memo,
    merge_norm,
    merge_rope,
    residual_gate,
    rope,
)
from fusewright.passes.collective import is_collective
from fusewright.passes.facts import GraphFacts
from fusewright.passes.neighbours import Neighbours
from fusewright.passes.region import DeclinedError
from fusewright.passes.rewrite import rewrite, undone_on_error
from fusewright.passes.site import Fusion, Match, NearMiss
from fusewright.passes.values import layout
from fusewright.report import Site, source_of

# The order matters: `a + b * c` is also half of a rotation, and the tail of a norm.
_RECOGNISERS = (rope.recognise, glu.recognise, adaln.recognise, residual_gate.recognise, linear_gelu.recognise)
_MERGES = (merge_rope.merge, merge_norm.merge)
_COLLECTIVE_RECOGNISERS = (dual_all_reduce.recognise, all_to_all.recognise)


@dataclasses.dataclass(frozen=True)
class _Verdict:
    fusion: Fusion
    provider: str | None
    objection: str | None = None


def run(graph: Graph, settings: Settings) -> list[Site]:
    in_order = list(graph.nodes)
    with _collector_paused():
        sites = _run_collectives(graph, settings) | _run_arithmetic(graph, settings)
    return [sites[root] for root in in_order if root in sites]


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


def _run_collectives(graph: Graph, settings: Settings) -> dict[Node, Site]:
    if not any(map(is_collective, graph.nodes)):
        return {}
    facts = GraphFacts(graph)
    with facts.planning():
        found = [site for find in _COLLECTIVE_RECOGNISERS for site in find(facts) if site.family in settings.families]
    sites = {miss.root: _declined(miss) for miss in found if isinstance(miss, NearMiss)}
    with facts.tracing(), undone_on_error(graph):
        choices = {site: _collective_choice.choose(site, settings) for site in found if not isinstance(site, NearMiss)}
        replaced = [node for site, choice in choices.items() if not choice.objection for node in site.rewrite(choice)]
    for node in sorted(replaced, reverse=True):
        graph.erase_node(node)
    for site, choice in choices.items():
        how = choice.objection, site.family, choice.provider
        sites[site.root] = Site(site.family, "kept" if choice.objection else "fused", source_of(site.root), *how)
    return sites


def _run_arithmetic(graph: Graph, settings: Settings) -> dict[Node, Site]:
    facts = GraphFacts(graph)
    with facts.planning():
        alone, misses = _recognise(facts, settings)
        taken: set[Node] = set()  # grows as the merges are drawn, so those that come too late are never planned
        merged = (fusion for merge in _MERGES for fusion in merge(list(alone), facts, taken))
        neighbours = Neighbours(list(alone.values()), facts)
        verdicts = _choose(itertools.chain(merged, alone.values()), taken, neighbours, settings)

    sites = {miss.root: _declined(miss) for miss in misses}
    sites |= {match.root: _site(match, verdict) for match, verdict in verdicts.items()}
    chosen = [(v.fusion, v.provider) for v in dict.fromkeys(verdicts.values()) if v.provider and not v.objection]
    for fusion, _ in chosen:
        inductor.register(fusion.op)
    if chosen:
        rewrite(graph, chosen, facts)
    return sites


def _recognise(facts: GraphFacts, settings: Settings) -> tuple[dict[Match, Fusion], list[NearMiss]]:
    """Every recogniser runs, so that skipping one family does not hand its chains to another."""
    alone, misses = {}, []
    for found in itertools.chain.from_iterable(recognise(facts) for recognise in _RECOGNISERS):
        if isinstance(found, NearMiss):
            misses.append(found)
        elif found.family in settings.families:
            try:
                alone[found] = found.fusion(facts)
            except DeclinedError as error:
                misses.append(NearMiss(found.family, found.root, str(error)))
    return alone, [miss for miss in misses if miss.family in settings.families]


def _choose(
    widest_first: Iterable[Fusion], taken: set[Node], neighbours: Neighbours, settings: Settings
) -> dict[Match, _Verdict]:
    """Gives each match to the first fusion that is accepted. A match that none takes keeps the first objection."""
    verdicts: dict[Match, _Verdict] = {}
    for fusion in widest_first:
        roots = [*fusion.region.roots, *(match.root for match in fusion.matches)]
        if taken.isdisjoint(roots):
            verdict = _judge(fusion, neighbours, taken, settings)
            if verdict.objection is None:
                taken.update(roots, fusion.region.endings)
            for match in fusion.matches:
                if verdict.objection is None or match not in verdicts:
                    verdicts[match] = verdict
    return verdicts


def _judge(fusion: Fusion, neighbours: Neighbours, taken: set[Node], settings: Settings) -> _Verdict:
    """Layers repeat, so the providers are asked once about each kind of call."""
    around = neighbours.around(fusion, taken) if settings.policy == "profitable" else None
    known, kind = memo.table(_judge), (fusion.op, layout(fusion.call.args), around)
    if kind not in known:
        known[kind] = _ask_providers(fusion.op, fusion.example_call, around, settings.provider)
    return _Verdict(fusion, *known[kind])


def _ask_providers(
    op: FusedOp, call: Any, around: profit.Surroundings | None, forced: str | None
) -> tuple[str | None, str | None]:
    """The first provider that takes the call, or else the first objection and whom it concerns."""
    refused: list[tuple[str | None, str]] = []
    for provider in registry.candidates(op, call, forced):
        try:
            provider.prepare(op, call)
        except UnsupportedError as error:
            refused.append((None, str(error)))
            continue
        objection = profit.objection(op, call, provider, around) if around else None
        if objection is None:
            return provider.name, None
        if provider.name != "reference" or forced:
            refused.append((provider.name, objection))
    return refused[0] if refused else (None, f"no kernel runs on {registry.device_of(call).type}")


def _declined(miss: NearMiss) -> Site:
    return Site(miss.family, "declined", source_of(miss.root), miss.reason)


def _site(match: Match, verdict: _Verdict) -> Site:
    how = verdict.objection, verdict.fusion.op.name, verdict.provider
    return Site(match.family, "kept" if verdict.objection else "fused", source_of(match.root), *how)
