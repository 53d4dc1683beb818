"""Times all-reduce + residual + RMSNorm as one kernel, against our all-reduce followed by Inductor's kernel.

python -m benchmarks.all_reduce_norm [--threads 128 256 512]      one GPU, the ranks as streams, under graph replay
"""

import argparse
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks import stream_ranks, tables
from benchmarks.all_reduce import CALLS, DTYPE, time_graphs
from fusewright.kernels.hip.communicator import BYTE_LIMITS, PACK_BYTES, THREADS, Communicator
from fusewright.kernels.hip.epilogue import LINE_BYTES, Epilogue

EPS = 1e-6
FUSED, BASELINE, ALONE = "one kernel", "all-reduce + Inductor", "all-reduce alone"

Step = Callable[[Communicator, Tensor, Tensor, Tensor], Sequence[Tensor]]


def residual_and_norm(total: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """As Llama spells it."""
    summed = residual + total
    x = summed.float()
    return summed, weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS)).to(summed.dtype)


def contenders(tail: Callable[..., Sequence[Tensor]]) -> dict[str, Step]:
    """Each returns the total and, but for the last, the residual sum and its norm."""

    def fused(communicator: Communicator, x: Tensor, residual: Tensor, weight: Tensor) -> Sequence[Tensor]:
        return communicator.reduce_and_finish([x], [_epilogue(residual, weight)])[0]

    def baseline(communicator: Communicator, x: Tensor, residual: Tensor, weight: Tensor) -> Sequence[Tensor]:
        (total,) = communicator.reduce(x)
        return total, *tail(total, residual, weight)

    return {FUSED: fused, BASELINE: baseline, ALONE: lambda communicator, x, *_: communicator.reduce(x)}


def _epilogue(residual: Tensor, weight: Tensor) -> Epilogue:
    return Epilogue(residual, weight, width=len(weight), eps=EPS)


def on_streams(threads: int, tail: Callable[..., Sequence[Tensor]], options: argparse.Namespace) -> dict[str, str]:
    torch.manual_seed(0)
    ranks, sizes = options.ranks, (CALLS, options.tokens, options.width)
    x, residual = torch.randn(ranks, *sizes).to("cuda", DTYPE), torch.randn(sizes).to("cuda", DTYPE)
    weight = torch.randn(options.width).to("cuda", DTYPE)
    expected = stream_ranks.finished(stream_ranks.rank_order_sum(x), _epilogue(residual, weight))
    for _ in range(2):  # Inductor compiles and tunes here, and not during a capture
        tail(torch.zeros_like(residual[0]), residual[0], weight)

    def captured(step: Step) -> tuple[torch.cuda.CUDAGraph, Any]:
        peers = stream_ranks.communicators(ranks, x[0, 0].nbytes, threads)
        graph, results = stream_ranks.capture(
            lambda call, rank: step(peers[rank], x[rank, call], residual[call], weight), ranks, CALLS
        )
        graph.replay()
        for of_one_rank in zip(*results, strict=True):
            outputs = [torch.stack(by_call) for by_call in zip(*of_one_rank, strict=True)]
            torch.testing.assert_close(outputs, expected[: len(outputs)])
        return graph, peers  # the graph holds only the buffers' addresses

    built = {name: captured(step) for name, step in contenders(tail).items()}
    times = time_graphs({name: graph for name, (graph, _) in built.items()}, options.rounds)
    shape = f"{-(-x[0, 0].nbytes // (PACK_BYTES * threads))} × {threads}" + " (default)" * (threads == THREADS)
    timings = {name: tables.timing(own) for name, own in times.items()}
    return {"blocks × threads": shape, **timings, "speedup": tables.ratio(times, BASELINE, FUSED)}


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, choices=BYTE_LIMITS, default=8)
    parser.add_argument("--threads", type=int, nargs="+", choices=[2**n for n in range(5, 11)], default=[THREADS])
    parser.add_argument("--tokens", type=int, default=1)
    parser.add_argument("--width", type=int, default=7168)
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args(arguments)
    row, limit = options.width * DTYPE.itemsize, BYTE_LIMITS[options.ranks]
    if min(options.tokens, row) <= 0 or row % LINE_BYTES or options.tokens * row >= limit:
        parser.error(f"rows must be multiples of {LINE_BYTES} bytes, under {limit} in all at this many ranks")
    if options.rounds < 2:
        parser.error("a spread takes at least 2 rounds")
    return options


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # read when the driver starts
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    tail = torch.compile(residual_and_norm, dynamic=False, fullgraph=True, options={"compile_threads": 1})
    rows = [on_streams(threads, tail, options) for threads in options.threads]
    where = f"{torch.cuda.get_device_name()}: one GPU, {options.ranks} ranks as streams"
    print(f"Microseconds a call, bfloat16 {[options.tokens, options.width]}, {where}.\n")
    print(tables.markdown(rows))


if __name__ == "__main__":
    main()
