"""What a router does with a row of scores, beside pointwise work, sums and a softmax."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from fusewright.common.sizes import hint
from fusewright.kernels.launch import power_of_two_above
from fusewright.kernels.terms import Resized, Term, code
from fusewright.ops.stages.operands import Described, Shaped, check_activation, listed
from fusewright.ops.stages.stage import ROUTER, Operand, Stage


@dataclasses.dataclass(frozen=True, eq=False)
class RouterStage(Stage):
    reduces = True
    skeletons = (ROUTER,)

    x: Operand


@dataclasses.dataclass(frozen=True, eq=False)
class RowMax(RouterStage):
    def compute(self, x: Any) -> Any:
        return x.amax(-1, keepdim=True)

    def describe(self, x: Shaped) -> Described:
        check_activation("x", x)
        return Described([*x.shape[:-1], 1], x.dtype, x.device)


@dataclasses.dataclass(frozen=True, eq=False)
class TopK(RouterStage):
    """The lanes of the largest values, with NaN above all. Of equal ones the kernel takes the first, as CUDA does."""

    width: int
    count: int
    is_sorted: bool = True  # the kernel's always are

    def compute(self, x: Tensor) -> Tensor:
        return x.topk(self.count, sorted=self.is_sorted).indices

    def on_device(self, x: Term) -> Term:
        spelling = f"best_lanes({{0}}, {self.width}, {self.count}, {power_of_two_above(self.count)})"
        return Resized(spelling, (x,), self.count > 1, width=self.count)

    def describe(self, x: Shaped) -> Described:
        _check_width(x, self.width)
        if not 0 < self.count <= self.width:
            raise ValueError(f"cannot choose {self.count} of {self.width}")
        return Described([*x.shape[:-1], self.count], torch.int64, x.device)


@dataclasses.dataclass(frozen=True, eq=False)
class Taken(RouterStage):
    """The values at the lanes that a `TopK` has chosen."""

    raw = ("lanes",)

    lanes: Operand

    def compute(self, x: Tensor, lanes: Tensor) -> Tensor:
        return x.gather(-1, lanes)

    def on_device(self, x: Term, lanes: Resized) -> Term:
        return Resized("tl.gather({0}, {1}, 0)", (x, lanes), lanes.is_per_lane, width=lanes.width)

    def describe(self, x: Shaped, lanes: Shaped) -> Described:
        if not isinstance(self.lanes, TopK) or listed(lanes.shape[:-1]) != listed(x.shape[:-1]):
            raise ValueError("lanes must be the TopK of rows like those of x")
        _check_width(x, self.lanes.width)
        return Described(lanes.shape, x.dtype, x.device)


@dataclasses.dataclass(frozen=True, eq=False)
class InBestGroups(RouterStage):
    """x in the `kept` runs of `size` lanes whose `summed` largest values add up to most, and `fill` in the others."""

    groups: int
    size: int
    summed: int
    kept: int
    fill: float
    precision: torch.dtype = torch.float32  # of those sums

    def compute(self, x: Tensor) -> Tensor:
        grouped = x.unflatten(-1, (self.groups, self.size))
        scores = grouped.topk(self.summed).values.sum(-1).to(self.precision)
        is_kept = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, scores.topk(self.kept, sorted=False)[1], True)
        return grouped.where(is_kept.unsqueeze(-1), self.fill).flatten(-2)

    def on_device(self, x: Term) -> Term:
        sizes = (
            self.groups,
            power_of_two_above(self.groups),
            self.size,
            self.summed,
            self.kept,
            f"tl.{str(self.precision).removeprefix('torch.')}",
        )
        return code(f"tl.where(in_best_groups({{0}}, {', '.join(map(str, sizes))}), {{0}}, {{1}})", x, self.fill)

    def describe(self, x: Shaped) -> Described:
        _check_width(x, self.groups * self.size)
        if not (0 < self.summed <= self.size and 0 < self.kept <= self.groups):
            raise ValueError(f"cannot keep {self.kept} of {self.groups} groups by {self.summed} of {self.size} lanes")
        return Described.like(x)


def _check_width(x: Shaped, width: int) -> None:
    check_activation("x", x)
    if hint(x.shape[-1]) != width:
        raise ValueError(f"x must have {width} lanes, not {listed(x.shape)}")
