"""The way of patch embeddings. They go before the arithmetic, whose kernels want the tokens' rows in one piece."""

from __future__ import annotations

from torch.fx import Graph, Node

from fusewright.common import failures, private_torch
from fusewright.driver.observer import Observer
from fusewright.driver.settings import Settings, codegen_in_force
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.matmul.patches import FAMILY, Embedding, recognise
from fusewright.passes.rewriting import strides
from fusewright.passes.rewriting.building import Builder
from fusewright.passes.rewriting.rewrite import undone_on_error
from fusewright.policy import patches
from fusewright.report import Site, source_of

_OP, _PROVIDER = "linear", "cublas"


def run(graph: Graph, facts: GraphFacts, settings: Settings, observer: Observer) -> dict[Node, Site]:
    with facts.examples.planning():
        found = list(recognise(facts)) if FAMILY in settings.families else []
    sites: dict[Node, Site] = {}
    for own in found:
        source = source_of(own.root)
        try:
            with private_torch.without_autocast():
                sites[own.root] = _settled(own, GraphFacts(graph) if sites else facts, settings, observer)
        except strides.StridesMatterError as reader:
            sites[own.root] = Site(
                FAMILY, "declined", source, f"its strides would change, and {reader} may rely on them"
            )
        except Exception as error:
            sites[own.root] = Site(FAMILY, "declined", source, failures.site_excused(error))
    return sites


def _settled(site: Embedding, facts: GraphFacts, settings: Settings, observer: Observer) -> Site:
    with facts.examples.planning():
        reason = _objection(site, settings)
    if not reason:
        observer.rewiring(facts)
        builder = Builder(site.root.graph, facts)
        with facts.examples.unguarded(), undone_on_error(builder.graph), builder.before(site.root):
            strides.replace(site.root, builder.planned(site.replacement()))
        new = [node for node in builder.graph.nodes if node not in facts.position]
        builder.erase_if_dead([site.root])
        observer.rewired(site.root, [site.root], new)
    return Site(FAMILY, "kept" if reason else "fused", source_of(site.root), reason, _OP, _PROVIDER)


def _objection(site: Embedding, settings: Settings) -> str | None:
    if private_torch.inductor_config.emulate_precision_casts:
        return "emulate_precision_casts asks for eager's bits, and a matmul sums in another order"
    if settings.provider not in (None, _PROVIDER):
        return f"only {_PROVIDER} runs a patch embedding"
    if settings.policy == "measured":
        return patches.measured_objection(site, codegen_in_force())
    return None if settings.policy == "always" else patches.objection(site)
