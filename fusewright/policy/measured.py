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
from fusewright.policy.measuring import fusions, running
from fusewright.policy.measuring.store import Store, Times
from fusewright.policy.measuring.trials import Trial

ESTIMATED = "estimated, not measured: "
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

        def trial() -> Trial:
            fused_ops.register(call.op)
            return fusions.cut_out(around.fusion, provider.name, around.written)

        times = times_of(trial, f"{call.op.name} on {provider.name}", call.device, self.estimate.codegen)
        if times is None:
            outcome = self.estimate.judge(call, provider, around)
            return Refusal(ESTIMATED + outcome.reason) if isinstance(outcome, Refusal) else outcome
        if saved_by(times) > 0:
            return within_reach(call, around, saved_by(times))
        return Refusal(
            f"measured with its neighbours: {times.ours:.1f} µs, against {times.stock:.1f} for Inductor's code"
        )


def times_of(make_trial: Callable[[], Trial], name: str, device: torch.device, codegen: str) -> Times | None:
    """From the store, or else from the GPU. None, after a warning, if it cannot be measured."""

    def measure(trial: Trial) -> Times:
        times = running.timed(trial, device)
        _log.info("measured %s: %.1f µs, against %.1f", name, times.ours, times.stock)
        return times

    try:
        if codegen == "none":
            raise UnsupportedError('with codegen="none" there is no code of Inductor\'s to time')
        store, trial = store_for(device), make_trial()
        return store.times(f"{trial.text}\n{running.inherited_options()}", lambda: measure(trial))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or repr(error)
        _say_once(f'fusewright estimates where policy="measured" cannot measure: {cause}')
        return None


def saved_by(times: Times) -> float:
    """In microseconds, and 0 within the noise."""
    saved = times.stock - times.ours
    return saved if abs(saved) > max(_NOISE * times.stock, _NOISE_US) else 0.0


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
