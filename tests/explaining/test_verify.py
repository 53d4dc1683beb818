"""`explain(..., verify=True)` names the site that is wrong, and no other."""

import json
import math

import pytest
import torch

import fusewright
from fusewright.explaining.verify import Check
from tests.explaining.faults import plant
from tests.models import Stack
from tests.passes.common import block, block_inputs, chain, each_family, fused_ops, rope, swiglu, tensors
from tests.report.page import Page
from tests.support import ALWAYS, assert_matches, rewritten


@pytest.mark.parametrize(
    ("spoil", "error", "codegen"),
    [
        (lambda right: right * 1.01, pytest.approx(0.01, rel=0.01), "none"),
        (lambda right: right * math.nan, math.inf, "none"),
        pytest.param(lambda right: -right, pytest.approx(2), "inductor", marks=pytest.mark.slow),
    ],
    ids=["slightly off", "NaN", "under Inductor"],
)
@torch.no_grad()
def test_a_wrong_provider_is_named(monkeypatch, spoil, error, codegen):
    plant(monkeypatch, "rope", 2, spoil)
    explain = fusewright.explain(Stack(3), verify=True, policy="always", provider="reference", codegen=codegen)
    report = explain(*Stack.inputs())

    (site,) = report.mismatches
    assert (site.family, site.module, site.provider, site.error) == ("rope", "layers.1", "reference", error)
    first_row, details = str(report).split("\n")[3:5]
    assert first_row.startswith("1×  rope")
    assert "MISMATCH" in details and "in layers.1;" in details
    assert "Verified 6 sites: 1 differs by more than rounding" in report.to_html()
    verdicts = [site["verification"] for site in json.loads(report.to_json())["sites"]]
    assert [verdict["passed"] for verdict in verdicts if verdict] == [True, True, False, True, True, True]


def test_a_wrong_second_result_names_the_sites_of_its_op(monkeypatch):
    plant(monkeypatch, "residual_adaln", 1, lambda right: (right[0], right[1] + 1))
    report = fusewright.explain(block, verify=True, **ALWAYS, provider="reference")(*block_inputs())
    assert [(site.family, site.op) for site in report.mismatches] == [
        ("residual_gate", "residual_adaln"),
        ("adaln", "residual_adaln"),
    ]


def assert_all_pass(report):
    assert report.sites
    assert all(site.error <= site.tolerance for site in report.sites), str(report)


def test_the_kernels_pass_and_the_output_is_the_same():
    inputs = [x.bfloat16() for x in block_inputs(length=2)]
    verified = fusewright.explain(block, verify=True, **ALWAYS, provider="triton")(*inputs)
    plain = fusewright.explain(block, **ALWAYS, provider="triton")(*inputs)
    assert_all_pass(verified)
    assert torch.equal(verified.output, plain.output)
    assert fused_ops(verified) == fused_ops(plain)
    assert "compare" not in verified.graphs[0].after.code
    assert {site.error for site in plain.sites} == {None}


@pytest.mark.slow
@torch.no_grad()
def test_the_default_providers_pass_under_inductor():
    report = fusewright.explain(block, verify=True, policy="always")(*(inputs := block_inputs()))
    assert_all_pass(report)
    assert_matches(report.output, block(*inputs))


def test_int8_results_and_an_op_that_goes_before_its_weights_views():
    def layers(x, q_weight, k_weight):
        q, k = x @ q_weight.T, x @ (shared := k_weight.T)
        hidden = swiglu(q, k.atan())
        scale = hidden.abs().amax(-1, keepdim=True) / 127
        return (hidden / scale).round().clamp(-128, 127).to(torch.int8), scale, shared + 1

    report = fusewright.explain(layers, verify=True, **ALWAYS)(*tensors((4, 16), (16, 16), (16, 16)))
    assert fused_ops(report) == {"linears": 1, "glu_int8": 1}
    assert_all_pass(report)
    assert Page(report.to_html()).drawings[-1][:3] == ["gate", "up", "glu_int8"]


def test_dynamic_sizes():
    with torch._dynamo.config.patch(assume_static_by_default=False):
        assert_all_pass(
            rewritten(lambda *a: rope(swiglu(a[0], a[0].flip(0)), *a[1:]).flatten(1), *Stack.inputs(), verify=True)
        )


@each_family
def test_no_rows(family):
    fn, inputs = chain(family, length=0)
    assert not rewritten(fn, *inputs, verify=True).mismatches


def test_writes_and_random_draws_happen_once():
    def stateful(x, calls):
        calls += 1
        return swiglu(x, torch.rand_like(x))

    x, calls = *tensors((3, 8)), torch.zeros(())
    with torch._inductor.config.patch(fallback_random=True):
        torch.manual_seed(1)
        report = fusewright.explain(stateful, verify=True, **ALWAYS)(x, calls)
    assert_all_pass(report)
    assert calls == 1
    torch.manual_seed(1)
    assert_matches(report.output, stateful(x, calls))


def test_gradients_still_flow():
    fn, inputs = chain("residual_gate")
    report = fusewright.explain(fn, verify=True, **ALWAYS)(*(x.requires_grad_() for x in inputs))
    backward, forward = report.sites
    assert backward.error is None and forward.error <= forward.tolerance  # the backward pass is still to run
    assert_matches(torch.autograd.grad(report.output.sum(), inputs), torch.autograd.grad(fn(*inputs).sum(), inputs))


@pytest.mark.parametrize(
    ("actual", "expected", "dtype", "passes"),
    [
        ([127, -4], [127, -3], torch.int8, True),
        ([127, -5], [127, -3], torch.int8, False),
        ([-128, 0], [127, 0], torch.int8, False),
        ([1, math.inf, math.nan], [1, math.inf, math.nan], torch.float32, True),
        ([1, math.inf], [1, -math.inf], torch.float32, False),
        ([2, -math.inf], [1, -math.inf], torch.float32, False),
        ([0, 1e-9], [0, 0], torch.float32, False),
    ],
)
def test_what_counts_as_rounding(actual, expected, dtype, passes):
    check = Check(roundoff=1e-4)
    check.compare(torch.tensor(actual, dtype=dtype), torch.tensor(expected, dtype=dtype))
    assert (check.error <= check.tolerance) == passes


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="verify must be True or False, not 'yes'"):
        fusewright.explain(block, verify="yes")
    with pytest.raises(TypeError, match="takes a module or a function, not str"):
        fusewright.explain("model.pt2")
