from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.common.sizes import hint, same
from fusewright.kernels.terms import Slots
from fusewright.ops.stages.operands import Described, listed
from fusewright.ops.stages.stage import ROTARY, Operand, Stage, Stock
from fusewright.ops.stages.store import Cut, Store


@dataclasses.dataclass(frozen=True, eq=False)
class Scatter(Store):
    """Writes each token to a slot of a cache, as `into.index_put` does with one index."""

    raw = (*Store.raw, "slots")
    skeletons = (ROTARY,)

    slots: Operand = None  # one for each token; or else a scalar, which is the first of slots in a row
    axis: int = 0  # of the value's tokens
    order: tuple[int, ...] | None = None  # which axis of the cache each axis of the value is

    def compute(self, value: Tensor, into: Tensor, cuts: Sequence[Cut], slots: Tensor) -> Tensor:  # type: ignore[override]
        indices = [*[None] * self.axis, self.each_slot(slots, value.shape[self.axis])]
        written = torch.ops.aten.index_put(self._turned(into), indices, value.to(into.dtype))
        return written.permute([self.order.index(axis) for axis in range(into.ndim)]) if self.order else written

    def describe(self, value: Any, into: Tensor, cuts: Sequence[Cut], slots: Tensor) -> Described:  # type: ignore[override]
        place = listed(self._turned(into).shape)
        place[self.axis] = hint(slots.shape[0] if slots.ndim else value.shape[self.axis])
        if listed(value.shape) != place:
            raise ValueError(f"cannot write a result of shape {listed(value.shape)} into slots of shape {place}")
        return Described.like(into)

    @property
    def keeps_some(self) -> bool:
        return True

    def place(self, out: Tensor, value: Any) -> tuple[Tensor, Slots]:
        cache, slots = self._turned(out), self.slots
        strides = [0 if axis == self.axis else stride for axis, stride in enumerate(cache.stride())]
        index = slots[(slice(None), *[None] * (out.ndim - 1 - self.axis))] if slots.ndim else slots
        counts_along = None if slots.ndim or same(value.shape[self.axis], 1) else self.axis
        first = cache.as_strided(value.shape, strides, cache.storage_offset())
        return first, Slots(index, counts_along, cache.shape[self.axis], cache.stride(self.axis))

    def stock(self, result: Described) -> Stock | None:
        """Inductor's kernel for the stages before it writes there too."""
        return None if isinstance(self.value, Stage) else Stock()

    @staticmethod
    def each_slot(slots: Tensor, tokens: Any) -> Tensor:
        return slots if slots.ndim else slots + torch.arange(tokens, device=slots.device)

    def _turned(self, cache: Tensor) -> Tensor:
        return cache.permute(self.order) if self.order else cache
