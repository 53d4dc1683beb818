"""A residual stream that a patch embedding has left transposed."""

import pytest
import torch

import fusewright
from fusewright.policy.costs import UNALIGNED
from fusewright.policy.estimated import Estimated
from fusewright.policy.interface import Gain, Refusal
from tests.passes.common import adaln, each
from tests.support import assert_matches, executed_ops, randn

TOKENS, WIDTH = 9, 32


@pytest.fixture
def only_whole_rows_gain(monkeypatch):
    def judge(policy, call, provider, around):
        return (
            Gain(len(around.fusion.matches) ** 2)
            if all(x.stride(-1) == 1 for x in call.chain.activations)
            else Refusal(UNALIGNED)
        )

    monkeypatch.setattr(Estimated, "judge", judge)


def stream(patches, m, weight):
    x = patches.transpose(1, 2) + 1
    for _ in range(3):
        x = x + m * (adaln(x, m, m) @ weight @ weight.T)
    return x


def blocks(patches, m, weight):
    return adaln(stream(patches, m, weight), m, m) @ weight


def inputs(tokens=TOKENS, width=WIDTH):
    return randn(2, width, tokens), randn(2, 1, width) / 2, randn(width, 8) / 8


@torch.no_grad()
def explained(fn):
    report = fusewright.explain(fn, codegen="none", provider="triton", skip="projections")(*(given := inputs()))
    assert_matches(report.output, expected := fn(*given))
    assert report.output.stride() == expected.stride()
    return report, [site.reason for site in report.sites if site.family == "residual_gate"]


def test_it_is_laid_out_by_rows_and_fused(only_whole_rows_gain):
    assert explained(blocks)[1] == [None] * 3


STRIDES_MATTER = {
    "returned": stream,
    "read by its strides": lambda *given: stream(*given).as_strided((8, 8), (1, 8)) + 1,
}


@each("fn", STRIDES_MATTER)
def test_it_stays_transposed_if_someone_could_tell(fn, only_whole_rows_gain):
    report, reasons = explained(fn)
    assert reasons[:2] == [UNALIGNED] * 2
    before, after = (
        own.graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default)
        for own in (report.graphs[0].before, report.graphs[0].after)
    )
    assert len(after) <= len(before)


def writes_to_a_copy(x):
    return x.sum(1) + x.contiguous().mul_(2).sum(1) + x.sum(1)


def writes_through_a_view(x):
    x.transpose(1, 2).flatten(1)[:, :9] = 0
    return x.sum(1)


@pytest.mark.parametrize("write", [writes_to_a_copy, writes_through_a_view])
@torch.no_grad()
def test_an_exported_program_keeps_its_views_and_its_copies(write, only_whole_rows_gain):
    class Model(torch.nn.Module):
        def forward(self, *given):
            return write(stream(*given))

    module = torch.export.export(Model(), given := inputs()).module()
    fusewright.FusionPass(provider="triton", skip="projections")(module.graph)
    module.recompile()
    assert_matches(module(*given), Model()(*given))


@pytest.mark.slow
@torch.no_grad()
def test_inductor_follows_the_new_strides_at_any_length(only_whole_rows_gain):
    compiled = torch.compile(blocks, backend=fusewright.backend(provider="reference", skip="projections"), dynamic=True)
    compiled(*inputs())
    with torch.compiler.set_stance("fail_on_recompile"), executed_ops() as ran:
        assert_matches(compiled(*(later := inputs(14))), blocks(*later))
    assert ran.total() == 4


@torch.no_grad()
def test_the_estimate_takes_it_at_full_size():
    given = [x.to("meta", torch.bfloat16) for x in inputs(1, 3072)]
    report = fusewright.explain(blocks, target="sm_90")(given[0].new_empty(2, 3072, 4096), *given[1:])
    assert [site.outcome for site in report.sites if site.family == "residual_gate"] == ["fused"] * 3
