"""A decode step in Inductor's wrapper, with the default settings and under CUDA graphs."""

import copy
import re
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

from tests.decoders import LAYERS, cached, decoder, step_arguments
from tests.passes.attention.common import filled, operands, sdpa
from tests.support import assert_matches, randn

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::FutureWarning")]
DTYPE = torch.bfloat16
# A product of depth 1, with which some releases of transformers make the rotation's angles.
ANGLES = re.compile(r"extern_kernels\.mm\(reinterpret_tensor\(\w+, \(\d+, 1\)")


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def check_steps(compiled, model, steps=1, **sizes):
    eagers = copy.deepcopy(ours := step_arguments(model, **sizes))
    for _ in range(steps):
        assert_matches((compiled(**ours).logits, cached(ours)), (model(**eagers).logits, cached(eagers)), DTYPE)
    return ours


def launches(code):
    return re.findall(r"^ +(\w+)\.run\(|(extern_kernels|_scaled_dot)", code[code.index("def call(") :], re.MULTILINE)


OPTIONS = {"plain": {}, "tuned": {"coordinate_descent_tuning": True}}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_layer_is_six_launches_and_copies_no_cache(options):
    model = decoder("qwen3", DTYPE, "cuda")
    compiled = torch.compile(model, backend="fusewright", options=options)
    arguments, (code,) = run_and_get_code(check_steps, compiled, model, length=16384)
    names = [name for name, _ in launches(code)]
    assert sum(name.startswith("fusewright") for name in names) == 6 * LAYERS + 1
    assert len(names) <= 6 * LAYERS + 9

    torch.cuda.reset_peak_memory_stats()
    compiled(**arguments)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < cached(arguments)[0][0].nbytes // 4


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "whisper", "t5"])
def test_other_decoders_with_several_tokens(name):
    model = decoder(name, DTYPE, "cuda")
    compiled = torch.compile(model, backend="fusewright")
    _, (code,) = run_and_get_code(check_steps, compiled, model, batch=2, tokens=3)
    assert code.count("fusewright_attention", code.index("def call(")) >= LAYERS


def test_later_requests_are_fused_too_and_many_rows_cost_one_compilation():
    """Tracing alone may guard on a length too, where the back end that it chooses wants an aligned mask."""
    model, graphs = decoder("qwen3", DTYPE, "cuda"), {}
    for backend in ("aot_eager", "fusewright"):
        torch._dynamo.reset()
        counters.clear()
        compiled = torch.compile(model, backend=backend)
        check_steps(compiled, model, batch=3, length=40)
        with mock.patch.object(torch._dynamo, "reset"):
            _, codes = run_and_get_code(check_steps, compiled, model, batch=4, length=70)
        for requests in (((2, 300), (20, 33), (64, 1001)), ((65, 50), (200, 50))):
            for batch, length in requests:
                check_steps(compiled, model, batch=batch, length=length)
            graphs.setdefault(backend, []).append(counters["stats"]["unique_graphs"])
    (code,), (few, many) = codes, graphs["aot_eager"]
    assert "fusewright_attention" in code
    assert "extern_kernels.mm(" not in ANGLES.sub("", code)
    assert graphs["fusewright"] == [few, many + 1]


@pytest.mark.parametrize("options", [{"triton.cudagraphs": True}, {"cpp_wrapper": True}], ids=str)
def test_each_step_writes_the_next_slot(options):
    model = decoder("qwen3", DTYPE, "cuda")
    counters.clear()
    check_steps(torch.compile(model, backend="fusewright", options=options), model, steps=6, length=600)
    assert not counters["inductor"]["cudagraph_skips"]


def attend_and_project(query, key, value, mask, weight):
    return sdpa(query, key, value, mask).flatten(1) @ weight.T


def captured(compiled, *inputs):
    compiled(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        return graph, compiled(*inputs)


def test_replays_follow_the_mask_and_give_equal_bits():
    """Both kernels split their work. Two graphs replay side by side, with a larger call between."""
    compiled = torch.compile(attend_and_project, backend="fusewright", dynamic=False)
    inputs = [*operands(group=8, length=4096, width=128, dtype=DTYPE), filled(2, 1, 4096), randn(64, 2048, dtype=DTYPE)]
    (first, out), (second, other) = captured(compiled, *inputs), captured(compiled, *inputs)
    for count in (2, 4095):
        inputs[3].copy_(filled(count, 1, 4096))
        first.replay()
        assert_matches(out, attend_and_project(*inputs))
    expected, differences = out.clone(), torch.zeros(2, device="cuda")
    compiled(*operands(group=8, length=9000, width=128, batch=9, dtype=DTYPE), filled(2, 1, 9000), inputs[-1])

    streams = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    for _ in range(1000):
        for stream, graph, result, count in zip(streams, (first, second), (out, other), differences, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
                count.add_((result != expected).sum())
    torch.cuda.synchronize()
    assert not differences.any()
