"""Lets many processes compile at once, while only one at a time uses the GPU.

A process holds the lock throughout a case, except while it compiles. So nothing disturbs a timing, Inductor's
autotuning included.
"""

import fcntl
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any
from unittest import mock

import torch
import torch._inductor.config

from fusewright.policy.measuring import running
from fusewright.timing.clocks import synchronize

LOCK_FILE = Path(tempfile.gettempdir()) / "fusewright-benchmarks.lock"


class _Lock:
    def __init__(self, file: IO[str]) -> None:
        self._file, self._held = file, False

    @contextmanager
    def state(self, held: bool) -> Iterator[None]:
        before = self._held
        self._set(held)
        try:
            yield
        finally:
            self._set(before)

    def _set(self, held: bool) -> None:
        if self._held and not held:
            synchronize()
            torch.cuda.empty_cache()
        fcntl.flock(self._file, fcntl.LOCK_EX if held else fcntl.LOCK_UN)
        self._held = held


def start_worker(device: str) -> None:
    """Readies a process that will share the machine with many others."""
    torch._inductor.config.compile_threads = 1  # the jobs already fill the cores
    # Starting CUDA and its libraries takes seconds, which should not be spent holding the lock.
    x = torch.ones(1, 1, 8, 64, dtype=torch.bfloat16, device=device)
    torch.nn.functional.scaled_dot_product_attention(x, x, x) @ x.mT


@contextmanager
def gpu_reserved() -> Iterator[None]:
    """Holds the lock without a break, on behalf of processes that have nothing left to compile."""
    with LOCK_FILE.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def alone_on_the_gpu() -> Iterator[None]:
    from torch._dynamo import convert_frame
    from torch._inductor.fx_passes import pad_mm
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton import JITFunction

    compilers = (
        (convert_frame, "_compile"),
        (running, "compiled"),
        (CachingAutotuner, "_precompile_config"),
        (JITFunction, "_do_compile"),
    )
    with LOCK_FILE.open("a") as file, ExitStack() as patches:
        lock = _Lock(file)
        for owner, name in compilers:
            patches.enter_context(mock.patch.object(owner, name, lock.state(False)(getattr(owner, name))))
        # Inductor times matmuls in the middle of a compile, to decide whether to pad them and which template to use.
        timer: Callable[..., Any] = lock.state(True)(pad_mm.get_do_bench())
        patches.enter_context(mock.patch.object(pad_mm, "get_do_bench", lambda: timer))
        patches.enter_context(
            mock.patch.object(benchmarker, "benchmark_gpu", lock.state(True)(benchmarker.benchmark_gpu))
        )
        patches.enter_context(mock.patch.object(running, "timed", lock.state(True)(running.timed)))
        with lock.state(True):
            yield
