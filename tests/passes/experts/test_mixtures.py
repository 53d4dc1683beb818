"""The mixtures of transformers, unmodified."""

import pytest
import torch

import fusewright
from fusewright.passes.graph import kinds
from tests.mixtures import CONFIGS, WIDTH, layer
from tests.support import DEVICE, assert_matches, randn, rewritten, sampled


def outcomes(report, family="experts"):
    return [site.outcome for site in report.sites if site.family == family]


@pytest.mark.parametrize(("spelling", "tokens"), [("batched_mm", 1), ("grouped_mm", 3)])
@pytest.mark.parametrize("name", sampled(CONFIGS, "qwen2_moe", "mixtral", "deepseek_v3", "gpt_oss"))
def test_the_router_and_the_experts_are_fused(name, spelling, tokens):
    report = rewritten(layer(name, spelling, torch.float32, DEVICE), randn(tokens, 1, WIDTH), provider="triton")
    assert outcomes(report) == ["fused"] * 2
    assert set(outcomes(report, "glu")) == {"fused"}


@pytest.mark.parametrize("name", ["qwen2_moe", "deepseek_v3"])
def test_for_one_token_a_shared_expert_and_the_residual_join_the_routed_ones(name):
    report = rewritten(layer(name, "grouped_mm", torch.float32, DEVICE), randn(1, 1, WIDTH))
    (last,) = (node for node in report.graphs[0].after.graph.nodes if "Routed" in str(node.args))
    assert last.args[0].count("Shared") == 3
    assert all(kinds.is_view(user) or user.op == "output" for result in last.users for user in result.users)


def test_the_glu_is_still_a_site_where_the_experts_are_skipped():
    report = rewritten(layer("mixtral", "batched_mm", torch.float32, DEVICE), randn(2, 1, WIDTH), skip="experts")
    assert (outcomes(report), outcomes(report, "glu")) == ([], ["fused"])


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"coordinate_descent_tuning": True}], ids=["plain", "tuned"])
@pytest.mark.parametrize("spelling", ["batched_mm", "grouped_mm"])
@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss"])
@torch.no_grad()
def test_with_the_default_settings_at_any_batch(name, spelling, options):
    function, exact = layer(name, spelling, torch.bfloat16, "cuda"), {"rtol": 0, "atol": 0}
    compiled = torch.compile(function, backend="fusewright", options=options)
    for tokens in (1, 5, 40):
        x = randn(tokens, 1, WIDTH, dtype=torch.bfloat16)
        assert_matches(compiled(x), function(x))
        torch.testing.assert_close(compiled(x), compiled(x), **exact)
    assert outcomes(fusewright.explain(function)(x)) == ["fused"] * 2
