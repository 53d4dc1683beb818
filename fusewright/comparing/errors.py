"""How far a side's results are from eager's."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

import torch
from torch import Tensor

Values: TypeAlias = dict[str, dict[str, Tensor]]  # "output", "gradients" and "state", each to its tensors by name

_CHUNK = 2**24  # elements widened at a time
_HOST = torch.device("cpu")


def tensors_in(output: Any, older: Container[int], path: str = "", above: tuple[int, ...] = ()) -> dict[str, Tensor]:
    """By their paths. A cache that was passed in is left out, since most of it is the same on every side."""
    if isinstance(output, Tensor):
        return {path: output}
    if id(output) in older or id(output) in above or isinstance(output, type | ModuleType | FunctionType):
        return {}
    parts: Iterable[tuple[Any, Any]]
    if isinstance(output, Mapping):
        parts = output.items()
    elif isinstance(output, tuple | list):
        parts = zip(getattr(output, "_fields", range(len(output))), output, strict=True)
    else:
        names = [*getattr(output, "__dict__", ()), *getattr(output, "__dataclass_fields__", ())]
        parts = ((name, getattr(output, name, None)) for name in dict.fromkeys(names))
    found: dict[str, Tensor] = {}
    for name, part in parts:
        found |= tensors_in(part, older, f"{path}.{name}", (*above, id(output)))
    return found


def kept(values: Values) -> Values:
    """Copies on the host, which outlive a rewind and take none of the device's memory."""
    return {what: {name: _copied(_dense(x), _HOST) for name, x in own.items()} for what, own in values.items()}


def errors(actual: Values, expected: Values) -> dict[str, float]:
    """‖actual − expected‖ / ‖expected‖, for the worst of the outputs, for all gradients as one, and so for the state.

    A gradient can be all rounding, as that of a key's bias is, so it is not judged alone.
    """
    found = {}
    for what, tensors in expected.items():
        if squares := [_squares(actual[what].get(name), wanted) for name, wanted in tensors.items()]:
            pooled = sum(distance for distance, _ in squares), sum(size for _, size in squares)
            found[what] = max(_ratio(*pair) for pair in (squares if what == "output" else [pooled]))
    return found


def _squares(got: Tensor | None, wanted: Tensor) -> tuple[float, float]:
    """The squared norms of the difference and of what is wanted. A NaN or an infinity counts only out of place."""
    if got is None:  # a gradient that one side leaves out and the other fills with zeros
        got = torch.zeros_like(wanted)
    if got.shape != wanted.shape:
        return math.inf, 0.0
    distance = size = 0.0
    wide = torch.promote_types(wanted.dtype, torch.float32) if wanted.element_size() > 2 else torch.float32
    for own, other in zip(_dense(got).flatten().split(_CHUNK), wanted.flatten().split(_CHUNK), strict=True):
        x, y = own.to(wide), _copied(other, own.device).to(wide)
        agree = (x == y) | (x.isnan() & y.isnan())
        # A mask's `finfo.min` would overflow the sum, or else hide every other difference.
        is_ordinary = y.abs() < (torch.finfo(wanted.dtype).max if wanted.is_floating_point() else math.inf)
        apart, whole = float((x - y).masked_fill(agree, 0).norm()), float(y.masked_fill(~is_ordinary, 0).norm())
        distance, size = distance + apart * apart, size + whole * whole
    return distance, size


def _ratio(distance: float, size: float) -> float:
    if not math.isfinite(distance):
        return math.inf
    return math.sqrt(distance / size if size else distance)


def _copied(x: Tensor, device: torch.device) -> Tensor:
    """In inference mode, a tensor subclass takes `to` for a view, and cannot leave its device by it."""
    copy: Tensor = torch.ops.aten._to_copy.default(x, device=device)
    return copy


def _dense(x: Tensor) -> Tensor:
    x = x.detach()
    if hasattr(x, "to_local"):  # a DTensor
        return x.to_local()
    return x.values() if x.is_nested else x.to_dense()
