"""How the stages check their operands."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fusewright.common.sizes import Size, broadcasts_to, count, hint

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Described(NamedTuple):
    """What a stage's result is like. Its dtype is the one that it is stored in unless another is asked for."""

    shape: Sequence[Size]
    dtype: torch.dtype
    device: torch.device
    gathered: tuple[Tensor, Tensor] | None = None  # a table and an index, which the stage that reads them checks

    @staticmethod
    def like(x: Shaped) -> Described:
        return Described(x.shape, x.dtype, x.device)

    @property
    def ndim(self) -> int:
        return len(self.shape)


Shaped: TypeAlias = Tensor | Described


def working_dtype(*operands: Shaped | None) -> torch.dtype:
    dtypes = (x.dtype for x in operands if x is not None and x.dtype.itemsize > 1)  # torch promotes no float8
    return functools.reduce(torch.promote_types, dtypes, torch.float32)


def without_autocast(device: str) -> contextlib.AbstractContextManager[Any]:
    """For a reference's matmuls, which keep their dtype as in the kernels, and as the fake results say."""
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else contextlib.nullcontext()


def checked_dtype(dtype: torch.dtype | None) -> torch.dtype | None:
    if dtype not in (None, *FLOATS):
        raise ValueError(f"the output dtype must be floating-point, not {dtype}")
    return dtype


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")


def check_activation(name: str, x: Shaped) -> None:
    if x.dtype not in FLOATS or x.ndim == 0:
        raise ValueError(f"{name} must be a floating-point tensor with at least one axis, not {_spelled(x)}")


def check_operand(name: str, operand: Shaped | None, x: Shaped, width: Size | None = None) -> None:
    """Checks that `operand` broadcasts to `x`, whose last axis is taken to be `width`."""
    if operand is None:
        return
    table, index = getattr(operand, "gathered", None) or (operand, None)
    if table.dtype not in FLOATS:
        raise ValueError(f"{name} must be a floating-point tensor, not {_spelled(table)}")
    if table.device != x.device or (index is not None and index.device != x.device):
        raise ValueError(f"{name}, and any index into it, must be on {x.device} like the input")
    if index is not None:
        if index.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"the index into {name} must be int32 or int64, not {index.dtype}")
        if table.ndim != 2:
            raise ValueError(f"{name} is indexed, so it must be [rows, width], not {_spelled(table)}")
        if count(index.shape) and not hint(table.shape[0]):
            raise ValueError(f"{name} is indexed, but has no rows")
    target = [*x.shape[:-1], x.shape[-1] if width is None else width]
    if not broadcasts_to(operand.shape, target):
        raise ValueError(f"{name} has shape {listed(operand.shape)}, which does not broadcast to {listed(target)}")


def listed(shape: Sequence[Size]) -> list[int]:
    return [hint(size) for size in shape]


def _spelled(x: Shaped) -> str:
    return f"{x.dtype} {listed(x.shape)}"
