"""Builds a kernel with the vendor's run-time compiler, and launches it."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path

import torch

from fusewright.common import private_torch

FOLDER = Path(__file__).parent


def source_of(kernel: str, constants: dict[str, object], platform: Path = FOLDER / "portable.hip") -> str:
    """One kernel's text, complete in itself."""
    definitions = [f"#define {name} {value}" for name, value in constants.items()]
    files = platform, FOLDER / "exchange.hip", FOLDER / f"{kernel}.hip"
    return "\n".join([*definitions, *(file.read_text() for file in files)])


def entry_of(kernel: str) -> str:
    return f"fusewright::{kernel}"


class Kernel:
    """A kernel whose one argument is a structure."""

    def __init__(self, source: str, name: str, device: torch.device) -> None:
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # makes the device's context current, which loading a module needs
            self._function = private_torch.compile_kernel(source, name).func
        # Calling torch's kernel object would open the driver library anew each time, and cannot pass a structure.
        self._launch = private_torch.gpu_utils._get_gpu_runtime_library().cuLaunchKernel

    def __call__(self, blocks: int, threads: int, argument: ctypes.Structure, stream: torch.cuda.Stream) -> None:
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(argument))
        handle = ctypes.c_void_p(stream.cuda_stream)
        private_torch.gpu_utils._check_cuda(
            self._launch(self._function, blocks, 1, 1, threads, 1, 1, 0, handle, arguments, None)
        )


load = functools.cache(Kernel)


class OneAtATime:
    """Makes each launch follow the one before, even if that went to another stream."""

    def __init__(self) -> None:
        self._last: torch.cuda.Stream | None = None
        self._last_was_captured = False

    def current_stream(self) -> torch.cuda.Stream:
        stream, capturing = torch.cuda.current_stream(), torch.cuda.is_current_stream_capturing()
        last, last_was_captured = self._last, self._last_was_captured
        self._last, self._last_was_captured = stream, capturing
        if last is not None and last.cuda_stream != stream.cuda_stream and last_was_captured == capturing:
            with torch.cuda.stream(last):
                same_capture = torch.cuda.is_current_stream_capturing() == capturing
            if same_capture:  # a capture cannot wait for work outside it
                stream.wait_stream(last)
        return stream
