"""Whether a mixture's kernels beat what stock runs. They are timed up to 64 tokens in docs/performance.md."""

from __future__ import annotations

from fusewright.common.sizes import count
from fusewright.ops.definition.definition import Call
from fusewright.ops.stages.experts.routed import Routed, Shared
from fusewright.ops.stages.experts.routing import InBestGroups, TopK
from fusewright.passes.rewriting.neighbours import Surroundings
from fusewright.policy.costs import UNALIGNED, Saving, has_rival_timings
from fusewright.policy.interface import Bound, Gain, Refusal, provided_at_most
from fusewright.policy.matmuls import FEW_ROWS, UNMEASURED, has_whole_vectors

_LAUNCHES_OF_A_TOP_K, _LAUNCHES_OF_A_LAYER = 2, 3


def as_a_kernel(call: Call, around: Surroundings) -> Gain | Refusal:
    gain = saving(call, around).microseconds
    if not has_rival_timings(call.device):
        return Refusal(UNMEASURED)
    if not (layers := _layers(call)):
        return Gain(gain)
    if layers[0].weight.element_size() != 2:
        return Refusal("in float32 the vendor's matmul is faster")
    if not all(has_whole_vectors(own.weight[0]) or has_whole_vectors(own.weight[0].T) for own in layers):
        return Refusal(UNALIGNED)
    if not all(has_whole_vectors(own.weight) for own in _shared(call)):
        return Refusal(UNALIGNED)
    bound = few_tokens(call, around)
    return provided_at_most(*bound, gain, may_guard=not around.is_a_prompt) if bound else Gain(gain)


def few_tokens(call: Call, around: Surroundings) -> Bound | None:
    """Copying the weights is slower at any number."""
    layers = _layers(call)
    return Bound(layers[0].chosen.shape[0], FEW_ROWS, "tokens") if layers and not around.copies_weights else None


def saving(call: Call, around: Surroundings) -> Saving:
    """A gather writes the weights of every pair, and the matmul reads them back."""
    choices = sum(2 if isinstance(own, InBestGroups) else isinstance(own, TopK) for own in call.chain.stages)
    layers, described = _layers(call), call.chain.described
    elements = sum(count(described[own].shape) * count(own.weight.shape[2:]) for own in layers)
    copied = 2 * elements * layers[0].weight.element_size() if around.copies_weights else 0
    return Saving(copied, choices * _LAUNCHES_OF_A_TOP_K + len(layers) * _LAUNCHES_OF_A_LAYER + len(_shared(call)))


def _layers(call: Call) -> list[Routed]:
    return [stage for stage in call.chain.stages if isinstance(stage, Routed)]


def _shared(call: Call) -> list[Shared]:
    return [stage for stage in call.chain.stages if isinstance(stage, Shared)]
