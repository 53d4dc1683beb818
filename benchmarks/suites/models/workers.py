"""Processes that each host one contestant at a time.

A case's contenders compile side by side, share no memory and no CUDA graphs, and cannot crash each other.
"""

import gc
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.contenders import benchmark_mode
from benchmarks.gpu_lock import start_worker
from benchmarks.options import Options
from benchmarks.suites.models.contestant import Contestant, Figures

LEAKED_BYTES = 2**30  # of the GPU's memory; a process that keeps more after a case is ended


class WorkerError(Exception):
    """Holds the worker's traceback."""


class Host:
    """What runs in a worker. A request is one of these methods' names, with its arguments."""

    def __init__(self, options: Options) -> None:
        self._options = options

    def enter(self, case: str, name: str) -> Figures:
        self._contestant = Contestant(case, name, self._options)
        return self._contestant.prepare()

    def step(self, method: str) -> Figures:
        try:
            return getattr(self._contestant, method)()
        finally:
            torch.cuda.empty_cache()  # the next process needs the room

    def leave(self) -> Figures:
        self._contestant.close()
        del self._contestant
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        return {"reusable": torch.cuda.memory_reserved() < LEAKED_BYTES}


class Worker:
    def __init__(self, options: Options) -> None:
        spawning = multiprocessing.get_context("spawn")  # a forked process cannot use CUDA
        self._pipe, theirs = spawning.Pipe()
        self._process = spawning.Process(target=_serve, args=(theirs, options), daemon=True)
        self._process.start()
        theirs.close()

    def send(self, *request: str) -> None:
        with suppress(OSError):  # `receive` reports a process that has died
            self._pipe.send(request)

    def receive(self) -> Figures:
        try:
            answer = self._pipe.recv()
        except (EOFError, OSError):
            self.end()
            raise WorkerError(f"its process died with status {self._process.exitcode}") from None
        if isinstance(answer, WorkerError):
            raise answer
        return answer

    def signal(self, number: int) -> None:
        if self._process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    def end(self) -> None:
        self._process.kill()
        self._process.join()


class Pool:
    """Reuses workers, since one takes as long to start as a small case to compile."""

    def __init__(self, options: Options) -> None:
        self._options, self._lock = options, threading.Lock()
        self._all: list[Worker] = []
        self._idle: list[Worker] = []

    def hire(self, fresh: bool) -> Worker:
        with self._lock:
            idle = self._idle.pop() if self._idle else None
        if idle and not fresh:
            return idle
        if idle:
            idle.end()
        self._all.append(worker := Worker(self._options))
        return worker

    def take_back(self, worker: Worker) -> None:
        self._idle.append(worker)

    @contextmanager
    def paused(self, but: Collection[Worker]) -> Iterator[None]:
        """Leaves the host's cores to a few workers."""
        others = [worker for worker in self._all if worker not in but]
        try:
            for worker in others:
                worker.signal(signal.SIGSTOP)
            yield
        finally:
            for worker in others:
                worker.signal(signal.SIGCONT)

    def close(self) -> None:
        for worker in self._all:
            worker.end()


def spare_the_collector() -> None:
    """Tracing a deep model allocates so fast that much of its time would go to walking the heap."""
    gc.freeze()
    gc.set_threshold(100_000)


def _serve(pipe: Connection, options: Options) -> None:
    start_worker(options.device)
    if options.device == "cuda":
        # The compiler's own start takes seconds, and is no part of any case's compile time.
        with benchmark_mode():
            torch.compile(lambda x: x + 1)(torch.ones(1, device="cuda"))
    spare_the_collector()
    host = Host(options)
    while True:
        method, *arguments = pipe.recv()
        try:
            answer: Any = getattr(host, method)(*arguments)
        except Exception:
            answer = WorkerError(traceback.format_exc())
        pipe.send(answer)
