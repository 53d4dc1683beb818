"""Ranks as streams of one process, which lets one GPU run the all-reduce kernel for up to eight."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewright.kernels.hip.communicator import THREADS, Communicator, buffer_bytes

TIMEOUT = 5.0


def rank_order_sum(by_rank: Tensor) -> Tensor:
    """Adds along the first axis in float32, one rank after another, and rounds once."""
    return functools.reduce(torch.add, by_rank.float()).to(by_rank.dtype)


def communicators(ranks: int, capacity: int, threads: int = THREADS, timeout: float = TIMEOUT) -> list[Communicator]:
    buffers = [torch.zeros(buffer_bytes(capacity, threads), dtype=torch.uint8, device="cuda") for _ in range(ranks)]
    torch.cuda.synchronize()
    return [Communicator(buffers, rank, capacity, timeout, threads) for rank in range(ranks)]


def capture(step: Callable[[int, int], Any], ranks: int, calls: int) -> tuple[torch.cuda.CUDAGraph, list[list[Any]]]:
    """One graph with a branch for each rank. Returns it, and what `step(call, rank)` gave, by call and rank.

    Nothing runs beforehand: outside a graph, one rank would spin while the next loads a kernel or allocates, and
    either may wait for the device. The process needs `CUDA_DEVICE_MAX_CONNECTIONS` above the number of ranks, or two
    of them may share a queue.
    """
    graph, streams = torch.cuda.CUDAGraph(), [torch.cuda.Stream() for _ in range(ranks + 1)]
    trunk, results = streams.pop(), [[] for _ in range(calls)]
    with torch.cuda.graph(graph, stream=trunk):
        for stream in streams:
            stream.wait_stream(trunk)
        for call in range(calls):  # in this order, no launch is queued behind one that waits for it
            for rank, stream in enumerate(streams):
                with torch.cuda.stream(stream):
                    results[call].append(step(call, rank))
        for stream in streams:
            trunk.wait_stream(stream)
    return graph, results
