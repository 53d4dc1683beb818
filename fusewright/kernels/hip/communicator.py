"""One rank's end of the dual all-reduce kernel. It knows buffers, and nothing of process groups."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.kernels.hip import runtime
from fusewright.kernels.launch import blocks

NAME = "fusewright::dual_all_reduce"
PACK_BYTES = 16
FORMATS = {torch.float32: "Float32", torch.float16: "Float16", torch.bfloat16: "BFloat16"}
THREADS = 256

# By the number of ranks. Every rank reads every other's input, which stops paying above these totals.
BYTE_LIMITS = {2: 160 * 1024, 4: 160 * 1024, 6: 80 * 1024, 8: 80 * 1024}

_MAX_RANKS = 8
_GATE_BYTES = 256
_LINE_PACKS = 8  # slots are whole cache lines, which keeps the gates behind them aligned


class _Call(ctypes.Structure):
    """`Call` in dual_all_reduce.hip."""

    _fields_ = (
        ("buffers", ctypes.c_void_p * _MAX_RANKS),
        ("inputs", ctypes.c_void_p * 2),
        ("outputs", ctypes.c_void_p * 2),
        ("packs", ctypes.c_uint32 * 2),
        ("capacity", ctypes.c_uint32),
        ("rank", ctypes.c_uint32),
        ("timeout_ns", ctypes.c_uint64),
    )


def constants(ranks: int, dtype: torch.dtype, threads: int = THREADS) -> dict[str, object]:
    return {"RANKS": ranks, "THREADS": threads, "FORMAT": FORMATS[dtype]}


def slot_bytes(capacity: int) -> int:
    line = _LINE_PACKS * PACK_BYTES
    return blocks(capacity, line) * line


def buffer_bytes(capacity: int, threads: int = THREADS) -> int:
    """What each rank must allocate to stage `capacity` bytes."""
    return 2 * slot_bytes(capacity) + blocks(capacity, threads * PACK_BYTES) * _GATE_BYTES


class Communicator:
    """`buffers` has every rank's buffer, zeroed and mapped on this rank's device. All ranks pass the same sizes."""

    def __init__(
        self, buffers: Sequence[Tensor], rank: int, capacity: int, timeout: float, threads: int = THREADS
    ) -> None:
        if any(buffer.nbytes < buffer_bytes(capacity, threads) for buffer in buffers):
            raise ValueError(f"staging {capacity} bytes takes buffers of {buffer_bytes(capacity, threads)} bytes")
        self.buffers, self.rank, self.capacity, self.device = buffers, rank, capacity, buffers[rank].device
        self._threads = threads
        self._call = _Call(capacity=slot_bytes(capacity) // PACK_BYTES, rank=rank, timeout_ns=int(timeout * 1e9))
        self._call.buffers[: len(buffers)] = [buffer.data_ptr() for buffer in buffers]
        self._lock, self._order = threading.Lock(), runtime.OneAtATime()
        # Loading a kernel may wait for the device, so it must not be left until a peer spins or a graph is captured.
        self._kernels = {dtype: self._load(constants(len(buffers), dtype, threads)) for dtype in FORMATS}

    def reduce(self, first: Tensor, second: Tensor) -> list[Tensor]:
        """The sums of two tensors that have one dtype, and are whole packs."""
        packs = first.nbytes // PACK_BYTES, second.nbytes // PACK_BYTES
        if sum(packs) * PACK_BYTES > self.capacity:
            raise ValueError(f"{first.nbytes + second.nbytes} bytes do not fit a staging capacity of {self.capacity}")
        if first.device != self.device or second.device != self.device:
            # An error, because falling back on this rank alone would leave the others waiting.
            raise ValueError(f"the inputs are on {first.device} and {second.device}, and the staging on {self.device}")
        first, second = _packed(first), _packed(second)
        outputs = [torch.empty_like(x, memory_format=torch.contiguous_format) for x in (first, second)]
        with self._lock:
            self._call.inputs = first.data_ptr(), second.data_ptr()
            self._call.outputs = outputs[0].data_ptr(), outputs[1].data_ptr()
            self._call.packs = packs
            self._launch(self._kernels[first.dtype], blocks(sum(packs), self._threads))
        return outputs

    def _load(self, constants: dict[str, object]) -> Any:
        return runtime.load(runtime.source_of("dual_all_reduce", constants), NAME, self.device)

    def _launch(self, kernel: Any, grid: int) -> None:
        with torch.cuda.device(self.device):
            kernel(grid, self._threads, self._call, self._order.current_stream())


def _packed(x: Tensor) -> Tensor:
    """Layout can differ between ranks, so it must never decide whether the kernel runs."""
    fits = x.is_contiguous() and x.data_ptr() % PACK_BYTES == 0
    return x if fits else x.clone(memory_format=torch.contiguous_format)
