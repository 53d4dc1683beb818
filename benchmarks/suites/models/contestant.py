"""One contender in one case. Each method is a step of its measurement, and returns the figures that it adds."""

from contextlib import ExitStack
from functools import partial
from importlib import import_module
from statistics import median
from typing import Any

import torch

from benchmarks.autotuning import flushing_buffer
from benchmarks.contenders import COMPILERS, as_an_unknown_card, benchmark_mode, relative_error
from benchmarks.gpu_lock import alone_on_the_gpu
from benchmarks.options import Options
from benchmarks.suites.models.cases import CASES
from benchmarks.suites.models.compiling import cold_compiler, compile_figures
from benchmarks.workloads.models import Compiler
from benchmarks.workloads.tensors import randn
from fusewright.timing import profiling
from fusewright.timing.clocks import Call, summarise, time_on_host, time_replays

Figures = dict[str, Any]

COPIED_ROWS, COPIED_WIDTH = 2**16, 2**13  # 1 GiB, to measure the bandwidth with


class Contestant:
    """`prepare` takes the lock on the GPU for itself. For the other steps the caller holds it."""

    def __init__(self, case: str, name: str, options: Options) -> None:
        self._case, self._name, self._options = CASES[case], name, options
        self._samples: list[float] = []
        self._traces: list[profiling.Trace] = []

    def prepare(self) -> Figures:
        options, on_gpu = self._options, self._options.device == "cuda"
        if self._case.package:
            import_module(self._case.package)  # which takes seconds, so not under the lock
        if self._name == "liger":
            import_module("liger_kernel.transformers.monkey_patch")
        with ExitStack() as modes:
            modes.enter_context(benchmark_mode())
            modes.enter_context(cold_compiler())
            if self._name == "measured":
                modes.enter_context(as_an_unknown_card())
            with alone_on_the_gpu():
                self._task = self._case.build(options)
                if on_gpu:
                    flushing_buffer()
                with compile_figures() as figures:
                    self._run = self._task.bind_liger() if self._name == "liger" else self._task.bind(self._compiler())
                    self._run()
                self._clock = self._case.clock_on(options.device)(self._run, self._task.reset, options)
                memory = {"peak_bytes": self._clock.peak_bytes()} if on_gpu else {}
            modes.enter_context(torch.compiler.set_stance("fail_on_recompile"))
            self._modes = modes.pop_all()
        return {"shape": self._task.shape, **figures, **memory}

    def sample(self) -> Figures:
        self._samples += self._clock.sample()
        return summarise(self._samples)

    def start_profiler(self) -> Figures:
        """Its first start takes seconds, and needs no lock. It slows every later launch, so the samples come first."""
        with profiling.recording():
            return {}

    def trace(self) -> Figures:
        self._traces.append(self._clock.trace())
        return {}

    def read_traces(self) -> Figures:
        return profiling.break_down(self._traces) if self._samples else profiling.summarise_traces(self._traces)

    def compare(self) -> Figures:
        self._task.reset()
        return {"error": {what: relative_error(*pair) for what, pair in self._task.compare(self._run()).items()}}

    def time_floor(self) -> Figures:
        if self._task.least_work:
            return {"floor": {"us": self._microseconds(self._task.least_work)}}
        if not self._task.least_bytes:
            return {}
        source = randn(self._options, self._options.tokens(COPIED_ROWS), COPIED_WIDTH)
        bytes_per_us = 2 * source.nbytes / self._microseconds(partial(torch.neg, source))
        least_bytes = self._task.least_bytes()
        return {"floor": {"us": least_bytes / bytes_per_us, "bytes": least_bytes, "bytes_per_us": bytes_per_us}}

    def close(self) -> None:
        self._modes.close()

    def _compiler(self) -> Compiler:
        if self._name == "eager":
            return None
        # fullgraph turns every fallback to eager into an error. With dynamic=None a size is dynamic once it changes.
        return {"fullgraph": True, "dynamic": self._options.dynamic or None, **COMPILERS[self._name]()}

    def _microseconds(self, call: Call) -> float:
        clock = time_replays if self._options.device == "cuda" else time_on_host
        return median(clock({"floor": [call] * 4}, rounds=5)["floor"])
