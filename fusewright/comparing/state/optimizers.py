"""An optimizer's state, which `torch.compile` rearranges when it compiles a step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch

from fusewright.comparing.state.reach import Reach


def optimizers_in(reach: Reach) -> list[torch.optim.Optimizer]:
    return [own for own in reach.objects.values() if isinstance(own, torch.optim.Optimizer)]


@contextlib.contextmanager
def step_counts_moved(optimizers: Iterable[torch.optim.Optimizer]) -> Iterator[None]:
    """To their parameters' devices. Dynamo would move them, and compile again each time that was undone."""
    counts = [
        (state, count, parameter.device)
        for optimizer in optimizers
        for parameter, state in optimizer.state.items()
        if isinstance(parameter, torch.Tensor)  # an optimizer may keep other entries there
        if isinstance(count := state.get("step"), torch.Tensor) and count.is_cpu
    ]
    try:
        for state, count, device in counts:
            state["step"] = count.to(device)
        yield
    finally:
        for state, count, _ in counts:
            state["step"] = count
