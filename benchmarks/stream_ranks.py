"""Ranks as streams of one process, which lets one GPU run the all-reduce kernel for up to eight."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusewright.kernels.hip.communicator import KERNELS, THREADS, Communicator, buffer_bytes
from fusewright.kernels.hip.epilogue import Epilogue

TIMEOUT = 5.0


def rank_order_sum(by_rank: Tensor) -> Tensor:
    """Adds along the first axis in float32, one rank after another, and rounds once."""
    return functools.reduce(torch.add, by_rank.float()).to(by_rank.dtype)


def finished(total: Tensor, epilogue: Epilogue) -> list[Tensor]:
    """What an epilogue makes of a total, by torch's own norms in float64."""
    x, outputs = total.double(), [total]
    if epilogue.residual is not None:
        x = x + epilogue.residual
        outputs.append(total + epilogue.residual)
    if epilogue.width:
        norm = functional.layer_norm if epilogue.centred else functional.rms_norm
        eps = epilogue.eps + (0 if epilogue.dynamic_eps is None else epilogue.dynamic_eps.item())
        x = norm(x.reshape(-1, epilogue.width), [epilogue.width], eps=eps)
        x = x if epilogue.weight is None else x * (epilogue.weight.double() + epilogue.weight_offset)
        outputs.append((x if epilogue.bias is None else x + epilogue.bias).to(total.dtype).view_as(total))
    return outputs


def communicators(
    ranks: int,
    capacity: int,
    threads: int = THREADS,
    timeout: float = TIMEOUT,
    dtype: torch.dtype = torch.bfloat16,
    kernels: Sequence[str] = KERNELS,
) -> list[Communicator]:
    """Only these kernels are built, for this dtype."""
    buffers = [torch.zeros(buffer_bytes(capacity, threads), dtype=torch.uint8, device="cuda") for _ in range(ranks)]
    variants = [(kernel, dtype) for kernel in kernels]
    torch.cuda.synchronize()
    return [Communicator(buffers, rank, capacity, timeout, threads, variants) for rank in range(ranks)]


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
