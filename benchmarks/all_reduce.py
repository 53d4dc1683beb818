"""Times the dual-input all-reduce under graph replay, against joining its inputs first.

python -m benchmarks.all_reduce [--threads 128 256 512]      one GPU, the ranks as streams
torchrun --nproc-per-node 8 -m benchmarks.all_reduce         a GPU for each rank, beside NCCL
"""

import argparse
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks import stream_ranks, tables
from fusewright import ops
from fusewright.kernels.hip.communicator import BYTE_LIMITS, PACK_BYTES, THREADS, Communicator, slot_bytes
from fusewright.timing.clocks import summarise, take_turns

CALLS = 50  # in one graph; even, so that every replay starts in the same slot
DTYPE = torch.bfloat16

Reduce = Callable[[Communicator, int, Tensor, Tensor], Sequence[Tensor]]


def dual(communicator: Communicator, call: int, first: Tensor, second: Tensor) -> Sequence[Tensor]:
    return communicator.reduce(first, second)


def joined(stage: Callable[[Tensor, Tensor], Any] | None) -> Reduce:
    """The same kernel on one input. It skips its own staging if `stage` has put the input in this call's slot."""

    def reduce(communicator: Communicator, call: int, first: Tensor, second: Tensor) -> Sequence[Tensor]:
        whole = torch.cat([first, second], dim=-1)
        if stage:
            start = (call + 1) % 2 * slot_bytes(communicator.capacity)
            slot = communicator.buffers[communicator.rank][start : start + whole.nbytes].view(DTYPE).view_as(whole)
            stage(slot, whole)
            whole = slot
        return communicator.reduce(whole, whole[:0])[0].split([first.shape[-1], second.shape[-1]], dim=-1)

    return reduce


# The staging copy is made both ways, and the faster one counts.
BASELINES = {
    "cat + memcpy + kernel": joined(Tensor.copy_),
    "cat + copy kernel + kernel": joined(lambda slot, whole: torch.mul(whole, 1, out=slot)),
}
CONTENDERS = {"dual": dual, **BASELINES, "cat + kernel": joined(None)}


def draw(ranks: int, options: argparse.Namespace) -> list[Tensor]:
    """Both inputs of every rank and call, the same in every process."""
    torch.manual_seed(0)
    return [torch.randn(ranks, CALLS, options.tokens, width).to("cuda", DTYPE) for width in options.widths]


def check(results: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], tolerance: float = 0.0) -> None:
    """One rank's results, by call."""
    for sums, by_rank in zip(zip(*results, strict=True), inputs, strict=True):
        torch.testing.assert_close(torch.stack(sums), stream_ranks.rank_order_sum(by_rank), rtol=0, atol=tolerance)


def time_graphs(graphs: Mapping[str, torch.cuda.CUDAGraph], rounds: int) -> dict[str, dict[str, float]]:
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for name in take_turns(list(graphs), rounds):
        # The device sleeps while the graph is launched: with a branch for each rank, that can outlast running it.
        torch.cuda._sleep(20_000_000)
        graphs[name].replay()  # brings the ranks into step
        start.record()
        graphs[name].replay()
        end.record()
        end.synchronize()
        samples[name].append(start.elapsed_time(end) * 1e3 / CALLS)
    return {name: summarise(microseconds) for name, microseconds in samples.items()}


def on_streams(ranks: int, threads: int, options: argparse.Namespace) -> dict[str, str]:
    first, second = inputs = draw(ranks, options)
    capacity = first[0, 0].nbytes + second[0, 0].nbytes
    torch.mul(torch.cat([first[0, 0], second[0, 0]], dim=-1), 1)  # loads these kernels

    def captured(reduce: Reduce) -> tuple[torch.cuda.CUDAGraph, Any]:
        peers = stream_ranks.communicators(ranks, capacity, threads)
        graph, results = stream_ranks.capture(
            lambda call, rank: reduce(peers[rank], call, first[rank, call], second[rank, call]), ranks, CALLS
        )
        graph.replay()
        for of_one_rank in zip(*results, strict=True):
            check(of_one_rank, inputs)
        return graph, peers  # the graph holds only the buffers' addresses

    built = {name: captured(reduce) for name, reduce in CONTENDERS.items()}
    times = time_graphs({name: graph for name, (graph, _) in built.items()}, options.rounds)
    shape = f"{-(-capacity // (PACK_BYTES * threads))} × {threads}" + " (default)" * (threads == THREADS)
    speedup = tables.ratio(times, min(BASELINES, key=lambda name: times[name]["us"]), "dual")
    return _row(ranks, {"blocks × threads": shape}, times, speedup)


def on_gpus(options: argparse.Namespace) -> dict[str, str]:
    rank, staging, inputs = dist.get_rank(), ops.Staging(timeout=60), draw(dist.get_world_size(), options)
    if why_not := staging.why_not(*(x[rank, 0] for x in inputs)):
        raise SystemExit(f"The kernel does not apply: {why_not}")

    def with_nccl(first: Tensor, second: Tensor) -> Sequence[Tensor]:
        whole = torch.cat([first, second], dim=-1)
        dist.all_reduce(whole)
        return whole.split(options.widths, dim=-1)

    def captured(reduce: Callable[..., Sequence[Tensor]], tolerance: float) -> torch.cuda.CUDAGraph:
        reduce(*(x[rank, 0] for x in inputs))  # NCCL cannot set itself up during a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            results = [reduce(*(x[rank, call] for x in inputs)) for call in range(CALLS)]
        graph.replay()
        check(results, inputs, tolerance)
        return graph

    graphs = {
        "dual": captured(lambda *pair: ops.dual_all_reduce(*pair, staging=staging), 0.0),
        "cat + NCCL": captured(with_nccl, 0.25),  # it may round to bfloat16 after each rank
    }
    times = time_graphs(graphs, options.rounds)
    return _row(dist.get_world_size(), {}, times, tables.ratio(times, "cat + NCCL", "dual"))


def _row(ranks: int, labels: dict[str, str], times: Mapping[str, Any], speedup: str) -> dict[str, str]:
    return {"ranks": str(ranks), **labels, **{name: tables.timing(t) for name, t in times.items()}, "speedup": speedup}


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", choices=BYTE_LIMITS, default=[8], help="on one GPU")
    parser.add_argument("--threads", type=int, nargs="+", choices=[2**n for n in range(5, 11)], default=[THREADS])
    parser.add_argument("--tokens", type=int, default=1)
    parser.add_argument("--widths", type=int, nargs=2, default=[3584, 7168])
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args(arguments)
    sizes = [options.tokens * width * DTYPE.itemsize for width in options.widths]
    limit = BYTE_LIMITS.get(int(os.environ.get("WORLD_SIZE", max(options.ranks))), 0)
    if any(size <= 0 or size % PACK_BYTES for size in sizes) or sum(sizes) >= limit:
        parser.error(f"the inputs must be multiples of {PACK_BYTES} bytes, under {limit} in all at this many ranks")
    if options.rounds < 2:
        parser.error("a spread takes at least 2 rounds")
    return options


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> None:
    options, launched = parse(arguments), "LOCAL_RANK" in os.environ
    if not launched:
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # read when the driver starts
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    if launched:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        rows, where = [on_gpus(options)], "a GPU for each rank"
        dist.destroy_process_group()
    else:
        rows = [on_streams(ranks, threads, options) for ranks in options.ranks for threads in options.threads]
        where = "one GPU, the ranks as streams; the speedup is over the faster staging copy"
    if os.environ.get("RANK", "0") == "0":
        shapes = " and ".join(str([options.tokens, width]) for width in options.widths)
        print(f"Microseconds a call, bfloat16 {shapes}, {torch.cuda.get_device_name()}: {where}.\n")
        print(tables.markdown(rows))


if __name__ == "__main__":
    main()
