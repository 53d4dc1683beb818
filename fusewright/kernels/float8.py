"""The float8 formats, and how a kernel rounds to them."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from fusewright.common import private_torch
from fusewright.common.errors import UnsupportedError
from fusewright.kernels.targets import Target, target_of
from fusewright.kernels.terms import Term, clamped, code


class Format(NamedTuple):
    in_triton: str
    fraction_bits: int
    bias: int
    nan: int  # its code
    standard: str  # as a target lists it


FORMATS = {
    torch.float8_e4m3fn: Format("float8e4nv", 3, 7, 0x7F, "ocp"),
    torch.float8_e5m2: Format("float8e5", 2, 15, 0x7F, "ocp"),
    torch.float8_e4m3fnuz: Format("float8e4b8", 3, 8, 0x80, "fnuz"),
    torch.float8_e5m2fnuz: Format("float8e5b16", 2, 16, 0x80, "fnuz"),
}


def has_format(target: Target, dtype: torch.dtype) -> bool:
    return target.float8 == FORMATS[dtype].standard


def rounded(x: Term, dtype: torch.dtype, device: torch.device, may_overflow: bool) -> Term:
    """As `x.to(dtype)` in the installed torch. A GPU's instruction saturates, which not every release does."""
    own, target = FORMATS[dtype], target_of(device)
    if target.vendor != "generic":  # Triton's interpreter rounds to float8 wrongly
        if not has_format(target, dtype):
            raise UnsupportedError(f"{target.architecture} has no {str(dtype).removeprefix('torch.')}")
        if not may_overflow:
            return code(f"{{0}}.to(tl.{own.in_triton})", x)
        if (past := _past_the_largest(dtype)) is not None:
            return code(f"{{0}}.to(tl.{own.in_triton})", _overflowed(x, dtype, past))
    largest, beyond, infinite = (_code_of(value, dtype) for value in _extremes(dtype))
    return code(f"float8_bits({{0}}, {own.fraction_bits}, {own.bias}, {largest}, {beyond}, {infinite}, {own.nan})", x)


def _extremes(dtype: torch.dtype) -> tuple[float, float, float]:
    return torch.finfo(dtype).max, 2 * torch.finfo(dtype).max, math.inf


def _past_the_largest(dtype: torch.dtype) -> str | None:
    """What all values past the largest become, if the instruction can give that."""
    largest, *others = (_code_of(value, dtype) for value in _extremes(dtype))
    return "largest" if others == [largest] * 2 else "nan" if others == [FORMATS[dtype].nan] * 2 else None


def _overflowed(x: Term, dtype: torch.dtype, past: str) -> Term:
    largest = torch.finfo(dtype).max
    if past == "largest":
        return clamped(x, -largest, largest)
    halfway = largest + 2.0 ** (math.floor(math.log2(largest)) - FORMATS[dtype].fraction_bits - 1)
    exceeds = ">=" if _code_of(largest, dtype) % 2 else ">"  # a tie goes to the even code
    return code(f"tl.where(tl.abs({{0}}) {exceeds} {{1}}, {{2}}, {{0}})", x, halfway, math.nan)


@functools.cache
def _code_of(value: float, dtype: torch.dtype) -> int:
    with private_torch.disable_dispatch_modes():
        return int(torch.tensor(value, dtype=torch.float32, device="cpu").to(dtype).view(torch.uint8))
