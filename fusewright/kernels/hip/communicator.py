"""One rank's end of the all-reduce kernels. It knows buffers, and nothing of process groups."""

from __future__ import annotations

import ctypes
import itertools
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.kernels.hip import runtime
from fusewright.kernels.hip.epilogue import LINE_BYTES, Epilogue, why_not_in_kernel
from fusewright.kernels.launch import blocks

_PLAIN, _WITH_NORM = KERNELS = "dual_all_reduce", "all_reduce_norm"
PACK_BYTES = 16
FORMATS = {torch.float32: "Float32", torch.float16: "Float16", torch.bfloat16: "BFloat16"}
VARIANTS = tuple(itertools.product(KERNELS, FORMATS))
THREADS = 256

# By the number of ranks. Every rank reads every other's input, which stops paying above these totals.
BYTE_LIMITS = {2: 160 * 1024, 4: 160 * 1024, 6: 80 * 1024, 8: 80 * 1024}

_MAX_RANKS = 8
_GATE_BYTES = 256
_MAX_CAPACITY = 1280 * LINE_BYTES  # `MAX_LINES` in all_reduce_norm.hip
_INBOX_BYTES_PER_LINE = 8  # a float32 for each of two statistics


class _Call(ctypes.Structure):
    """`Call` in exchange.hip."""

    _fields_ = (
        ("buffers", ctypes.c_void_p * _MAX_RANKS),
        ("inputs", ctypes.c_void_p * 2),
        ("outputs", ctypes.c_void_p * 2),
        ("packs", ctypes.c_uint32 * 2),
        ("capacity", ctypes.c_uint32),
        ("rank", ctypes.c_uint32),
        ("timeout_ns", ctypes.c_uint64),
    )


class _Epilogue(ctypes.Structure):
    """`Epilogue` in all_reduce_norm.hip."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("residual", "weight", "bias", "dynamic_eps", "summed", "normed")),
        ("row_packs", ctypes.c_uint32),
        ("centred", ctypes.c_uint32),
        ("inverse_width", ctypes.c_float),
        ("eps", ctypes.c_float),
        ("weight_offset", ctypes.c_float),
    )


class _NormCall(ctypes.Structure):
    """`NormCall` in all_reduce_norm.hip."""

    _fields_ = (("call", _Call), ("epilogues", _Epilogue * 2), ("inboxes", ctypes.c_void_p))


def constants(ranks: int, dtype: torch.dtype, threads: int = THREADS) -> dict[str, object]:
    return {"RANKS": ranks, "THREADS": threads, "FORMAT": FORMATS[dtype]}


def slot_bytes(capacity: int) -> int:
    """Slots are whole cache lines, which keeps the gates behind them aligned."""
    return blocks(capacity, LINE_BYTES) * LINE_BYTES


def buffer_bytes(capacity: int, threads: int = THREADS) -> int:
    """What each rank must allocate to stage `capacity` bytes."""
    inboxes = blocks(capacity, threads * PACK_BYTES) * blocks(capacity, LINE_BYTES) * _INBOX_BYTES_PER_LINE
    return _inboxes_start(capacity, threads) + inboxes


def _inboxes_start(capacity: int, threads: int) -> int:
    return 2 * slot_bytes(capacity) + blocks(capacity, threads * PACK_BYTES) * _GATE_BYTES


class Communicator:
    """`buffers` has every rank's buffer, zeroed and mapped on this rank's device. All ranks pass the same sizes."""

    def __init__(
        self,
        buffers: Sequence[Tensor],
        rank: int,
        capacity: int,
        timeout: float,
        threads: int = THREADS,
        variants: Iterable[tuple[str, torch.dtype]] = VARIANTS,
    ) -> None:
        if capacity > _MAX_CAPACITY:
            raise ValueError(f"the kernels stage at most {_MAX_CAPACITY} bytes, not {capacity}")
        if any(buffer.nbytes < buffer_bytes(capacity, threads) for buffer in buffers):
            raise ValueError(f"staging {capacity} bytes takes buffers of {buffer_bytes(capacity, threads)} bytes")
        self.buffers, self.rank, self.capacity, self.device = buffers, rank, capacity, buffers[rank].device
        self._threads = threads
        self._norm_call = _NormCall(inboxes=buffers[rank].data_ptr() + _inboxes_start(capacity, threads))
        self._call = call = self._norm_call.call  # shares its memory
        call.capacity, call.rank, call.timeout_ns = slot_bytes(capacity) // PACK_BYTES, rank, int(timeout * 1e9)
        call.buffers[: len(buffers)] = [buffer.data_ptr() for buffer in buffers]
        self._lock, self._order = threading.Lock(), runtime.OneAtATime()
        # Loading a kernel may wait for the device, so it must not be left until a peer spins or a graph is captured.
        self._kernels = {
            (name, dtype): self._load(name, constants(len(buffers), dtype, threads)) for name, dtype in variants
        }

    def reduce(self, *inputs: Tensor) -> list[Tensor]:
        """The sums of one or two tensors that have one dtype, and are whole packs."""
        inputs = self._checked(inputs)
        totals = [torch.empty_like(x, memory_format=torch.contiguous_format) for x in inputs]
        with self._lock:
            self._launch(self._kernels[_PLAIN, inputs[0].dtype], self._aim(inputs, totals), self._call)
        return totals

    def reduce_and_finish(self, inputs: Sequence[Tensor], epilogues: Sequence[Epilogue]) -> list[list[Tensor]]:
        """For each input, its sum and what its epilogue makes of that. Other ranks may have other epilogues."""
        inputs = self._checked(inputs)
        if why_not := why_not_in_kernel(inputs, [epilogue.width for epilogue in epilogues]):
            raise ValueError(why_not)
        outputs = [epilogue.allocate(x) for x, epilogue in zip(inputs, epilogues, strict=True)]
        described = [self._described(*each) for each in zip(epilogues, outputs, strict=True)]
        with self._lock:
            self._norm_call.epilogues = (*described, _Epilogue())[:2]
            grid = self._aim(inputs, [own[0] for own in outputs])
            self._launch(self._kernels[_WITH_NORM, inputs[0].dtype], grid, self._norm_call)
        return outputs

    def _checked(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if (size := sum(x.nbytes for x in inputs)) > self.capacity:
            raise ValueError(f"{size} bytes do not fit a staging capacity of {self.capacity}")
        if any(x.device != self.device for x in inputs):
            # An error, because falling back on this rank alone would leave the others waiting.
            places = " and ".join(str(x.device) for x in inputs)
            raise ValueError(f"the inputs are on {places}, and the staging on {self.device}")
        return tuple(map(_packed, inputs))

    def _aim(self, inputs: Sequence[Tensor], totals: Sequence[Tensor]) -> int:
        """Points the next launch at these tensors, and returns its number of blocks."""
        packs = inputs[0].nbytes // PACK_BYTES, inputs[1].nbytes // PACK_BYTES if len(inputs) > 1 else 0
        self._call.inputs = inputs[0].data_ptr(), inputs[-1].data_ptr()
        self._call.outputs = totals[0].data_ptr(), totals[-1].data_ptr()
        self._call.packs = packs
        return blocks(sum(packs), self._threads)

    def _described(self, epilogue: Epilogue, outputs: Sequence[Tensor]) -> _Epilogue:
        operands = [x if x is None else _packed(x) for x in (epilogue.residual, epilogue.weight, epilogue.bias)]
        eps, dynamic_eps = epilogue.eps, epilogue.dynamic_eps
        if dynamic_eps is not None and dynamic_eps.device != self.device:
            eps, dynamic_eps = eps + dynamic_eps.item(), None
        operands.append(dynamic_eps if dynamic_eps is None else dynamic_eps.double())
        summed = outputs[1] if epilogue.residual is not None else None
        pointers = (x if x is None else x.data_ptr() for x in (*operands, summed, outputs[-1]))
        row_packs = epilogue.width * outputs[0].element_size() // PACK_BYTES
        offset = 1.0 if epilogue.weight is None else epilogue.weight_offset or -0.0  # 0 would lose a zero's sign
        described = _Epilogue(*pointers, row_packs, epilogue.centred, 1 / max(epilogue.width, 1), eps, offset)
        described.kept_alive = operands  # some may be copies
        return described

    def _load(self, name: str, constants: dict[str, object]) -> Any:
        return runtime.load(runtime.source_of(name, constants), runtime.entry_of(name), self.device)

    def _launch(self, kernel: Any, grid: int, argument: ctypes.Structure) -> None:
        with torch.cuda.device(self.device):
            kernel(grid, self._threads, argument, self._order.current_stream())


def _packed(x: Tensor) -> Tensor:
    """Layout can differ between ranks, so it must never decide whether the kernel runs."""
    fits = x.is_contiguous() and x.data_ptr() % PACK_BYTES == 0
    return x if fits else x.clone(memory_format=torch.contiguous_format)
