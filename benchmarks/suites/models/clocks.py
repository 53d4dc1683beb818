"""The ways to time a task. A clock takes one contender's samples and traces, a turn at a time."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import torch

from benchmarks.autotuning import flushing_buffer
from benchmarks.options import Options
from fusewright.timing import profiling
from fusewright.timing.clocks import Call, capture, time_on_device, time_on_host
from fusewright.timing.profiling import Trace


class Clock:
    turns = 0  # of `sample`; with none, the time is the sum of the kernels in a trace
    traces = 1
    times_the_host = False

    def __init__(self, run: Callable[..., Any], reset: Call, options: Options) -> None:
        self.run, self.reset, self.options = run, reset, options

    def sample(self) -> list[float]:
        raise NotImplementedError

    def trace(self) -> Trace:
        self.reset()
        return profiling.trace_calls(self.run)

    def peak_bytes(self) -> int:
        self.reset()
        return profiling.peak_bytes(self.run)


class KernelTime(Clock):
    """For a few blocks, whose kernels the host might not launch in time."""

    traces = 15


class DeviceTime(Clock):
    """From the start of a long call's first kernel to the end of its last."""

    turns = 3

    def sample(self) -> list[float]:
        return time_on_device(self.run, 3, self.reset)


class ReplayTime(Clock):
    """The call as one CUDA graph."""

    turns = 5

    def __init__(self, run: Call, reset: Call, options: Options) -> None:
        super().__init__(run, reset, options)
        reset()
        self.graph = capture([run])

    def sample(self) -> list[float]:
        return time_on_device(self.graph.replay, 5, self.reset)

    def trace(self) -> Trace:
        self.reset()
        return profiling.trace_calls(self.graph.replay)


class TokenTime(Clock):
    """By the wall clock, from one token of `generate` to the next. It waits for the device after each."""

    turns = 5
    times_the_host = True

    def sample(self) -> list[float]:
        moments: list[float] = []
        self.run(self.options.repeats(32) + 2, lambda: moments.append(time.perf_counter()))
        # The first token is reported before the device has finished the prompt.
        return [(end - start) * 1e6 for start, end in pairwise(moments[1:])]

    def trace(self) -> Trace:
        traces: list[Trace] = []
        with ExitStack() as stack:

            def record_after_the_prompt() -> None:
                if not traces:
                    traces.append(stack.enter_context(profiling.recording()))

            self.run(1 + profiling.CALLS_PER_TRACE, record_after_the_prompt)
        return traces[0]

    def peak_bytes(self) -> int:
        """All that is reserved, since the pool of the CUDA graphs does not count as allocated."""
        flushing_buffer.cache_clear()
        torch.cuda.empty_cache()
        super().peak_bytes()
        return torch.cuda.max_memory_reserved()


class HostTime(Clock):
    """What stands in for a device's clock on a CPU."""

    turns = 15

    def sample(self) -> list[float]:
        self.reset()
        return time_on_host({"run": [self.run]}, rounds=2)["run"]
