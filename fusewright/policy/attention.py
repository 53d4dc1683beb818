"""Whether the attention kernel beats the back end or the products that it replaces."""

from __future__ import annotations

from fusewright.common.sizes import count, hint
from fusewright.lowerings.providers import triton
from fusewright.ops.definition.definition import Call
from fusewright.ops.stages.attention import MOST_TOKENS, Attention
from fusewright.passes.rewriting.neighbours import Surroundings
from fusewright.policy.costs import UNALIGNED, Saving, has_rival_timings
from fusewright.policy.interface import Bound, Gain, Refusal, provided_at_most

_LARGE_BYTES, _SHORT, _FEW_KEY_HEADS = 16 << 20, 512, 8


def as_a_kernel(call: Call, around: Surroundings) -> Gain | Refusal:
    stage = _stage_of(call)
    if not has_rival_timings(call.device):
        return Refusal("the kernel has not been timed against the vendor's attention on this GPU")
    if stage.key.element_size() != 2:
        return Refusal("in float32 the kernel has no matrix instructions to use")
    if not all(launch.is_vectorised for launch in triton.plan(call, call.chain.empty_outputs())):
        return Refusal(UNALIGNED)
    if around.is_one_call and not around.copied_bytes and (objection := _against_the_back_end(stage)):
        return Refusal(objection)
    return provided_at_most(*few_tokens(call, around), saving(call, around).microseconds)


def few_tokens(call: Call, around: Surroundings) -> Bound:
    stage = _stage_of(call)
    return Bound(stage.query.shape[stage.tokens_axis], MOST_TOKENS, "query tokens")


def _against_the_back_end(stage: Attention) -> str | None:
    """With no repeat to drop, what is left to gain is latency, and the blocks that a mask hides."""
    length = hint(stage.key.shape[stage.tokens_axis])
    is_large = (count(stage.key.shape) + count(stage.value.shape)) * stage.key.element_size() > _LARGE_BYTES
    if stage.mask is None and (is_large or length < _SHORT):
        return "with no mask and no repeat to drop, the vendor's kernel is as fast at this size"
    if is_large and count(stage.key.shape[:-1]) // length < _FEW_KEY_HEADS:
        return "the vendor's kernel is faster on so long a cache of so few heads"
    return None


def saving(call: Call, around: Surroundings) -> Saving:
    """Stock writes each repeat of K and V, and reads it back. What a mask hides is known only at run time."""
    return Saving(2 * around.copied_bytes, 1 + 2 * (around.copied_bytes > 0))


def _stage_of(call: Call) -> Attention:
    return next(stage for stage in call.chain.stages if isinstance(stage, Attention))
