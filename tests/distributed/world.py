"""Runs a test's body on every rank of a gloo group over loopback. Each world is started once, and reused."""

import functools
import importlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

TIMEOUT = 300  # for one test, which may wait for a C++ compiler on a busy machine

_ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
_ON_ONE_GPU = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "32"}
_ANYWHERE = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


class World:
    def __init__(self, size, gpu=False):
        # Forking spares each rank the seconds of a first compile, but a GPU does not survive it.
        context = multiprocessing.get_context("spawn" if gpu else "forkserver")
        context.set_forkserver_preload(["tests.distributed.warm_up"])
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        with mock.patch.dict(os.environ, _ANYWHERE | (_ON_ONE_GPU if gpu else _ON_CPU)):
            for rank in range(size):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(rank, size, self._folder.name, theirs), daemon=True)
                process.start()
                theirs.close()
                self._pipes.append(ours)
                self._processes.append(process)

    @property
    def is_up(self):
        return all(process.is_alive() for process in self._processes)

    def run(self, function, **arguments):
        """Fails as soon as one rank does, and then ends them all, since the others may be waiting for it."""
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, arguments))
        pending, deadline = list(self._pipes), time.monotonic() + TIMEOUT
        while pending:
            ready = multiprocessing.connection.wait(pending, deadline - time.monotonic())
            pipe = (ready or pending)[0]
            try:
                failure = pipe.recv() if ready else f"no answer in {TIMEOUT} s"
            except EOFError:
                failure = "the process died"
            if failure:
                self.close()
                pytest.fail(f"rank {self._pipes.index(pipe)}: {failure}", pytrace=False)
            pending.remove(pipe)

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


_worlds = {}


def on_ranks(*sizes, gpu=False):
    """Makes a test run on each rank of a world of each size. Its argument `ranks` is that size."""

    def decorate(body):
        @functools.wraps(body)
        def test(ranks, **parameters):
            if (ranks, gpu) not in _worlds or not _worlds[ranks, gpu].is_up:
                _worlds[ranks, gpu] = World(ranks, gpu)
            _worlds[ranks, gpu].run(body, ranks=ranks, **parameters)

        return pytest.mark.parametrize("ranks", sizes)(pytest.mark.gpu(test) if gpu else test)

    return decorate


def _serve(rank, size, folder, pipe):
    store, timeout = f"file://{folder}/store", timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", store, timeout, size, rank)
    while True:
        try:
            module, name, arguments = pipe.recv()
        except EOFError:
            return
        try:
            function = getattr(importlib.import_module(module), name)
            torch.compiler.reset()
            torch.manual_seed(rank)
            getattr(function, "__wrapped__", function)(**arguments)
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)
