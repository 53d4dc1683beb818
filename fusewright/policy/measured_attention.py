"""For attention on many tokens, times on the GPU at hand what the rules take only on one that we have timed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable

from torch.fx import Node

from fusewright.common.sizes import hint
from fusewright.passes.attention import copies
from fusewright.passes.attention.copies import Copies
from fusewright.passes.attention.many_queries import Form, Grouping, LongAttention, Plan
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import example, layout, source
from fusewright.policy import measured
from fusewright.policy.many_queries import Planner
from fusewright.policy.measuring import attention
from fusewright.policy.measuring.store import Times
from fusewright.policy.measuring.trials import Trial

_IN_DOUBT = (Form.CAUSAL_AND_MASKED, Form.FLEX)


class MeasuringPlanner(Planner):
    def __init__(self, codegen: str) -> None:
        super().__init__(False, codegen)
        self._planners = [Planner(False, codegen, trusted) for trusted in ((), *([own] for own in _IN_DOUBT))]
        self._times: dict[Hashable, Times | None] = {}

    def plan(self, site: LongAttention) -> Plan:
        """The fastest of the plans that the rules allow."""
        offered = [planner.plan(site) for planner in self._planners]
        plans = {plan.form: plan for plan in offered if not plan.objection}
        if plans.keys().isdisjoint(_IN_DOUBT):
            return offered[-1]
        timed = {form: times for form, plan in plans.items() if (times := self._times_of_plan(site, plan))}
        estimate = super().plan(site)
        if not timed or not (estimate.objection or estimate.form in timed):
            return estimate._replace(objection=estimate.objection and measured.ESTIMATED + estimate.objection)
        best = min(timed, key=lambda form: timed[form].ours / timed[form].stock)
        if measured.saved_by(timed[best]) > 0:
            return plans[best]
        if Form.AS_IT_IS in timed and measured.saved_by(timed[Form.AS_IT_IS]) == 0:  # grouped heads still save memory
            return plans[Form.AS_IT_IS]
        stock, ours = timed[best]
        return Plan(objection=f"measured as {plans[best].name}: {ours:.1f} µs, against {stock:.1f} as it is")

    def copies_to_spare(self, calls: Iterable[Node], facts: GraphFacts) -> list[Copies]:
        return list(filter(self._is_no_slower_without, copies.around_each(calls, facts)))

    def _is_no_slower_without(self, site: Copies) -> bool:
        """A copy is so small a share of the call's time that the saving may be in the noise."""
        trial = functools.partial(attention.of_copies, site)
        times = self._times_of(trial, "no copy", site.call, layout([*site.before, site.of_the_result]))
        return self._takes_any_layout(site.call) if times is None else measured.saved_by(times) >= 0

    def _times_of_plan(self, site: LongAttention, plan: Plan) -> Times | None:
        group = hint(site.grouping.key.group) if isinstance(site.grouping, Grouping) else 1
        trial = functools.partial(attention.of_a_plan, site, plan)
        return self._times_of(trial, plan.name, site.call, site.mask, group, len(site.backwards))

    def _times_of(self, trial: Callable[[], Trial], name: str, call: Node, *details: Hashable) -> Times | None:
        """Layers repeat, and making a trial takes a while."""
        if (kind := (name, call.target, layout([*call.args, *call.kwargs.values()]), *details)) not in self._times:
            device = example(source(call)).device
            self._times[kind] = measured.times_of(trial, f"attention with {name}", device, self._codegen)
        return self._times[kind]
