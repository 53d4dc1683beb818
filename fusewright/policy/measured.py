"""The policy that times each distinct choice against Inductor's code for the same nodes, on the GPU at hand."""

from __future__ import annotations

import dataclasses
import functools
import logging
import warnings
from collections.abc import Callable

import torch

from fusewright.common.errors import UnsupportedError
from fusewright.common.source_digest import source_digest
from fusewright.kernels import tuning
from fusewright.kernels.targets import IS_PREVIEW
from fusewright.lowerings.inductor import fused_ops
from fusewright.ops.definition.definition import Call
from fusewright.ops.definition.provider import Provider
from fusewright.ops.definition.registry import providers
from fusewright.passes.rewriting.neighbours import Surroundings
from fusewright.policy.estimated import Estimated, within_reach
from fusewright.policy.interface import Gain, Refusal
from fusewright.policy.measuring import running, trials
from fusewright.policy.measuring.store import Store, Times

_NOISE, _NOISE_US = 0.01, 0.1  # a gain must exceed this share of stock's time, and this much

_log = logging.getLogger("fusewright")


@dataclasses.dataclass(frozen=True)
class Measured:
    estimate: Estimated

    def looks_at(self, surroundings: Callable[[], Surroundings]) -> Surroundings:
        return surroundings()

    def judge(self, call: Call, provider: Provider, around: Surroundings | None) -> Gain | Refusal:
        assert around is not None
        if provider.name == "reference" or around.shares_work or around.holds_a_repeat:  # which no time could excuse
            return self.estimate.judge(call, provider, around)
        try:
            times = self._times(call, provider, around)
        except Exception as error:
            return self._estimated(call, provider, around, str(error).strip().partition("\n")[0] or repr(error))
        if times.stock - times.ours > max(_NOISE * times.stock, _NOISE_US):
            return within_reach(call, around, times.stock - times.ours)
        return Refusal(
            f"measured with its neighbours: {times.ours:.1f} µs, against {times.stock:.1f} for Inductor's code"
        )

    def _times(self, call: Call, provider: Provider, around: Surroundings) -> Times:
        if self.estimate.codegen == "none":
            raise UnsupportedError('with codegen="none" there is no code of Inductor\'s to time')
        store, trial = store_for(call.device), trials.cut_out(around.fusion, provider.name, around.written)

        def measure() -> Times:
            fused_ops.register(call.op)
            times = running.timed(trial, call.device)
            _log.info("measured %s on %s: %.1f µs, against %.1f", call.op.name, provider.name, times.ours, times.stock)
            return times

        return store.times(f"{trial.text}\n{running.inherited_options()}", measure)

    def _estimated(self, call: Call, provider: Provider, around: Surroundings, cause: str) -> Gain | Refusal:
        _say_once(f'fusewright estimates where policy="measured" cannot measure: {cause}')
        outcome = self.estimate.judge(call, provider, around)
        return Refusal(f"estimated, not measured: {outcome.reason}") if isinstance(outcome, Refusal) else outcome


def store_for(device: torch.device) -> Store:
    code = [source_digest(), tuning.loaded_tables(), *(provider.fingerprint() for provider in providers().values())]
    return Store(card_of(device), repr((torch.__version__, torch.backends.cuda.matmul.fp32_precision, code)))


def card_of(device: torch.device) -> str:
    if device.type != "cuda" or not torch.cuda.is_available() or IS_PREVIEW.get():
        raise UnsupportedError("it times only on an NVIDIA or AMD GPU that is present")
    return torch.cuda.get_device_name(device)


def fingerprint() -> list[str]:
    """Of every verdict that a graph could be given."""
    return [store_for(torch.device("cuda", index)).fingerprint() for index in range(torch.cuda.device_count())]


@functools.cache
def _say_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
