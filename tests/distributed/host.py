"""The kernel's own source, run on the CPU. It checks the protocol and the arithmetic, not a GPU's memory model."""

import ctypes
import functools
import subprocess
import tempfile
import threading
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from fusewright import ops
from fusewright.distributed import peers
from fusewright.kernels.hip import runtime
from fusewright.kernels.hip.communicator import Communicator, buffer_bytes

THREADS = 24  # three lines, and few enough that small inputs span several blocks
LAUNCHER = 'extern "C" const char* launch(unsigned blocks, void* call) { return fusewright::run<%s>(blocks, call); }'

_BUILDING = threading.Lock()


@functools.cache
def _built(source):
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "c++",
            "-x",
            "c++",
            "-std=c++17",
            "-O1",
            "-shared",
            "-fPIC",
            "-pthread",
            "-",
            "-o",
            f"{folder}/kernel.so",
        ]
        subprocess.run(command, input=source, text=True, check=True)
        launch = ctypes.CDLL(f"{folder}/kernel.so").launch
    launch.restype = ctypes.c_char_p
    return launch


class HostCommunicator(Communicator):
    launches = 0

    def __init__(self, buffers, rank, capacity, timeout):
        super().__init__(buffers, rank, capacity, timeout, THREADS)

    def _load(self, name, constants):
        """Only the text, since a test launches few of the kernels."""
        source = runtime.source_of(name, constants, Path(__file__).with_name("host_platform.hip"))
        return source + LAUNCHER % runtime.entry_of(name)

    def _launch(self, source, blocks, argument):
        self.launches += 1
        with _BUILDING:
            kernel = _built(source)
        if failure := kernel(blocks, ctypes.byref(argument)):
            raise RuntimeError(failure.decode())


def host_staging(**arguments):
    """A real `Staging` on a new group, whose ranks share mapped files in place of GPU memory."""

    def connect(group, device, capacity, timeout):
        size = buffer_bytes(capacity, THREADS)
        with tempfile.NamedTemporaryFile() as file:
            file.truncate(size)
            buffers = [
                torch.from_file(name, True, size, dtype=torch.uint8) for name in peers.gathered(file.name, group)
            ]
            dist.barrier(group)
        return HostCommunicator(buffers, group.rank(), capacity, timeout)

    with mock.patch.object(peers, "connect", connect):
        return ops.Staging(dist.new_group(), **{"timeout": 120} | arguments)
