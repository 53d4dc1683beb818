from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fusewright.common.sizes import Size
from fusewright.kernels.terms import Slots
from fusewright.ops.stages.operands import Described, checked_dtype, listed
from fusewright.ops.stages.stage import SKELETONS, Operand, Stage

Cut = tuple[Size, ...]  # an axis, and then an index or a start, a stop and a step


@dataclasses.dataclass(frozen=True, eq=False)
class Store(Stage):
    """One output of a chain: its value, rounded once. With `into`, it is that tensor with the value in its `cuts`."""

    activations = ("value",)
    raw: ClassVar[tuple[str, ...]] = ("into", "cuts")
    skeletons: ClassVar[tuple[str, ...]] = SKELETONS

    value: Operand
    dtype: torch.dtype | None = None
    into: Operand = None
    cuts: tuple[Cut, ...] = ()
    mutates: bool = False  # whether `into` itself is written, as by an in-place op

    def compute(self, value: Tensor, into: Tensor | None, cuts: Sequence[Cut]) -> Tensor:
        if into is None:
            return value
        return into.copy_(value) if self.mutates else _scattered(into, value.to(into.dtype), cuts)

    def describe(self, value: Any, into: Tensor | None, cuts: Sequence[Cut]) -> Described:
        if into is None:
            return Described(value.shape, checked_dtype(self.dtype) or value.dtype, value.device)
        if listed(value.shape) != listed(place := window(into, cuts).shape):
            raise ValueError(f"cannot write a result of shape {listed(value.shape)} into {listed(place)}")
        return Described.like(into)

    @property
    def keeps_some(self) -> bool:
        """Of the values of `into`."""
        return bool(self.cuts)

    def place(self, out: Tensor, value: Any) -> tuple[Tensor, Slots | None]:
        """Where a kernel writes the value, given the whole output."""
        return window(out, self.cuts), None


def window(x: Tensor, cuts: Sequence[Cut]) -> Tensor:
    for axis, *bounds in cuts:
        x = x.select(axis, *bounds) if len(bounds) == 1 else torch.ops.aten.slice.Tensor(x, axis, *bounds)
    return x


def _scattered(base: Tensor, value: Tensor, cuts: Sequence[Cut]) -> Tensor:
    if not cuts:
        return value
    scatter: Any = base.select_scatter if len(cuts[0]) == 2 else base.slice_scatter
    return scatter(_scattered(window(base, cuts[:1]), value, cuts[1:]), *cuts[0])
