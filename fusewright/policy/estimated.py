"""The default policy: whether a graph gets faster with a fused op in it than with Inductor's own kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from types import ModuleType

from fusewright.common.sizes import count
from fusewright.kernels.targets import target_of
from fusewright.ops.definition.definition import Call
from fusewright.ops.definition.provider import Provider
from fusewright.ops.stages.linear import Adapter, Matmul
from fusewright.ops.stages.stage import ATTENTION, EXPERTS, ROUTER
from fusewright.passes.rewriting.neighbours import Surroundings
from fusewright.policy import adapters, attention, experts, gradients, matmuls, memory_bound
from fusewright.policy.costs import Saving
from fusewright.policy.interface import Bound, Gain, Refusal, provided_at_most

_CPU_TINY, _CPU_HUGE = 1 << 13, 1 << 24


@dataclasses.dataclass(frozen=True)
class Estimated:
    codegen: str

    def looks_at(self, surroundings: Callable[[], Surroundings]) -> Surroundings:
        return surroundings()

    def judge(self, call: Call, provider: Provider, around: Surroundings | None) -> Gain | Refusal:
        assert around is not None
        if provider.name == "reference":
            return Refusal("the reference is slower than Inductor's code")
        if around.shares_work:
            return Refusal("an intermediate result is used elsewhere, so it would be computed twice")
        if target_of(call.device).device_type == "cpu" and not provider.is_foreign:
            return _unless(_on_the_cpu(call, provider, around), call)
        if provider.name == "cublas" and _model_of(call, around) is adapters:
            return adapters.as_a_vendors_matmul(call, around)
        if provider.name == "cublas":
            return matmuls.as_an_epilogue(call, around)
        if provider.name == "triton":
            return _model_of(call, around).as_a_kernel(call, around)
        return _unless(provider.objection(call, self.codegen), call)


def within_reach(call: Call, around: Surroundings, microseconds: float) -> Gain | Refusal:
    """A gain at the example's sizes. A kernel for few tokens loses at many, so a dynamic number of them is guarded."""
    model = _model_of(call, around)
    tokens: Bound | None = model.few_tokens(call, around) if model in (matmuls, attention, experts) else None
    if tokens is None or isinstance(tokens[0], int):
        return Gain(microseconds)
    return provided_at_most(*tokens, microseconds, may_guard=model is attention or not around.is_a_prompt)


def saving(call: Call, around: Surroundings) -> Saving | None:
    """What one kernel saves over Inductor's code, for the report. None if there is no model of it."""
    model = _model_of(call, around)
    return model.saving(call, around) if call.chain.skeleton or model in (matmuls, adapters) else None


def _model_of(call: Call, around: Surroundings) -> ModuleType:
    if isinstance(call.chain.stages[0], Adapter):
        return adapters
    if any(isinstance(stage, Matmul) for stage in call.chain.stages):
        return matmuls
    if call.chain.skeleton in (EXPERTS, ROUTER):
        return experts
    if around.is_a_gradient:
        return gradients
    return attention if call.chain.skeleton == ATTENTION else memory_bound


def _unless(objection: str | None, call: Call) -> Gain | Refusal:
    """With no model of a provider, each stage that it takes counts as a launch saved."""
    return Refusal(objection) if objection else Gain(Saving(0, len(call.chain.stages)).microseconds)


def _on_the_cpu(call: Call, provider: Provider, around: Surroundings) -> str | None:
    if provider.name != "inductor" or not around.is_complex:
        return "on the CPU, only complex RoPE gains"
    # Real arithmetic saves calls and float32 copies, but its loop is slower than torch's complex product.
    inputs = call.chain.activations
    elements = sum(count(x.shape) for x in inputs)
    if elements <= _CPU_TINY or (elements >= _CPU_HUGE and inputs[0].element_size() == 2):
        return None
    return "at this size and dtype, the CPU's complex product is faster"
