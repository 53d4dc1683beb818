"""Quantisation of each row to float8, with a scale that has the bits of the model's own recipe."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from fusewright.kernels import float8
from fusewright.kernels.operations import OPERATIONS, ROUNDINGS, Operation
from fusewright.kernels.terms import Load, Term, apply, clamped, code, device_of
from fusewright.ops.stages.operands import Described, check_activation, check_choice, checked_dtype, working_dtype
from fusewright.ops.stages.quantize import Quantizing, without_a_subnormal
from fusewright.ops.stages.stage import Operand, Stage

Step = tuple[str, float | None, torch.dtype]  # an operation, its constant, and the dtype of its result


def _in_working_dtype(x: Tensor, constant: float) -> Tensor:
    return torch.full_like(x, constant, dtype=working_dtype(x))


# Each is rounded once, as in eager, where `kernels/operations.py` leaves that to the compiler.
EXACT_IN_FLOAT64 = {
    "cast": Operation(lambda x, _: x, "{0}"),
    "mul": Operation(torch.mul, "{0} * {1}"),
    "add": Operation(torch.add, "unfused({0}) + {1}"),
    "div": Operation(lambda x, constant: x / _in_working_dtype(x, constant), "divided({0}, {1})"),
    "over": Operation(lambda x, constant: _in_working_dtype(x, constant) / x, "divided({1}, {0})"),
    "clamp_min": Operation(torch.clamp_min, OPERATIONS["clamp_min"].in_triton),
    "clamp_max": Operation(torch.clamp_max, OPERATIONS["clamp_max"].in_triton),
}
_STEPS = EXACT_IN_FLOAT64 | {
    "floor": Operation(lambda x, _: x.floor(), "tl.floor({0})"),
    "ceil": Operation(lambda x, _: x.ceil(), "tl.ceil({0})"),
    "round": Operation(lambda x, _: x.round(), "nearest_whole({0})"),
    "log2": Operation(lambda x, _: x.log2(), "whole_log2({0})"),
    "exp2": Operation(lambda x, _: x.exp2(), "whole_exp2({0})"),
}


@dataclasses.dataclass(frozen=True, eq=False)
class RowLargest(Stage):
    reduces = True

    x: Operand

    def compute(self, x: Any) -> Any:
        return x.abs().amax(-1, keepdim=True)

    def describe(self, x: Any) -> Described:
        check_activation("x", x)
        return Described([*x.shape[:-1], 1], x.dtype, x.device)


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe(Stage):
    """The steps from a row's largest magnitude to its scale."""

    x: Operand
    steps: tuple[Step, ...]

    def compute(self, x: Tensor) -> Tensor:
        for name, constant, dtype in self.steps:
            x = _STEPS[name].in_torch(x, constant).to(dtype)
        return x

    def on_device(self, x: Term) -> Term:
        for name, constant, dtype in self.steps:
            working = "tl.float64" if dtype == torch.float64 else "tl.float32"
            constants = [] if constant is None else [code(f"tl.full((), {{0}}, {working})", constant)]
            x = code(f"({_STEPS[name].in_triton}).to({working})", x, *constants)
            if dtype.itemsize == 2:
                x = apply(ROUNDINGS[dtype], x)
        return x

    def describe(self, x: Any) -> Described:
        for name, _, dtype in self.steps:
            check_choice("step", name, _STEPS)
            x = Described(x.shape, checked_dtype(dtype) or x.dtype, x.device)
        return x


@dataclasses.dataclass(frozen=True, eq=False)
class Float8(Quantizing):
    """`clamp(gain * x / scale * late_gain, low, high)`, or with the scale as a factor, in a float8 `dtype`."""

    dtypes: ClassVar[tuple[torch.dtype, ...]] = tuple(float8.FORMATS)

    dtype: torch.dtype
    divides: bool = True
    gain: float = 1.0
    low: float | None = None
    high: float | None = None
    late_gain: float = 1.0
    rounds_to: torch.dtype | None = None  # on the way, as a quotient in 16 bits is

    def compute(self, x: Tensor, scale: Tensor) -> Tensor:
        x = x if self.gain == 1 else x * self.gain
        x = x / scale if self.divides else x * scale
        x = x if self.late_gain == 1 else x * self.late_gain
        return self._rounded(x if self.low is self.high is None else x.clamp(self.low, self.high))

    def on_device(self, x: Term, scale: Term) -> Term:
        device, has_eagers_bits = device_of(x), isinstance(x, Load)
        x, scale = x if self.gain == 1 else x * self.gain, code("{0}.to(tl.float32)", scale)
        if self.divides:
            x, scale = without_a_subnormal(x, scale)
            inverse = code("tl.div_rn(1.0, {0})", scale)
            # The product can be a last bit off, which shows at a tie.
            x = code("quotient({0}, {1}, {2})", x, scale, inverse) if has_eagers_bits else x * inverse
        else:
            x = x * scale
        x = x if self.late_gain == 1 else x * self.late_gain
        low, high = -math.inf if self.low is None else self.low, math.inf if self.high is None else self.high
        if not self.low is self.high is None:
            x = clamped(x, low, high)
        may_overflow = max(-low, high) > torch.finfo(self.dtype).max
        return float8.rounded(self._rounded(x), self.dtype, device, may_overflow)

    def _rounded(self, x: Any) -> Any:
        return x if self.rounds_to is None else apply(ROUNDINGS[self.rounds_to], x)

    def describe(self, x: Any, scale: Any) -> Described:
        if self.dtype not in self.dtypes:
            raise ValueError(f"expected one of {', '.join(map(str, self.dtypes))}, not {self.dtype}")
        return Described(x.shape, self.dtype, x.device)
