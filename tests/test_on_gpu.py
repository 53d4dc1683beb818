"""Full-size blocks through the backend, with default settings."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import fusewright
from benchmarks.options import Options
from benchmarks.workloads.blocks import BLOCKS
from tests.recognition.common import adaln
from tests.support import assert_matches, randn

pytestmark = pytest.mark.gpu


def kernel_names(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("name", ["minimax-h3", "flux"])
@torch.no_grad()
def test_our_kernels_run_in_a_block(name, mode):
    block = BLOCKS[name](Options("cuda"))
    compiled = torch.compile(block.function, backend="fusewright", mode=mode, fullgraph=True)
    for _ in range(4):  # CUDA graphs warm up, record, and only then replay
        inputs = block.inputs()
        assert_matches(compiled(*inputs), block.function(*inputs))

    names = kernel_names(lambda: compiled(*inputs))

    assert {"fusewright_norm_site", "fusewright_rope_site"} <= {re.sub(r"_\d+$", "", name) for name in names}
    assert any("cudaGraphLaunch" in name for name in names) == (mode == "reduce-overhead")


@torch.no_grad()
def test_the_wrapper_launches_the_kernel_and_copies_nothing():
    x, condition = randn(2, 512, 1024, dtype=torch.bfloat16), randn(2, 1, 6144, dtype=torch.bfloat16)

    def modulated(x, condition):
        return adaln(x, *condition.chunk(6, -1)[:2])

    out, (code,) = run_and_get_code(torch.compile(modulated, backend=fusewright.backend()), x, condition)

    assert_matches(out, modulated(x, condition))
    assert re.findall(r"(\w+)\.run\(", code) == ["fusewright_norm_site_0"]
    assert "fp64" not in code
