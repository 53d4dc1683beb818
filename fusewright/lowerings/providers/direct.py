"""Launches kernels for an op that is called outside Inductor's code.

Planning takes far longer than a small kernel runs, so a plan is kept for later calls with the same layouts.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.common.sizes import Size
from fusewright.kernels import tuning
from fusewright.kernels.launch import Counters, Launch
from fusewright.kernels.source import entry_point
from fusewright.kernels.targets import target_of
from fusewright.ops.definition.definition import Call
from fusewright.ops.stages.gather import Gather
from fusewright.ops.stages.scatter import Scatter

_MOST_KEPT = 4096

KEPT: dict[Hashable, Plan] = {}


class _Pointer(NamedTuple):
    tensor: int  # its place among the call's tensors, and then those that the plan allocates
    offset: int


class Plan:
    """It holds no tensor, only where each argument is found."""

    def __init__(self, call: Call, launches: Sequence[Launch], outputs: Sequence[Tensor]) -> None:
        stores, tensors = call.chain.outputs, call.tensors
        self.is_reusable, self._outputs = True, 0 if call.op.mutates else len(outputs)
        self._allocated = [(Tensor.new_empty, out.shape, out.dtype) for out in outputs[: self._outputs]]
        self._copied = {at: _place_of(own.into, tensors) for at, own in enumerate(stores) if own.keeps_some}
        tensors += outputs[: self._outputs]
        self.launches = [self._bound(launch, tensors) for launch in launches]

    def _bound(self, launch: Launch, tensors: list[Tensor]) -> tuple[Any, list[Any], dict[str, Any]]:
        kernel, given, written = entry_point(launch, literal_sizes=False)
        for name, argument in given.items():
            are_counters = isinstance(argument, Counters)
            if isinstance(x := argument.tensor if are_counters else argument, Tensor):
                if not any(own.untyped_storage() is x.untyped_storage() for own in tensors):
                    if name not in written and not are_counters:
                        self.is_reusable = False  # planning has made a copy of an operand
                        continue
                    tensors.append(x.as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0))
                    self._allocated.append(
                        (Tensor.new_zeros if are_counters else Tensor.new_empty, tensors[-1].shape, x.dtype)
                    )
                given[name] = _pointer_to(x, tensors)
        # debug keeps the asserts on gathered rows.
        options = {"num_warps": launch.num_warps, "debug": True, "sanitize_overflow": False, **launch.options}
        return kernel[(launch.programs,)], list(given.values()), options

    def run(self, call: Call) -> Any:
        tensors, device = call.tensors, call.device
        allocated = [make(tensors[0], shape, dtype=dtype, device=device) for make, shape, dtype in self._allocated]
        for output, base in self._copied.items():
            allocated[output].copy_(tensors[base])
        if device.type == "cpu":
            _check_indices(call)
        tensors += allocated
        with contextlib.nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device):
            for kernel, arguments, options in self.launches:
                kernel(*[_found(x, tensors, device) if type(x) is _Pointer else x for x in arguments], **options)
        return call.packed(allocated[: self._outputs])


def key_of(call: Call) -> Hashable:
    """All that a plan depends on."""
    firsts: dict[Any, tuple[int, Size]] = {}
    tiles = tuning.FORCED.get(), os.environ.get(tuning.FOLDER_VARIABLE), target_of(call.device)
    return call.op, tiles, torch.backends.cuda.matmul.fp32_precision, _layout([*call.arguments.values()], firsts)


def _layout(value: Any, firsts: dict[Any, tuple[int, Size]]) -> Hashable:
    if isinstance(value, Tensor):
        place, start = firsts.setdefault(value.untyped_storage(), (len(firsts), value.storage_offset()))
        return value.dtype, value.device, value.shape, value.stride(), place, value.storage_offset() - start
    return tuple([_layout(item, firsts) for item in value]) if isinstance(value, list) else value


def keep(key: Hashable, plan: Plan) -> Plan:
    if len(KEPT) >= _MOST_KEPT:
        KEPT.clear()
    return KEPT.setdefault(key, plan) if plan.is_reusable else plan


def _place_of(x: Tensor, tensors: Sequence[Tensor]) -> int:
    return next(place for place, own in enumerate(tensors) if own is x)


def _pointer_to(x: Tensor, tensors: Sequence[Tensor]) -> _Pointer:
    sharing = [own for own in tensors if own.untyped_storage() is x.untyped_storage() and own.dtype == x.dtype]
    pointers = (_Pointer(_place_of(own, tensors), int(x.storage_offset() - own.storage_offset())) for own in sharing)
    return min(pointers, key=lambda pointer: abs(pointer.offset))


def _found(pointer: _Pointer, tensors: Sequence[Tensor], device: torch.device) -> Any:
    x = tensors[pointer.tensor]
    if x.device != device:
        return x.item()
    return x.as_strided((1,), (1,), x.storage_offset() + pointer.offset) if pointer.offset else x


def _check_indices(call: Call) -> None:
    """The interpreter skips device asserts, so on the CPU they are made here."""
    for stage in call.chain.stages:
        if isinstance(stage, Gather) and not stage.clamps:
            _check_index(stage.index, len(stage.table), "a table of {} rows")
        elif isinstance(stage, Scatter):
            first, slots = stage.place(stage.into, call.chain.described.get(stage.value) or stage.value)
            _check_index(stage.each_slot(stage.slots, first.shape[stage.axis]), slots.limit, "a cache of {} slots")


def _check_index(index: Tensor, limit: int, what: str) -> None:
    if ((index < -limit) | (index >= limit)).any():
        raise IndexError(f"index out of range for {what.format(limit)}")
