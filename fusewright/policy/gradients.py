"""Whether a backward chain beats Inductor, which reads a gradient again for its sums down the rows."""

from __future__ import annotations

from fusewright.common.sizes import hint
from fusewright.lowerings.providers import triton
from fusewright.ops.definition.definition import Call
from fusewright.ops.stages.norm import INDUCTOR_HOLDS
from fusewright.ops.stages.rotate_runs import RotateRuns
from fusewright.ops.stages.sums import ColumnSum, RowSum
from fusewright.passes.rewriting.neighbours import Surroundings
from fusewright.policy.costs import UNALIGNED, Saving, has_rival_timings
from fusewright.policy.interface import Gain, Refusal
from fusewright.policy.memory_bound import AT_THE_FLOOR, floor_of

_WITH_A_ROTATION, _WITH_WIDE_ROWS, _FOR_EACH_SUM = 0.5, 0.1, 0.1  # what Inductor loses, as a share of the floor


def as_a_kernel(call: Call, around: Surroundings) -> Gain | Refusal:
    if not has_rival_timings(call.device):
        return Refusal("the backward kernels have not been timed against Inductor's on this GPU")
    launches = triton.plan(call, call.chain.empty_outputs())
    if not all(launch.is_vectorised for launch in launches if hint(launch.programs)):
        return Refusal(UNALIGNED)
    gain = saving(call, around).microseconds
    return Gain(gain) if gain > 0 else Refusal(AT_THE_FLOOR)


def saving(call: Call, around: Surroundings) -> Saving:
    chain = call.chain
    kinds = [type(stage) for stage in chain.stages]
    is_wide = RowSum in kinds and hint(chain.described[chain.outputs[0]].shape[-1]) > INDUCTOR_HOLDS
    sums = kinds.count(ColumnSum)
    lost = _WITH_A_ROTATION * (RotateRuns in kinds) + _WITH_WIDE_ROWS * is_wide + _FOR_EACH_SUM * sums
    return Saving(floor_of(chain) * lost - around.extra_bytes, max(sums - 1, 0) - around.extra_launches)
