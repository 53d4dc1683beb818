"""Clocks. Each takes turns between the contenders, so that drift in the machine falls on all of them alike."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

Call = Callable[[], Any]
Samples = dict[str, list[float]]


def take_turns(names: Sequence[str], rounds: int) -> Iterator[str]:
    """Every name once a round, each round starting one name later."""
    for first in range(rounds):
        for offset in range(len(names)):
            yield names[(first + offset) % len(names)]


def summarise(microseconds: Sequence[float]) -> dict[str, float]:
    """The median, and the interquartile range as a fraction of it."""
    low, median, high = statistics.quantiles(microseconds, n=4, method="inclusive")
    return {"us": median, "spread": (high - low) / median}


def time_replays(batches: Mapping[str, Sequence[Call]], rounds: int, captures: int = 1) -> Samples:
    """Device microseconds a call, from replays of a CUDA graph that holds a contender's whole batch."""
    samples: Samples = {name: [] for name in batches}
    for _ in range(captures):
        graphs = {name: capture(calls) for name, calls in batches.items()}
        for name in take_turns(list(batches), -(-rounds // captures)):
            (microseconds,) = time_on_device(graphs[name].replay)
            samples[name].append(microseconds / len(batches[name]))
    return samples


def time_on_device(call: Call, repeats: int = 1, reset: Call = lambda: None) -> list[float]:
    """Device microseconds for each of some calls. `reset` runs before each, untimed."""
    events = event_pairs(repeats)
    reset()
    call()  # keeps the device busy while the next is launched, which hides the launch's latency
    for start, end in events:
        reset()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in events]


def time_on_host(batches: Mapping[str, Sequence[Call]], rounds: int) -> Samples:
    """Wall-clock microseconds a call. On a GPU this is the time to launch the work, not to do it."""
    samples: Samples = {name: [] for name in batches}
    for name in take_turns(list(batches), rounds):
        synchronize()
        start = time.perf_counter()
        for call in batches[name]:
            call()
        samples[name].append((time.perf_counter() - start) * 1e6 / len(batches[name]))
    return samples


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def capture(calls: Sequence[Call], reset: Call = lambda: None) -> torch.cuda.CUDAGraph:
    calls[0]()  # loading a kernel is not allowed during a capture
    reset()
    graph = torch.cuda.CUDAGraph()
    outputs: dict[Call, Any] = {}  # each call keeps its own until it runs again, or all would share one buffer
    with torch.cuda.graph(graph, stream=_side_stream(torch.cuda.current_device()), capture_error_mode="thread_local"):
        for call in calls:
            outputs.pop(call, None)
            outputs[call] = call()
    return graph


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """torch's own belongs to the first GPU that captured. Each new one would get a workspace from cuBLAS."""
    return torch.cuda.Stream(device)


def event_pairs(count: int) -> list[list[torch.cuda.Event]]:
    return [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
