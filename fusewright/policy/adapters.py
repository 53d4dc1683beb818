"""Whether an adapter's products are faster together, or added up where they land. The vendor runs them either way."""

from __future__ import annotations

from fusewright.common.sizes import count
from fusewright.ops.definition.definition import Call
from fusewright.ops.stages.linear import Accumulated, Stacked
from fusewright.passes.rewriting.neighbours import Surroundings
from fusewright.policy.costs import VECTOR_BYTES, Saving, has_rival_timings
from fusewright.policy.interface import Gain, Refusal


def as_a_vendors_matmul(call: Call, around: Surroundings) -> Gain | Refusal:
    stage = call.chain.stages[0]
    if not has_rival_timings(call.device):
        return Refusal("an adapter's matmuls have not been timed on this GPU")
    if isinstance(stage, Stacked) and any(rank * stage.x.element_size() % VECTOR_BYTES for rank in stage.ranks):
        return Refusal("at this rank, the parts of a joined result would be unaligned")
    return Gain(saving(call, around).microseconds)


def saving(call: Call, around: Surroundings) -> Saving:
    stage = call.chain.stages[0]
    if isinstance(stage, Stacked):  # joining the weights takes a launch
        return Saving((len(stage.ranks) - 1) * count(stage.x.shape) * stage.x.element_size(), len(stage.ranks) - 2)
    assert isinstance(stage, Accumulated)
    return Saving(2 * count(stage.total.shape) * stage.total.element_size(), 1)
