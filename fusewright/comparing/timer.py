"""Times the sides in turns, on the clock that suits their device."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from fusewright.common import private_torch
from fusewright.comparing.state.snapshot import Snapshot
from fusewright.timing import clocks, host_profile, profiling
from fusewright.timing.clocks import Call, Samples

BUDGET_US, TURN_US = 4e6, 5e4  # for all rounds, and for one side's calls in a round
FEWEST_ROUNDS, MOST_ROUNDS, MOST_REPEATS = 9, 25, 9
REPLAYS, TRACES = 5, 9
HEAD_START_CYCLES = 10**6
LAUNCH_BOUND = 0.5  # from this share of a call's time in launching it, the host may hold the device up
_PROFILER_LOG_LEVEL = "KINETO_LOG_LEVEL"


class Timer:
    """The wall clock, which waits for the devices around each call."""

    name = "wall"

    def __init__(self, devices: Collection[torch.device], state: Snapshot) -> None:
        self._accelerators = [device for device in devices if device.type != "cpu"]
        self._state, self._rewind = state, state.rewind

    def rounds(self, calls: Mapping[str, Call], check: Callable[[], None]) -> Samples:
        """One time for each side in each round. `check` runs after each turn."""
        slowest = max(self._sample(call, 1)[0] for call in calls.values())
        repeats = _clamp(TURN_US / slowest, 1, MOST_REPEATS)
        rounds = _clamp(BUDGET_US / (len(calls) * (repeats + 1) * slowest), FEWEST_ROUNDS, MOST_ROUNDS)
        if _has_other_ranks():  # which must all make the same number of calls
            repeats, rounds = 3, FEWEST_ROUNDS
        samples: Samples = {name: [] for name in calls}
        for name in clocks.take_turns(list(calls), rounds):
            samples[name].append(median(self._sample(calls[name], repeats)))
            check()
        return samples

    def replays(self, calls: Mapping[str, Call], as_called: Samples) -> Samples | None:
        """The times of CUDA graphs of the calls, if the host holds them up and they can be captured."""
        return None

    def peak_bytes(self, call: Call) -> int | None:
        self._rewind()
        with _quiet_profiler():
            return None if self._accelerators else host_profile.peak_bytes(call)

    def breakdowns(self, calls: Mapping[str, Call]) -> tuple[dict[str, dict[str, Any]], Samples | None]:
        """Each side's time by kind of work, and on a GPU the summed kernel time of each of its traces."""
        if self._accelerators:
            return {}, None
        traces = self._traces(calls, host_profile.recording)
        return {name: profiling.break_down(own, calls=1) | {"launches": None} for name, own in traces.items()}, None

    def _traces(self, calls: Mapping[str, Call], recording: Callable[[], Any]) -> dict[str, list[profiling.Trace]]:
        """One call in each, so that no rewind is recorded."""
        traces: dict[str, list[profiling.Trace]] = {name: [] for name in calls}
        for name in clocks.take_turns(list(calls), TRACES):
            self._rewind()
            calls[name]()  # brings the clocks back up after the host's pause
            self._rewind()
            with _quiet_profiler(), recording() as trace:
                calls[name]()
            traces[name].append(trace)
        return traces

    def _sample(self, call: Call, repeats: int) -> list[float]:
        def finished() -> None:
            call()
            self._wait()

        return [self._on_host(finished) for _ in range(repeats)]

    def _on_host(self, call: Call) -> float:
        self._rewind()
        self._wait()
        return clocks.time_on_host({"call": [call]}, rounds=1)["call"][0]

    def _wait(self) -> None:
        for device in self._accelerators:
            torch.accelerator.synchronize(device)


class CudaTimer(Timer):
    """Events on the current GPU, around calls that follow each other as in a loop."""

    name = "events"

    def replays(self, calls: Mapping[str, Call], as_called: Samples) -> Samples | None:
        if _has_other_ranks():
            return None
        launching = {name: median(self._on_host(call) for _ in range(3)) for name, call in calls.items()}
        if all(launching[name] < LAUNCH_BOUND * median(times) for name, times in as_called.items()):
            return None
        try:
            for call in calls.values():
                self._rewind()
                with _waits_forbidden():  # a wait inside a capture would leave CUDA's state broken
                    call()
            turns = {name: self._captured(call) for name, call in calls.items()}
        except RuntimeError:
            return None
        samples: Samples = {name: [] for name in calls}
        for name in clocks.take_turns(list(calls), min(map(len, as_called.values()))):
            samples[name].append(turns[name]())
        return samples

    def peak_bytes(self, call: Call) -> int | None:
        self._rewind()
        return profiling.peak_bytes(call)

    def breakdowns(self, calls: Mapping[str, Call]) -> tuple[dict[str, dict[str, Any]], Samples | None]:
        traces = self._traces(calls, profiling.recording)
        totals = {name: [sum(map(sum, trace.values())) for trace in own] for name, own in traces.items()}
        if not all(map(median, totals.values())):  # CUPTI is missing, or another tool holds it
            return {}, None
        # The profiler now and then loses a trace.
        totals = {name: [total or median(own) for total in own] for name, own in totals.items()}
        return {name: profiling.break_down(own, calls=1) for name, own in traces.items()}, totals

    def _captured(self, call: Call) -> Callable[[], float]:
        """What times one turn of replays of the call's CUDA graph."""
        self._rewind()
        graph = clocks.capture([call], self._rewind)
        self._rewind()
        graph.replay()
        # Restoring a whole KV cache would push out of L2 what a loop of steps finds there, and cost a small step 4%.
        rewind = self._state.light_rewind()

        def rewind_ahead() -> None:
            rewind()
            private_torch.keep_the_gpu_busy(HEAD_START_CYCLES)  # or it would wait for the replay's launch

        def turn() -> float:
            self._rewind()
            return median(clocks.time_on_device(graph.replay, REPLAYS, rewind_ahead))

        return turn

    def _sample(self, call: Call, repeats: int) -> list[float]:
        return clocks.time_on_device(call, repeats, self._rewind)


@contextlib.contextmanager
def timer_for(devices: Collection[torch.device], state: Snapshot) -> Iterator[Timer]:
    accelerators = [device for device in devices if device.type != "cpu"]
    if [device.type for device in accelerators] == ["cuda"]:
        with torch.cuda.device(accelerators[0]):
            yield CudaTimer(devices, state)
    else:
        yield Timer(devices, state)


@contextlib.contextmanager
def _quiet_profiler() -> Iterator[None]:
    """Newer torch prints two lines for each trace, which would bury the progress."""
    is_ours = _PROFILER_LOG_LEVEL not in os.environ
    os.environ.setdefault(_PROFILER_LOG_LEVEL, "6")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Profiler clears events")
            yield
    finally:
        if is_ours:
            del os.environ[_PROFILER_LOG_LEVEL]


@contextlib.contextmanager
def _waits_forbidden() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _clamp(value: float, low: int, high: int) -> int:
    return max(low, min(high, int(value)))
