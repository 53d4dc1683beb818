"""The way of attention on many query tokens. It goes first, so that the arithmetic sees who reads K and V."""

from __future__ import annotations

from collections.abc import Mapping

from torch.fx import Graph, Node

from fusewright.common import failures
from fusewright.common.sizes import guard_on
from fusewright.driver.observer import Observer
from fusewright.driver.settings import Settings, codegen_in_force
from fusewright.passes.attention import copies, many_queries
from fusewright.passes.attention.many_queries import CHOSEN_BACK_ENDS, FAMILY, SETTLED, Form, LongAttention, Plan
from fusewright.passes.attention.rewiring import Rewirer
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import op_of
from fusewright.passes.rewriting.building import Builder
from fusewright.passes.rewriting.rewrite import undone_on_error
from fusewright.passes.rewriting.strides import StridesMatterError
from fusewright.passes.sites.family import Phase
from fusewright.passes.sites.match import NearMiss, guarded
from fusewright.policy.many_queries import Planner
from fusewright.policy.measured_attention import MeasuringPlanner
from fusewright.report import Site, source_of


def run(graph: Graph, facts: GraphFacts, phase: Phase, settings: Settings, observer: Observer) -> dict[Node, Site]:
    calls = list(filter(many_queries.is_open, facts.calls(kinds.ATTENTIONS))) if FAMILY in settings.families else []
    if not calls:
        return {}
    planner = _planner(settings)
    with facts.examples.planning():
        found = list(many_queries.recognise(facts))
        plans = {own: guarded(FAMILY, own.root, planner.plan, own) for own in found if isinstance(own, LongAttention)}
    misses = [own for own in (*found, *plans.values()) if isinstance(own, NearMiss)]
    planned = {own: plan for own, plan in plans.items() if isinstance(plan, Plan)}
    if taken := {own: plan for own, plan in planned.items() if not plan.objection}:
        misses += _rewire(graph, taken, facts, observer)
    if phase is Phase.JOINT:
        for call in calls:
            call.meta[SETTLED] = True
    sites = {own.root: _site(own, plan) for own, plan in planned.items()}
    return sites | {miss.root: Site(FAMILY, "declined", source_of(miss.root), miss.reason) for miss in misses}


def spare_copies(graph: Graph, facts: GraphFacts, settings: Settings, observer: Observer) -> dict[Node, Site]:
    """All or none of them, since layers repeat."""
    calls = facts.calls(CHOSEN_BACK_ENDS) if FAMILY in settings.families else []
    try:
        with facts.examples.planning():
            found = _planner(settings).copies_to_spare(calls, facts) if calls else []
        if not found:
            return {}
        observer.rewiring(facts)
        builder = Builder(graph, facts)
        with facts.examples.unguarded(), undone_on_error(graph):
            new = [copies.spare(own, builder) for own in found]
    except StridesMatterError:
        return {}
    except Exception as error:
        failures.excused(error, "the copies around attention")
        return {}
    sites = {}
    for own, instead in zip(found, new, strict=True):
        if not instead:  # an earlier call had the same operands
            continue
        builder.erase_if_dead(old := [*own.before, own.root])
        observer.rewired(own.root, list(dict.fromkeys(old)), instead)
        sites[own.root] = Site(
            FAMILY, "fused", source_of(own.root), None, "no copy", CHOSEN_BACK_ENDS[op_of(own.call)].name
        )
    return sites


def _planner(settings: Settings) -> Planner:
    codegen = codegen_in_force()
    return MeasuringPlanner(codegen) if settings.policy == "measured" else Planner(settings.policy == "always", codegen)


def _rewire(graph: Graph, plans: Mapping[LongAttention, Plan], facts: GraphFacts, observer: Observer) -> list[NearMiss]:
    """A site that fails may be half done, so then the others are applied anew."""
    observer.rewiring(facts)
    left, failed = dict(plans), []
    while True:
        rewirer, edits = Rewirer(graph, facts), {}
        try:
            with facts.examples.tracing(), undone_on_error(graph):
                for site, plan in left.items():
                    edits[site.root] = rewirer.apply(site, plan)
            break
        except Exception as error:
            failed.append(NearMiss(FAMILY, site.root, failures.site_excused(error)))
            del left[site]
    guard_on(condition for plan in left.values() for condition in plan.provided)
    rewirer.erase_what_died()
    for root, (old, new) in edits.items():
        observer.rewired(root, old, new)
    return failed


def _site(site: LongAttention, plan: Plan) -> Site:
    provider = "torch" if plan.form is Form.FLEX else site.back_end.name
    how = plan.objection, plan.name or None, provider
    return Site(FAMILY, "kept" if plan.objection else "fused", source_of(site.root), *how)
