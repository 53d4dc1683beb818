"""Real, unmodified models: every live site is found, and the outputs equal eager's."""

import pytest
import torch

import fusewright
from tests.passes.zoo_checks import FAMILIES, RELATIVE_ERROR, distance
from tests.support import ALWAYS, DEVICE
from tests.zoo import ZOO


@torch.no_grad()
def explained(name, dtype, **settings):
    model, kwargs = ZOO[name](dtype, DEVICE)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        report = fusewright.explain(model, **ALWAYS | settings)(**kwargs)
        eager, allowed = model(**kwargs), RELATIVE_ERROR[dtype]
        if name == "ltx":  # its angles reach 15,000, so the last bit of a decomposed op shows without any rewrite
            allowed += distance(fusewright.explain(model, only=[], codegen="none")(**kwargs).output, eager)
    assert distance(report.output, eager) <= allowed
    return report


def assert_all_fused(report, name, provider):
    assert tuple(report.counts[family] for family in FAMILIES) == ZOO[name].live, str(report)
    verdicts = {(site.outcome, site.provider) for site in report.sites if site.family in FAMILIES}
    assert verdicts == {("fused", provider)}, str(report)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.exhaustive)], ids=str)
@pytest.mark.parametrize("name", ZOO)
@pytest.mark.slow
def test_every_site_is_found(name, dtype):
    report = explained(name, dtype)
    if ZOO[name].graphs == 1:
        assert_all_fused(report, name, "triton" if DEVICE == "cuda" else "reference")
    else:  # one compiled frame may serve several sites
        assert any(site.outcome == "fused" for site in report.sites)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["minimax_h3", "flux", "llama", "qwen3"])
def test_through_inductor_on_the_triton_kernels(name):
    assert_all_fused(explained(name, torch.float32, codegen="inductor", provider="triton"), name, "triton")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["wan", "qwenimage", "gpt_oss", "cogvideox", "deepseek_v3", "sana"])
def test_through_inductor_in_bfloat16(name):
    assert_all_fused(explained(name, torch.bfloat16, codegen="inductor"), name, "triton")


def test_a_site_is_in_a_module_of_the_model_even_if_a_function_poses_as_one():
    report = explained("llama", torch.bfloat16, only="rope")
    assert {site.module for site in report.sites} == {"layers.0.self_attn"}
