"""A timer for Inductor's autotuner that a busy host cannot disturb."""

import functools
from typing import Any

import torch

from fusewright.timing.clocks import Call, event_pairs

FLUSHED_BYTES, SLEEP_CYCLES = 2**27, 10**7


@functools.cache
def flushing_buffer() -> torch.Tensor:
    """If it were first asked for while a CUDA graph warms up, the graph's pool would keep its memory."""
    return torch.empty(FLUSHED_BYTES, dtype=torch.int8, device="cuda")


def time_for_autotuning(call: Call, **_: Any) -> float:
    """Milliseconds for one of Inductor's candidate kernels, with a cold cache.

    Inductor's own timer includes any wait for a busy host, and then picks tiles that are up to half slower. Here the
    launches queue up behind a sleeping kernel.
    """
    cache = flushing_buffer()
    events = event_pairs(9)
    call()
    torch.cuda._sleep(SLEEP_CYCLES)
    for start, end in events:
        cache.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return min(start.elapsed_time(end) for start, end in events)
