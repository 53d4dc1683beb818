"""The arithmetic's way through the passes: recognise, merge, choose, rewrite."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from torch.fx import Graph, Node

from fusewright.common import failures
from fusewright.common.sizes import guard_on
from fusewright.driver.observer import Observer
from fusewright.driver.settings import Settings
from fusewright.lowerings.inductor import fused_ops
from fusewright.ops.definition import registry
from fusewright.passes.attention import counters
from fusewright.passes.attention.few_queries import Attention
from fusewright.passes.gradients import ordering
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.merging import streams
from fusewright.passes.merging.merge import merged
from fusewright.passes.rewriting import strides, uploads
from fusewright.passes.rewriting.building import Builder
from fusewright.passes.rewriting.fusion import Fusion, planned
from fusewright.passes.rewriting.neighbours import Neighbours
from fusewright.passes.rewriting.region import DeclinedError
from fusewright.passes.rewriting.rewrite import rewrite, undone_on_error
from fusewright.passes.sites.arbiter import Settled, settle
from fusewright.passes.sites.family import Family
from fusewright.passes.sites.match import Match, NearMiss
from fusewright.policy.choice import Choice, Verdict
from fusewright.policy.costs import UNALIGNED
from fusewright.policy.estimated import Estimated
from fusewright.policy.interface import Always, Gain, Policy, Refusal
from fusewright.policy.measured import Measured
from fusewright.report import Site, source_of


class _Plan(NamedTuple):
    facts: GraphFacts
    alone: dict[Match, Fusion]
    misses: list[NearMiss]
    choice: Choice

    @property
    def gain(self) -> float:
        return sum(own.outcome.microseconds for own in self.choice.taken if isinstance(own.outcome, Gain))


def run(
    graph: Graph, facts: GraphFacts, families: Sequence[Family], settings: Settings, observer: Observer
) -> dict[Node, Site]:
    estimate = Estimated(settings.codegen)
    policies: dict[str, Policy] = {"profitable": estimate, "measured": Measured(estimate), "always": Always()}
    plan_for = functools.partial(_planned, families=families, policy=policies[settings.policy], settings=settings)
    plan = _by_rows_if_better(graph, plan_for(facts), plan_for)
    facts, alone, misses, choice = _with_uploads_shared(graph, plan, plan_for)
    with facts.examples.planning():
        observer.chose(facts, alone, choice)

    sites = {miss.root: _declined(miss) for miss in misses if miss.family in settings.families}
    verdicts = choice.verdicts().items()
    sites |= {match.root: _site(match, verdict) for match, verdict in verdicts if match.family in settings.families}
    if choice.taken:
        for verdict in choice.taken:
            fused_ops.register(verdict.fusion.op)
        calls = [(own, registry.as_compiled(by.name, own.example_call)) for own, by, _ in choice.taken if by]
        replaced, failed = rewrite(graph, calls, facts)
        observer.replaced(replaced)
        done = [verdict for verdict in choice.taken if verdict.fusion not in failed]
        for verdict in done:
            assert isinstance(verdict.outcome, Gain)
            guard_on([*verdict.fusion.draft.provided, *verdict.outcome.provided])
            if verdict.fusion.draft.saved is not None:
                ordering.weights_first(replaced[verdict.fusion.call])
        if any(isinstance(match, Attention) for verdict in done for match in verdict.fusion.matches):
            counters.advance_together(graph, facts)
        for fusion, reason in failed.items():
            sites |= {match.root: _declined(NearMiss(match.family, match.root, reason)) for match in fusion.matches}
    return sites


def _planned(facts: GraphFacts, families: Sequence[Family], policy: Policy, settings: Settings) -> _Plan:
    with facts.examples.planning():
        settled = settle(families, facts)  # a family that is skipped too, or another would get its nodes
        alone, declined = _each_alone(settled, settings.families, facts)
        offers = [*alone.values(), *merged(alone, settled, facts)]
        choice = Choice(offers, Neighbours(list(alone.values()), facts), policy, settings.provider)
        if settings.policy != "always":  # which is asked for ops by their names
            ours = [own.fusion for own in choice.taken if own.provider and own.provider.name == "triton"]
            for pair in streams.without_a_rounding(ours, facts):
                choice.exchange(pair)
    return _Plan(facts, alone, [*settled.misses, *declined], choice)


def _by_rows_if_better(graph: Graph, plan: _Plan, plan_for: Callable[[GraphFacts], _Plan]) -> _Plan:
    """A kernel is refused for a transposed stream, whose layout may be nobody's concern."""
    verdicts = plan.choice.verdicts().values()
    refused = (own.fusion for own in verdicts if own.outcome == Refusal(UNALIGNED))
    if not (origins := strides.transposed_origins(refused)):
        return plan
    try:
        with undone_on_error(graph):
            with plan.facts.examples.unguarded():
                for origin in origins:
                    strides.lay_out_by_rows(origin, plan.facts)
            if (by_rows := plan_for(GraphFacts(graph))).gain <= plan.gain:
                raise strides.StridesMatterError
            return by_rows
    except strides.StridesMatterError:
        return plan
    except Exception as error:
        failures.excused(error, "a stream transposed")
        return plan


def _with_uploads_shared(graph: Graph, plan: _Plan, plan_for: Callable[[GraphFacts], _Plan]) -> _Plan:
    """Chains that then read one table can share a launch."""
    with plan.facts.examples.planning():
        repeats = uploads.repeated((own.fusion for own in plan.choice.taken), plan.facts)
    if not repeats:
        return plan
    for repeat, first in repeats.items():
        repeat.replace_all_uses_with(first)
    Builder(graph, plan.facts).erase_if_dead(repeats)
    return plan_for(GraphFacts(graph))


def _each_alone(
    settled: Settled, wanted: Collection[str], facts: GraphFacts
) -> tuple[dict[Match, Fusion], list[NearMiss]]:
    alone, declined = {}, []
    for match in (match for match in settled.matches if match.is_site and match.family in wanted):
        try:
            alone[match] = planned(match.draft(facts), facts)
        except DeclinedError as error:
            declined.append(NearMiss(match.family, match.root, str(error)))
        except Exception as error:
            declined.append(NearMiss(match.family, match.root, failures.site_excused(error)))
    return alone, declined


def _declined(miss: NearMiss) -> Site:
    return Site(miss.family, "declined", source_of(miss.root), miss.reason)


def _site(match: Match, verdict: Verdict) -> Site:
    reason = verdict.outcome.reason if isinstance(verdict.outcome, Refusal) else None
    how = reason, verdict.fusion.op.name, verdict.provider.name if verdict.provider else None
    return Site(match.family, "kept" if reason else "fused", source_of(match.root), *how)
