from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from fusewright.common.sizes import hint
from fusewright.kernels.operations import ROUNDINGS
from fusewright.kernels.terms import Term, apply, clamped, code
from fusewright.ops.stages.norm import INDUCTOR_HOLDS
from fusewright.ops.stages.operands import Described, check_activation, checked_dtype
from fusewright.ops.stages.stage import Operand, Stage, Stock

_ROUNDER = 1.5 * 2**23  # adding it drops a float32's fraction, with ties to even
_BOOST = 2.0**64


@dataclasses.dataclass(frozen=True, eq=False)
class RowScale(Stage):
    """`max(amax(|x|) / divisor, min_scale)` for each row, rounded to `dtype`, which is float32 by default."""

    reduces = True

    x: Operand
    divisor: float
    min_scale: float
    dtype: torch.dtype | None = None

    def compute(self, x: Tensor) -> Tensor:
        return (x.abs().amax(-1, keepdim=True) / self.divisor).clamp(min=self.min_scale).to(self.dtype or torch.float32)

    def on_device(self, x: Term) -> Term:
        scale = code("tl.div_rn({0}, {1})", x.abs().amax(-1, keepdim=True), self.divisor)
        least = code("tl.full((), {0}, tl.float32)", self.min_scale)  # a subnormal constant would be a float64
        return apply(ROUNDINGS[self.dtype or torch.float32], scale.clamp_min(least))

    def describe(self, x: Any) -> Described:
        check_activation("x", x)
        if not (self.divisor > 0 and self.min_scale >= 0):
            given = f"divisor={self.divisor}, min_scale={self.min_scale}"
            raise ValueError(f"expected divisor > 0 and min_scale >= 0, not {given}")
        return Described([*x.shape[:-1], 1], checked_dtype(self.dtype) or torch.float32, x.device)


@dataclasses.dataclass(frozen=True, eq=False)
class Quantizing(Stage):
    """What the stages of all formats share."""

    x: Operand
    scale: Operand

    def tuning_table(self) -> str:
        return "quantize"

    def stock(self, result: Described) -> Stock:
        return Stock(1.0 if hint(result.shape[-1]) <= INDUCTOR_HOLDS else 1.18, slows_small_launches=True)


def without_a_subnormal(x: Term, scale: Term) -> tuple[Term, Term]:
    """The same quotient, with a scale whose inverse does not overflow."""
    boost = code("tl.where(tl.abs({0}) < {1}, {2}, 1.0)", scale, 1 / _BOOST, _BOOST)
    return x * boost, scale * boost


@dataclasses.dataclass(frozen=True, eq=False)
class Quantize(Quantizing):
    """`clamp(round(x / scale), low, high)`. The format is data: an integer `dtype`, and the part of it that is used."""

    low: int
    high: int
    dtype: torch.dtype

    def compute(self, x: Tensor, scale: Tensor) -> Tensor:
        return (x / scale).nan_to_num(0.0).round().clamp(self.low, self.high)  # a row of zeros has no scale

    def on_device(self, x: Term, scale: Term) -> Term:
        if not (isinstance(self.scale, RowScale) and self.scale.min_scale >= 1 / _BOOST):
            x, scale = without_a_subnormal(x, scale)
        steps = x * code("tl.div_rn(1.0, {0})", scale)
        # NaN becomes 0 when it is converted.
        steps = clamped(steps, self.low, self.high)
        # The sum's low byte is the answer too, but ptxas turns a store of that byte into a float conversion.
        return code("{0}.to(tl.int32)", steps + _ROUNDER - _ROUNDER)

    def describe(self, x: Any, scale: Any) -> Described:
        limits = torch.iinfo(self.dtype)
        if not limits.min <= self.low <= 0 < self.high <= limits.max:
            given = f"low={self.low}, high={self.high}"
            raise ValueError(f"expected {limits.min} <= low <= 0 < high <= {limits.max}, not {given}")
        return Described(x.shape, self.dtype, x.device)
