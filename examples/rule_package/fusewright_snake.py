"""A rule for fusewright: the Snake activation of audio decoders, and a provider for the op that the rule defines."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewright.extend import Provider, UnsupportedError


def snake(x: Tensor, alpha: Tensor) -> Tensor:
    return x + torch.sin(alpha * x) ** 2 / (alpha + 1e-9)


class SnakeInPlace(Provider):
    """Works in the result's own memory. A real provider would launch a kernel."""

    def serves(self, op: str, target: Any) -> bool:
        return op == "snake"

    def prepare(self, op: str, call: Any) -> Callable[[], Tensor]:
        x, alpha = call.x, call.alpha
        if {x.dtype, alpha.dtype, call.out_dtype or x.dtype} != {torch.float32}:
            raise UnsupportedError("snake_in_place runs only float32")
        return lambda: (alpha * x).sin_().square_().div_(alpha + 1e-9).add_(x)

    def objection(self, op: str, call: Any, codegen: str) -> str | None:
        return None if codegen == "none" else "Inductor makes one kernel of it"
