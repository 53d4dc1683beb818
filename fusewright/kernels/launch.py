"""A kernel launch as data, so that one plan serves both a direct call and Inductor's wrapper."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fusewright.common.sizes import Size

VECTOR = 8  # elements in one 16-byte access to a 16-bit tensor


@dataclasses.dataclass(frozen=True)
class Written:
    """An argument that the kernel stores to."""

    tensor: Tensor


@dataclasses.dataclass(frozen=True)
class Counters:
    """Scratch memory of int32 that a launch finds at zero and leaves at zero, so launches in a row can share it."""

    tensor: Tensor


class Constant(int):
    """A size that the kernel is compiled for, in a direct call too."""


@dataclasses.dataclass(frozen=True)
class Launch:
    """Its tensors are views of the op's operands and results. Any other is scratch memory, which is not cleared."""

    skeleton: Any
    programs: Size
    num_warps: int
    arguments: dict[str, Any]  # the skeleton's, in nested tuples
    is_vectorised: bool = True
    options: Mapping[str, int] = dataclasses.field(default_factory=dict)  # for the compiler, such as num_stages
    is_optional: bool = False  # whether it has no programs at some of its dynamic sizes
    assumed: Mapping[Any, int] | None = None  # symbols' values whenever it has programs; None if it guards instead
    label: str = "site"  # ends the kernel's name in a profile


def blocks(size: Size, block: int) -> Size:
    return (size + block - 1) // block


def power_of_two_above(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def power_of_two_below(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1
