"""Whether the attention kernel beats the back end or the products that it replaces."""

from __future__ import annotations

from fusewright.common.sizes import count
from fusewright.lowerings.providers import triton
from fusewright.ops.definition.definition import Call
from fusewright.ops.stages.attention import MOST_TOKENS, Attention
from fusewright.passes.rewriting.neighbours import Surroundings
from fusewright.policy.costs import UNALIGNED, Saving, has_rival_timings
from fusewright.policy.interface import Gain, Refusal, provided_at_most

_LARGE_BYTES = 16 << 20


def as_a_kernel(call: Call, around: Surroundings) -> Gain | Refusal:
    stage = _stage_of(call)
    if not has_rival_timings(call.device):
        return Refusal("the kernel has not been timed against the vendor's attention on this GPU")
    if stage.key.element_size() != 2:
        return Refusal("in float32 the kernel has no matrix instructions to use")
    if not all(launch.is_vectorised for launch in triton.plan(call, call.chain.empty_outputs())):
        return Refusal(UNALIGNED)
    cache = (count(stage.key.shape) + count(stage.value.shape)) * stage.key.element_size()
    if stage.mask is None and not around.copied_bytes and around.is_one_call and cache > _LARGE_BYTES:
        return Refusal("with no mask and no repeat to drop, the vendor's kernel reads so large a cache as fast")
    tokens = stage.query.shape[stage.tokens_axis]
    return provided_at_most(tokens, MOST_TOKENS, "query tokens", saving(call, around).microseconds)


def saving(call: Call, around: Surroundings) -> Saving:
    """Stock writes each repeat of K and V, and reads it back. What a mask hides is known only at run time."""
    return Saving(2 * around.copied_bytes, 1 + 2 * (around.copied_bytes > 0))


def _stage_of(call: Call) -> Attention:
    return next(stage for stage in call.chain.stages if isinstance(stage, Attention))
