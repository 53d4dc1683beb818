"""The kernel on one GPU. Tests run in processes of their own, which need driver settings and may lose their context."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch._inductor.utils import run_and_get_code
from torch.distributed import _functional_collectives as functional

import fusewright
from benchmarks import stream_ranks
from examples import moe_tail
from fusewright import ops
from fusewright.kernels.hip.communicator import BYTE_LIMITS, FORMATS, PACK_BYTES, THREADS
from fusewright.kernels.hip.epilogue import Epilogue
from tests.distributed.common import (
    EPILOGUES,
    assert_finished,
    assert_same_bits,
    awkward_values,
    drawn_epilogue,
    exact_sums,
    outcomes,
)
from tests.distributed.world import World, on_ranks
from tests.support import assert_matches

CALLS, REPLAYS = 50, 200
DELAY_CYCLES = 50_000  # several times as long as a reduction


@on_ranks(1, gpu=True)
@pytest.mark.parametrize("streams", BYTE_LIMITS)
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_ten_thousand_replayed_sums_are_exact_with_one_rank_late(ranks, streams, dtype):
    # Blocks that spin on every multiprocessor can keep the late rank from starting, so some stay free.
    blocks = torch.cuda.get_device_properties().multi_processor_count // streams
    most, per_pack = min(BYTE_LIMITS[streams] // PACK_BYTES - 1, blocks * THREADS), PACK_BYTES // dtype.itemsize
    packs = [(1, 1), (448, 896), (most - 1, 1), (1, most - 1), *torch.randint(1, most // 2, [CALLS - 4, 2]).tolist()]
    lengths = [n * per_pack for pair in packs for n in pair]
    inputs = torch.empty(streams, sum(lengths), dtype=dtype, device="cuda")
    by_rank = [row.split(lengths) for row in inputs]
    peers = stream_ranks.communicators(streams, BYTE_LIMITS[streams], dtype=dtype, kernels=["dual_all_reduce"])
    torch.cuda._sleep(1)  # loads that kernel

    def step(call, rank):
        if rank == 1:
            torch.cuda._sleep(DELAY_CYCLES)
        return peers[rank].reduce(*by_rank[rank][2 * call : 2 * call + 2])

    graph, results = stream_ranks.capture(step, streams, CALLS)
    outputs = [output for of_one_rank in zip(*results, strict=True) for pair in of_one_rank for output in pair]
    for _ in range(REPLAYS):
        inputs.copy_(drawn := awkward_values(*inputs.shape, dtype=dtype, device="cuda"))
        graph.replay()
        assert_same_bits(torch.cat(outputs).view_as(inputs), stream_ranks.rank_order_sum(drawn).expand_as(inputs))
        assert_same_bits(inputs, drawn)


@on_ranks(1, gpu=True)
def test_ten_thousand_replays_of_sum_residual_and_norm_are_right_with_one_rank_late(ranks):
    streams, width, dtype, batch = 8, 7168, torch.bfloat16, 500
    x, epilogue = (
        torch.empty(streams, 1, width, dtype=dtype, device="cuda"),
        drawn_epilogue("residual rms weight", 1, width, dtype, "cuda"),
    )
    peers = stream_ranks.communicators(streams, BYTE_LIMITS[streams])
    torch.cuda._sleep(1)

    def step(call, rank):
        if rank == 1:
            torch.cuda._sleep(DELAY_CYCLES)
        return peers[rank].reduce_and_finish([x[rank]], [epilogue])[0]

    graph, (results,) = stream_ranks.capture(step, streams, 1)
    flat, seen = [output for own in results for output in own], x.new_empty(batch, streams * 3, width)
    for _ in range(10_000 // batch):
        drawn = torch.randn(batch, *x.shape, dtype=dtype, device="cuda")
        for inputs, outputs in zip(drawn, seen, strict=True):
            x.copy_(inputs)
            graph.replay()
            torch.cat(flat, out=outputs)
        by_rank = seen.view(batch, streams, 3, 1, width)
        assert torch.equal(by_rank, by_rank[:, :1].expand_as(by_rank))
        assert_finished(by_rank[:, 0].unbind(1), stream_ranks.rank_order_sum(drawn.transpose(0, 1)), epilogue)


@on_ranks(1, gpu=True)
@pytest.mark.parametrize(("streams", "dtype"), [(2, torch.float32), (4, torch.float16), (8, torch.bfloat16)], ids=str)
def test_every_epilogue_is_right_beside_a_late_rank_that_has_none(ranks, streams, dtype):
    wide = [[("residual layer weight bias", 3, 14336)], [("rms weight", 1, 7168), ("residual rms weight", 2, 14336)]]
    calls, peers = [], stream_ranks.communicators(streams, BYTE_LIMITS[streams], dtype=dtype)
    for kinds in [*EPILOGUES, *wide, [("rms weight", 1, 40960)], [("layer", 300, 128)]]:
        sizes = [(kind, rows, row_bytes // dtype.itemsize) for kind, rows, row_bytes in kinds]
        inputs = [torch.empty(streams, rows, width, dtype=dtype, device="cuda") for _, rows, width in sizes]
        calls.append((inputs, [drawn_epilogue(*own, dtype, "cuda") for own in sizes]))
    torch.cuda._sleep(1)

    def step(call, rank):
        inputs, epilogues = [x[rank] for x in calls[call][0]], calls[call][1]
        if rank != 1:
            return peers[rank].reduce_and_finish(inputs, epilogues)
        torch.cuda._sleep(DELAY_CYCLES)
        return [[total] for total in peers[rank].reduce(*inputs)]

    graph, results = stream_ranks.capture(step, streams, len(calls))
    for _ in range(5):
        for x in (x for inputs, _ in calls for x in inputs):
            x.normal_(mean=1)
        graph.replay()
        for (inputs, epilogues), by_rank in zip(calls, results, strict=True):
            for x, epilogue, *outputs in zip(inputs, epilogues, *by_rank, strict=True):
                assert_finished(outputs[0], stream_ranks.rank_order_sum(x), epilogue)
                assert all(all(map(torch.equal, own, outputs[0])) for own in outputs)


@functools.cache
def staging():
    made = ops.Staging(timeout=60)
    assert made.why_not(*pair()) is None, made
    return made


def pair(tokens=1):
    return [torch.randn(tokens, width, dtype=torch.bfloat16, device="cuda") for width in (3584, 7168)]


def tail(first, second):
    joined = torch.cat([first, second], -1)
    dist.all_reduce(joined)
    first, second = joined.split([3584, 7168], -1)
    return first * 2, second * 2


@on_ranks(2, gpu=True)
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_two_processes_reach_the_kernel_through_torch_compile(ranks, mode):
    communicator, compiled = staging()._communicator, torch.compile(tail, backend=fusewright.backend(), mode=mode)
    _, (code,) = run_and_get_code(compiled, *pair())
    assert "torch.ops.fusewright.dual_all_reduce" in code
    assert "_c10d_functional.all_reduce_" not in code
    for _ in range(5):  # CUDA graphs warm up, record, and only then replay
        inputs, staged = pair(), communicator.buffers[dist.get_rank()].clone()
        assert_same_bits(compiled(*inputs), [2 * total for total in exact_sums(*inputs)])
        assert not torch.equal(communicator.buffers[dist.get_rank()], staged)


class Normed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.linspace(-1, 1, 7168).to("cuda", torch.bfloat16)), 0.25

    def forward(self, x, residual):
        summed = residual + functional.all_reduce(x, "sum", dist.group.WORLD)
        x = summed.float()
        return summed, self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)).to(summed.dtype)


@on_ranks(2, gpu=True)
def test_two_processes_replay_the_norms_kernel_with_dynamic_rows(ranks):
    staging()
    model = Normed().requires_grad_(False)
    compiled = torch.compile(model, backend=fusewright.backend(), mode="reduce-overhead", dynamic=True)
    _, (code,) = run_and_get_code(compiled, pair(2)[1], pair(2)[1])
    assert "torch.ops.fusewright.all_reduce" in code
    assert "_c10d_functional.all_reduce_" not in code
    assert "rsqrt(" not in code
    for tokens in (2, 2, 2, 3, 3, 3, 3):
        x, residual = pair(tokens)[1], pair(tokens)[1]
        epilogue = Epilogue(residual, model.weight, width=7168, eps=model.eps)
        assert_finished([*exact_sums(x), *compiled(x, residual)], *exact_sums(x), epilogue)


@on_ranks(2, gpu=True)
def test_the_example_takes_the_kernel_by_default(ranks):
    staging()
    model, inputs = moe_tail.MoeLayer().cuda().requires_grad_(False), moe_tail.inputs(3, "cuda")
    report = fusewright.explain(model, codegen="none")(*inputs)
    assert outcomes(report, "all_reduce") == outcomes(report, "dual_all_reduce") == ["fused"]
    assert_matches(report.output, model(*inputs))


@on_ranks(2, gpu=True)
def test_strided_inputs_gradients_and_the_fallback(ranks):
    for tokens in (2, 8):  # 8 are over the limit
        inputs, weights = pair(tokens), pair(tokens)
        inputs = [(x.t().contiguous().t() if dist.get_rank() else x).requires_grad_() for x in inputs]
        assert (staging().kernel_for(*inputs) is None) == (tokens == 8)
        sums = ops.dual_all_reduce(*inputs, staging=staging())
        assert_same_bits(sums, exact_sums(*(x.detach() for x in inputs)))
        assert_same_bits(torch.autograd.grad(sums, inputs, weights), exact_sums(*weights))


@on_ranks(2, gpu=True)
def test_two_streams_take_turns(ranks):
    calls, results, shared = [pair(), pair()], [], staging()
    torch.cuda.synchronize()
    for index, inputs in enumerate(calls):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000 * (index == dist.get_rank()))  # left alone, the ranks' orders would differ
            results.append(ops.dual_all_reduce(*inputs, staging=shared))
    torch.cuda.synchronize()
    assert_same_bits(results, [exact_sums(*inputs) for inputs in calls])


def wait_for_nobody():
    alone = stream_ranks.communicators(2, 64 * 1024, timeout=0.2)[0]
    alone.reduce(*pair())
    with pytest.raises(RuntimeError):
        torch.cuda.synchronize()


@pytest.mark.gpu
def test_a_wait_that_runs_out_raises(capfd):
    world = World(1, gpu=True)
    world.run(wait_for_nobody)
    world.close()
    assert torch.version.hip or "did not arrive within the timeout" in "".join(capfd.readouterr())
