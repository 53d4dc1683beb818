"""The kernel without a GPU: that it builds for each vendor, and what its source does on the host."""

import ctypes
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks import all_reduce, all_reduce_norm
from benchmarks.stream_ranks import rank_order_sum
from fusewright.commands.aot import hip
from fusewright.kernels.hip import communicator, runtime
from fusewright.kernels.hip.epilogue import Epilogue
from fusewright.kernels.targets import target_named
from tests.distributed.common import EPILOGUES, assert_finished, assert_same_bits, awkward_values, drawn_epilogue
from tests.distributed.host import THREADS, HostCommunicator
from tests.support import assert_matches, sampled

CAPACITY = 4096


def connected(ranks, timeout=120.0):
    buffers = [torch.zeros(communicator.buffer_bytes(CAPACITY, THREADS), dtype=torch.uint8) for _ in range(ranks)]
    return [HostCommunicator(buffers, rank, CAPACITY, timeout) for rank in range(ranks)]


def together(work, ranks):
    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(work, range(ranks)))


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("dtype", communicator.FORMATS)
def test_sums_are_exact_at_changing_sizes_with_one_rank_late(ranks, dtype):
    peers, pack = connected(ranks), 16 // dtype.itemsize
    calls = [[awkward_values(ranks, n * pack, dtype=dtype) for n in torch.randint(1, 33, [2])] for _ in range(40)]

    def work(rank):
        results = []
        for first, second in calls:
            time.sleep(0.001 * (rank == 1))
            results.append(peers[rank].reduce(first[rank], second[rank]))
        return results

    assert_same_bits(together(work, ranks), [[list(map(rank_order_sum, inputs)) for inputs in calls]] * ranks)


@pytest.mark.parametrize(("ranks", "dtype"), [(2, torch.float32), (2, torch.float16), (8, torch.bfloat16)], ids=str)
def test_epilogues_are_right_and_alike_on_all_ranks_with_one_late(ranks, dtype):
    """Rank 0 runs the plain kernel in every other call, as a rank that ignores the norm does."""
    peers, calls = connected(ranks), []
    for kinds in EPILOGUES * 2:
        sizes = [(kind, rows, row_bytes // dtype.itemsize) for kind, rows, row_bytes in kinds]
        inputs = [(torch.randn(ranks, rows, width) + 1).to(dtype) for _, rows, width in sizes]
        calls.append((inputs, [drawn_epilogue(*own, dtype) for own in sizes]))

    def work(rank):
        for index, (inputs, epilogues) in enumerate(calls):
            time.sleep(0.001 * (rank == 1))
            own = [x[rank] for x in inputs]
            is_plain = rank == 0 and index % 2
            yield [[x] for x in peers[0].reduce(*own)] if is_plain else peers[rank].reduce_and_finish(own, epilogues)

    by_rank = together(lambda rank: list(work(rank)), ranks)
    for (inputs, epilogues), *results in zip(calls, *by_rank, strict=True):
        for x, epilogue, *outputs in zip(inputs, epilogues, *results, strict=True):
            assert_finished(outputs[-1], rank_order_sum(x), epilogue)
            assert_same_bits(outputs, [outputs[-1][: len(own)] for own in outputs])


@pytest.mark.parametrize("kind", ["rms", "layer"])
def test_a_row_of_extreme_values_is_eagers_and_leaves_the_others_alone(kind):
    peers, x = connected(2), torch.randn(2, 6, 96)
    x[:, 0], x[:, 1], x[0, 2, 5], x[1, 3, 70], x[:, 4] = 0, -0.0, torch.inf, torch.nan, 1000
    epilogue = drawn_epilogue(kind, 6, 96, torch.float32)
    ((outputs,), _) = together(lambda rank: peers[rank].reduce_and_finish([x[rank]], [epilogue]), 2)
    norm = torch.nn.functional.rms_norm if kind == "rms" else torch.nn.functional.layer_norm
    torch.testing.assert_close(outputs[1], norm(x[0] + x[1], [96], eps=1e-5), equal_nan=True)
    assert kind == "layer" or outputs[1][1].signbit().all()


def test_rows_that_the_kernel_cannot_normalise_are_an_error():
    with pytest.raises(ValueError, match="a row is not a multiple of 128 bytes"):
        connected(2)[0].reduce_and_finish([torch.ones(4, 8)], [Epilogue(width=8)])


def test_the_counters_may_wrap():
    peers, x = connected(2), torch.randn(6, 2, 4)
    for buffer in peers[0].buffers:
        buffer[2 * CAPACITY + 128 :].view(torch.int32)[0] = -6  # the first gate's ticket
    results = together(lambda rank: [peers[rank].reduce(call[rank], call[rank])[0] for call in x], 2)
    assert_same_bits(results, [list(x.sum(1))] * 2)


def test_a_rank_that_never_comes_is_an_error():
    with pytest.raises(RuntimeError, match="did not arrive within the timeout"):
        connected(2, timeout=0.05)[0].reduce(torch.ones(4), torch.ones(4))
    with pytest.raises(RuntimeError, match="did not arrive within the timeout"):
        connected(2, timeout=0.05)[0].reduce_and_finish([torch.ones(256)], [Epilogue(width=256)])


def test_ranks_that_disagree_on_sizes_are_an_error():
    peers, inputs = connected(2, timeout=5.0), [torch.ones(4), torch.ones(8)]
    with pytest.raises(RuntimeError, match="different sizes or dtypes"):
        together(lambda rank: peers[rank].reduce(inputs[rank], inputs[1 - rank]), 2)


def test_two_launches_at_once_are_refused():
    (first, peer), x = connected(2), torch.ones(4)
    second = HostCommunicator(first.buffers, 0, CAPACITY, 120.0)  # as a replayed graph, it passes no lock
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(first.reduce, x, x)
        while not first.buffers[1].any() and not waiting.done():
            time.sleep(0.001)
        try:
            with pytest.raises(RuntimeError, match="two streams"):
                second.reduce(x, x)
        finally:
            peer.reduce(x, x)


@pytest.mark.parametrize("name", all_reduce.CONTENDERS)
def test_each_contender_of_the_benchmark_is_right_and_stages_once(name):
    peers, (first, second) = connected(2), torch.randn(2, 2, 1, 8).bfloat16()
    results = together(lambda rank: all_reduce.CONTENDERS[name](peers[rank], 0, first[rank], second[rank]), 2)
    assert_same_bits(list(results[0]), [rank_order_sum(first), rank_order_sum(second)])
    assert not peers[0].buffers[0][:CAPACITY].any()  # the first round uses the second slot alone


def test_the_contenders_of_the_norms_benchmark_agree():
    peers, x, residual = connected(2), torch.randn(2, 1, 64).bfloat16(), torch.randn(1, 64).bfloat16()
    weight, total = torch.randn(64).bfloat16(), rank_order_sum(x)
    expected = [total, *all_reduce_norm.residual_and_norm(total, residual, weight)]
    for step in all_reduce_norm.contenders(all_reduce_norm.residual_and_norm).values():
        outputs, _ = together(lambda rank, step=step: step(peers[rank], x[rank], residual, weight), 2)
        assert_matches(outputs, expected[: len(outputs)])


def source(name, dtype):
    return runtime.source_of(name, communicator.constants(8, dtype))


each_kernel = pytest.mark.parametrize("name", communicator.KERNELS)


@each_kernel
@pytest.mark.parametrize("dtype", sampled(communicator.FORMATS, torch.bfloat16))
def test_it_builds_with_nvrtc(name, dtype):
    try:
        nvrtc = ctypes.CDLL(f"libnvrtc.so.{str(torch.version.cuda).partition('.')[0]}")
    except OSError:
        pytest.skip("needs a CUDA build of torch")
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source(name, dtype).encode(), b"kernel.cu", 0, None, None)
    nvrtc.nvrtcAddNameExpression(program, runtime.entry_of(name).encode())
    assert nvrtc.nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(b"--gpu-architecture=sm_90")) == 0


@pytest.mark.skipif(not hip.clang(), reason="needs amdclang or clang-22")
@pytest.mark.parametrize("architecture", sampled(["gfx942", "gfx950", "gfx1100"], "gfx950"))
@each_kernel
def test_it_builds_for_amd(name, architecture):
    for dtype in communicator.FORMATS:
        assert hip.build(source(name, dtype), runtime.entry_of(name), target_named(architecture)).spilled_bytes == 0


STEPS = {
    "store": r"global_store_dwordx4",
    "flag": r"global_store_dwordx2",
    "write_back": r"buffer_wbl2( sc0 sc1)?$",  # to the whole system
    "wait": r"s_waitcnt.* vmcnt\(0\)",
    "barrier": r"s_barrier",
    "all_threads": r"s_or_b64 exec, exec",  # ends a branch
}


@pytest.mark.skipif(not hip.clang(), reason="needs amdclang or clang-22")
@pytest.mark.parametrize("architecture", ["gfx90a", "gfx942", "gfx950"])
@each_kernel
def test_on_amd_every_threads_data_is_out_before_the_flag(name, architecture):
    lines = hip.amdgcn(source(name, torch.bfloat16), target_named(architecture)).splitlines()
    steps = " ".join(step for line in lines for step, pattern in STEPS.items() if re.match(pattern, line.strip()))
    staged = "store (all_threads )+(wait )*write_back (wait )+barrier"
    assert re.search(f"{staged} (all_threads |wait )*write_back (wait )+flag", steps)
